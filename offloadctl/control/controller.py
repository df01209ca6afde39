"""Read, decide, move: at a step, and whenever memory runs short between steps."""

import logging
from collections import Counter
from collections.abc import Mapping

import torch

from offloadctl.control.gradients import Gradients
from offloadctl.control.planner import Plan, Planner
from offloadctl.errors import CapacityError
from offloadctl.policy.placement import Kind, Split
from offloadctl.policy.schema import Policy
from offloadctl.tensors.aliases import forget_unguarded_graphs
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import split_of
from offloadctl.transfer.store import Store
from offloadctl.units import format_bytes, round_up
from offloadctl.update.inventory import Inventory, Survey
from offloadctl.update.plan import Workspace

_logger = logging.getLogger("offloadctl")


class Controller:
    def __init__(self, inventory: Inventory, store: Store, policy: Policy) -> None:
        self.planner = Planner(inventory, store, policy)
        self.outlook = self.planner.outlook
        self.gradients = Gradients(inventory, store)
        self.managed_bytes: Counter[torch.device] = Counter()
        self.is_saving_ram = False
        """Whether tensors that the CPU computes with are on disk."""
        self._inventory = inventory
        self._store = store
        self._headroom = store.headroom
        self._geometry = store.tiers.geometry
        self._announced_spill = False
        self._exhausted: set[torch.device] = set()
        """Devices with nothing left to give, so that hooks need not plan again."""

    @property
    def policy(self) -> Policy:
        return self.planner.policy

    @property
    def paged_devices(self) -> set[torch.device]:
        return self.planner.paged_devices

    @property
    def is_adaptive(self) -> bool:
        return self.policy.placement == "adaptive"

    def _announce_spill(self, plan: Plan) -> None:
        frozen_bytes = sum(
            split.nvme
            for storage, split in plan.storages.items()
            if storage.kind == Kind.PARAMETER and not any(owner.requires_grad for owner in storage.owners())
        )
        _logger.log(
            logging.INFO if self.policy.nvme.path else logging.WARNING,
            "offloadctl is keeping %s in %s, and writes %s there at every step. "
            "Choose the folder with nvme.path.",
            format_bytes(plan.disk_bytes),
            ", ".join(map(str, self.planner.disk_budget.folders)),
            format_bytes(plan.disk_bytes - frozen_bytes),
        )
        self._announced_spill = True

    def carry_out(self, plan: Plan, promote: bool = True) -> None:
        if plan.overfills_disk:
            return
        tiers, mover = self._store.tiers, self._store.mover
        if plan.disk_bytes and not self._announced_spill:
            self._announce_spill(plan)
        self.managed_bytes, self._headroom.gradient_quota = plan.managed, plan.gradient_totals
        if plan.paging and not self.paged_devices and Kind.PARAMETER in self._inventory.movable_kinds:
            forget_unguarded_graphs()
        self.planner.paged_devices = plan.paging if promote else plan.paging | self.paged_devices
        self.is_saving_ram = HOST in plan.streaming and plan.managed[HOST] > 0
        self.gradients.place(plan.gradients)
        reserves = (
            self._headroom.read(device).reserve_bytes for device in self.paged_devices or plan.managed
        )
        self._store.pager.fit(min(reserves, default=0))
        sound = {s: split for s, split in plan.storages.items() if not self._store.is_suspect(s)}
        if pending := mover.pending(sound):
            before = self._headroom.recount()
            with tiers.stopwatch.timing("moving"):
                mover.demote(pending)
            self._headroom.heap.forget_peak()
            for device, held_bytes in self._headroom.recount().items():
                if held_bytes - tiers.staging_bytes(device) < before[device]:
                    self._headroom.release_caches(device)
            if promote:
                with tiers.stopwatch.timing("moving"):
                    mover.promote(pending)
        if promote:
            self._exhausted.clear()
        for storage in plan.storages:
            # Unguarded, a parameter could not leave in the middle of a pass that has used it.
            if storage.kind == Kind.PARAMETER and storage.device in plan.paging and self.is_adaptive:
                storage.start_guarding()
            elif promote and (storage.guarded or storage in pending):
                storage.stop_guarding()

    def rebalance(self, survey: Survey, workspaces: Mapping[torch.device, Workspace] | None = None) -> Plan:
        plan = self.planner.plan(survey, workspaces)
        if plan.shortfall:
            # Memory that is only cached must not end a run.
            self.release_caches()
            plan = self.planner.plan(survey, workspaces)
        _require_fit(plan)
        try:
            self.carry_out(plan)
        except (CapacityError, DiskRefused):
            # The disk filled up or broke since it was measured: see if the other tiers can do without it.
            plan = _require_fit(self.planner.plan(survey, workspaces, disk_is_full=True))
            self.carry_out(plan)
        return plan

    def release_caches(self) -> None:
        for device in self._headroom.devices:
            self._headroom.release_caches(device)

    def rest_rings(self, plan: Plan) -> None:
        """Between steps, keep the host's ring only while it is in use and there is room for it."""
        for device in self._headroom.devices:
            is_used = device == HOST and (HOST in plan.streaming or self.policy.update_on == "cpu")
            needed_bytes = plan.totals[device] + 2 * self._geometry.ring_bytes(device)
            if not is_used or self.outlook.of(device).hard_at_peak_bytes < needed_bytes:
                self._store.tiers.drop_ring(device)
        if not plan.disk_bytes:
            self._store.tiers.disk.rest()

    def _demote(self, extra_bytes: Mapping[torch.device, int]) -> bool:
        """Between steps: evict so that these bytes fit too, and say whether anything left."""
        self.release_caches()
        if not self.is_adaptive:
            return False
        survey, before = self._inventory.survey(), self._store.mover.moved_bytes
        plan = self.planner.plan(survey, extra_bytes=extra_bytes)
        try:
            self.carry_out(plan, promote=False)
        except (CapacityError, DiskRefused):
            plan = self.planner.plan(survey, extra_bytes=extra_bytes, disk_is_full=True)
            self.carry_out(plan, promote=False)
        self.rest_rings(plan)
        return self._store.mover.moved_bytes > before

    def make_room(self, needed: Counter[torch.device]) -> None:
        """Before tensors are fetched for someone who touched them."""
        # A step has set room aside for its own visitors, and its plan must hold until it ends.
        if not (needed.keys() <= self._exhausted or self._headroom.is_paused):
            with self._store.working():
                self._demote(needed)
                self._exhausted.update(
                    device for device in needed if self._headroom.read(device).spare_bytes < 0
                )

    def relieve(self, expected_bytes: Mapping[torch.device, int]) -> bool:
        """In the middle of an iteration: get the reserve back, after `expected_bytes` more are taken."""
        gauges = self._headroom.sample()
        short = {d for d, gauge in gauges.items() if gauge.spare_bytes < expected_bytes.get(d, 0)}
        if short <= self._exhausted and all(gauge.hard_bytes >= 0 for gauge in gauges.values()):
            return False
        with self._store.working():
            # The plan keeps room for promised gradients by itself.
            self._headroom.recount()
            promised = self._headroom.promised_bytes
            extra_bytes = {d: max(expected_bytes.get(d, 0) - promised[d], 0) for d in short}
            # What only caches took is no reason to evict.
            self.release_caches()
            lacking = {d for d in short if self._headroom.read(d).spare_bytes < expected_bytes.get(d, 0)}
            # Free a little more than is missing, or the very next layer would have to stop again.
            has_moved = self._demote({d: extra_bytes[d] + gauges[d].reserve_bytes // 4 for d in lacking})
            for device in short:
                if has_moved:
                    self.outlook.hold_down(device, self._placed_bytes(device))
                is_empty = self._placed_bytes(device) <= self._store.tiers.staging_bytes(device)
                if is_empty or self._headroom.read(device).spare_bytes < 0:
                    self._exhausted.add(device)
            self._require_within_limits()
        return has_moved

    def _placed_bytes(self, device: torch.device) -> int:
        return self._headroom.recount()[device] + self._headroom.promised_bytes[device]

    def _require_within_limits(self) -> None:
        for device in self._headroom.devices:
            if self._headroom.read(device).hard_bytes < 0:
                self._store.tiers.drop_ring(device)
                if (hard_bytes := self._headroom.read(device).hard_bytes) < 0:
                    raise self.planner.shortfall(device, -hard_bytes, self._headroom.recount()[device])

    def shed(self, devices: list[torch.device], share: float) -> bool:
        """After running out of memory: move this share of what the devices hold, and say if anything left."""
        with self._store.working():
            self._inventory.survey()
            before = [self._placed_bytes(device) for device in devices]
            for device, placed_bytes in zip(devices, before, strict=True):
                self.outlook.hold_down(device, int(placed_bytes * (1 - share)))
            self._demote({})
            return any(self._placed_bytes(d) < was for d, was in zip(devices, before, strict=True))

    def spill(self) -> None:
        """On the monitor's thread: move extents from RAM to disk. Resident storages are not its to touch."""
        self._store.tiers.overlap.land_writes()
        pager, gauge = self._store.pager, self._headroom.read(HOST)
        splits = {s: split_of(s) for s in list(self._store.storages) if s.evicted and not pager.is_moving(s)}
        if not self.is_adaptive or not any(split.cpu for split in splits.values()):
            return
        disk = self.planner.read_disk(self.managed_bytes.total())
        disk_bytes = disk.room_bytes - sum(self._store.tiers.disk.bytes_by_folder().values())
        left_bytes, targets = min(gauge.reserve_bytes // 2 - gauge.spare_bytes, disk_bytes), {}
        for storage in sorted(splits, key=lambda storage: (storage.kind, storage.nbytes), reverse=True):
            split = splits[storage]
            stays = round_up(max(split.cpu - left_bytes, 0), self._geometry.extent_bytes)
            if stays < split.cpu:
                targets[storage] = Split(split.gpu, stays, split.nvme + split.cpu - stays)
                left_bytes -= split.cpu - stays
        if targets:
            with self._headroom.paused(), self._store.tiers.stopwatch.timing("moving"):
                self._store.mover.demote(targets)


def _require_fit(plan: Plan) -> Plan:
    if plan.shortfall:
        raise plan.shortfall
    return plan
