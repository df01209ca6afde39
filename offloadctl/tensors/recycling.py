"""What becomes of the RAM of a storage that has left: it goes to one that arrives, or back to the system."""

import mmap
from typing import Any

from torch import UntypedStorage

from offloadctl import _native
from offloadctl.tensors.aliases import byte_view

# Before torch 2.13, memory cannot change hands, and every arrival allocates its own.
_swap: Any = getattr(UntypedStorage, "_swap_data_ptr_", None)
_MOST_SPARES = 64


def _take_memory(storage: UntypedStorage) -> UntypedStorage:
    taker = UntypedStorage(0, device="cpu")
    _swap(taker, storage)
    return taker


class SpareMemory:
    """Faulting fresh pages in takes over ten times as long as filling them, and the heap would fragment."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._spares: list[UntypedStorage] = []

    def keep(self, storage: UntypedStorage) -> bool:
        """Take the storage's memory if it is worth having, which leaves the storage empty."""
        if not (_swap and storage.device.type == "cpu" and storage.nbytes() <= self.most_bytes):
            return False
        spares = self._spares
        spares.append(_take_memory(storage))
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


class DroppedMemory:
    """Gives pages back in the background. Freeing a large storage here would leave the disk without work."""

    def __init__(self) -> None:
        self._dropper = _native.PageDropper()

    def keep(self, storage: UntypedStorage) -> bool:
        """Take the storage's memory if it can, which leaves the storage empty."""
        # Pinned pages go back to torch's cache, and a GPU would go on using the old ones.
        if storage.device.type != "cpu" or byte_view(storage).is_pinned():
            return False
        if _swap:
            taker = _take_memory(storage)
            self._dropper.drop(taker, taker.data_ptr(), taker.nbytes())
        else:
            _native.advise_pages(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
        return bool(_swap)

    def clear(self) -> None:
        self._dropper.finish()
        self._dropper = _native.PageDropper()  # The old one held the storages.
