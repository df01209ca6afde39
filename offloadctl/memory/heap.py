"""Freed tensors leave holes in malloc's heap that stay resident, while later ones take new pages.

Trimming gives the holes back, and they cost page faults when they are used again, so it is done sparingly.
"""

import mmap
import os
import weakref
from enum import Enum
from functools import cache

from offloadctl import _native
from offloadctl.sensors.process import own_resident_bytes
from offloadctl.sensors.procfs import read_file
from offloadctl.units import GiB, KiB, MiB

# However it is aligned, such a range holds a whole huge page.
_TWO_HUGE_PAGES_BYTES = 4 * MiB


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


def _advise_heap(advice: int) -> None:
    if start := _heap_start():
        _native.advise_pages(start, _native.heap_end() - start, advice)


@cache
def _heap_start() -> int:
    """The kernel's `start_brk`, or 0 where it does not tell."""
    fields = read_file("/proc/self/stat").rpartition(b")")[2].split()
    return int(fields[44]) if len(fields) > 44 else 0


class Heap:
    def __init__(self) -> None:
        weakref.finalize(self, _wish_for, id(self), Thresholds.DEFAULT).atexit = False
        self.tolerated_bytes = 0
        self.resident_bytes = 0
        """The process's, before the latest `trim_holes`."""
        self._least_bytes = 0
        self._trimmed_peak_bytes = self._last_peak_bytes = self._freed_bytes = self._most_used_bytes = 0
        self._has_huge_pages = False
        # Otherwise advice would change nothing, or taking it back would undo somebody's choice.
        is_by_advice = b"[madvise]" in read_file("/sys/kernel/mm/transparent_hugepage/enabled")
        self._takes_advice = is_by_advice and "malloc.hugetlb" not in os.environ.get("GLIBC_TUNABLES", "")

    def expect_more_of(self, nbytes: int) -> None:
        """A freed tensor's hole is too small for an aligned one of its size, so each takes fresh pages.

        Huge ones are faulted in several times as fast.
        """
        if self._takes_advice and nbytes >= _TWO_HUGE_PAGES_BYTES:
            self._has_huge_pages = True
            _advise_heap(mmap.MADV_HUGEPAGE)

    def expect_no_more(self) -> None:
        """Left to itself, the kernel would fill the holes to make huge pages of them."""
        if self._has_huge_pages:
            _advise_heap(mmap.MADV_NOHUGEPAGE)
            self._has_huge_pages = False

    def set_thresholds(self, wish: Thresholds) -> None:
        _wish_for(id(self), wish)

    def restore(self) -> None:
        """Undo this wrapper's changes to malloc."""
        _wish_for(id(self), Thresholds.DEFAULT)
        self.expect_no_more()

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
        self._freed_bytes += resident_bytes - self._least_bytes
        self._trimmed_peak_bytes = max(self._trimmed_peak_bytes, self._least_bytes)

    def has_trimmed_in_vain(self) -> bool:
        """Since the last call: whether trims took far more than the excess, though the program did not grow.

        Those were the pages of the next gradients, which had to be faulted in again.
        """
        is_steady = self._trimmed_peak_bytes == self._last_peak_bytes > 0
        is_costly = self._freed_bytes > self.tolerated_bytes * 3 // 2 > 0
        self._freed_bytes, self._last_peak_bytes = 0, self._trimmed_peak_bytes
        return is_steady and is_costly

    def may_have_shrunk(self, by_bytes: int) -> bool:
        """Whether this much has been freed since the last time it was so, which only a trim would show."""
        used_bytes = _native.heap_used_bytes()
        has_shrunk = not used_bytes or used_bytes < self._most_used_bytes - by_bytes
        self._most_used_bytes = used_bytes if has_shrunk else max(self._most_used_bytes, used_bytes)
        return has_shrunk

    def forget_peak(self) -> None:
        self._trimmed_peak_bytes = 0
