"""`torch.simgpu`: the part of `torch.cuda` that offloadctl and torch call, with the same signatures."""

import contextlib
import itertools
import uuid
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.types import Device

from .library import DEVICE_COUNT, DEVICE_TYPE, ByPool, Limits, SegmentInfo, as_dict, checked_index, controls

# torch.utils.checkpoint replays the random state only of an initialised device.
_initialized = True
# Bound now: torch.cuda does not go through this name, which a program may wrap.
_device_stats = torch._C._accelerator_getDeviceStats
_pool_numbers = itertools.count(1)

PoolId = tuple[int, int]
Event = torch.Event


def _index(device: Device) -> int:
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != DEVICE_TYPE:
            raise ValueError(f"Expected a {DEVICE_TYPE} device, but got: {device}")
        device = device.index
    return current_device() if device is None else checked_index(device)


def _limits(device: Device) -> Limits:
    return controls().simgpu_limits(_index(device))


def _statistic(name: str, device: Device) -> dict[str, int]:
    return memory_stats_as_nested_dict(device)[name]["all"]


def _lazy_init() -> None:
    """Without this hook torch 2.11 never counts the device as initialised, and skips `synchronize`."""


def _is_in_bad_fork() -> bool:
    return controls().simgpu_is_forked()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return not _is_in_bad_fork()


def device_count() -> int:
    return DEVICE_COUNT


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(_index(device))


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    with torch.accelerator.device_index(_index(device)):
        yield


def get_device_properties(device: Device = None) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated GPU",
        multi_processor_count=132,
        total_memory=_limits(device).capacity_bytes,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"{DEVICE_TYPE}:{_index(device)}"),
        is_integrated=int(controls().simgpu_is_integrated()),
    )


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def mem_get_info(device: Device = None) -> tuple[int, int]:
    return torch.accelerator.get_memory_info(_index(device))


def _memory_stats(index: int) -> dict[str, Any]:
    pools, number, reserved = {}, 0, ByPool()
    while number := controls().simgpu_next_pool(index, number, reserved):
        pools[0, number] = as_dict(reserved)
    return _device_stats(index) | {"reserved_bytes_by_private_pools": pools}


def add_bindings() -> None:
    """Like torch.cuda, this module reaches its statistics through `torch._C`."""
    torch._C._simgpu_memoryStats = _memory_stats
    torch._C._simgpu_resetPeakMemoryStats = torch._C._accelerator_resetPeakStats


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    return torch._C._simgpu_memoryStats(_index(device))


def memory_snapshot() -> list[dict[str, Any]]:
    """The segments of all devices, without their blocks."""
    infos = (SegmentInfo * controls().simgpu_segments(None, 0))()
    segments = [as_dict(info) for info in infos[: controls().simgpu_segments(infos, len(infos))]]
    for segment in segments:
        segment["segment_pool_id"] = 0, segment.pop("pool")
    return segments


def memory_allocated(device: Device = None) -> int:
    return _statistic("allocated_bytes", device)["current"]


def max_memory_allocated(device: Device = None) -> int:
    return _statistic("allocated_bytes", device)["peak"]


def memory_reserved(device: Device = None) -> int:
    return _statistic("reserved_bytes", device)["current"]


def max_memory_reserved(device: Device = None) -> int:
    return _statistic("reserved_bytes", device)["peak"]


def reset_peak_memory_stats(device: Device = None) -> None:
    torch._C._simgpu_resetPeakMemoryStats(_index(device))


def get_per_process_memory_fraction(device: Device = None) -> float:
    return _limits(device).memory_fraction


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    controls().simgpu_set_memory_fraction(_index(device), fraction)


def empty_cache() -> None:
    torch.accelerator.empty_cache()


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **existing: int) -> "Stream":
        if existing:
            return super().__new__(cls, **existing)
        return super().__new__(cls, torch.device(DEVICE_TYPE, _index(device)), priority=priority)

    @property
    def cuda_stream(self) -> int:
        """The stream's handle in the stand-in driver. As in CUDA, the default stream's is 0."""
        return self.stream_id


def current_stream(device: Device = None) -> Stream:
    found = torch.accelerator.current_stream(_index(device))
    return Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    with device(stream.device):
        previous = current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


def graph_pool_handle() -> PoolId:
    return 0, next(_pool_numbers)


def _hold_pool(
    holder: object, index: int, pool: PoolId, use_on_oom: bool = False, no_split: bool = False
) -> weakref.finalize:
    """A pool keeps its free blocks while it is held. A MemPool's end also gives them back."""
    controls().simgpu_hold_pool(index, pool[1], use_on_oom, no_split)
    return weakref.finalize(
        holder, controls().simgpu_release_pool, index, pool[1], isinstance(holder, MemPool)
    )


class MemPool:
    def __init__(self, *, use_on_oom: bool = False, no_split: bool = False) -> None:
        self.id = graph_pool_handle()
        _hold_pool(self, current_device(), self.id, use_on_oom, no_split)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    index, number = _index(device), pool.id[1]
    controls().simgpu_hold_pool(index, number, False, False)
    controls().simgpu_begin_route(index, number, False)
    try:
        yield
    finally:
        controls().simgpu_end_route(index, number)
        controls().simgpu_release_pool(index, number, False)


class CUDAGraph:
    """Records nothing: its kernels run at once. What they allocate comes from its private pool."""

    is_capturing = False

    def capture_begin(self, pool: PoolId | None = None) -> None:
        self._device_index, self._pool = current_device(), pool or graph_pool_handle()
        self._release = _hold_pool(self, self._device_index, self._pool)
        controls().simgpu_begin_route(self._device_index, self._pool[1], True)
        CUDAGraph.is_capturing = True

    def capture_end(self) -> None:
        CUDAGraph.is_capturing = False
        controls().simgpu_end_route(self._device_index, self._pool[1])

    def pool(self) -> PoolId:
        return self._pool

    def reset(self) -> None:
        self._release()


@contextlib.contextmanager
def graph(cuda_graph: CUDAGraph, pool: PoolId | None = None) -> Iterator[None]:
    synchronize()
    empty_cache()
    cuda_graph.capture_begin(pool)
    try:
        yield
    finally:
        cuda_graph.capture_end()


def is_current_stream_capturing() -> bool:
    return CUDAGraph.is_capturing


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(_index(device))


def _generator(device: Device) -> torch.Generator:
    return torch.ops.simgpu.default_generator(_index(device))


def get_rng_state(device: Device = DEVICE_TYPE) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = DEVICE_TYPE) -> None:
    _generator(device).set_state(new_state)


def manual_seed_all(seed: int) -> None:
    for index in range(DEVICE_COUNT):
        _generator(index).manual_seed(seed)
