"""Fetches offloaded tensors while they are used: prefetched in the usual order, and written back after."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence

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
        ahead = self._coming() if self.prefetches else []
        # A loop over the elements of two state tensors would otherwise fetch each whole, every time.
        self._release_idle(keep={*ahead, *(s for s in self._last_used if s.kind == Kind.OPTIMIZER)})
        self._last_used = weakref.WeakSet(storages)
        self._cancel_wrong_guesses(ahead)
        if any(storage.device == HOST for storage in storages):
            self._headroom.trim_holes(self.window_bytes)
            self._headroom.trim_for(self._unallocated(storages)[HOST])
        if not self.has_room_for(storages):
            self.drain()
            make_room(self._unallocated(storages))
        for storage in storages:
            if self._unallocated([storage]):
                self._start_fetching(storage)
        self._scheduler.poll()
        for storage in storages:
            self._scheduler.wait(storage)
            self._fetched.pop(storage, None)
            self._fetched[storage] = None
        self._prefetch(ahead)

    def _unallocated(self, storages: Sequence[ManagedStorage]) -> Bytes:
        needed: Bytes = Counter()
        for storage in storages:
            if storage.evicted and storage not in self._scheduler:
                needed[storage.device] += storage.nbytes
        return needed

    def has_room_for(self, storages: Sequence[ManagedStorage]) -> bool:
        """Whether those that have no memory yet could be fetched without evicting anything."""
        return self.fits(self._unallocated(storages))

    def fits(self, needed: Bytes) -> bool:
        # RAM that is allocated for an arrival is not resident until its bytes come.
        unseen_bytes = sum(s.nbytes for s in self._scheduler.queued(State.ARRIVING) if s.device == HOST)
        return all(self._ledger.has_room(d, n + unseen_bytes * (d == HOST)) for d, n in needed.items())

    def _window_takes(self, storage: ManagedStorage, others: Sequence[ManagedStorage]) -> bool:
        used_bytes = sum(other.nbytes for other in others)
        return used_bytes < self.window_bytes and used_bytes + storage.nbytes <= self._most_window_bytes

    def _coming(self) -> list[ManagedStorage]:
        coming: list[ManagedStorage] = []
        for storage in self._timeline.ahead():
            if storage.blocks and storage.nbytes <= self._most_window_bytes and storage not in coming:
                if not self._window_takes(storage, coming):
                    break
                coming.append(storage)
        return coming

    def _cancel_wrong_guesses(self, ahead: Sequence[ManagedStorage]) -> None:
        """A host that runs ahead of a GPU sees none of them arrive, so they would pile up past the window."""
        kept = list(ahead)
        for storage in reversed(self._scheduler.queued(State.ARRIVING)):
            if storage.device != HOST and not storage.leases and storage not in ahead:
                kept.append(storage) if self._window_takes(storage, kept) else self._scheduler.cancel(storage)

    def _prefetch(self, storages: Sequence[ManagedStorage]) -> None:
        for storage in storages:
            owners = storage.owners()  # keeps it alive
            if owners and (needed := self._unallocated([storage])):
                if not self.fits(needed):
                    break
                try:
                    self._start_fetching(storage)
                except CapacityError:
                    break  # Nobody has asked for it yet.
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
            while others and not self._window_takes(storage, others):
                self._scheduler.wait(others.pop(0))
            storage.begin_leaving()
            self._scheduler.submit(storage, copies_back(storage), self._on_end)
            if storage.nbytes > self._most_window_bytes:
                self._scheduler.wait(storage)

    def _release_idle(self, keep: set[ManagedStorage]) -> None:
        owners = {storage: storage.owners() for storage in self.fetched if storage not in keep}
        idle = [storage for storage, alive in owners.items() if alive and storage.can_move()]
        idle_bytes = sum(storage.nbytes for storage in idle)
        for storage in idle:
            if idle_bytes > self._geometry.slot_bytes:
                idle_bytes -= storage.nbytes
                self.release(storage)

    def release_large(self) -> None:
        """In backward, where the next fetch may come only after the peak."""
        self._release_idle(keep={s for s in self.fetched if s.nbytes <= self._most_window_bytes})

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
