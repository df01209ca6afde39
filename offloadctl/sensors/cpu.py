"""How many threads this process can keep busy without taking another rank's cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from offloadctl.sensors.cgroup import find_groups
from offloadctl.sensors.launcher import current_job
from offloadctl.sensors.procfs import PROCFS, read_file, read_mounts


def usable_cores(procfs: Path = PROCFS) -> int:
    """Ignores OMP_NUM_THREADS, which launchers set to 1 however many cores there are."""
    own = os.sched_getaffinity(0)
    shared = set(own)
    # A rank that was bound to some of its launcher's cores has its share already.
    with suppress(OSError):
        shared |= os.sched_getaffinity(os.getppid())
    ranks = job.local_ranks if (job := current_job()) else 1
    share = min([len(shared), *_quotas(procfs)]) / ranks
    return min(len(own), math.ceil(share))


def _quotas(procfs: Path) -> Iterator[float]:
    """In cores, for each group that has one."""
    membership = os.fsdecode(read_file(procfs / "self/cgroup"))
    is_v1, groups = find_groups("cpu", membership, read_mounts(procfs))
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
    for group in groups:
        fields = [field for name in names for field in read_file(group / name).split()]
        # No quota is "max" or -1.
        if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
            yield int(fields[0]) / int(fields[1])
