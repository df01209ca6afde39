"""Gives each reader of a GPU's statistics peaks of its own.

torch has one high-water mark for each statistic. Once state has left, the mark hides every later peak below
it, and a guess in their place would send ever more state away. So sensors reset the marks, and torch's
functions are wrapped to show the program those that it would have seen.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Statistics = dict[str, Any]


def figure(statistics: Statistics, name: str, moment: str = "current") -> int:
    """Zero if the allocator does not keep it."""
    return int(statistics.get(name, {}).get("all", {}).get(moment, 0))


def _raise_peaks(statistics: Statistics, earlier: Statistics) -> Statistics:
    for name, value in statistics.items():
        if isinstance(value, dict) and (old := earlier.get(name)):
            if "peak" in value:
                value["peak"] = max(value["peak"], old["peak"])
            else:
                _raise_peaks(value, old)
    return statistics


class _Marks:
    """Of all devices of one type. It stays for good, since it has the program's peaks."""

    def __init__(self, kind: str) -> None:
        self.watches: weakref.WeakSet[PeakWatch] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._of_program: dict[int, Statistics] = {}
        pairs = [(f"_{kind}_memoryStats", f"_{kind}_resetPeakMemoryStats")]
        self._read, self._reset = (getattr(torch._C, name) for name in pairs[0])
        if (accelerator := torch.accelerator.current_accelerator()) and accelerator.type == kind:
            pairs.append(("_accelerator_getDeviceStats", "_accelerator_resetPeakStats"))
        for read, reset in pairs:
            setattr(torch._C, read, partial(self._read_for_program, getattr(torch._C, read)))
            setattr(torch._C, reset, partial(self._reset_for_program, getattr(torch._C, reset)))

    @classmethod
    def of(cls, kind: str) -> "_Marks":
        wrapper = getattr(getattr(torch._C, f"_{kind}_memoryStats"), "func", None)
        return marks if isinstance(marks := getattr(wrapper, "__self__", None), cls) else cls(kind)

    def _read_for_program(self, read: Callable[[int], Statistics], index: int) -> Statistics:
        with self.lock:
            return _raise_peaks(read(index), self._of_program.get(index, {}))

    def _reset_for_program(self, reset: Callable[[int], None], index: int) -> None:
        with self.lock:
            self._tell_watches(index)
            reset(index)
            self._of_program.pop(index, None)

    def _tell_watches(self, index: int) -> Statistics:
        statistics: Statistics = self._read(index)
        for watch in list(self.watches):
            if watch.index == index:
                watch.peak_bytes = max(watch.peak_bytes, figure(statistics, "allocated_bytes", "peak"))
        return statistics

    def read_and_reset(self, index: int) -> Statistics:
        with self.lock:
            statistics, earlier = self._tell_watches(index), self._of_program.get(index, {})
            if figure(statistics, "allocated_bytes", "peak") > figure(statistics, "allocated_bytes"):
                self._reset(index)
                self._of_program[index] = _raise_peaks(statistics, earlier)
            return statistics


class PeakWatch:
    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.peak_bytes = 0
        self._marks = _Marks.of(device.type)
        with self._marks.lock:
            self._marks.watches.add(self)

    def statistics(self) -> Statistics:
        """Only for their current figures."""
        return self._marks.read_and_reset(self.index)

    def take(self) -> int:
        """The most bytes allocated, from the last call to the latest `statistics`."""
        with self._marks.lock:
            peak_bytes, self.peak_bytes = self.peak_bytes, 0
            return peak_bytes
