"""Keeps evicted bytes, and serves them to whoever touches a guarded tensor.

Tensors keep their store alive, so the store must not refer to the optimizer or model that holds them.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from offloadctl.errors import CapacityError, IncompleteStepError, OffloadError, StorageError
from offloadctl.memory.forecast import Forecast
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import Bytes, Ledger
from offloadctl.policy.placement import Kind, Split
from offloadctl.tensors import cuda_graphs
from offloadctl.tensors.aliases import memory_order, unobserved
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.collectives import release_ended
from offloadctl.tensors.eviction import empty_offloaded, manage, start_guarding
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.recast import Recast
from offloadctl.tensors.registry import managed_storages, resident
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.disk_io import DataLost
from offloadctl.tiers.gpu_pool import lasting
from offloadctl.tiers.jobs import ExtentCopy
from offloadctl.tiers.tiers import HOST, Geometry, Tiers
from offloadctl.transfer import forks  # noqa: F401
from offloadctl.transfer.contents import Contents, Visit, filling_from, pouring_into
from offloadctl.transfer.mover import Mover, allocate_resident, at_home, split_of
from offloadctl.transfer.pager import Pager
from offloadctl.transfer.scheduler import Scheduler
from offloadctl.transfer.snapshots import Snapshots
from offloadctl.transfer.status import Status
from offloadctl.transfer.unfinished import UnfinishedStep
from offloadctl.units import format_bytes


class Owner(Protocol):
    """The controller, as the store knows it."""

    def reserve(self, needed: Bytes) -> bool: ...


class Store:
    """Implements `BackingStore`, and holds the parts that moving bytes takes."""

    def __init__(self, geometry: Geometry, headroom: Headroom) -> None:
        self.status = Status()
        self.headroom = headroom
        self.ledger = ledger = Ledger(headroom)
        self.forecast = Forecast(headroom, ledger, geometry.extent_bytes)
        self.tiers = Tiers(geometry, ledger.reserve)
        self.scheduler = Scheduler(self.tiers, headroom, ledger)
        self.mover = Mover(self.tiers, ledger, self.scheduler)
        self.pager = Pager(geometry, ledger, headroom, self.scheduler)
        self.snapshots = Snapshots(self.tiers, headroom, self.forecast, self.scheduler)
        self.unfinished = UnfinishedStep(self, self.tiers)
        self.lock = threading.RLock()
        self.storages: weakref.WeakSet[ManagedStorage] = weakref.WeakSet()
        """Those that the controller places."""
        self.controller: Callable[[], Owner | None] = lambda: None
        """A weak reference."""
        self.error_log: Callable[[], Callable[[OffloadError], None] | None] = lambda: None
        """A weak reference."""
        self._lost: weakref.WeakKeyDictionary[ManagedStorage, str] = weakref.WeakKeyDictionary()
        self._has_lost_data = False

    @property
    def has_controller(self) -> bool:
        return self.controller() is not None

    @property
    def is_in_own_work(self) -> bool:
        """Such as a step. The monitor's is waited for, or the program would pass for a part of it."""
        with self.between_steps():
            return self.forecast.is_paused

    @property
    def is_busy(self) -> bool:
        """The same, but an undivided step and its closure are the program's."""
        return self.is_in_own_work and not self.status.is_in_undivided_step

    def record(self, storage: ManagedStorage) -> None:
        self.ledger.record(storage)

    def adopt(self, storage: ManagedStorage) -> None:
        """Become the store of a resident storage."""
        storage.store = self
        self.record(storage)

    def take_over(self, storage: ManagedStorage) -> None:
        """Become the store of another store's storage, which stays in its tiers if this store has them."""
        split = split_of(storage)
        storage.store.release(storage)
        self.adopt(storage)
        try:
            self.mover.demote({storage: split})
        except (CapacityError, DiskRefused):
            if not self.ledger.has_room(storage.device, 0):
                raise

    def empty(self, like: Tensor, device: torch.device, split: Split, kind: Kind = Kind.OPTIMIZER) -> Tensor:
        """An unfilled tensor, laid out as `like`, in the place that a plan gave it."""
        if split != at_home(device, like.nbytes):
            blocks = list(self.mover.new_blocks(device, split, like.itemsize, kind))
            return empty_offloaded(like, device, blocks, self)
        tensor = lasting(device, lambda: torch.empty_like(like, device=device))
        manage(tensor, self).has_our_memory = True
        return tensor

    def make_room(self, needed: Bytes) -> None:
        # A step has set room aside for what it fetches, and its plan must hold until it ends.
        if (controller := self.controller()) and not self.is_busy:
            controller.reserve(needed)
        for device, nbytes in (+needed).items():
            staging_bytes = 0
            if device == HOST:  # The bytes come through the ring, which is made again if it was dropped.
                nbytes += min(self.tiers.geometry.ring_bytes(HOST), nbytes)
                staging_bytes = self.tiers.staging_bytes(HOST)
            if self.headroom.read(device).hard_bytes + staging_bytes < nbytes:
                self.tiers.drop_ring(device)
                fetched = [storage for storage in self.pager.fetched if storage.device == device]
                remedy = "To fit: allow more memory; or keep fewer tensors, and copies of them, at once."
                if held := sum(storage.nbytes for storage in fetched if storage.loan or storage.is_held):
                    remedy = f"Addresses or arrays hold {format_bytes(held)} in place. {remedy}"
                self.ledger.require_room(device, nbytes, "using this offloaded tensor", remedy)

    @contextmanager
    def logging_errors(self) -> Iterator[None]:
        """Around a call from the user's code."""
        try:
            yield
        except (CapacityError, IncompleteStepError) as error:
            if (log := self.error_log()) and not self.is_in_own_work:
                log(error)
            raise

    def end_loans(self) -> None:
        """At a step, no bare address that was handed out earlier is still in use."""
        offloaded = State.OFFLOADED
        with_memory = [storage for storage in self.storages if storage.state is not offloaded]
        for storage in (*with_memory, *self.pager.fetched):
            if storage.loan:
                storage.end_loan(Loan.STEP)
        self.drain()
        # An interrupt can leave a fetched storage that the pager does not know, or a stale seal.
        for storage in with_memory:
            if storage.guarded and not storage.evicted:
                storage.update_seal() if storage.is_in_use else storage.stay()

    def adopt_copy(self, copy: Tensor, weight: Tensor, storage: ManagedStorage) -> None:
        is_paged_weight = storage.blocks and storage.kind == Kind.PARAMETER
        shows_every_write = storage.guarded and not storage.is_held
        if is_paged_weight and shows_every_write and copy.device == weight.device and is_manageable(copy):
            with self.lock:
                Recast(copy, weight, storage)

    def take_copy(self, copy: ManagedStorage, original: ManagedStorage) -> None:
        """It goes as far down as its original, and further if there is no room. No plan places it."""
        with self.paging():
            self.adopt(copy)
            homes = [] if original.blocks else [copy.device]
            homes += [] if split_of(original).nvme or copy.device == HOST else [HOST]
            # Nothing evicts it again, so it leaves room for the largest weight and the copy of that.
            needed_bytes = copy.nbytes + 2 * self.forecast.largest_paged[copy.device]
            home = next((d for d in homes if self.headroom.read(d).spare_bytes >= needed_bytes), None)
            split = Split(0, 0, copy.nbytes) if home is None else at_home(home, copy.nbytes)
            # Whoever next lacks the room that it keeps will say so.
            with suppress(CapacityError, DiskRefused):
                self.mover.demote({copy: split})
            self.headroom.heap.trim_holes(self.batch_bytes)

    def take_for_saver(self, copy: Tensor, original: ManagedStorage) -> None:
        if not self.status.is_forked:
            with self.paging():
                if start_guarding(storage := manage(copy, self, Kind.PARAMETER)):
                    self.take_copy(storage, original)

    def prepare_writes(self, storages: Iterable[ManagedStorage]) -> None:
        """Before transfers that change the storages are laid out. See `ManagedStorage.will_change`."""
        for storage in storages:
            if storage.copies:
                storage.will_change()
                self.drain()

    def place_host_copy(self, copy: Tensor, storage: ManagedStorage) -> Tensor:
        """Lightning ends a fit by moving all state to the CPU. What RAM has no room for stays on disk."""
        is_spilled = storage.kind == Kind.OPTIMIZER and any(block.tier == "nvme" for block in storage.blocks)
        if not (is_spilled and is_manageable(copy)) or copy.requires_grad or self.is_in_own_work:
            return copy
        if self.status.is_closed or self.headroom.read(HOST).spare_bytes >= 0:
            return copy
        with self.paging():
            on_disk = self.empty(copy, HOST, Split(0, 0, copy.nbytes))
            self.mover.fill({manage(on_disk, self): memory_order(copy).view(torch.uint8)})
            return on_disk

    @property
    def batch_bytes(self) -> int:
        return self.tiers.geometry.slot_bytes

    @contextmanager
    def paging(self) -> Iterator[None]:
        """The context of the pager's work, which goes on beside the program's."""
        with self.lock, unobserved(), self._noting_losses():
            self.tiers.overlap.land_writes()
            release_ended()
            yield

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """The context of a step, a replan or a checkpoint. It starts with the queue empty."""
        with self.lock, self.forecast.paused(), self._noting_losses():
            prefetched, self.pager.prefetches = self.pager.prefetches, False
            try:
                self.drain()
                yield
            finally:
                self.pager.prefetches = prefetched
                self.tiers.disk.collect()

    @contextmanager
    def _noting_losses(self) -> Iterator[None]:
        try:
            yield
        except DataLost as error:
            self.status.damage = self.status.damage or str(error)
            self._has_lost_data = True
            raise

    def between_steps(self) -> AbstractContextManager[object]:
        """Has another thread wait for a step to end. A forked child's copy of the lock may never be freed."""
        return nullcontext() if self.status.is_forked else self.lock

    def drain(self) -> None:
        with self.paging():
            self.unfinished.finish()
            self.tiers.overlap.land_writes()
            self.pager.drain()

    def end_step(self) -> None:
        """Under the lock: run what is left of an unfinished step, without waiting for a GPU."""
        if self.unfinished:
            with self.paging():
                self.unfinished.end_work()

    def await_updates(self, tensors: Iterable[Tensor]) -> None:
        """Under the lock, before these are used. See Note [An unfinished step is never seen]."""
        if self.unfinished:
            with self.paging():
                self.unfinished.before_use(managed_storages(tensors))

    def cancel_transfers(self) -> None:
        """Nobody will poll the queue any more, and it would keep its storages and the swap file for ever."""
        with self.lock, unobserved():
            self.unfinished.finish_quietly()
            for storage in (*self.scheduler.queued(State.ARRIVING), *self.scheduler.queued(State.LEAVING)):
                self.scheduler.cancel(storage)

    def mark_stale(self, reason: str, storages: Iterable[ManagedStorage]) -> None:
        """After work that stopped halfway: the offloaded bytes of these storages may be stale."""
        self.status.damage = reason
        for storage in storages:
            if storage.evicted:
                self._lost[storage] = f"it was offloaded when {reason}, and may be stale. Load a checkpoint"

    def discard(self, storage: ManagedStorage) -> None:
        self._lost[storage] = "it was discarded when its optimizer was closed"
        storage.touch()
        storage.blocks = [self.tiers.allocate_memory(HOST, 1, storage.kind)]

    def release(self, storage: ManagedStorage) -> None:
        self.require_readable([storage])
        with self.exclusive():
            self.mover.fetch([storage] if storage.evicted else [])
            self.storages.discard(storage)

    def prepare_overwrite(self, storage: ManagedStorage) -> None:
        if self.status.is_forked or not (storage in self._lost or self._has_lost_data):
            return
        with self.paging():
            # Only a read tells whether the disk has spoilt this one too.
            if storage not in self._lost and self._reads_back(storage):
                return
            self.pager.drain()
            if storage.evicted:
                allocate_resident(storage, self.ledger)
                storage.mark_clean(stays=sum(block.nbytes for block in storage.blocks) != storage.nbytes)
            self._lost.pop(storage, None)

    def _reads_back(self, storage: ManagedStorage) -> bool:
        try:
            self.scheduler.copy(
                ExtentCopy(b, None) for b in storage.blocks if storage.evicted and b.tier == "nvme"
            )
        except DataLost:
            return False
        return True

    def is_suspect(self, storage: ManagedStorage) -> bool:
        """Such a storage stays where it is, or moving it would fail the load that replaces it."""
        return storage in self._lost or bool(self.status.damage and split_of(storage).nvme)

    def is_lost(self, storage: ManagedStorage) -> bool:
        return storage in self._lost

    @contextmanager
    def lease(self, storages: Sequence[ManagedStorage]) -> Iterator[None]:
        lock, leased = self.between_steps(), []
        try:
            with lock:
                for storage in dict.fromkeys(storages):
                    storage.add_lease()
                    leased.append(storage)
                if self.unfinished and not self.status.is_forked:
                    with self.logging_errors(), self.paging():
                        self.unfinished.before_use(leased)
                if paged := [storage for storage in leased if storage.blocks]:
                    self.require_readable(paged)
                    if cuda_graphs.is_capturing(storage.device for storage in paged):
                        raise cuda_graphs.refusal()
                    if not self.status.is_forked:
                        with self.logging_errors(), self.paging():
                            self.pager.fetch(paged, self.make_room)
                if not self.status.is_forked:
                    self.tiers.follow_streams()
            yield
        finally:
            with lock:
                for storage in leased:
                    storage.end_lease()
                if self.unfinished and not self.status.is_forked:
                    self.unfinished.lift_guards()

    def require_readable(self, storages: Iterable[ManagedStorage]) -> None:
        for storage in storages if self._lost or self.status.is_forked else ():
            if storage.evicted and self.status.is_forked:
                raise OffloadError(
                    "An offloaded tensor cannot be used in a forked child. Clone it before forking."
                )
            if storage in self._lost:
                raise StorageError(f"This tensor cannot be used: {self._lost[storage]}.")

    def snapshot(self, storage: ManagedStorage) -> UntypedStorage:
        self.require_readable([storage])
        if not self.status.is_forked:
            with self.paging():
                self.drain()
                if storage.evicted:
                    return self.snapshots.of(storage)
                storage.lose_track()
        elif storage.guarded:
            storage.lose_track()
        return storage.storage

    def _visit(self, tensors: Sequence[Tensor], visit: Visit, writes: bool, wanted_on: torch.device) -> None:
        contents = Contents(self.tiers.geometry, self.scheduler, self.pager, self)
        is_own_gpu = wanted_on != HOST and all(tensor.device == wanted_on for tensor in tensors)
        if not (is_own_gpu and self.ledger.has_room(wanted_on, self.tiers.missing_ring_bytes(wanted_on))):
            return contents.visit(tensors, visit, writes)
        try:
            contents.visit(tensors, visit, writes, wanted_on)
        finally:
            self.tiers.drop_ring(wanted_on)

    def read_bytes(self, tensors: Sequence[Tensor], consume: Visit, wanted_on: torch.device = HOST) -> None:
        """Pass every byte of the dense tensors to `consume`, in order, and leave them where they are.

        A visitor that copies to a GPU wants them there: from RAM, torch would block, and cast on the CPU.
        """
        with self.exclusive():
            self.require_readable(managed_storages(tensors))
            self._visit(tensors, consume, writes=False, wanted_on=wanted_on)

    def copy_in(self, target: Tensor, source: Tensor) -> bool:
        if self.status.is_forked or self.status.is_divided:
            return False
        self.require_readable(managed_storages([target]))
        with resident([source]), unobserved():
            self.write_bytes([target], filling_from([source.detach().view(-1)], target.dtype), source.device)
        torch.autograd.graph.increment_version(target)
        return True

    def copy_out(self, target: Tensor, source: Tensor) -> bool:
        if self.status.is_forked or self.status.is_divided:
            return False
        with resident([target]), unobserved():
            self.read_bytes([source], pouring_into(target.detach().view(-1), source.dtype), target.device)
        return True

    def write_bytes(self, tensors: Sequence[Tensor], fill: Visit, wanted_on: torch.device = HOST) -> None:
        """Have `fill` overwrite every byte of the dense tensors, in order, where they are."""
        storages = list(managed_storages(tensors))
        with self.exclusive():
            self.prepare_writes(storages)
            for storage in storages:
                self._lost.pop(storage, None)
            try:
                self._visit(tensors, fill, writes=True, wanted_on=wanted_on)
            except BaseException as error:
                self.mark_stale(f"loading stopped halfway ({type(error).__name__}: {error})", storages)
                raise
