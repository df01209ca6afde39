"""Keeps what stays on a GPU for many steps out of the segments that a pass comes and goes in.

Note [Lasting memory has its own segments]
    torch cuts an allocation out of any cached segment, and can give a segment back only whole. One tensor of
    state in the gigabytes that the logits had keeps the rest from every larger batch. But torch also keeps
    each stream's segments apart, so lasting memory is allocated on a stream that does nothing else. A
    `MemPool` would hold on to its free segments, even when the program runs out of memory.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from offloadctl.sensors.gpu_peaks import figure


class CacheState(NamedTuple):
    reserved_bytes: int
    """In all of torch's segments, whether they are in use or not."""
    flushes: int
    """How often it has had to stop the device and give the idle ones back, to make a new one."""


def cache_state(device: torch.device) -> CacheState | None:
    try:
        statistics = torch.get_device_module(device).memory_stats_as_nested_dict(device)
    except RuntimeError:  # A pluggable allocator tells nothing.
        return None
    return CacheState(figure(statistics, "reserved_bytes"), statistics.get("num_alloc_retries", 0))


@cache
def _idle_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)  # type: ignore[no-any-return]


def lasting(device: torch.device, allocate: Callable[[], Tensor]) -> Tensor:
    """The tensor of `allocate`, which runs no kernel. See Note [Lasting memory has its own segments]."""
    if device.type == "cpu" or (module := torch.get_device_module(device)).is_current_stream_capturing():
        return allocate()
    current, idle = module.current_stream(device), _idle_stream(device)
    with module.stream(idle):
        tensor = allocate()
    # torch has few streams to hand out, so the program may have been given the same one.
    current.wait_stream(idle)
    tensor.record_stream(current)
    return tensor
