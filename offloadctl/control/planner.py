"""Decides where every byte belongs: a pure function, which `offloadctl plan` calls too."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from offloadctl.memory.forecast import Room
from offloadctl.policy.placement import Budget, Budgets, Item, Kind, Split, place, place_by_shares
from offloadctl.policy.schema import Shares
from offloadctl.tiers.tiers import HOST, Geometry
from offloadctl.transfer.mover import at_home
from offloadctl.transfer.pager import window_bytes
from offloadctl.update.inventory import LIVE_COPIES, TIED_GRADIENTS
from offloadctl.update.plan import Workspace

UNLIMITED = 1 << 62


class Situation(NamedTuple):
    """What a plan needs to know of one device."""

    room: Room
    workspace: Workspace = Workspace()
    extra_bytes: int = 0
    """What someone else is about to allocate."""
    paged_kinds: Collection[Kind] = ()
    """The kinds that were paged while the peak was measured, so that it includes their fetching."""


@dataclass(frozen=True)
class Plan:
    """Where each tensor's bytes belong, and the totals that follow from that."""

    items: Sequence[Item] = ()
    splits: Sequence[Split] = ()
    """For each item, its bytes in each tier."""
    totals: Counter[torch.device] = field(default_factory=Counter)
    """The bytes that stay on each device."""
    gradient_totals: Counter[torch.device] = field(default_factory=Counter)
    """The part of those that is gradients."""
    managed: Counter[torch.device] = field(default_factory=Counter)
    """All bytes, by the device that computes with them."""
    streaming: set[torch.device] = field(default_factory=set)
    """The devices that something passes through on its way to a lower tier."""
    paging: dict[torch.device, set[Kind]] = field(default_factory=lambda: defaultdict(set))
    """For each device that parameters or gradients leave, which of the two do."""
    largest_paged: Counter[torch.device] = field(default_factory=Counter)
    """The size of the largest weight that leaves each device."""
    exhausted: set[torch.device] = field(default_factory=set)
    """The devices that no other plan could relieve further."""
    missing_bytes: dict[torch.device, int] = field(default_factory=dict)
    """For each device whose limit the plan breaks, by how much."""
    disk_bytes: int = 0
    disk_room_bytes: int = UNLIMITED
    targets: dict[str, Budget] | None = None
    """The budgets that decided the splits, by device name, or None under fixed shares."""

    @property
    def overfills_disk(self) -> bool:
        return self.disk_bytes > self.disk_room_bytes

    @property
    def fits(self) -> bool:
        return not (self.missing_bytes or self.overfills_disk)


def fetch_bytes(largest_bytes: int, geometry: Geometry, reserve_bytes: int) -> int:
    """Return the memory that paging tensors of up to this size takes: one in use, and two windows."""
    return largest_bytes + 2 * window_bytes(geometry, reserve_bytes)


