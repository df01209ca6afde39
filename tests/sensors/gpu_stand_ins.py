"""GPUs as two witnesses report them: torch's device module, and NVML."""

import os
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import torch

from tests.sensors.trees import GIB


@dataclass
class Card:
    """One device's memory, and the caching allocator of this process on it."""

    total: int = 80 * GIB
    context: int = GIB
    neighbour: int = 0
    allocated: int = 0
    reserved: int = 0
    fragments: int = 0
    peak: int = 0
    segments: list[dict] = field(default_factory=list)
    fraction: float = 1.0
    integrated: bool = False
    backend: str = "native"
    identity: uuid.UUID = field(default_factory=uuid.uuid4)

    @property
    def free(self):
        return self.total - self.context - self.neighbour - self.reserved

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.reserved = max(self.reserved, self.allocated + self.fragments)

    def release(self, size):
        self.allocated -= size

    def spike(self, size):
        self.allocate(size)
        self.release(size)

    def empty_cache(self):
        self.reserved = self.allocated + self.fragments


class DeviceModule:
    """The part of `torch.cuda` that a sensor needs, so that one which changes anything else fails."""

    def __init__(self):
        self.cards = []
        self.current_index = 0
        self.free_queries = 0

    def current_stream(self, device):
        return SimpleNamespace(device=torch.device(device.type, self.current_index))

    def get_device_properties(self, device):
        card = self.cards[device.index]
        return SimpleNamespace(
            total_memory=card.total, uuid=card.identity, is_integrated=int(card.integrated)
        )

    def mem_get_info(self, device):
        self.free_queries += 1
        return self.cards[device.index].free, self.cards[device.index].total

    def get_per_process_memory_fraction(self, device):
        card = self._card_with_statistics(device)
        if card.backend == "cudaMallocAsync" and card.fraction == 1:
            return 2**64 / card.total  # That backend divides its "no limit" by the capacity.
        return card.fraction

    def memory_stats_as_nested_dict(self, device):
        return torch._C._cuda_memoryStats(device.index)

    def memory_snapshot(self):
        if any(card.backend != "native" for card in self.cards):
            raise RuntimeError("this allocator has no snapshots")
        return [
            segment | {"device": index} for index, card in enumerate(self.cards) for segment in card.segments
        ]

    def reset_peaks(self, index):
        self.cards[index].peak = self.cards[index].allocated

    def statistics(self, index):
        card = self._card_with_statistics(torch.device("cuda", index))
        statistics = {
            "num_ooms": 0,
            "allocated_bytes": {"all": {"current": card.allocated, "peak": card.peak}},
            "reserved_bytes": {"all": {"current": card.reserved}},
        }
        if card.backend == "native":
            statistics["inactive_split_bytes"] = {"all": {"current": card.fragments}}
        return statistics

    def _card_with_statistics(self, device):
        if self.cards[device.index].backend == "pluggable":
            raise RuntimeError("CUDAPluggableAllocator does not yet support this")
        return self.cards[device.index]


class Nvml:
    """Replaces pynvml's calls into the driver, and keeps its errors and structures."""

    CALLS = (
        "nvmlInit",
        "nvmlShutdown",
        "nvmlDeviceGetHandleByUUID",
        "nvmlDeviceGetMemoryInfo",
        "nvmlDeviceGetComputeRunningProcesses",
    )

    def __init__(self):
        self.cards = {}
        self.users = 0
        self.errors = {}
        self.listed_pid = os.getpid()
        self.reports_process_memory = True
        self.free_queries = 0
        self.during_free_query = []

    def nvmlInit(self):
        self._fail_if_told("init")
        self.users += 1

    def nvmlShutdown(self):
        assert self.users > 0
        self.users -= 1

    def nvmlDeviceGetHandleByUUID(self, name):
        if name not in self.cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return self.cards[name]

    def nvmlDeviceGetMemoryInfo(self, card):
        self._fail_if_told("memory")
        self.free_queries += 1
        if self.during_free_query:
            self.during_free_query.pop()()
        return pynvml.c_nvmlMemory_t(total=card.total, free=card.free, used=card.total - card.free)

    def nvmlDeviceGetComputeRunningProcesses(self, card):
        self._fail_if_told("processes")
        own_bytes = card.context + card.reserved if self.reports_process_memory else None
        return [
            SimpleNamespace(pid=os.getpid() + 1, usedGpuMemory=card.neighbour),
            SimpleNamespace(pid=self.listed_pid, usedGpuMemory=own_bytes),
        ]

    def _fail_if_told(self, call):
        if call in self.errors:
            raise pynvml.NVMLError(self.errors[call])
