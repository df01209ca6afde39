"""Every limit on this process's use of RAM: the machine's, its cgroup's and its rlimits."""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from offloadctl.policy.readings import Reading
from offloadctl.sensors import REFRESH_SECONDS
from offloadctl.sensors.cgroup import CgroupSensor
from offloadctl.sensors.numa import NODES, GpuNodes
from offloadctl.sensors.process import (
    ProcessMemory,
    missed_data_bytes,
    missed_mapped_bytes,
    missed_resident_bytes,
    read_process_memory,
)
from offloadctl.sensors.procfs import PROCFS, field_bytes, read_file


class _SharedLimit(NamedTuple):
    source: str
    limit_bytes: int
    """Resident plus free bytes. The process's own growth leaves that sum alone, so it can be cached."""
    reclaimable_bytes: int


class HostSensor:
    """Cheap enough to read from module hooks. Callers serialise their calls."""

    def __init__(
        self, procfs: Path = PROCFS, clock: Callable[[], float] = time.monotonic, nodes: Path = NODES
    ) -> None:
        self._procfs = procfs
        self._process_folder = str(procfs / "self")
        self._clock = clock
        self._cgroups = CgroupSensor(procfs)
        self._gpu_nodes = GpuNodes(procfs, nodes)
        self._shared_limits: list[_SharedLimit] = []
        self._refresh_due = float("-inf")
        self._previous: ProcessMemory | None = None

    def read(self) -> list[Reading]:
        """System memory first, then those that are set of: each cgroup, RLIMIT_DATA, RLIMIT_AS."""
        now = read_process_memory(self._process_folder)
        if self._clock() >= self._refresh_due:
            now = self._refresh(now)
        before, self._previous = self._previous or now, now
        missed_bytes = missed_resident_bytes(before, now)
        readings = [
            Reading(source, limit_bytes, now.resident_bytes, reclaimable_bytes, missed_bytes)
            for source, limit_bytes, reclaimable_bytes in self._shared_limits
        ]
        if (limit_bytes := _soft_limit(resource.RLIMIT_DATA)) is not None:
            missed_bytes = missed_data_bytes(before, now, limit_bytes)
            readings.append(_address_space("RLIMIT_DATA", limit_bytes, now.data_bytes, missed_bytes))
        if (limit_bytes := _soft_limit(resource.RLIMIT_AS)) is not None:
            missed_bytes = missed_mapped_bytes(before, now)
            readings.append(_address_space("RLIMIT_AS", limit_bytes, now.mapped_bytes, missed_bytes))
        return readings

    def expire(self) -> None:
        """Have the next reading take the machine's and the cgroups' figures anew."""
        self._refresh_due = float("-inf")

    def capacity_bytes(self) -> int:
        """The RAM that the process could have if it were alone in its machine and its cgroups."""
        capacities = [limit.capacity_bytes for limit in self._cgroups.read()]
        return min([psutil.virtual_memory().total - self._gpu_nodes.total_bytes(), *capacities])

    def _refresh(self, before: ProcessMemory) -> ProcessMemory:
        available_bytes = max(psutil.virtual_memory().available - self._gpu_nodes.available_bytes(), 0)
        # psutil.swap_memory() also parses vmstat, which is slow, and warns where there is none.
        swap_bytes = field_bytes(read_file(self._procfs / "meminfo"), b"SwapFree:") or 0
        cgroups = sorted(self._cgroups.read(), key=lambda limit: limit.free_bytes)
        # Another thread may have freed memory meanwhile, which must not count as both resident and free.
        now = read_process_memory(self._process_folder)
        own_bytes = min(before.resident_bytes, now.resident_bytes)
        self._shared_limits = [_SharedLimit("system memory", own_bytes + available_bytes, swap_bytes)]
        for cgroup in cgroups:
            limit_bytes = max(0, own_bytes + cgroup.free_bytes)
            self._shared_limits.append(_SharedLimit(cgroup.source, limit_bytes, cgroup.reclaimable_bytes))
        self._refresh_due = self._clock() + REFRESH_SECONDS
        return now


def _soft_limit(kind: int) -> int | None:
    limit_bytes, _ = resource.getrlimit(kind)
    # Python reports RLIM_INFINITY, and any limit too large to be met, as a negative number.
    return limit_bytes if 0 <= limit_bytes != resource.RLIM_INFINITY else None


def _address_space(source: str, limit_bytes: int, used_bytes: int, missed_bytes: int) -> Reading:
    return Reading(source, limit_bytes, used_bytes, missed_peak_bytes=missed_bytes, counts_address_space=True)
