"""The memory limits of this process's control group and its ancestors, under v1, v2 or both."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from offloadctl.sensors.procfs import PROCFS, Mount, read_file, read_mounts, read_number

# v1 spells "no limit" as 2**63 less one page, and pages differ in size.
_UNLIMITED_BYTES = 2**62


@dataclass(frozen=True, slots=True)
class CgroupLimit:
    """One group's limit, which every process in and below the group shares."""

    source: str
    capacity_bytes: int
    free_bytes: int
    """Negative when the group is over its limit, which `memory.high` allows."""
    reclaimable_bytes: int


@dataclass(frozen=True, slots=True)
class _Version:
    """What one version of cgroups calls things."""

    limit_files: tuple[str, ...]
    usage_file: str
    inactive_key: bytes
    active_key: bytes
    unwritten_keys: tuple[bytes, ...]


_V1 = _Version(
    limit_files=("memory.limit_in_bytes",),
    usage_file="memory.usage_in_bytes",
    inactive_key=b"total_inactive_file",
    active_key=b"total_active_file",
    unwritten_keys=(b"total_dirty", b"total_writeback"),
)
_V2 = _Version(
    limit_files=("memory.max", "memory.high"),
    usage_file="memory.current",
    inactive_key=b"inactive_file",
    active_key=b"active_file",
    unwritten_keys=(b"file_dirty", b"file_writeback"),
)


class CgroupSensor:
    """Follows this process's group, which a job scheduler may change while it runs."""

    def __init__(self, procfs: Path = PROCFS) -> None:
        self._procfs = procfs
        self._membership = b""
        self._version = _V2
        self._groups: list[Path] = []

    def read(self) -> list[CgroupLimit]:
        """Every limit in force, from the innermost group outwards."""
        membership = read_file(self._procfs / "self/cgroup")
        # The mount table of a cluster node can run to thousands of lines, so it is not read each time.
        if membership and membership != self._membership and (mounts := read_mounts(self._procfs)):
            self._version, self._groups = _locate(os.fsdecode(membership), mounts)
            self._membership = membership
        return list(self._limits())

    def _limits(self) -> Iterator[CgroupLimit]:
        for group in self._groups:
            settings = [(read_number(f"{group}/{name}"), name) for name in self._version.limit_files]
            if self._version is _V1 and group is self._groups[-1]:
                # Only v1 tells of a limit on an ancestor that the container cannot see.
                inherited_bytes = _read_statistics(group).get(b"hierarchical_memory_limit")
                settings.append((inherited_bytes, "memory.stat: hierarchical_memory_limit"))
            in_force = [
                (size, name) for size, name in settings if size is not None and size < _UNLIMITED_BYTES
            ]
            if in_force:
                capacity_bytes, name = min(in_force, key=lambda setting: setting[0])
                if limit := _measure(group, self._version, name, capacity_bytes):
                    yield limit


def _measure(group: Path, version: _Version, name: str, capacity_bytes: int) -> CgroupLimit | None:
    usage_bytes = read_number(f"{group}/{version.usage_file}")
    if usage_bytes is None:
        return None
    statistics = _read_statistics(group)
    # These two lists leave out shmem and locked pages, which `file` and `cache` count but nothing can drop.
    inactive_bytes = statistics.get(version.inactive_key, 0)
    active_bytes = statistics.get(version.active_key, 0)
    unwritten_bytes = sum(statistics.get(key, 0) for key in version.unwritten_keys)
    clean_bytes = max(0, inactive_bytes + active_bytes - unwritten_bytes)
    # The kernel does not say which list the dirty pages are on, so assume the worst.
    clean_inactive_bytes = max(0, inactive_bytes - unwritten_bytes)
    return CgroupLimit(
        source=f"cgroup {group}/{name}",
        capacity_bytes=capacity_bytes,
        # The statistics lag behind the usage, and can exceed it just after cache was dropped.
        free_bytes=capacity_bytes - max(0, usage_bytes - clean_inactive_bytes),
        reclaimable_bytes=clean_bytes - clean_inactive_bytes + statistics.get(b"slab_reclaimable", 0),
    )


def _read_statistics(group: Path) -> dict[bytes, int]:
    lines = (line.partition(b" ") for line in read_file(f"{group}/memory.stat").splitlines())
    return {key: int(value) for key, _, value in lines if value.isdigit()}


def _locate(membership: str, mounts: list[Mount]) -> tuple[_Version, list[Path]]:
    is_v1, groups = find_groups("memory", membership, mounts)
    return (_V1, _accounting_groups(groups)) if is_v1 else (_V2, groups)


def find_groups(controller: str, membership: str, mounts: list[Mount]) -> tuple[bool, list[Path]]:
    """Whether v1 has the controller, and the folders of the group and its ancestors, innermost first."""
    entries = [line.split(":", 2) for line in membership.split("\n") if line.count(":") >= 2]
    paths = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    # A controller belongs to one hierarchy, so on a hybrid system v1 has it if it lists it.
    if controller in paths:
        v1_mounts = [mount for mount in mounts if mount.type == "cgroup" and controller in mount.options]
        return True, _longest_lineage(paths[controller], v1_mounts)
    if "" in paths:
        return False, _longest_lineage(paths[""], [mount for mount in mounts if mount.type == "cgroup2"])
    return False, []


def _longest_lineage(group: Path, mounts: list[Mount]) -> list[Path]:
    return max((_lineage(group, mount) for mount in mounts), key=len, default=[])


def _lineage(group: Path, mount: Mount) -> list[Path]:
    if not group.is_relative_to(mount.root):
        # A mount made outside the namespace has a root such as `/../..`: an ancestor, by an unknown path.
        return [mount.mount_point] if set(mount.root.parts[1:]) == {".."} else []
    relative = group.relative_to(mount.root)
    if ".." in relative.parts:
        return []  # The process has left its namespace, so the mounted limits are no longer its own.
    return [mount.mount_point / path for path in (relative, *relative.parents)]


def _accounting_groups(lineage: list[Path]) -> list[Path]:
    """Before Linux 5.11, a v1 parent could opt out of counting and limiting its children."""
    for depth, group in enumerate(lineage[1:], start=1):
        if read_number(group / "memory.use_hierarchy") == 0:
            return lineage[:depth]
    return lineage
