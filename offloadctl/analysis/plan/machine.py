"""The hardware that a job is planned for: as given, and otherwise this machine's."""

from dataclasses import dataclass
from pathlib import Path

import torch

from offloadctl.policy.placement import Tier
from offloadctl.sensors import disk
from offloadctl.sensors.host import HostSensor

TIER_NAMES: dict[Tier, str] = {"gpu": "GPU", "cpu": "RAM", "nvme": "disk"}


@dataclass(frozen=True)
class Machine:
    capacity_bytes: dict[Tier, int]
    """Of one GPU, and of one node's RAM and free disk. Zero where there is none."""
    given: tuple[Tier, ...]
    """The others were read from this machine."""
    swap_folder: Path | None = None

    @property
    def home(self) -> Tier:
        """The tier that computes."""
        return "gpu" if self.capacity_bytes["gpu"] else "cpu"


@dataclass(frozen=True)
class Speeds:
    link_bytes_per_second: int
    """Of each GPU, in each direction."""
    disk_bytes_per_second: int
    """Of a node's disks, for reads and writes together."""
    gpu_bytes_per_second: int
    ram_bytes_per_second: int
    """What kernels read and write: on each GPU, and on all of a node's cores."""
    tflops: float | None = None
    """What products of matrices sustain, at the job's precision."""
    compute_seconds: float | None = None
    """Of an iteration with nothing offloaded. It replaces what the last three would give."""


def describe_machine(
    gpu_bytes: int | None = None,
    ram_bytes: int | None = None,
    disk_bytes: int | None = None,
    swap_folder: Path | None = None,
) -> Machine:
    given: dict[Tier, int | None] = {"gpu": gpu_bytes, "cpu": ram_bytes, "nvme": disk_bytes}
    capacities: dict[Tier, int] = {
        "gpu": _gpu_bytes() if gpu_bytes is None else gpu_bytes,
        "cpu": min(r.limit_bytes for r in HostSensor().read()) if ram_bytes is None else ram_bytes,
        "nvme": _free_disk_bytes(swap_folder) if disk_bytes is None else disk_bytes,
    }
    return Machine(capacities, tuple(tier for tier, size in given.items() if size is not None), swap_folder)


def _gpu_bytes() -> int:
    """Ranks hold equal shares, so the smallest GPU binds."""
    devices = range(torch.cuda.device_count())
    return min((torch.cuda.get_device_properties(index).total_memory for index in devices), default=0)


def _free_disk_bytes(folder: Path | None) -> int:
    if folder is not None:
        disk.check_swap_folder(folder)
    folder = folder or disk.default_swap_folder()
    return disk.free_bytes(folder) if folder else 0
