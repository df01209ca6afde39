"""What becomes of the RAM of a storage that has left: it goes to one that arrives, or back to the system."""

import mmap
from collections import deque
from typing import Any

from torch import UntypedStorage

from offloadctl import _native
from offloadctl.tensors.aliases import byte_view
from offloadctl.units import MiB, round_up

# Before torch 2.13, memory cannot change hands, and every arrival allocates its own.
_swap: Any = getattr(UntypedStorage, "_swap_data_ptr_", None)
_MOST_SPARES = 64
_HUGE_PAGE_BYTES = 2 * MiB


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
    """Gives pages back a few at a time. Freeing a large storage at once would leave the disk without work."""

    def __init__(self) -> None:
        self._storages: deque[UntypedStorage] = deque()
        self._given_bytes = 0
        """Of the first one."""

    def keep(self, storage: UntypedStorage) -> bool:
        """Take the storage's memory if it can, which leaves the storage empty."""
        # Pinned pages go back to torch's cache, and a GPU would go on using the old ones.
        if storage.device.type != "cpu" or byte_view(storage).is_pinned():
            return False
        if _swap:
            self._storages.append(_take_memory(storage))
        else:
            _native.advise_pages(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
        return bool(_swap)

    def give_back(self, nbytes: int) -> None:
        while self._storages and nbytes > 0:
            address, size = self._storages[0].data_ptr(), self._storages[0].nbytes()
            # Cuts inside a huge page would have the kernel split it.
            start = self._given_bytes
            stop = min(round_up(address + start + nbytes, _HUGE_PAGE_BYTES) - address, size)
            _native.advise_pages(address + start, stop - start, mmap.MADV_DONTNEED)
            self._given_bytes, nbytes = stop if stop < size else 0, nbytes - (stop - start)
            if stop == size:
                self._storages.popleft()

    def clear(self) -> None:
        self.give_back(sum(storage.nbytes() for storage in self._storages))
