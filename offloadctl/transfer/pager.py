"""Fetches offloaded tensors while they are used: prefetched in the usual order, and written back after."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import torch

from offloadctl.errors import CapacityError
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import Bytes, Ledger
from offloadctl.policy.placement import Kind
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.eviction import start_guarding, vacate
from offloadctl.tensors.recycling import SpareMemory
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.tiers import HOST, Geometry
from offloadctl.transfer.mover import allocate_resident, copies_back, copies_in
from offloadctl.transfer.scheduler import Scheduler
from offloadctl.transfer.timeline import Timeline

# Refilling the window takes as long for one small tensor as for several, so it waits until this much is used.
_REFILL_SHARE = 1 / 6
# The timeline looks only so many tensors ahead, however small they are.
_LEAST_SHARE = _REFILL_SHARE / 8


def _bytes_of(storages: Iterable[ManagedStorage]) -> int:
    return sum([storage.nbytes for storage in storages])


def window_bytes(geometry: Geometry, reserve_bytes: int) -> int:
    """How much may be on its way in, and how much on its way out."""
    return max(min(geometry.ring_bytes(HOST), reserve_bytes // 2), geometry.slot_bytes)


class Pager:
    def __init__(self, geometry: Geometry, ledger: Ledger, headroom: Headroom, scheduler: Scheduler) -> None:
        self.prefetches = True
        self._geometry = geometry
        self._ledger = ledger
        self._headroom = headroom
        self._scheduler = scheduler
        self.window_bytes = self._most_window_bytes = geometry.ring_bytes(HOST)
        self._spare = SpareMemory(self.window_bytes)
        self._timeline = Timeline()
        self._fetched: weakref.WeakKeyDictionary[ManagedStorage, None] = weakref.WeakKeyDictionary()
        """The least recently used first."""
        self._last_used: weakref.WeakSet[ManagedStorage] = weakref.WeakSet()
        self._used_share = 0.0
        """How much of the window has been used since it was last filled."""

    @property
    def fetched(self) -> list[ManagedStorage]:
        return list(self._fetched)

    def fit_window(self, reserve_bytes: int) -> None:
        """What travels in the background adds to the peak at unforeseen moments, so the reserve must hold it.

        A larger storage is fetched only when it is needed, and has left before the program goes on.
        """
        self.window_bytes = self._spare.most_bytes = window_bytes(self._geometry, reserve_bytes)
        self._most_window_bytes = max(reserve_bytes // 2, self.window_bytes)

    def fetch(self, storages: Sequence[ManagedStorage], make_room: Callable[[Bytes], None]) -> None:
        """Bring these leased storages onto their devices, and prefetch those that usually follow."""
        for storage in storages:
            if storage.kind != Kind.OPTIMIZER and self.prefetches:
                self._timeline.note(storage)
            if storage.state is State.LEAVING:
                self._scheduler.wait(storage)
        if all(storage in self._last_used and not storage.evicted for storage in storages):
            return
        last_used, self._last_used = self._last_used, weakref.WeakSet(storages)
        share = sum([max(storage.nbytes / self.window_bytes, _LEAST_SHARE) for storage in storages])
        self._used_share += share
        if self.prefetches and self._used_share < _REFILL_SHARE and not self._unallocated(storages):
            self._wait_for(storages)
            return
        self._used_share = share  # They stay for now, and a large one must not outlast the next fetch.
        ahead = self._coming() if self.prefetches else []
        # A loop over the elements of two state tensors would otherwise fetch each whole, every time.
        kept = {*ahead, *(s for s in last_used if s.kind == Kind.OPTIMIZER)}
        self._release_idle([storage for storage in self.fetched if storage not in kept])
        self._cancel_wrong_guesses(ahead)
        if any(storage.device == HOST for storage in storages):
            self._headroom.trim_holes(self.window_bytes)
            self._headroom.trim_for(self._unallocated(storages)[HOST])
        if not self.has_room_for(storages):
            self.drain()
            make_room(self._unallocated(storages))
        for storage in filter(self._is_unallocated, storages):
            self._start_fetching(storage)
        self._wait_for(storages)
        self._prefetch(ahead)

    def _wait_for(self, storages: Sequence[ManagedStorage]) -> None:
        self._scheduler.poll()
        for storage in storages:
            self._scheduler.wait(storage)
            self._fetched.pop(storage, None)
            self._fetched[storage] = None

    def _is_unallocated(self, storage: ManagedStorage) -> bool:
        return storage.evicted and storage not in self._scheduler

    def _unallocated(self, storages: Sequence[ManagedStorage]) -> Bytes:
        needed: Bytes = Counter()
        for storage in filter(self._is_unallocated, storages):
            needed[storage.device] += storage.nbytes
        return needed

    def has_room_for(self, storages: Sequence[ManagedStorage]) -> bool:
        """Whether those that have no memory yet could be fetched without evicting anything."""
        return self.fits(self._unallocated(storages))

    def fits(self, needed: Bytes) -> bool:
        return all(nbytes <= self._room_bytes(device) for device, nbytes in needed.items())

    def _room_bytes(self, device: torch.device) -> int:
        # RAM that is allocated for an arrival is not resident until its bytes come.
        unseen = [s for s in self._scheduler.queued(State.ARRIVING) if s.device == HOST == device]
        return self._ledger.room_bytes(device) - _bytes_of(unseen)

    def _window_takes(self, storage: ManagedStorage, used_bytes: int) -> bool:
        return used_bytes < self.window_bytes and used_bytes + storage.nbytes <= self._most_window_bytes

    def _coming(self) -> list[ManagedStorage]:
        coming: list[ManagedStorage] = []
        used_bytes = 0
        for storage in self._timeline.ahead():
            if storage.blocks and storage.nbytes <= self._most_window_bytes and storage not in coming:
                if not self._window_takes(storage, used_bytes):
                    break
                coming.append(storage)
                used_bytes += storage.nbytes
        return coming

    def _cancel_wrong_guesses(self, ahead: Sequence[ManagedStorage]) -> None:
        """A host that runs ahead of a GPU sees none of them arrive, so they would pile up past the window."""
        kept_bytes = _bytes_of(ahead)
        for storage in reversed(self._scheduler.queued(State.ARRIVING)):
            if storage.device != HOST and not storage.leases and storage not in ahead:
                if self._window_takes(storage, kept_bytes):
                    kept_bytes += storage.nbytes
                else:
                    self._scheduler.cancel(storage)

    def _prefetch(self, storages: Sequence[ManagedStorage]) -> None:
        owners = {s: s.owners() for s in filter(self._is_unallocated, storages)}  # keeps them alive
        room = {device: self._room_bytes(device) for device in {storage.device for storage in owners}}
        with suppress(CapacityError):  # Nobody has asked for them yet.
            for storage in filter(owners.get, owners):
                room[storage.device] -= storage.nbytes
                if room[storage.device] < 0:
                    break
                self._start_fetching(storage)
        self._scheduler.poll()

    def _start_fetching(self, storage: ManagedStorage) -> None:
        allocate_resident(storage, self._ledger, self._spare)
        self._scheduler.submit(storage, copies_in(storage), self._on_end)

    def stage(self, storage: ManagedStorage) -> None:
        """Start fetching offloaded state for a step. It stays through a pass, and is no part of its peak."""
        allocate_resident(storage, self._ledger, stays=True)
        self._ledger.record(storage, is_staged=True)
        self._scheduler.submit(storage, copies_in(storage), self._on_end)

    def offload(self, storage: ManagedStorage, blocks: list[Block]) -> None:
        """Start writing a new, guarded storage into `blocks`."""
        storage.enter(State.FETCHED, blocks)
        self._timeline.succeed(storage)
        self.release(storage)

    def release(self, storage: ManagedStorage) -> None:
        """Free a fetched storage's memory, after writing it back if it has changed."""
        if not start_guarding(storage):
            self._fetched[storage] = None
            return
        self._fetched.pop(storage, None)
        if not storage.blocks or storage.nbytes != storage.storage.nbytes():
            storage.stay()  # It was resized, and the next plan finds it a new place.
        elif not storage.is_dirty:
            vacate(storage, storage.blocks, self._spare)
        else:
            others = self._scheduler.queued(State.LEAVING)
            while others and not self._window_takes(storage, _bytes_of(others)):
                self._scheduler.wait(others.pop(0))
            storage.begin_leaving()
            self._scheduler.submit(storage, copies_back(storage), self._on_end)
            if storage.nbytes > self._most_window_bytes:
                self._scheduler.wait(storage)

    def _release_idle(self, storages: Sequence[ManagedStorage]) -> None:
        """Of these fetched ones, the first that are not in use, until a slot's worth is left."""
        owners = {storage: storage.owners() for storage in storages}
        idle = [storage for storage, alive in owners.items() if alive and storage.can_move()]
        idle_bytes = _bytes_of(idle)
        for storage in idle:
            if idle_bytes > self._geometry.slot_bytes:
                idle_bytes -= storage.nbytes
                self.release(storage)

    def release_large(self) -> None:
        """In backward, where the next fetch may come only after the peak."""
        self._release_idle([s for s in self.fetched if s.nbytes > self._most_window_bytes])

    def _on_end(self, storage: ManagedStorage, has_succeeded: bool) -> None:
        was_leaving = not storage.evicted
        if not has_succeeded:
            # One whose write failed stays resident, and the next plan finds it a new place.
            storage.stay() if was_leaving else vacate(storage, storage.blocks)
            return
        storage.mark_clean(stays=False)
        if was_leaving and not storage.leases and storage.guarded and storage.storage.resizable():
            vacate(storage, storage.blocks, self._spare)
        else:
            self._fetched[storage] = None

    def end_launch_loans(self) -> None:
        """Between modules, no kernel launch is still about to use a bare address."""
        for storage in self.fetched:
            if storage.loan:
                storage.end_loan(Loan.LAUNCH)

    def drain(self) -> None:
        """Release every fetched storage that is not in use, and wait until nothing is in flight."""
        for storage in self._scheduler.queued(State.ARRIVING):
            self._scheduler.cancel(storage)
        self._last_used.clear()
        # Twice, because a storage that is not torch's own is vacated only once its transfer has let go.
        for _ in range(2):
            for storage in self.fetched:
                owners = storage.owners()
                if storage.blocks and owners and storage.can_move():
                    self.release(storage)
                elif not storage.is_in_use:
                    storage.stay()
                    del self._fetched[storage]
            for storage in self._scheduler.queued(State.LEAVING):
                self._scheduler.wait(storage)
        self._spare.clear()
