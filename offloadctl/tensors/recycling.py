"""Passes RAM from a storage that leaves to one that arrives.

Faulting fresh pages in takes over ten times as long as filling them, and malloc's heap would fragment.
"""

from typing import Any

from torch import UntypedStorage

# Before torch 2.13, memory cannot change hands, and every arrival allocates its own.
_swap: Any = getattr(UntypedStorage, "_swap_data_ptr_", None)
_MOST_SPARES = 64


class SpareMemory:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._spares: list[UntypedStorage] = []

    def keep(self, storage: UntypedStorage) -> bool:
        """Take the storage's memory if it is worth having, which leaves the storage empty."""
        if not (_swap and storage.device.type == "cpu" and storage.nbytes() <= self.most_bytes):
            return False
        spares = self._spares
        spares.append(UntypedStorage(0, device="cpu"))
        _swap(spares[-1], storage)
        while sum(spare.nbytes() for spare in spares) > self.most_bytes or len(spares) > _MOST_SPARES:
            del spares[0]
        return True

    def give(self, storage: UntypedStorage, nbytes: int) -> bool:
        """Fill an empty storage, if memory of just its size is spare."""
        for index in reversed(range(len(self._spares) if storage.device.type == "cpu" else 0)):
            if self._spares[index].nbytes() == nbytes:
                _swap(self._spares.pop(index), storage)
                return True
        return False

    def clear(self) -> None:
        self._spares.clear()
