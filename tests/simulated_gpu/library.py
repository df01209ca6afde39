"""The simulated machine's controls (machine/controls.cpp), through ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from . import build

DEVICE_TYPE = "simgpu"
DEVICE_COUNT = 2


class Statistic(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("current", "peak", "allocated", "freed"))


class ByPool(ctypes.Structure):
    _fields_ = tuple((name, Statistic) for name in ("all", "small_pool", "large_pool"))


class Limits(ctypes.Structure):
    _fields_ = (("capacity_bytes", c_int64), ("neighbour_bytes", c_int64), ("memory_fraction", c_double))


class SegmentInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in ("device", "address", "pool", "total_size", "allocated_size", "active_size")
    )


class Counters(ctypes.Structure):
    _fields_ = (
        # Totals since the last reset. Only the driver's copies count, not torch's own.
        ("uploaded_bytes", c_int64),
        ("downloaded_bytes", c_int64),
        ("pageable_copies", c_int64),
        ("allocations", c_int64),
        ("device_syncs", c_int64),
        ("registrations", c_int64),  # calls of cuMemHostRegister
        # What the driver's callers hold now.
        ("pinned_bytes", c_int64),
        ("copies_in_flight", c_int64),
        ("live_streams", c_int64),
        ("live_events", c_int64),
        ("context_retains", c_int64),
    )

    def __repr__(self) -> str:
        return f"Counters({as_dict(self)})"


def as_dict(structure: ctypes.Structure) -> dict[str, Any]:
    values = {name: getattr(structure, name) for name, _ in structure._fields_}
    return {name: as_dict(v) if isinstance(v, ctypes.Structure) else v for name, v in values.items()}


def checked_index(index: int) -> int:
    if not 0 <= index < DEVICE_COUNT:
        raise ValueError(f"there is no device {DEVICE_TYPE}:{index}")
    return index


@functools.cache
def controls() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build.driver()))
    for function, result, arguments in (
        (library.simgpu_reset, None, ()),
        (library.simgpu_set_capacity, c_bool, (c_int, c_int64)),
        (library.simgpu_set_neighbour_bytes, c_bool, (c_int, c_int64)),
        (library.simgpu_set_memory_fraction, None, (c_int, c_double)),
        (library.simgpu_set_integrated, None, (c_bool,)),
        (library.simgpu_is_integrated, c_bool, ()),
        (library.simgpu_refuse_pinning, None, (c_bool,)),
        (library.simgpu_is_forked, c_bool, ()),
        (library.simgpu_set_pinning_budget, None, (c_int64,)),
        (library.simgpu_set_allocator_scale, None, (c_int64,)),
        (library.simgpu_make_hollow, None, ()),
        (library.simgpu_limits, Limits, (c_int,)),
        (library.simgpu_hold_pool, None, (c_int, c_int64, c_bool, c_bool)),
        (library.simgpu_release_pool, None, (c_int, c_int64, c_bool)),
        (library.simgpu_begin_route, None, (c_int, c_int64, c_bool)),
        (library.simgpu_end_route, None, (c_int, c_int64)),
        (library.simgpu_next_pool, c_int64, (c_int, c_int64, POINTER(ByPool))),
        (library.simgpu_segments, c_int64, (c_void_p, c_int64)),
        (library.simgpu_start_clock, None, (c_void_p,)),
        (library.simgpu_now, c_double, ()),
        (library.simgpu_stream_ends, c_double, (c_int, c_size_t)),
        (library.simgpu_compute_on_host, None, (c_char_p, c_double)),
        (library.simgpu_use_disk, c_double, (c_int, c_char_p, c_double, c_double)),
        (library.simgpu_wait_until, None, (c_double, c_char_p)),
        (library.simgpu_intervals, c_int64, (c_void_p, c_int64)),
        (library.simgpu_counters, Counters, ()),
        (library.simgpu_violations, c_char_p, ()),
    ):
        function.restype, function.argtypes = result, arguments
    return library
