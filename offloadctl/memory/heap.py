"""Freed tensors leave holes in malloc's heap that stay resident, while later ones take new pages.

Trimming gives the holes back, and they cost page faults when they are used again, so it is done sparingly.
"""

import weakref
from enum import Enum

from offloadctl import _native
from offloadctl.sensors.process import own_resident_bytes
from offloadctl.units import GiB, KiB, MiB


class Thresholds(Enum):
    """malloc's `M_MMAP_THRESHOLD` and `M_TRIM_THRESHOLD`. If wrappers disagree, the first one here wins."""

    UNMAP_FREED = 128 * KiB, 256 * KiB
    """Under an rlimit, a tensor freed into the heap would go on counting."""
    KEEP_TOP = 32 * MiB, 2 * GiB - 1
    """Resident state lies above the gradients. Without it, each `zero_grad` would shrink the heap."""
    DEFAULT = 32 * MiB, 64 * MiB
    """What glibc raises them to by itself once tensors are freed. It adjusts none that was set."""


_wishes: dict[int, Thresholds] = {}
"""By the id of a `Heap`."""


def _wish_for(key: int, wish: Thresholds) -> None:
    if wish is not _wishes.get(key, Thresholds.DEFAULT):
        _wishes.pop(key, None) if wish is Thresholds.DEFAULT else _wishes.update({key: wish})
        wishes = [*_wishes.values(), Thresholds.DEFAULT]
        _native.set_malloc_thresholds(*next(each for each in Thresholds if each in wishes).value)


class Heap:
    def __init__(self) -> None:
        weakref.finalize(self, _wish_for, id(self), Thresholds.DEFAULT).atexit = False
        self.tolerated_bytes = 0
        self.resident_bytes = 0
        """The process's, before the latest `trim_holes`."""
        self._least_bytes = 0
        self._trimmed_peak_bytes = self._most_used_bytes = 0

    def set_thresholds(self, wish: Thresholds) -> None:
        _wish_for(id(self), wish)

    def trim(self) -> None:
        _native.trim_heap()
        self._least_bytes = own_resident_bytes()

    def trim_holes(self, least_bytes: int, ceiling_bytes: int = 0) -> None:
        """If they raise the peak by more than is tolerated, or take the resident size above the ceiling.

        Below the peak they do no harm, and fewer than `least_bytes` are never worth a trim.
        """
        self.resident_bytes = resident_bytes = own_resident_bytes()
        self._least_bytes = min(self._least_bytes, resident_bytes)
        most_bytes = self._trimmed_peak_bytes + max(self.tolerated_bytes, least_bytes)
        if resident_bytes <= min(most_bytes, max(ceiling_bytes, self._least_bytes + least_bytes)):
            return
        self.trim()
        self._trimmed_peak_bytes = max(self._trimmed_peak_bytes, self._least_bytes)

    def may_have_shrunk(self, by_bytes: int) -> bool:
        """Whether this much has been freed since the last time it was so, which only a trim would show."""
        used_bytes = _native.heap_used_bytes()
        has_shrunk = not used_bytes or used_bytes < self._most_used_bytes - by_bytes
        self._most_used_bytes = used_bytes if has_shrunk else max(self._most_used_bytes, used_bytes)
        return has_shrunk

    def lower_peak(self, nbytes: int) -> None:
        """By what has left RAM. Learning the peak anew would take several trims."""
        self._trimmed_peak_bytes = max(self._trimmed_peak_bytes - nbytes, 0)
