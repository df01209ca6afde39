"""Works out this rank's part of the RAM and the disks that it shares with the node's other ranks."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from offloadctl.policy.division import RamClaim, divide, planned_bytes, utmost_bytes
from offloadctl.policy.readings import Reading, divided
from offloadctl.policy.schema import Amount
from offloadctl.sensors import REFRESH_SECONDS
from offloadctl.sensors.board import Board
from offloadctl.sensors.launcher import Job, current_job

NODE_LIMIT = "cpu.node_limit"


@dataclass
class Needs:
    """What one optimizer posts for the other ranks, or the sum over the optimizers of one process."""

    limits: list[str] = field(default_factory=list)
    """The sources of the limits on RAM that it is under, and may share."""
    held_bytes: int = 0
    floor_bytes: int = 0
    """The peak of the rest of the program, which cannot be offloaded."""
    wanted_bytes: int = 0
    is_settled: bool = False
    """Whether enough iterations have run for `floor_bytes` to be known."""
    disks: list[int] = field(default_factory=list)
    """The device ids of its swap folders."""
    disk_wanted_bytes: int = 0
    disk_granted_bytes: int = 0

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(
            self.limits or other.limits,
            self.held_bytes + other.held_bytes,
            # Each takes what the other holds for part of the floor.
            min(self.floor_bytes, other.floor_bytes),
            self.wanted_bytes + other.wanted_bytes,
            self.is_settled and other.is_settled,
            self.disks + other.disks,
            self.disk_wanted_bytes + other.disk_wanted_bytes,
            self.disk_granted_bytes + other.disk_granted_bytes,
        )

    def ram_claim(self, resident_bytes: int) -> RamClaim:
        floor_bytes = self.floor_bytes or resident_bytes - self.held_bytes  # Before a peak is known.
        return RamClaim(resident_bytes, self.held_bytes, floor_bytes, self.wanted_bytes, self.is_settled)


@dataclass(frozen=True)
class Peer:
    pid: int
    resident_bytes: int
    needs: Needs


class Node:
    """Posts this rank's needs and reads the others'. A rank that has not posted counts as one like this."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._needs = Needs()
        self._job: Job | None = None
        self._board: Board | None = None
        self._peers: list[Peer] = []
        self._own_process: list[Needs] = []
        """The needs of this process's other optimizers."""
        self._resident_bytes = 0
        self._look_due = float("-inf")

    @property
    def is_shared(self) -> bool:
        return self._job is not None

    def look_if_due(self) -> bool:
        """Read the other ranks' needs if they are stale. Returns whether RAM must then be read again too."""
        if self._clock() < self._look_due:
            return False
        self._look()
        return self.is_shared

    def _look(self) -> None:
        with self._lock:
            self._look_due, self._job = self._clock() + REFRESH_SECONDS, current_job()
            self._peers, self._own_process = [], []
            if self._job is None:
                return
            self._board = self._board or Board()
            self._post()
            posted, resident = defaultdict(list), {}
            for notice in self._board.read(self._job.name):
                posted[notice.pid].append(Needs(**notice.contents))
                resident[notice.pid] = notice.resident_bytes
            self._own_process = posted.pop(os.getpid(), [])
            self._peers = [Peer(pid, resident[pid], sum(each[1:], each[0])) for pid, each in posted.items()]

    def _post(self) -> None:
        # Without its limits, a notice would say that this rank shares none of them.
        if self._job and self._board and self._needs.limits:
            self._board.post(self._job.name, vars(self._needs))

    def _unseen_ranks(self, sharing: Sequence[Peer]) -> int:
        """Return the number of ranks that have not posted yet, and are taken to share a limit.

        If any rank is outside the limit, as with a cgroup for each task, they are taken to be outside too.
        """
        if self._job is None or len(sharing) < len(self._peers):
            return 0
        return max(self._job.local_ranks - 1 - len(sharing), 0)

    def note(self, held_bytes: int, coming_bytes: int, is_settled: bool) -> None:
        """Record offloadctl's part of the RAM that `divide_ram` saw, and how far the rest may rise."""
        self._needs.held_bytes, self._needs.is_settled = held_bytes, is_settled
        self._needs.floor_bytes = self._resident_bytes - held_bytes + coming_bytes

    def want_ram(self, nbytes: int) -> bool:
        """Record the RAM that this rank wants. Returns whether that grew, so its part must be read again."""
        with self._lock:
            has_grown, self._needs.wanted_bytes = nbytes > self._needs.wanted_bytes, nbytes
            if has_grown and self._job:
                # Posting comes before reading, so of two ranks that plan at once, one sees the other.
                self._look_due = float("-inf")
            return has_grown and self.is_shared

    def divide_ram(self, readings: Sequence[Reading], reserve: Amount) -> list[tuple[Reading, int]]:
        """Return this rank's part of each limit on the node's RAM, and of that limit's reserve."""
        with self._lock:
            self._resident_bytes = readings[0].used_bytes
            if self._needs.limits != (limits := [reading.source for reading in readings]):
                self._needs.limits = limits
                self._post()
            return [self._part_of(reading, reserve) for reading in readings]

    def _part_of(self, reading: Reading, reserve: Amount) -> tuple[Reading, int]:
        is_budget = reading.source == NODE_LIMIT
        sharing = [peer for peer in self._peers if is_budget or reading.source in peer.needs.limits]
        unseen = self._unseen_ranks(sharing)
        if not (sharing or unseen):
            return reading, reserve.of(max(reading.limit_bytes, 0))
        own = sum(self._own_process, self._needs).ram_claim(reading.used_bytes)
        claims = [own, *(peer.needs.ram_claim(peer.resident_bytes) for peer in sharing)]
        ranks, others_bytes = len(claims) + unseen, sum(peer.resident_bytes for peer in sharing)
        # A budget is for all ranks, while the kernel's figures leave out what the others have taken.
        seen_bytes = reading.limit_bytes + (0 if is_budget else others_bytes)
        pool_bytes = seen_bytes + (0 if is_budget else unseen * own.resident_bytes)
        reserve_bytes = reserve.of(max(seen_bytes, 0)) // ranks
        part_bytes = (
            planned_bytes(pool_bytes - ranks * reserve_bytes, claims + unseen * [own]) + reserve_bytes
        )
        # What another rank has yet to give back cannot be taken. Under a budget, that is no reason to fail.
        untaken_bytes, most_bytes = seen_bytes - others_bytes, utmost_bytes(seen_bytes, claims)
        limit_bytes = max(min(part_bytes, untaken_bytes), 0)
        beyond_bytes = (most_bytes if is_budget else min(most_bytes, untaken_bytes)) - limit_bytes
        return reading._replace(
            source=divided(reading.source, ranks),
            ranks=ranks,
            limit_bytes=limit_bytes,
            reclaimable_bytes=beyond_bytes + reading.reclaimable_bytes // ranks,
        ), reserve_bytes

    def want_disk(self, device_ids: Collection[int], nbytes: int) -> None:
        with self._lock:
            self._needs.disks, self._needs.disk_wanted_bytes = list(device_ids), nbytes
            self.grant_disk(self._needs.disk_granted_bytes)

    def grant_disk(self, room_bytes: int) -> None:
        """Tell the others what this rank is about to write, which free space does not show yet."""
        with self._lock:
            self._needs.disk_granted_bytes = min(self._needs.disk_wanted_bytes, room_bytes)
            self._post()

    def disk_users(self) -> tuple[list[Peer], list[Peer], int]:
        """Return all other ranks, those that use this rank's disks, and the number that have not posted."""
        with self._lock:
            self._look()
            self._look_due = float("-inf")
            sharing = [peer for peer in self._peers if set(peer.needs.disks) & set(self._needs.disks)]
            return self._peers, sharing, self._unseen_ranks(self._peers)

    def disk_part(self, pool_bytes: int, sharing: Sequence[Peer], unseen: int) -> int:
        """Return this rank's part of the disk space that it shares with these ranks."""
        wanted = (1 + unseen) * [self._needs.disk_wanted_bytes]
        return divide(pool_bytes, wanted + [peer.needs.disk_wanted_bytes for peer in sharing])[0]

    def close(self) -> None:
        with self._lock:
            if self._board:
                self._board.close()
