"""The limits on this process's use of one GPU, from torch's allocator and the driver."""

import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from offloadctl.policy.readings import Reading
from offloadctl.sensors import REFRESH_SECONDS
from offloadctl.sensors.gpu_peaks import PeakWatch, figure
from offloadctl.sensors.gpu_pools import PrivatePools
from offloadctl.sensors.nvml import NvmlDevice

_SAMPLE_ATTEMPTS = 3


class _Allocator(NamedTuple):
    """torch's statistics for one device. Those that its allocator does not keep are zero."""

    allocated_bytes: int = 0
    reserved_bytes: int = 0
    fragment_bytes: int = 0
    """Free parts of segments that are in use: only a tensor that fits in one can have them."""
    withheld_bytes: int = 0
    """Other free memory of private pools."""

    @property
    def unusable_bytes(self) -> int:
        return self.fragment_bytes + self.withheld_bytes


class GpuSensor:
    """Reads one device. Callers serialise their calls."""

    def __init__(self, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self._module = torch.get_device_module(device)
        # A bare `cuda` means a different device on each thread.
        self._device = device if device.index is not None else self._module.current_stream(device).device
        self._clock = clock
        properties = self._module.get_device_properties(self._device)
        self._capacity_bytes = int(properties.total_memory)
        self.unified = bool(properties.is_integrated)
        """Whether the device's memory is the host's RAM, so that moving between the two frees nothing."""
        self._peaks = PeakWatch(self._device) if self._keeps_statistics() else None
        self._pools = PrivatePools(self._device, clock)
        self._nvml = NvmlDevice(str(properties.uuid), self._capacity_bytes)
        self._previous: _Allocator | None = None
        self._limit_bytes = 0
        self._limit_due = float("-inf")
        self._reserved_bytes_at_limit = 0
        self._outside_bytes = 0
        self._outside_due = float("-inf")

    def read(self) -> list[Reading]:
        """The device's memory first, then torch's per-process fraction if one is set."""
        now = self._refresh()
        peak_bytes, before, self._previous = self._peaks.take() if self._peaks else 0, self._previous, now
        # What has become unusable since then may be what the peak has left behind, and must not count twice.
        peak_bytes += min(before.unusable_bytes, now.unusable_bytes) if before else 0
        used_bytes = now.allocated_bytes + now.unusable_bytes
        missed_bytes = max(peak_bytes - used_bytes, 0) if before else 0
        limits = [(f"GPU memory ({self._device})", self._limit_bytes)]
        fraction = self._module.get_per_process_memory_fraction(self._device) if self._peaks else 1
        if fraction < 1:
            source = f"set_per_process_memory_fraction ({self._device})"
            limits.append((source, int(fraction * self._capacity_bytes)))
        return [
            Reading(source, limit_bytes, used_bytes, now.fragment_bytes, missed_bytes)
            for source, limit_bytes in limits
        ]

    def capacity_bytes(self) -> int:
        return self._capacity_bytes

    def others_bytes(self) -> int:
        """Device memory in use that is not this process's allocator's: other processes and CUDA contexts."""
        self._refresh()
        return self._capacity_bytes - self._limit_bytes

    def outside_allocator_bytes(self) -> int:
        """What this process holds besides torch's allocator, such as its context. 0 if NVML cannot tell."""
        if self._clock() >= self._outside_due:
            own_bytes, allocator = self._sample(lambda: self._nvml.own_bytes() or 0, self._read_allocator())
            self._outside_bytes = max(0, own_bytes - allocator.reserved_bytes)
            self._outside_due = self._clock() + REFRESH_SECONDS
        return self._outside_bytes

    def close(self) -> None:
        self._nvml.close()

    def _refresh(self) -> _Allocator:
        allocator = self._read_allocator()
        unchanged = self._peaks and allocator.reserved_bytes == self._reserved_bytes_at_limit
        if not unchanged or self._clock() >= self._limit_due:
            free_bytes, allocator = self._sample(self._device_free_bytes, allocator)
            self._limit_bytes = min(free_bytes + allocator.reserved_bytes, self._capacity_bytes)
            self._reserved_bytes_at_limit = allocator.reserved_bytes
            self._limit_due = self._clock() + REFRESH_SECONDS
        return allocator

    def _sample(self, ask_driver: Callable[[], int], allocator: _Allocator) -> tuple[int, _Allocator]:
        """A figure from the driver with statistics that match it, though other threads may be allocating."""
        for _ in range(_SAMPLE_ATTEMPTS):
            size_bytes = ask_driver()
            before, allocator = allocator, self._read_allocator()
            if allocator.reserved_bytes == before.reserved_bytes:
                return size_bytes, allocator
        # These statistics are already out of date, so the next reading will ask again.
        return size_bytes, before

    def _device_free_bytes(self) -> int:
        if self.unified:
            # CUDA's own figure counts the host's page cache as used.
            return psutil.virtual_memory().available
        free_bytes = self._nvml.free_bytes()
        return free_bytes if free_bytes is not None else int(self._module.mem_get_info(self._device)[0])

    def _keeps_statistics(self) -> bool:
        """A pluggable allocator, such as RMM, refuses these calls."""
        try:
            self._module.memory_stats_as_nested_dict(self._device)
            self._module.get_per_process_memory_fraction(self._device)
        except RuntimeError:
            return False
        return True

    def _read_allocator(self) -> _Allocator:
        if not self._peaks:
            return _Allocator()
        statistics = self._peaks.statistics()
        return _Allocator(
            allocated_bytes=figure(statistics, "allocated_bytes"),
            reserved_bytes=figure(statistics, "reserved_bytes"),
            fragment_bytes=figure(statistics, "inactive_split_bytes"),
            withheld_bytes=self._pools.withheld_bytes(statistics),
        )
