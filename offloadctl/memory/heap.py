"""Trims malloc's heap, and sets its thresholds.

Freed tensors leave *holes* in the heap that stay resident, while later tensors take new pages. Trimming gives
the holes back, but they cost page faults when they are used again, so it is done sparingly.
"""

import weakref
from enum import Enum

from offloadctl import _native
from offloadctl.sensors.process import own_resident_bytes
from offloadctl.units import GiB, KiB, MiB


class Thresholds(Enum):
    """malloc's `M_MMAP_THRESHOLD` and `M_TRIM_THRESHOLD`. If wrappers disagree, the first one here wins."""

    UNMAP_FREED = 128 * KiB, 256 * KiB
    """For an rlimit, against which a tensor that is freed into the heap would go on counting."""
    KEEP_TOP = 32 * MiB, 2 * GiB - 1
    """For state on disk. With no state above the gradients, each `zero_grad` would shrink the heap."""
    DEFAULT = 32 * MiB, 64 * MiB
    """The values that glibc reaches by itself. Once a threshold has been set, it no longer adjusts them."""


_requests: dict[int, Thresholds] = {}
"""What each `Heap` has asked for, by its id, unless that is the default."""


def _request(key: int, thresholds: Thresholds) -> None:
    if thresholds is _requests.get(key, Thresholds.DEFAULT):
        return
    if thresholds is Thresholds.DEFAULT:
        _requests.pop(key, None)  # Another thread may have withdrawn it just now.
    else:
        _requests[key] = thresholds
    requested = [*_requests.values(), Thresholds.DEFAULT]
    _native.set_malloc_thresholds(*next(each for each in Thresholds if each in requested).value)


class Heap:
    """One wrapper's view of the process's heap."""

    def __init__(self) -> None:
        weakref.finalize(self, _request, id(self), Thresholds.DEFAULT).atexit = False
        self.tolerated_bytes = 0
        """How far holes may raise the peak before they are trimmed."""
        self.resident_bytes = 0
        """The process's resident size before the latest `trim_holes`."""
        self._least_bytes = 0
        """The lowest resident size seen since the last trim."""
        self._trimmed_peak_bytes = 0
        """The highest resident size after a trim, which is the peak without holes."""
        self._most_used_bytes = 0

    def set_thresholds(self, thresholds: Thresholds) -> None:
        _request(id(self), thresholds)

    def trim(self) -> None:
        _native.trim_heap()
        self._least_bytes = own_resident_bytes()

    def trim_holes(self, least_bytes: int, ceiling_bytes: int = 0) -> None:
        """Trim if holes raise the peak by more than is tolerated, or the resident size above the ceiling.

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
        """Whether malloc's bytes in use have fallen this far since the last True, or cannot be read."""
        used_bytes = _native.heap_used_bytes()
        has_shrunk = not used_bytes or used_bytes < self._most_used_bytes - by_bytes
        self._most_used_bytes = used_bytes if has_shrunk else max(self._most_used_bytes, used_bytes)
        return has_shrunk

    def lower_peak(self, nbytes: int) -> None:
        """Lower the known peak by bytes that have left RAM. Measuring it anew would take several trims."""
        self._trimmed_peak_bytes = max(self._trimmed_peak_bytes - nbytes, 0)