def margin_bytes(largest_bytes: int, reserve_bytes: int) -> int:
    """Return what to keep free beyond the reserve for an operator on an activation of this size."""
    return max(LIVE_COPIES * largest_bytes - reserve_bytes // 2, 0)


def _paging_bytes(of_model: Sequence[Item], situation: Situation, geometry: Geometry, room_bytes: int) -> int:
    """Return what paging these weights and gradients would add to the peak that was measured."""
    if not of_model or (situation.room.is_measured and Kind.PARAMETER in situation.paged_kinds):
        return 0
    largest_bytes = max(item.nbytes for item in of_model)
    one_kind_bytes = fetch_bytes(largest_bytes, geometry, situation.room.reserve_bytes)
    if not situation.room.is_measured:
        return one_kind_bytes + TIED_GRADIENTS * largest_bytes
    # Gradients leave first, and come back for accumulating.
    gradient_bytes = 0 if Kind.GRADIENT in situation.paged_kinds else one_kind_bytes
    weight_bytes = sum(item.nbytes for item in of_model if item.kind == Kind.PARAMETER)
    weights_stay = weight_bytes + gradient_bytes <= room_bytes
    return gradient_bytes if weights_stay else one_kind_bytes + min(gradient_bytes, largest_bytes)


def _hard_step_bytes(device: torch.device, situation: Situation, geometry: Geometry) -> int:
    """Return what may stay on the device during a streamed step that uses up the reserve."""
    workspace = situation.workspace
    # Short of RAM, jobs run one at a time.
    staging_bytes = geometry.slot_bytes if device == HOST else geometry.ring_bytes(device)
    step_bytes = workspace.least_temporary_bytes + workspace.fetched_bytes + staging_bytes
    return situation.room.hard_now_bytes - situation.extra_bytes - step_bytes


def _budgets(
    device: torch.device, situation: Situation, geometry: Geometry, of_model: Sequence[Item]
) -> Budgets:
    """Return what may stay on the device, so that there is room now, in the passes and in the step."""
    room, workspace, ring_bytes = situation.room, situation.workspace, geometry.ring_bytes(device)
    step_bytes = room.step_bytes - workspace.temporary_bytes
    now_bytes, peak_bytes = room.now_bytes - situation.extra_bytes, room.peak_bytes
    # Activations make way for the model, but not for state.
    if model_bytes := sum(item.nbytes for item in of_model):
        now_bytes = max(now_bytes, min(now_bytes + room.now_activation_bytes, model_bytes + ring_bytes))
        peak_bytes = max(peak_bytes, min(peak_bytes + room.peak_activation_bytes, model_bytes + ring_bytes))
    # A GPU's ring goes back to torch's cache after each step. The host's is slow to set up, and stays.
    streaming_bytes = min(
        peak_bytes - (ring_bytes if device == HOST else 0),
        min(step_bytes - workspace.fetched_bytes, now_bytes) - ring_bytes,
    )
    # A step that ends under the next pass needs room too, but the model is not paged for that.
    ending_bytes = max(step_bytes - room.after_step_bytes - ring_bytes, model_bytes)
    streaming_bytes = min(streaming_bytes, ending_bytes) if room.after_step_bytes else streaming_bytes
    # Trimming is slower than having state on disk, but much faster than paging.
    if model_bytes and not situation.extra_bytes:
        streaming_bytes = max(streaming_bytes, min(streaming_bytes + room.hole_bytes, model_bytes))
    paging_bytes = _paging_bytes(of_model, situation, geometry, streaming_bytes)
    if workspace.whole_bytes:
        left_bytes = step_bytes - workspace.fetched_bytes - workspace.whole_bytes - ring_bytes
        paging_bytes = max(paging_bytes, streaming_bytes - left_bytes)
    hard_bytes = room.hard_now_bytes - situation.extra_bytes - workspace.least_temporary_bytes
    return Budgets(
        target=Budget(min(peak_bytes, step_bytes, now_bytes), streaming_bytes, paging_bytes),
        ceiling=Budget(
            min(room.hard_peak_bytes, hard_bytes),
            min(room.hard_peak_bytes, _hard_step_bytes(device, situation, geometry)),
            max((item.nbytes for item in of_model), default=0),
        ),
    )


def _all_budgets(
    items: Sequence[Item], situations: Mapping[torch.device, Situation], geometry: Geometry
) -> dict[str, Budgets]:
    of_models = [item for item in items if item.kind is not Kind.OPTIMIZER]
    return {
        str(device): _budgets(device, situation, geometry, [i for i in of_models if i.home == str(device)])
        for device, situation in situations.items()
    }


def _at_most(budget: Budget, nbytes: int) -> Budget:
    return Budget(
        min(budget.resident_bytes, nbytes), min(budget.streaming_bytes, nbytes), budget.paging_bytes
    )


def still_holds(plan: Plan, situations: Mapping[torch.device, Situation], geometry: Geometry) -> bool:
    """Whether `make_plan` is sure to repeat the plan. It is quick, and False if in doubt."""
    if plan.paging:
        return False
    by_name = _all_budgets(plan.items, situations, geometry)
    return plan.targets in (None, {name: budgets.target for name, budgets in by_name.items()}) and all(
        plan.totals[device] <= by_name[str(device)].ceiling.of(device in plan.streaming)
        for device in situations
    )


def make_plan(
    items: Sequence[Item],
    situations: Mapping[torch.device, Situation],
    geometry: Geometry,
    disk_room_bytes: int = UNLIMITED,
    shares: tuple[Shares, Collection[Kind]] | None = None,
    has_unified_memory: bool = False,
) -> Plan:
    """Place the items. Only what does not fit leaves, unless there are fixed `shares` of some kinds."""
    devices = {str(device): device for device in situations}
    by_name = _all_budgets(items, situations, geometry)
    if shares:
        free = [item for item in items if item.kind in shares[1]]
        shared = iter(place_by_shares(free, shares[0].gpu, shares[0].cpu, geometry.extent_bytes))
        splits = [next(shared) if i.kind in shares[1] else at_home(devices[i.home], i.nbytes) for i in items]
    else:
        # With unified memory, RAM is the GPU's own, so only the disk relieves it.
        most = sum(item.nbytes for item in items if item.home == "cpu") if has_unified_memory else UNLIMITED
        ram = Budgets(*(_at_most(budget, most) for budget in by_name["cpu"]))
        splits = place(items, by_name | {"cpu": ram}, disk_room_bytes, geometry.extent_bytes)
    # A plan that the disk's room has shaped depends on more than its targets.
    targets = {name: budgets.target for name, budgets in by_name.items() if disk_room_bytes == UNLIMITED}
    plan = Plan(
        items,
        splits,
        disk_bytes=sum(s.nvme for s in splits),
        disk_room_bytes=disk_room_bytes,
        targets=None if shares else targets,
    )
    can_give = _add_up(plan, devices)
    for name, device in devices.items():
        (target, ceiling), is_streaming = by_name[name], device in plan.streaming
        if shares or device not in can_give or plan.totals[device] > target.of(is_streaming):
            plan.exhausted.add(device)
        is_unseen = device in plan.paging and not situations[device].room.is_measured
        over = plan.totals[device] + is_unseen * ceiling.paging_bytes - ceiling.of(is_streaming)
        if device in plan.paging and (whole_bytes := situations[device].workspace.whole_bytes):
            # Each operator of the step fetches the weight or its gradient, beside state and temporaries.
            step_room_bytes = _hard_step_bytes(device, situations[device], geometry)
            over = max(over, plan.totals[device] + whole_bytes - step_room_bytes)
        if over > 0:
            plan.missing_bytes[device] = over
    return plan


def _add_up(plan: Plan, devices: Mapping[str, torch.device]) -> set[torch.device]:
    """Fill in the plan's totals. Returns the devices that keep something movable."""
    can_give = set()
    # Layers repeat, so there are few different pairs.
    for (item, split), count in Counter(zip(plan.items, plan.splits, strict=True)).items():
        home = devices[item.home]
        plan.managed[home] += count * item.nbytes
        for device, nbytes in ((home, split.gpu), (HOST, split.cpu)):
            plan.totals[device] += count * nbytes
            plan.gradient_totals[device] += count * nbytes * (item.kind == Kind.GRADIENT)
            if nbytes and item.movable:
                can_give.add(device)
        if split != at_home(home, item.nbytes):
            plan.streaming.update({home, HOST} if split.nvme else {home})
            if item.kind != Kind.OPTIMIZER:
                plan.paging[home].add(item.kind)
            if item.kind == Kind.PARAMETER:
                plan.largest_paged[home] = max(plan.largest_paged[home], item.nbytes)
    return can_give
