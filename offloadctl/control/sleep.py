"""Empties the compute device on request, and keeps it so until the wrapper wakes.

Note [Pinned RAM is kept for the next sleep]
    Pinning takes several times as long as the copy from a GPU, and programs sleep again and again. So the
    blocks outlast waking, in the ledger, for as long as RAM has as much again to spare.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import torch

from offloadctl.collector import collector_paused
from offloadctl.control import shortfall
from offloadctl.control.controller import Controller, Reason
from offloadctl.errors import CapacityError
from offloadctl.memory.ledger import Bytes, home_tier
from offloadctl.policy.placement import PLACED, Item, Kind, Split, keep_within
from offloadctl.tensors.census import find_views
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import bytes_on, split_of, split_of_blocks
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory, Survey, item_of


def _lowered(
    items: list[Item], splits: list[Split], kept_bytes: Bytes, ram_room_bytes: int, extent_bytes: int
) -> list[Split]:
    """Leaves at most `kept_bytes` on each of those devices. What lies below already stays where it is."""
    for device, quota in kept_bytes.items():
        tier = home_tier(device)
        sizes = [
            getattr(split, tier) * (device == HOST or item.home == str(device))
            for item, split in zip(items, splits, strict=True)
        ]
        kept = keep_within(sizes, items, quota, extent_bytes)
        leaving = [size - stays for size, stays in zip(sizes, kept, strict=True)]
        to_ram = keep_within(leaving, items, 0 if device == HOST else ram_room_bytes, extent_bytes)
        ram_room_bytes -= sum(to_ram)
        splits = [
            Split(gpu, cpu - left, nvme + left)
            if device == HOST
            else Split(gpu - left, cpu + in_ram, nvme + left - in_ram)
            for (gpu, cpu, nvme), left, in_ram in zip(splits, leaving, to_ram, strict=True)
        ]
    return splits


class Sleep:
    """Its methods need `Store.exclusive()`."""

    def __init__(self, inventory: Inventory, store: Store, controller: Controller) -> None:
        self._inventory = inventory
        self._store = store
        self._controller = controller
        self._kinds: Collection[Kind] = ()
        self._kept_bytes: Bytes = Counter()
        """The most that may lie on each compute device until it wakes."""
        self._old_blocks: weakref.WeakKeyDictionary[ManagedStorage, list[Block]] = weakref.WeakKeyDictionary()
        self._old_bytes = 0
        """See Note [Pinned RAM is kept for the next sleep]."""
        self._sent: weakref.WeakSet[ManagedStorage] = weakref.WeakSet()

    @collector_paused()
    def begin(self, free_bytes: int | None, kinds: Collection[Kind]) -> int:
        """Free this much of these kinds on each compute device, or all. Returns how much has left."""
        self._store.end_loans()
        survey = self._inventory.survey()
        held = bytes_on(survey.storages)
        devices = (set(survey.storages.values()) - {HOST}) or {HOST}
        kept = Counter({device: self._kept_of(device, held[device], free_bytes) for device in devices})
        for gpu in devices - {HOST}:
            self._store.mover.segments.begin(gpu, self._store.headroom.latest[gpu].reserve_bytes)
        try:
            self._lower(survey, kept, kinds)
        finally:
            self._controller.invalidate()  # A move that fails may have taken a part.
        self._controller.is_asleep, self._kept_bytes, self._kinds = True, kept, kinds
        self._store.forecast.ignore_until_next_pass()
        left = bytes_on(survey.storages)
        return sum(held[device] - left[device] for device in devices)

    def _kept_of(self, device: torch.device, held_bytes: int, free_bytes: int | None) -> int:
        if free_bytes is None:
            return 0
        # The driver gets no part of a segment that only some of its storages have left.
        shared_bytes = self._store.mover.segments.largest_bytes[device] if free_bytes else 0
        return max(held_bytes - free_bytes - shared_bytes, 0)

    def resume(self) -> None:
        """After a load, which has made its tensors wherever there was room."""
        if self._controller.is_asleep:
            with suppress(CapacityError, DiskRefused):  # The load is done, and within the limits.
                self._lower(self._inventory.survey(), self._kept_bytes, self._kinds)

    @collector_paused()
    def end(self, brings_back: bool) -> None:
        self._controller.is_asleep = False
        self._controller.invalidate()
        self._store.forecast.stop_ignoring()
        self._keep_pinned_ram()
        if brings_back:
            self._store.headroom.release_caches()
            extra = self._inventory.unplanned_gradient_bytes()
            self._controller.replan(Reason.WRAPPING, self._inventory.survey(), extra=extra)
            self._controller.free_staging()

    def _keep_pinned_ram(self) -> None:
        # A gradient's blocks may be the next gradient's too.
        lasting = (s for s in self._sent if s.device != HOST and s.kind != Kind.GRADIENT)
        self._old_blocks.update({s: list(s.blocks) for s in lasting if split_of(s).cpu == s.nbytes})
        self._old_bytes = sum(storage.nbytes for storage in self._old_blocks)
        self._sent.clear()
        self._store.headroom.read(HOST)
        self.drop_pinned_ram_if_short()

    def drop_pinned_ram_if_short(self) -> None:
        """By the latest reading. The store's lock is enough."""
        if self._old_bytes and self._store.headroom.latest[HOST].spare_bytes < self._old_bytes:
            self.drop_pinned_ram()

    def drop_pinned_ram(self) -> None:
        self._old_blocks.clear()
        self._old_bytes = 0

    def _demote(self, targets: Mapping[ManagedStorage, Split]) -> None:
        store = self._store

        def blocks_for(storage: ManagedStorage, split: Split) -> Iterator[Block]:
            old = self._old_blocks.pop(storage, [])
            yield from old if split_of_blocks(old) == split else store.mover.blocks_for(storage, split)

        self._sent.update(targets)
        store.mover.demote(targets, blocks_for)
        self._old_bytes = sum(storage.nbytes for storage in self._old_blocks)
        # Of one that is cut, the share that stays has left with the rest.
        store.mover.promote({s: split for s, split in targets.items() if getattr(split, home_tier(s.device))})

    def _lower(self, survey: Survey, kept_bytes: Bytes, kinds: Collection[Kind]) -> None:
        store, controller = self._store, self._controller
        targets = self._targets(survey, kept_bytes, self._inventory.movable_kinds.intersection(kinds))
        paged = {storage.device for storage in targets if storage.kind != Kind.OPTIMIZER}
        if paged and not controller.paged_devices:
            store.pager.fit_window(min(store.headroom.latest[device].reserve_bytes for device in paged))
        controller.paged_devices |= paged
        with store.tiers.stopwatch.timing("moving"):
            self._demote(targets)
        for device in kept_bytes:
            store.tiers.drop_ring(device)
            store.headroom.release_caches(device)

    def _targets(
        self, survey: Survey, kept_bytes: Bytes, kinds: Collection[Kind]
    ) -> Mapping[ManagedStorage, Split]:
        """Of the storages that have to move. Refuses if the lower tiers have no room for them."""
        store, storages = self._store, list(survey.storages)
        held = {storage for storage in storages if not storage.can_move()}
        if find_views(held):
            held = {storage for storage in held if not storage.can_move()}
        items = [item_of(s, s.kind in kinds and not (s in held or store.is_suspect(s))) for s in storages]
        before = list(map(split_of, storages))
        ram_room_bytes = 0 if HOST in kept_bytes else self._ram_room_bytes(sum(split.gpu for split in before))
        after = _lowered(items, before, kept_bytes, ram_room_bytes, store.tiers.geometry.extent_bytes)
        disk_bytes = sum(split.nvme for split in after)
        if coming_bytes := disk_bytes - sum(split.nvme for split in before):
            planning = self._controller.planning
            planning.disk_budget.want(disk_bytes)
            disk = planning.read_disk(items)
            if (missing_bytes := disk_bytes - disk.room_bytes) > 0:
                raise shortfall.of_sleep(coming_bytes, missing_bytes, disk, planning.policy)
            store.tiers.disk.expect(coming_bytes)
        return {s: new for s, old, new in zip(storages, before, after, strict=True) if new != old}

    def _ram_room_bytes(self, wanted_bytes: int) -> int:
        headroom = self._store.headroom
        if headroom.has_unified_memory:  # RAM is the GPU's own.
            return 0
        headroom.node.want_ram(self._store.ledger.held_bytes(HOST, PLACED) + wanted_bytes)
        return headroom.read(HOST).spare_bytes - self._store.tiers.missing_ring_bytes(HOST)
