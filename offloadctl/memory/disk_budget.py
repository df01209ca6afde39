"""Finds the folders that a policy swaps to, and how much they may take."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from offloadctl.memory.node import Node, Peer
from offloadctl.policy.readings import divided
from offloadctl.policy.schema import NvmePolicy
from offloadctl.sensors import disk
from offloadctl.sensors.board import nameless_file_bytes


@dataclass(frozen=True)
class DiskGauge:
    """The disks' readings, reduced to the limit that leaves the least room."""

    room_bytes: int
    """The most that swap files may hold, counting what they hold now."""
    source: str
    reserve_bytes: int
    allowance: dict[Path, int]
    """The most that each folder may hold."""
    ranks: int = 1
    """The number of ranks that share this limit."""


def _free_bytes(folder: Path) -> int:
    """Return the folder's free space, or 0 if its disk does not answer, as a stale NFS mount does not."""
    try:
        return disk.free_bytes(folder)
    except OSError:
        return 0


class DiskBudget:
    def __init__(self, policy: NvmePolicy, node: Node | None = None) -> None:
        """Without `node`, the disks are taken to be this process's alone."""
        self._policy = policy
        self._node = node
        self.folders: tuple[Path, ...] = ()
        if policy.enabled:
            for folder in policy.path:
                disk.check_swap_folder(folder)
            self.folders = policy.path or tuple(filter(None, [disk.default_swap_folder()]))
        self._systems: dict[int, list[Path]] = {}
        self._capacity_bytes = 0
        for folder in self.folders:
            system = disk.file_system(folder)
            if system.device_id not in self._systems:
                self._capacity_bytes += system.total_bytes
            self._systems.setdefault(system.device_id, []).append(folder)

    def want(self, nbytes: int) -> None:
        """Tell the node's other ranks what a plan would put on disk."""
        if self._node:
            self._node.want_disk(self._systems, nbytes if self.folders else 0)

    def read(self, used: dict[Path, int], checkpoint_bytes: int) -> DiskGauge:
        """Return the room, given what each folder holds now. By default a checkpoint's size is kept free."""
        if not self.folders:
            source = "no local disk was found" if self._policy.enabled else "nvme is switched off"
            return DiskGauge(0, source, 0, {})
        gauge = self._read(used, checkpoint_bytes)
        if self._node and self._node.is_shared:
            # Of two ranks that plan at once, one sees on its second look what the other took.
            self._node.grant_disk(gauge.room_bytes)
            gauge = min(gauge, self._read(used, checkpoint_bytes), key=lambda gauge: gauge.room_bytes)
            self._node.grant_disk(gauge.room_bytes)
        return gauge

    def _read(self, used: dict[Path, int], checkpoint_bytes: int) -> DiskGauge:
        peers, sharing, unseen = self._node.disk_users() if self._node else ([], [], 0)
        files = {peer.pid: nameless_file_bytes(peer.pid) for peer in peers}
        own = Counter({device: sum(used.get(f, 0) for f in each) for device, each in self._systems.items()})
        taken = {d: (1 + unseen) * own[d] + sum(files[p.pid][d] for p in sharing) for d in self._systems}
        free = self._free_space(taken, (1 + unseen + len(sharing)) * checkpoint_bytes)

        def part_of(whole: DiskGauge, others: list[Peer]) -> DiskGauge:
            if not (self._node and (others or unseen)):
                return whole
            others_bytes = sum(
                max(p.needs.disk_granted_bytes, sum(files[p.pid][d] for d in set(p.needs.disks)))
                for p in others
            )
            left_bytes, ranks = whole.room_bytes - others_bytes, 1 + unseen + len(others)
            part_bytes = min(self._node.disk_part(whole.room_bytes, others, unseen), left_bytes)
            # Another rank's need must not drive out what is already there.
            room_bytes = max(part_bytes, min(own.total(), whole.room_bytes))
            return replace(whole, room_bytes=room_bytes, source=divided(whole.source, ranks), ranks=ranks)

        gauges = [part_of(free, sharing)]
        if self._policy.limit:
            gauges.append(self._under(self._policy.limit.of(self._capacity_bytes), "nvme.limit", free))
        if self._policy.node_limit:
            limit_bytes = self._policy.node_limit.of(self._capacity_bytes)
            gauges.append(part_of(self._under(limit_bytes, "nvme.node_limit", free), peers))
        return min(gauges, key=lambda gauge: gauge.room_bytes)

    def _under(self, limit_bytes: int, source: str, free: DiskGauge) -> DiskGauge:
        kept_free = self._policy.reserve.of(limit_bytes) if self._policy.reserve else 0
        return DiskGauge(max(limit_bytes - kept_free, 0), source, kept_free, free.allowance)

    def _free_space(self, taken: dict[int, int], checkpoint_bytes: int) -> DiskGauge:
        """Return the room that the file systems leave. `taken` is what swap files hold, by device id."""
        reserve, limits = self._policy.reserve, filter(None, (self._policy.limit, self._policy.node_limit))
        most_kept = [reserve.of(limit.of(self._capacity_bytes)) for limit in limits if reserve]
        room_bytes, reserve_bytes = 0, 0
        allowance: dict[Path, int] = {}
        for device_id, folders in self._systems.items():
            limit_bytes = taken[device_id] + _free_bytes(folders[0])
            kept_free = min([reserve.of(limit_bytes), *most_kept]) if reserve else checkpoint_bytes
            # A checkpoint that fills the reserve must not drive out what is already there.
            system_bytes = max(limit_bytes - kept_free, taken[device_id])
            allowance |= dict.fromkeys(folders, system_bytes // len(folders))
            room_bytes += system_bytes
            reserve_bytes += kept_free
        source = f"the free space of {', '.join(map(str, self.folders))}"
        return DiskGauge(room_bytes, source, reserve_bytes, allowance)
