"""Memory that torch has cached for a CUDA graph or a `MemPool`, and gives to nobody else."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from offloadctl.sensors.gpu_peaks import Statistics, figure

# A snapshot lists every block, and may take this small a part of the time.
_SECONDS_BETWEEN_SNAPSHOTS_PER_SECOND = 50


def _withheld_bytes(segment: dict[str, Any]) -> int:
    """Without the fragments, which torch's statistics count."""
    has_fragments = segment["active_size"] and not segment.get("is_expandable")
    return 0 if has_fragments else int(segment["total_size"] - segment["allocated_size"])


class PrivatePools:
    """The statistics tell at most how large they are. Only a snapshot tells how much of that is free."""

    def __init__(self, device: torch.device, clock: Callable[[], float]) -> None:
        self._device = device
        self._clock = clock
        self._size_bytes = self._withheld_bytes = 0
        self._has_pools = False
        self._due = 0.0

    def withheld_bytes(self, statistics: Statistics) -> int:
        if (pools := statistics.get("reserved_bytes_by_private_pools")) is not None:
            size_bytes = sum(pool["all"]["current"] for pool in pools.values())
        else:  # Before torch 2.13, any new segment may be a pool's.
            size_bytes = figure(statistics, "reserved_bytes")
        if size_bytes != self._size_bytes or (self._has_pools and self._clock() >= self._due):
            self._size_bytes = size_bytes
            with suppress(RuntimeError):  # cudaMallocAsync has no snapshots.
                self._look()
        return self._withheld_bytes

    def _look(self) -> None:
        began = self._clock()
        segments = [
            segment
            for segment in torch.get_device_module(self._device).memory_snapshot()
            if segment["device"] == self._device.index and any(segment["segment_pool_id"])
        ]
        self._has_pools, self._withheld_bytes = bool(segments), sum(map(_withheld_bytes, segments))
        self._due = began + (self._clock() - began) * _SECONDS_BETWEEN_SNAPSHOTS_PER_SECOND
