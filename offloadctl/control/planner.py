"""Decides where everything belongs, from a survey and the outlook. It moves nothing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from offloadctl.control import shortfall
from offloadctl.errors import CapacityError, PolicyError
from offloadctl.memory.disk_budget import DiskBudget, DiskGauge
from offloadctl.memory.forecast import Outlook
from offloadctl.policy.placement import Budget, Item, Kind, Room, Split, place, place_by_shares
from offloadctl.policy.schema import Policy
from offloadctl.tensors.census import find_views
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home, split_of
from offloadctl.transfer.pager import paging_bytes, window_bytes
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory, PlannedTensor, Survey, bytes_by_device
from offloadctl.update.plan import Workspace

_UNLIMITED = 1 << 62


@dataclass
class Plan:
    storages: dict[ManagedStorage, Split] = field(default_factory=dict)
    planned: dict[PlannedTensor, Split] = field(default_factory=dict)
    """State that the next step creates."""
    gradients: dict[int, Split] = field(default_factory=dict)
    """By parameter id, for gradients that do not stay on their device."""
    totals: Counter[torch.device] = field(default_factory=Counter)
    """The bytes that it leaves on each device."""
    gradient_totals: Counter[torch.device] = field(default_factory=Counter)
    """The part of `totals` that is gradients."""
    managed: Counter[torch.device] = field(default_factory=Counter)
    """All bytes, by the device that computes with them."""
    streaming: set[torch.device] = field(default_factory=set)
    """The devices that something passes through on its way to a lower tier."""
    paging: set[torch.device] = field(default_factory=set)
    """The devices that parameters or gradients leave."""
    disk_bytes: int = 0
    shortfall: CapacityError | None = None
    """Set if it breaks a limit."""
    overfills_disk: bool = False
    items: list[Item] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    """What placement was asked, and what it answered."""


class Planner:
    def __init__(self, inventory: Inventory, store: Store, policy: Policy) -> None:
        self.outlook = Outlook(store.headroom, store.tiers.geometry)
        self.paged_devices: set[torch.device] = set()
        """Those that some parameter or gradient is placed away from."""
        self._inventory = inventory
        self._store = store
        self._headroom = store.headroom
        self._geometry = store.tiers.geometry
        self.configure(policy)

    def configure(self, policy: Policy) -> None:
        """Check the policy against this machine and model, and only then adopt it."""
        disk_budget, kinds = DiskBudget(policy.nvme, self._headroom.node), self._inventory.kinds_of(policy)
        self._headroom.check(policy)
        if policy.placement != "adaptive" and policy.placement.gpu:
            has_gpu = any(param.device != HOST for param in self._inventory.all_params())
            has_gpu |= len(self._headroom.devices) > 1
            if not has_gpu or (policy.update_on == "cpu" and kinds == {Kind.OPTIMIZER}):
                raise PolicyError(
                    "placement.gpu: the optimizer computes on the CPU, so none of its state can live on a "
                    "GPU; move the model first, or give that share to cpu"
                )
        if policy.update_on == "cpu" and any(
            g.get("capturable") for g in self._inventory.optimizer.param_groups
        ):
            raise PolicyError(
                "update_on: cpu cannot step an optimizer with capturable=True; drop one of them"
            )
        self.policy, self.disk_budget, self._inventory.movable_kinds = policy, disk_budget, kinds
        self._store.tiers.disk.configure(disk_budget.folders, policy.nvme.engine)
        self.outlook.configure(policy)

    def read_disk(self, state_bytes: int) -> DiskGauge:
        """Also tells the disk tier how to share the room out among its folders."""
        checkpoint_bytes = bytes_by_device(self._inventory.all_params()).total() + state_bytes
        disk = self.disk_budget.read(self._store.tiers.disk.bytes_by_folder(), checkpoint_bytes)
        self._store.tiers.disk.allow(disk.allowance)
        return disk

    def _room(self, device: torch.device, workspace: Workspace, extra_bytes: int, survey: Survey) -> Room:
        outlook = self.outlook.of(device)
        ring_bytes = self._geometry.ring_bytes(device)
        # A GPU's ring goes back to torch's cache after each step. The host's is slow to set up, and stays.
        peak_bytes = outlook.at_peak_bytes - (ring_bytes if device == HOST else 0)
        step_bytes = outlook.at_step_bytes - workspace.temporary_bytes
        now_bytes = outlook.now_bytes - extra_bytes
        of_model = [s for s in survey.storages if s.device == device and s.kind != Kind.OPTIMIZER]
        largest_bytes = max((storage.nbytes for storage in of_model), default=0)
        streaming_bytes = min(peak_bytes, min(step_bytes - workspace.fetched_bytes, now_bytes) - ring_bytes)
        target = Budget(
            min(outlook.at_peak_bytes, step_bytes, now_bytes),
            streaming_bytes,
            self._unmeasured_visitors(device, of_model, streaming_bytes, outlook.is_measured),
        )
        hard_bytes = outlook.hard_now_bytes - extra_bytes - workspace.least_temporary_bytes
        # Short of RAM, jobs run one at a time.
        least_bytes = workspace.fetched_bytes + (self._geometry.slot_bytes if device == HOST else ring_bytes)
        ceiling = Budget(
            min(outlook.hard_at_peak_bytes, hard_bytes),
            min(outlook.hard_at_peak_bytes, hard_bytes - least_bytes),
            largest_bytes,
        )
        return Room(target, ceiling)

    def _unmeasured_visitors(
        self, device: torch.device, of_model: list[ManagedStorage], room_bytes: int, has_peak: bool
    ) -> int:
        """What paging would add to the peak. It includes the kinds that have been paged already."""
        if not of_model:
            return 0
        largest_bytes = max(storage.nbytes for storage in of_model)
        window = window_bytes(self._geometry, self._headroom.latest[device].reserve_bytes)
        # A tensor that is larger than the window overfills it.
        most_bytes = paging_bytes(max(window, largest_bytes), largest_bytes)
        if not has_peak:
            # Autograd holds a tied weight's gradients twice over before it adds them.
            return most_bytes + 2 * largest_bytes
        weights = [storage for storage in of_model if storage.kind == Kind.PARAMETER]
        if any(storage.blocks for storage in weights):
            return 0
        # Gradients that leave come back for accumulating.
        gradient_bytes = 0 if device in self.paged_devices else paging_bytes(window, largest_bytes)
        weights_stay = sum(storage.nbytes for storage in weights) + gradient_bytes <= room_bytes
        return gradient_bytes if weights_stay else most_bytes

    def plan(
        self,
        survey: Survey,
        workspaces: Mapping[torch.device, Workspace] | None = None,
        extra_bytes: Mapping[torch.device, int] | None = None,
        disk_is_full: bool = False,
    ) -> Plan:
        """`extra_bytes` are about to be allocated by someone else."""
        workspaces, extra_bytes, kinds = workspaces or {}, extra_bytes or {}, self._inventory.movable_kinds
        self._headroom.recount()
        rooms = {
            device: self._room(
                device, workspaces.get(device, Workspace()), extra_bytes.get(device, 0), survey
            )
            for device in self._headroom.devices
        }
        if not self._all_stays(survey, rooms):
            # A model's own views are mostly autograd's, which come and go.
            find_views(s for s in survey.storages if s.kind == Kind.OPTIMIZER or s in survey.of_engine)
        items: dict[ManagedStorage | PlannedTensor, Item] = {
            s: Item(s.nbytes, str(s.device), s.kind in kinds and (s.is_visiting or s.can_move()), s.kind)
            for s in survey.storages
        }
        items |= {u: Item(u.like.nbytes, str(u.device), u.kind in kinds, u.kind) for u in survey.planned}
        splits, disk = self._place(list(items.values()), rooms, _UNLIMITED), None
        if self._headroom.node.want_ram(self._wanted_ram_bytes(splits, workspaces.get(HOST, Workspace()))):
            return self.plan(survey, workspaces, extra_bytes, disk_is_full)
        self.disk_budget.want(disk_bytes := sum(split.nvme for split in splits))
        if disk_bytes:
            disk = self.read_disk(sum(item.nbytes for item in items.values() if item.kind == Kind.OPTIMIZER))
            used_bytes = sum(split_of(storage).nvme for storage in survey.storages)
            room_bytes = min(used_bytes, disk.room_bytes) if disk_is_full else disk.room_bytes
            if disk_bytes > room_bytes:
                splits = self._place(list(items.values()), rooms, room_bytes)
        plan = _summed_up(dict(zip(items, splits, strict=True)), survey)
        plan.items, plan.splits = list(items.values()), splits
        plan.overfills_disk = disk is not None and plan.disk_bytes > disk.room_bytes
        plan.shortfall = self._memory_shortfall(plan, rooms, extra_bytes)
        if plan.overfills_disk and disk is not None and plan.shortfall is None:
            plan.shortfall = shortfall.of_disk(plan.disk_bytes, disk, self.policy, self._headroom.read(HOST))
        return plan

    def still_holds(self, plan: Plan, workspaces: Mapping[torch.device, Workspace]) -> bool:
        """Whether a plan that pages nothing is still met, and today's room would give it again."""
        held = self._headroom.recount() + self._headroom.promised_bytes
        if held != plan.totals + Counter(self._store.tiers.all_staging_bytes()):
            return False
        rooms = {
            d: self._room(d, workspaces.get(d, Workspace()), 0, Survey()) for d in self._headroom.devices
        }
        is_same = self._place(plan.items, rooms, _UNLIMITED) == plan.splits
        return is_same and not self._memory_shortfall(plan, rooms, {})

    def _all_stays(self, survey: Survey, rooms: dict[torch.device, Room]) -> bool:
        wanted = survey.bytes_by_device()
        fits = all(wanted[device] <= room.target.resident_bytes for device, room in rooms.items())
        return fits and self.policy.placement == "adaptive"

    def _wanted_ram_bytes(self, splits: list[Split], workspace: Workspace) -> int:
        """What the node's other ranks are asked to leave, with enough over that noise moves nothing."""
        is_adaptive = self.policy.placement == "adaptive"
        nbytes = sum(split.cpu + split.nvme * is_adaptive for split in splits)
        return nbytes + nbytes // 8 + workspace.temporary_bytes + self._geometry.ring_bytes(HOST)

    def _place(self, items: list[Item], rooms: dict[torch.device, Room], disk_bytes: int) -> list[Split]:
        extent_bytes, placement = self._geometry.extent_bytes, self.policy.placement
        if placement != "adaptive":
            # What may not move is no part of the shares.
            kinds = self._inventory.movable_kinds
            free = [item for item in items if item.kind in kinds]
            splits = iter(place_by_shares(free, placement.gpu, placement.cpu, extent_bytes))
            return [
                next(splits) if i.kind in kinds else at_home(torch.device(i.home), i.nbytes) for i in items
            ]
        named = {str(device): room for device, room in rooms.items()}
        if any(map(self._headroom.shares_host_memory, rooms)):
            # RAM is the GPU's own memory there, so only the disk relieves it.
            most, ram = sum(item.nbytes for item in items if item.home == "cpu"), named["cpu"]
            named["cpu"] = Room(
                *(Budget(min(b[0], most), min(b[1], most), b[2]) for b in (ram.target, ram.ceiling))
            )
        return place(items, named, disk_bytes, extent_bytes)

    def _memory_shortfall(
        self, plan: Plan, rooms: dict[torch.device, Room], extra_bytes: Mapping[torch.device, int]
    ) -> CapacityError | None:
        for device, room in rooms.items():
            allowed = (
                room.ceiling.streaming_bytes if device in plan.streaming else room.ceiling.resident_bytes
            )
            if device in plan.paging and not self.outlook.of(device).is_measured:
                allowed -= room.ceiling.paging_bytes
            if (total := plan.totals[device]) > allowed:
                return self.shortfall(device, total - allowed, total, extra_bytes.get(device, 0))
        return None

    def shortfall(
        self, device: torch.device, missing_bytes: int, held_bytes: int, extra_bytes: int = 0
    ) -> CapacityError:
        usage = shortfall.Usage.measure(device, self._inventory, self._store, self.outlook)
        missing_bytes = max(missing_bytes, held_bytes - self.outlook.least_hard_room_bytes(device))
        return shortfall.of_memory(usage, missing_bytes, held_bytes, extra_bytes, self.policy)


def _summed_up(splits: Mapping[ManagedStorage | PlannedTensor, Split], survey: Survey) -> Plan:
    plan = Plan()
    for subject, split in splits.items():
        home, is_gradient = subject.device, subject.kind == Kind.GRADIENT
        plan.managed[home] += sum(split)
        plan.disk_bytes += split.nvme
        for totals in (plan.totals, plan.gradient_totals) if is_gradient else (plan.totals,):
            totals[home] += split.gpu
            totals[HOST] += split.cpu
        if isinstance(subject, ManagedStorage):
            if not subject.is_visiting:
                plan.storages[subject] = split
        elif not is_gradient:
            plan.planned[subject] = split
        if split != at_home(home, sum(split)):
            plan.streaming |= {home, HOST} if split.nvme else {home}
            if subject.kind != Kind.OPTIMIZER:
                plan.paging.add(home)
            if is_gradient:
                plan.gradients[survey.gradient_params[subject]] = split
    return plan
