"""The virtual clock (machine/timing.cpp): start it, read it, and add up what it has logged."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from ctypes import c_char_p, c_double, c_int
from dataclasses import astuple
from enum import IntEnum
from typing import NamedTuple

from .device_module import current_stream
from .library import controls
from .rates import Rates


class Lane(IntEnum):
    HOST_WAITS = 0
    CPU_KERNELS = 1
    KERNELS = 2
    UPLOAD = 3
    DOWNLOAD = 4
    DISK = 5


class Interval(NamedTuple):
    lane: Lane
    unit: int
    """Which device or disk."""
    name: str
    begin: float
    end: float


class _Interval(ctypes.Structure):
    _fields_ = (("lane", c_int), ("unit", c_int), ("name", c_char_p), ("begin", c_double), ("end", c_double))


def start(rates: Rates) -> None:
    """From zero, with an idle machine and an empty log. `simulated_gpu.reset()` stops it."""
    values = astuple(rates)
    controls().simgpu_start_clock((c_double * len(values))(*values))


def now() -> float:
    """The host's time."""
    return controls().simgpu_now()


def stream_ends() -> float:
    """When the current stream will have done all that is queued. Asking does not wait."""
    stream = current_stream()
    return controls().simgpu_stream_ends(stream.device_index, stream.cuda_stream)


def compute_on_host(name: str, seconds: float) -> None:
    controls().simgpu_compute_on_host(name.encode(), seconds)


def use_disk(index: int, name: str, delay_seconds: float, seconds: float) -> float:
    """Queue a request, and return when it will end."""
    return controls().simgpu_use_disk(index, name.encode(), delay_seconds, seconds)


def wait_until(seconds: float, reason: str) -> None:
    controls().simgpu_wait_until(seconds, reason.encode())


class Log:
    """Intervals on the lanes. The host runs Python, or launches, whenever it is on neither of its own."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self.intervals = list(intervals)

    @classmethod
    def read(cls) -> "Log":
        raw = (_Interval * controls().simgpu_intervals(None, 0))()
        controls().simgpu_intervals(raw, len(raw))
        lanes = list(Lane)
        return cls(Interval(lanes[i.lane], i.unit, i.name.decode(), i.begin, i.end) for i in raw)

    def on(self, *lanes: Lane) -> "Log":
        return Log(interval for interval in self.intervals if interval.lane in lanes)

    def between(self, begin: float, end: float) -> "Log":
        inside = (i for i in self.intervals if i.end > begin and i.begin < end)
        return Log(Interval(i.lane, i.unit, i.name, max(i.begin, begin), min(i.end, end)) for i in inside)

    def by_name(self) -> dict[str, "Log"]:
        groups = defaultdict(list)
        for interval in self.intervals:
            groups[interval.name].append(interval)
        return {name: Log(intervals) for name, intervals in groups.items()}

    def seconds(self) -> float:
        """How long at least one of the intervals lasts."""
        total, reached = 0.0, float("-inf")
        for begin, end in sorted((interval.begin, interval.end) for interval in self.intervals):
            total += max(end - max(begin, reached), 0)
            reached = max(reached, end)
        return total
