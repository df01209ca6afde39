"""Keeps evicted bytes, and serves them to whoever touches a guarded tensor.

Tensors keep their store alive, so the store must not refer to the optimizer or model that holds them.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from offloadctl.errors import CapacityError, OffloadError, StorageError
from offloadctl.memory.headroom import Bytes, Gauge, Headroom
from offloadctl.policy.placement import Kind, Split
from offloadctl.tensors import cuda_graphs
from offloadctl.tensors.aliases import memory_order, unobserved
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.collectives import release_ended
from offloadctl.tensors.recast import Recast
from offloadctl.tensors.registry import managed_storage, managed_storages, resident
from offloadctl.tensors.storage import ManagedStorage, empty_offloaded, is_manageable
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.disk_io import DataLost
from offloadctl.tiers.pipeline import ExtentCopy, SlotJob
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.transfer.contents import Contents, Visit, filling_from
from offloadctl.transfer.mover import Mover, allocate_resident, at_home, bytes_on, home_tier, split_of
from offloadctl.transfer.pager import Pager
from offloadctl.transfer.snapshots import Snapshots
from offloadctl.transfer.status import Status
from offloadctl.units import format_bytes

MakeRoom = Callable[[Bytes], None]


class Store:
    def __init__(self, tiers: Tiers, headroom: Headroom, status: Status) -> None:
        self.tiers = tiers
        self.headroom = headroom
        self.status = status
        self.mover = Mover(tiers, headroom)
        self.pager = Pager(tiers.geometry, headroom, self.mover)
        self.snapshots = Snapshots(tiers, headroom, self.mover)
        self.lock = threading.RLock()
        self.storages: weakref.WeakSet[ManagedStorage] = weakref.WeakSet()
        """Those that the controller places."""
        self._make_room: weakref.WeakMethod[MakeRoom] | None = None
        self._lost: weakref.WeakKeyDictionary[ManagedStorage, str] = weakref.WeakKeyDictionary()
        self._has_lost_data = False
        headroom.count_held = partial(_count_held, self.storages, tiers)

    def control(self, make_room: MakeRoom | None) -> None:
        """Takes a controller's method for making room, and holds it weakly."""
        self._make_room = weakref.WeakMethod(make_room) if make_room else None

    @property
    def has_controller(self) -> bool:
        return self._make_room is not None and self._make_room() is not None

    def _require_room(self, needed: Bytes) -> None:
        if self._make_room and (make_room := self._make_room()):
            make_room(needed)
        for device, nbytes in needed.items():
            if self.headroom.read(device).hard_bytes < nbytes:
                self.tiers.drop_ring(device)
                self.headroom.release_caches(device)
                if (gauge := self.headroom.read(device)).hard_bytes < nbytes:
                    raise _no_room(device, nbytes, gauge, self.pager.stuck_bytes(device))

    def end_loans(self) -> None:
        """At a step, no bare address that was handed out earlier is still in use."""
        for storage in (*self.storages, *self.pager.visitors):
            storage.end_loan(Loan.STEP)
        self.drain()
        # An interrupt can leave a visitor that the pager does not know, or a seal that is out of date.
        for storage in self.storages:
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
            copy.store = self
            homes = [] if original.blocks else [copy.device]
            homes += [] if split_of(original).nvme or copy.device == HOST else [HOST]
            home = next((d for d in homes if self.headroom.read(d).spare_bytes >= copy.nbytes), None)
            split = Split(0, 0, copy.nbytes) if home is None else at_home(home, copy.nbytes)
            # Whoever next lacks the room that it keeps will say so.
            with suppress(CapacityError, DiskRefused):
                self.mover.demote({copy: split})
            self.headroom.heap.trim_if_grown(self.batch_bytes)

    def prepare_writes(self, storages: Iterable[ManagedStorage]) -> None:
        """Before transfers that change the storages are laid out. See `ManagedStorage.will_change`."""
        for storage in storages:
            if storage.copies:
                storage.will_change()
                self.drain()

    def place_host_copy(self, copy: Tensor, storage: ManagedStorage) -> Tensor:
        """Lightning ends a fit by moving all state to the CPU. What RAM has no room for stays on disk."""
        is_spilled = storage.kind == Kind.OPTIMIZER and any(block.tier == "nvme" for block in storage.blocks)
        if not (is_spilled and is_manageable(copy)) or copy.requires_grad or self.headroom.is_paused:
            return copy
        if self.status.is_closed or self.headroom.read(HOST).spare_bytes >= 0:
            return copy
        with self.paging():
            targets = self.mover.new_blocks(HOST, Split(0, 0, copy.nbytes), copy.itemsize)
            blocks = self.mover.write_out(memory_order(copy).view(torch.uint8), targets)
            return empty_offloaded(copy, HOST, blocks, self)

    @property
    def batch_bytes(self) -> int:
        return self.tiers.geometry.slot_bytes

    @contextmanager
    def paging(self) -> Iterator[None]:
        """The context of the pager's work."""
        with self.lock, unobserved(), self._noting_losses():
            self.tiers.overlap.land_writes()
            release_ended()
            yield

    @contextmanager
    def working(self) -> Iterator[dict[torch.device, Gauge]]:
        """The context of anything else that moves bytes. It starts with no visitor but those in use."""
        with self.lock, self.headroom.paused() as gauges, self._noting_losses():
            looked_ahead, self.pager.looks_ahead = self.pager.looks_ahead, False
            try:
                self.drain()
                yield gauges
            finally:
                self.pager.looks_ahead = looked_ahead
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
            self.pager.drain()

    def mark_stale(self, reason: str, storages: Iterable[ManagedStorage]) -> None:
        """After work that stopped halfway: the offloaded bytes of these storages may be stale."""
        self.status.damage = reason
        for storage in storages:
            if storage.evicted:
                self._lost[storage] = f"it was offloaded when {reason}, and may be stale. Load a checkpoint"

    def discard(self, storage: ManagedStorage) -> None:
        self._lost[storage] = "it was discarded when its optimizer was closed"
        storage.blocks = [self.tiers.allocate_memory(HOST, 1)]

    def release(self, storage: ManagedStorage) -> None:
        self.require_readable([storage])
        with self.working():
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
                allocate_resident(storage)
                storage.refilled(stays=sum(block.nbytes for block in storage.blocks) != storage.nbytes)
            self._lost.pop(storage, None)

    def _reads_back(self, storage: ManagedStorage) -> bool:
        copies = [
            ExtentCopy(block, None) for block in storage.blocks if storage.evicted and block.tier == "nvme"
        ]
        try:
            self.mover.run(map(SlotJob, self.mover.batches(copies)))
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
                if paged := [storage for storage in leased if storage.blocks]:
                    self.require_readable(paged)
                    if cuda_graphs.is_capturing(storage.device for storage in paged):
                        raise cuda_graphs.refusal()
                    if not self.status.is_forked:
                        with self.paging():
                            self.pager.receive(paged, self._require_room)
            yield
        finally:
            with lock:
                for storage in leased:
                    storage.end_lease()

    def require_readable(self, storages: Iterable[ManagedStorage]) -> None:
        for storage in storages:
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
                self.pager.drain()
                if storage.evicted:
                    return self.snapshots.of(storage)
                storage.lose_track()
        elif storage.guarded:
            storage.lose_track()
        return storage.storage

    def _contents(self) -> Contents:
        return Contents(self.tiers.geometry, self.mover, lambda storage: storage.store is self)

    def read_bytes(self, tensors: Sequence[Tensor], consume: Visit) -> None:
        """Pass every byte of the dense tensors to `consume`, in order, and leave them where they are."""
        with self.working():
            self.require_readable(filter(None, map(managed_storage, tensors)))
            self._contents().read(tensors, consume, self.drain)

    def copy_in(self, target: Tensor, source: Tensor) -> bool:
        if self.status.is_forked or self.status.is_divided:
            return False
        self.require_readable(managed_storages([target]))
        with resident([source]), unobserved():
            self.write_bytes([target], filling_from([source.detach().view(-1)], target.dtype))
        torch.autograd.graph.increment_version(target)
        return True

    def copy_out(self, target: Tensor, source: Tensor) -> bool:
        if self.status.is_forked or self.status.is_divided:
            return False
        with resident([target]), unobserved():
            rest = target.detach().view(-1)

            def consume(_: int, data: Tensor) -> None:
                nonlocal rest
                values = data.view(source.dtype)
                rest[: len(values)].copy_(values)
                rest = rest[len(values) :]

            self.read_bytes([source], consume)
        return True

    def write_bytes(self, tensors: Sequence[Tensor], fill: Visit) -> None:
        """Have `fill` overwrite every byte of the dense tensors, in order, where they are."""
        storages = list(filter(None, map(managed_storage, tensors)))
        with self.working():
            self.prepare_writes(storages)
            for storage in storages:
                self._lost.pop(storage, None)
            try:
                self._contents().write(tensors, fill, self.drain)
            except BaseException as error:
                self.mark_stale(f"loading stopped halfway ({type(error).__name__}: {error})", storages)
                raise


def _no_room(device: torch.device, nbytes: int, gauge: Gauge, stuck_bytes: int) -> CapacityError:
    stuck = f" {format_bytes(stuck_bytes)} cannot leave, since addresses or arrays were handed out." * bool(
        stuck_bytes
    )
    return CapacityError(
        f"{home_tier(device)}: using this offloaded tensor needs {format_bytes(nbytes)}, but only "
        f"{format_bytes(max(gauge.hard_bytes, 0))} is free under {gauge.binding.source}.{stuck} To fit: "
        "allow more memory; or keep fewer tensors, and copies of them, at once."
    )


def _count_held(storages: Iterable[ManagedStorage], tiers: Tiers) -> tuple[Bytes, Bytes]:
    storages = list(storages)
    held = bytes_on(storages)
    held.update(tiers.all_staging_bytes())
    return held, bytes_on(storage for storage in storages if storage.kind == Kind.GRADIENT)
