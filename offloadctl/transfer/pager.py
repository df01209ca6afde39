"""Lets offloaded tensors visit their device while they are used: fetched ahead, and written behind.

There is no thread here. Transfers run by themselves, and are taken further at each access.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from offloadctl.errors import CapacityError, StorageError
from offloadctl.memory.headroom import Headroom
from offloadctl.policy.placement import Kind
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.recycling import SpareMemory
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.pipeline import ExtentCopy, Transfer
from offloadctl.tiers.tiers import HOST, HOST_SLOTS, Geometry
from offloadctl.transfer.mover import Mover, allocate_resident, copies_back, copies_in
from offloadctl.transfer.timeline import Timeline


def window_bytes(geometry: Geometry, reserve_bytes: int) -> int:
    """How much may be on its way in, and how much on its way out. Such swings must fit the reserve."""
    return max(min(geometry.ring_bytes(HOST), reserve_bytes // 2), geometry.slot_bytes)


def paging_bytes(window_bytes: int, largest_bytes: int) -> int:
    """About what visitors take: one in use, and a window in each direction."""
    return largest_bytes + 2 * window_bytes


class Pager:
    def __init__(self, geometry: Geometry, headroom: Headroom, mover: Mover) -> None:
        self.looks_ahead = True
        self._headroom = headroom
        self._mover = mover
        self._window_bytes = self._largest_swing_bytes = geometry.ring_bytes(HOST)
        self._geometry = geometry
        self._spare = SpareMemory(self._window_bytes)
        self._timeline = Timeline()
        self._visitors: weakref.WeakKeyDictionary[ManagedStorage, None] = weakref.WeakKeyDictionary()
        """The least recently used first."""
        self._arriving: dict[ManagedStorage, Transfer] = {}
        self._leaving: dict[ManagedStorage, Transfer] = {}
        self._last_used: weakref.WeakSet[ManagedStorage] = weakref.WeakSet()

    def fit(self, reserve_bytes: int) -> None:
        """What travels in the background adds to the peak at unforeseen moments, so the reserve must hold it.

        A larger storage is fetched only when it is needed, and has left before the program goes on.
        """
        self._window_bytes = self._spare.most_bytes = window_bytes(self._geometry, reserve_bytes)
        self._largest_swing_bytes = max(reserve_bytes // 2, self._window_bytes)

    def receive(
        self, storages: Sequence[ManagedStorage], make_room: Callable[[Counter[torch.device]], None]
    ) -> None:
        """Make these leased storages resident."""
        for storage in storages:
            if storage.kind != Kind.OPTIMIZER and self.looks_ahead:
                self._timeline.note(storage)
            if storage in self._leaving:
                self._drive(self._leaving, storage, to_the_end=True)
        if all(storage in self._last_used and not storage.evicted for storage in storages):
            return
        ahead = self._coming() if self.looks_ahead else []
        # A loop over the elements of two state tensors would otherwise fetch each whole, every time.
        self._trim(keep={*ahead, *(s for s in self._last_used if s.kind == Kind.OPTIMIZER)})
        self._last_used = weakref.WeakSet(storages)
        if any(storage.device == HOST for storage in storages):
            self._headroom.heap.trim_at_a_new_peak(self._window_bytes)
        if not self._fits(self._unallocated(storages)):
            self.drain()
            make_room(self._unallocated(storages))
        for storage in storages:
            if storage.evicted and storage not in self._arriving:
                self._send_for(storage)
        self.push()
        for storage in storages:
            if storage in self._arriving:
                self._drive(self._arriving, storage, to_the_end=True)
            self._visitors.pop(storage, None)
            self._visitors[storage] = None
        self._prefetch(ahead)

    def _unallocated(self, storages: Sequence[ManagedStorage]) -> Counter[torch.device]:
        needed: Counter[torch.device] = Counter()
        for storage in storages:
            if storage.evicted and storage not in self._arriving:
                needed[storage.device] += storage.nbytes
        return needed

    def _fits(self, needed: Counter[torch.device]) -> bool:
        # Memory that is allocated for an arrival is not resident until its bytes come.
        on_the_way = sum(storage.nbytes for storage in self._arriving if storage.device == HOST)
        return all(
            self._headroom.can_take(d, nbytes + on_the_way * (d == HOST)) for d, nbytes in needed.items()
        )

    def _window_takes(self, storage: ManagedStorage, used_bytes: int) -> bool:
        return used_bytes < self._window_bytes and used_bytes + storage.nbytes <= self._largest_swing_bytes

    def _coming(self) -> list[ManagedStorage]:
        coming: dict[ManagedStorage, None] = {}
        total_bytes = 0
        for storage in self._timeline.ahead():
            if storage.blocks and storage.nbytes <= self._largest_swing_bytes and storage not in coming:
                if not self._window_takes(storage, total_bytes):
                    break
                coming[storage] = None
                total_bytes += storage.nbytes
        return list(coming)

    def _prefetch(self, storages: Sequence[ManagedStorage]) -> None:
        for storage in storages:
            owners = storage.owners()  # keeps it alive
            if owners and (needed := self._unallocated([storage])):
                if not self._fits(needed):
                    break
                try:
                    self._send_for(storage)
                except CapacityError:
                    break  # Nobody has asked for it yet.
        self.push()

    def _send_for(self, storage: ManagedStorage) -> None:
        allocate_resident(storage, self._spare)
        self._arriving[storage] = self._flight(storage, copies_in(storage))

    def _flight(self, storage: ManagedStorage, copies: list[ExtentCopy]) -> Transfer:
        flight = self._mover.flight(copies)
        flight.cargo = storage.storage
        return flight

    def dismiss(self, storage: ManagedStorage, blocks: list[Block]) -> None:
        """Start a new, guarded storage on its way into `blocks`."""
        storage.blocks = blocks
        if storage.device == HOST:
            self._headroom.heap.expect_more_of(storage.nbytes)
        self._timeline.succeed(storage)
        self._send_back(storage)

    def _send_back(self, storage: ManagedStorage) -> None:
        if not storage.start_guarding():
            self._visitors[storage] = None
            return
        self._visitors.pop(storage, None)
        if not storage.blocks or storage.nbytes != storage.storage.nbytes():
            storage.stay()  # It was resized, and the next plan finds it a new place.
        elif not storage.is_dirty:
            self._vacate(storage)
        else:
            while self._leaving and not self._window_takes(storage, sum(s.nbytes for s in self._leaving)):
                self._drive(self._leaving, next(iter(self._leaving)), to_the_end=True)
            self._leaving[storage] = self._flight(storage, copies_back(storage))
            if storage.nbytes > self._largest_swing_bytes:
                self._drive(self._leaving, storage, to_the_end=True)

    def _vacate(self, storage: ManagedStorage) -> None:
        storage.vacate(storage.blocks, self._spare)

    def _trim(self, keep: set[ManagedStorage]) -> None:
        owners = {visitor: visitor.owners() for visitor in list(self._visitors) if visitor not in keep}
        idle = [visitor for visitor, alive in owners.items() if alive and visitor.can_move()]
        idle_bytes = sum(visitor.nbytes for visitor in idle)
        for visitor in idle:
            if idle_bytes > self._geometry.slot_bytes:
                idle_bytes -= visitor.nbytes
                self._send_back(visitor)

    def _drive(
        self, flights: dict[ManagedStorage, Transfer], storage: ManagedStorage, to_the_end: bool = False
    ) -> None:
        flight, memory = flights[storage], storage.storage
        running = sum(each.running for each in (*self._arriving.values(), *self._leaving.values()))
        free_slots = HOST_SLOTS - running + flight.running
        try:
            flight.land(max(free_slots, 2)) if to_the_end else flight.push(free_slots)
        except BaseException:
            self._abandon(flights, storage)
            raise
        if not flight.has_landed:
            return
        del flights[storage]
        storage.refilled(stays=False)
        if flights is self._leaving and not storage.leases and storage.guarded and memory.resizable():
            self._vacate(storage)
        else:
            self._visitors[storage] = None

    def _abandon(self, flights: dict[ManagedStorage, Transfer], storage: ManagedStorage) -> None:
        flight = flights.pop(storage)  # Its cargo may be all that keeps the storage alive.
        flight.cancel()
        if storage.evicted:
            storage.vacate(storage.blocks)
        else:
            storage.stay()  # Its write failed. It stays at home, and the next plan finds it a new place.

    def push(self) -> None:
        for flights in (self._leaving, self._arriving):
            for storage in list(flights):
                try:
                    self._drive(flights, storage)
                except StorageError:
                    # Whoever needs a storage that was only read ahead will meet the error again.
                    if flights is self._leaving or storage.leases:
                        raise

    def is_moving(self, storage: ManagedStorage) -> bool:
        return storage in self._arriving or storage in self._leaving

    @property
    def visitors(self) -> list[ManagedStorage]:
        return list(self._visitors)

    def stuck_bytes(self, device: torch.device) -> int:
        return sum(v.nbytes for v in list(self._visitors) if v.device == device and (v.loan or v.is_held))

    def end_launch_loans(self) -> None:
        """Between modules, no kernel launch is still about to use a bare address."""
        for visitor in list(self._visitors):
            visitor.end_loan(Loan.LAUNCH)

    def drain(self) -> None:
        """Send every visitor back that is not in use, and wait until nothing is in flight."""
        for storage in list(self._arriving):
            self._abandon(self._arriving, storage)
        self._last_used.clear()
        self._headroom.heap.expect_no_more()
        # Twice, because a storage that is not torch's own is vacated only once its flight has let go of it.
        for _ in range(2):
            for visitor in list(self._visitors):
                owners = visitor.owners()
                if visitor.blocks and owners and visitor.can_move():
                    self._send_back(visitor)
                elif not visitor.is_in_use:
                    visitor.stay()
                    del self._visitors[visitor]
            while self._leaving:
                self._drive(self._leaving, next(iter(self._leaving)), to_the_end=True)
        self._spare.clear()
