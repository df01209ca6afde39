"""Gathers the planner's inputs from the policy, a survey and the forecast. It moves nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from offloadctl.control import shortfall
from offloadctl.control.gradients import Gradients
from offloadctl.control.planner import UNLIMITED, Plan, Situation, make_plan, still_holds
from offloadctl.errors import CapacityError, PolicyError
from offloadctl.memory.disk_budget import DiskBudget, DiskGauge
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import PLACED, Item, Kind
from offloadctl.policy.schema import Policy
from offloadctl.tensors.aliases import has_process_group
from offloadctl.tensors.census import find_views
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import bytes_on, split_of
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory, Survey, bytes_by_device
from offloadctl.update.plan import Workspace

Workspaces = Mapping[torch.device, Workspace]
_NO_WORKSPACE = Workspace()


class Planning:
    def __init__(self, inventory: Inventory, store: Store, gradients: Gradients) -> None:
        self.paged_in_peak: Mapping[torch.device, set[Kind]] = {}
        """The kinds that were paged throughout the last iteration, whose peak includes their fetching."""
        self._inventory = inventory
        self._store = store
        self._gradients = gradients
        self._headroom, self._ledger, self._forecast = store.headroom, store.ledger, store.forecast
        self._geometry = store.tiers.geometry
        self._unplaced_bytes: Bytes = Counter()
        """What is in the ledger but in no survey, such as old state in a state dict that the user kept."""

    def configure(self, policy: Policy) -> None:
        """Check the policy against this machine and model, and only then adopt it."""
        disk_budget, kinds = DiskBudget(policy.nvme, self._headroom.node), self._inventory.kinds_of(policy)
        if policy.placement != "adaptive" and policy.placement.gpu:
            has_gpu = any(param.device != HOST for param in self._inventory.all_params())
            has_gpu |= len(self._headroom.devices) > 1
            if not has_gpu or (policy.update_on == "cpu" and kinds == {Kind.OPTIMIZER}):
                raise PolicyError(
                    "placement.gpu: the optimizer computes on the CPU, so none of its state can live on a "
                    "GPU; move the model first, or give that share to cpu"
                )
        is_capturable = any(group.get("capturable") for group in self._inventory.optimizer.param_groups)
        if policy.update_on == "cpu" and is_capturable:
            raise PolicyError(
                "update_on: cpu cannot step an optimizer with capturable=True; drop one of them"
            )
        self._headroom.configure(policy)
        self.policy, self.disk_budget, self._inventory.movable_kinds = policy, disk_budget, kinds
        self._store.tiers.disk.configure(disk_budget.folders, policy.nvme.engine)
        self._forecast.forget()

    def _situation(self, device: torch.device, workspaces: Workspaces, extra: Bytes) -> Situation:
        room = self._forecast.room(device).less(self._unplaced_bytes[device])
        if not (room.is_measured or extra.total() > 0):
            # No peak includes the gradients yet. Whoever names extra bytes has counted them.
            gradient_bytes = self._inventory.unplanned_gradient_bytes()[device]
            room = room._replace(peak_bytes=room.peak_bytes - gradient_bytes)
        workspace = workspaces.get(device, _NO_WORKSPACE)
        return Situation(room, workspace, extra[device], self.paged_in_peak.get(device, ()))

    def _situations(self, workspaces: Workspaces, extra: Bytes) -> dict[torch.device, Situation]:
        return {device: self._situation(device, workspaces, extra) for device in self._headroom.devices}

    def _plan_for(
        self,
        items: Sequence[Item],
        situations: Mapping[torch.device, Situation],
        disk_room_bytes: int = UNLIMITED,
    ) -> Plan:
        placement, kinds = self.policy.placement, self._inventory.movable_kinds
        shares = None if placement == "adaptive" else (placement, kinds)
        return make_plan(
            items, situations, self._geometry, disk_room_bytes, shares, self._headroom.has_unified_memory
        )

    def read_disk(self, items: Sequence[Item]) -> DiskGauge:
        """Return the disks' room, and tell the disk tier how much each folder may take."""
        state_bytes = sum(item.nbytes for item in items if item.kind == Kind.OPTIMIZER)
        checkpoint_bytes = bytes_by_device(self._inventory.all_params()).total() + state_bytes
        disk = self.disk_budget.read(self._store.tiers.disk.bytes_by_folder(), checkpoint_bytes)
        self._store.tiers.disk.allow(disk.allowance)
        return disk

    def make(self, survey: Survey, workspaces: Workspaces, extra: Bytes, disk_is_full: bool = False) -> Plan:
        """Return a plan, which may not fit. With `disk_is_full`, it adds nothing to the disk."""
        held = Counter({device: self._ledger.held_bytes(device, PLACED) for device in self._headroom.devices})
        self._unplaced_bytes = held - bytes_on(list(self._store.storages)) - self._gradients.idle_bytes()
        situations = self._situations(workspaces, extra)
        plan = self._plan_for(survey.items(self._inventory.movable_kinds), situations)
        # A model's own views are mostly autograd's, which come and go.
        viewed = (s for s in survey.storages if s.kind == Kind.OPTIMIZER or s in survey.of_engine)
        if (plan.streaming or plan.exhausted) and find_views(viewed):
            plan = self._plan_for(survey.items(self._inventory.movable_kinds), situations)
        # The node's other ranks are asked to leave enough over that noise moves nothing.
        ram_bytes = (plan.totals[HOST] + plan.disk_bytes * self.policy.is_adaptive) * 9 // 8
        ram_bytes += workspaces.get(HOST, _NO_WORKSPACE).temporary_bytes + self._geometry.ring_bytes(HOST)
        if self._headroom.node.want_ram(ram_bytes):
            return self.make(survey, workspaces, extra, disk_is_full)
        self.disk_budget.want(plan.disk_bytes)
        if plan.disk_bytes:
            room_bytes = self.read_disk(plan.items).room_bytes - self._ledger.tallied_bytes("nvme").total()
            if disk_is_full:
                room_bytes = min(room_bytes, sum(split_of(storage).nvme for storage in survey.storages))
            if plan.disk_bytes > room_bytes:
                return self._plan_for(plan.items, situations, room_bytes)
        return plan

    def lets_gradients_leave_early(self, plan: Plan) -> bool:
        """Whether Note [Gradients leave early for the CPU] applies under this plan.

        It does not under DDP or an engine, which rewrite gradients after backward.
        """
        inventory, budget = self._inventory, (plan.targets or {}).get("cpu")
        may_leave = self.policy.update_on == "cpu" and Kind.GRADIENT in inventory.movable_kinds
        are_rewritten = (
            has_process_group() or inventory.engine.has_tensors or self._gradients.keep_coming_back
        )
        if not (may_leave and budget) or are_rewritten or plan.streaming or self._headroom.has_unified_memory:
            return False
        on_gpus_bytes = plan.gradient_totals.total() - plan.gradient_totals[HOST]
        return 0 < on_gpus_bytes <= budget.streaming_bytes - plan.totals[HOST]

    def refusal(self, plan: Plan, extra: Bytes) -> CapacityError:
        """Return the error for a plan that does not fit."""
        for device, missing_bytes in plan.missing_bytes.items():
            return self.lack_of_memory(device, missing_bytes, plan.totals[device], extra[device])
        return shortfall.of_disk(plan, self.read_disk(plan.items), self.policy, self._headroom.read(HOST))

    def lack_of_memory(
        self, device: torch.device, missing_bytes: int, held_bytes: int, extra_bytes: int = 0
    ) -> CapacityError:
        """Return the error for a device that lacks `missing_bytes`, or more if its latest peak says so."""
        usage = shortfall.Usage(device, self._inventory, self._store)
        missing_bytes = max(missing_bytes, held_bytes - self._forecast.latest_peak(device).hard_room_bytes)
        return shortfall.of_memory(usage, missing_bytes, held_bytes, extra_bytes, self.policy)

    def check(self, survey: Survey, workspaces: Workspaces | None = None, extra: Bytes | None = None) -> Plan:
        """Return a plan that fits, or raise `CapacityError`."""
        workspaces, extra = workspaces or {}, extra or Counter()
        if not (plan := self.make(survey, workspaces, extra)).fits:
            self._headroom.release_caches()  # Memory that is only cached must not end a run.
            if not (plan := self.make(survey, workspaces, extra)).fits:
                raise self.refusal(plan, extra)
        return plan

    def would_repeat(self, plan: Plan, workspaces: Workspaces) -> bool:
        """Whether planning the same tensors with the present room would give the same plan."""
        situations = self._situations(workspaces, Counter())
        for device, situation in situations.items():
            # The gradients are among the items, and until a survey finds them, in the readings too.
            room = situation.room.with_more_now(self._ledger.promised_bytes(device))
            situations[device] = situation._replace(room=room)
        if still_holds(plan, situations, self._geometry):
            return True
        again = self._plan_for(plan.items, situations)
        if is_same := again.fits and again.splits == plan.splits:
            (plan.targets or {}).update(again.targets or {})
        return is_same

    def all_fits(self, plan: Plan, workspaces: Workspaces, with_own_step: bool = False) -> bool:
        """Whether nothing needs to be offloaded. The time this takes does not grow with the model."""
        for device, gauge in self._headroom.latest.items():
            room, space = self._forecast.room(device, gauge), workspaces.get(device, _NO_WORKSPACE)
            held_bytes = max(
                plan.totals[device] + self._unplaced_bytes[device], self._ledger.held_bytes(device, PLACED)
            )
            step_bytes = held_bytes + (space.own_step_bytes if with_own_step else space.temporary_bytes)
            overflows = held_bytes > room.peak_bytes or step_bytes > room.step_bytes
            if gauge.hard_bytes < 0 or (overflows and step_bytes):
                return False
        return not plan.streaming
