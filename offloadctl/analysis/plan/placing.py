"""Gives the controller's planner the room that its sensors would find."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from offloadctl.analysis.plan.breakdown import (
    ACTIVATIONS,
    GRADIENTS,
    MASTERS,
    PARAMETERS,
    STATE,
    WIDENED,
    Breakdown,
    Usage,
    nowhere,
)
from offloadctl.analysis.plan.footprint import Footprint, footprint_of
from offloadctl.analysis.plan.job import Engine, Job
from offloadctl.analysis.plan.machine import Machine
from offloadctl.analysis.plan.trace import Trace
from offloadctl.control.planner import Plan, Situation, fetch_bytes, make_plan, margin_bytes
from offloadctl.memory.forecast import Room
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.policy.placement import TIERS, Item, Kind, Tier
from offloadctl.tiers.tiers import Geometry
from offloadctl.update.plan import PROXY_TEMPORARIES

_KINDS = {
    PARAMETERS: Kind.PARAMETER,
    GRADIENTS: Kind.GRADIENT,
    MASTERS: Kind.OPTIMIZER,
    STATE: Kind.OPTIMIZER,
}
_DEVICES: dict[Tier, str] = {"gpu": "cuda:0", "cpu": "cpu"}


def _tensors(footprint: Footprint) -> list[tuple[str, int]]:
    sizes = (footprint.weights, footprint.gradients, footprint.masters, footprint.update.state)
    return [(label, nbytes) for label, each in zip(_KINDS, sizes, strict=True) for nbytes in each]


def at_home(job: Job, trace: Trace, home: Tier, wrapped: bool) -> Breakdown:
    """Nothing offloaded."""
    footprint, held = footprint_of(job, trace, home == "gpu", wrapped), nowhere()
    for label, nbytes in _tensors(footprint):
        held[home][label] += nbytes
    return Breakdown(job, trace, footprint, home, held, footprint.update.temporary_bytes, {}, wrapped=wrapped)


def checkpoint_bytes(breakdown: Breakdown) -> int:
    """One rank's. The controller keeps that much of the disk free."""
    return sum(nbytes for label, nbytes in _tensors(breakdown.footprint) if label != GRADIENTS)


def _peak_bytes(breakdown: Breakdown) -> int:
    return max(usage[breakdown.home].total() for usage in (breakdown.in_a_pass(), breakdown.in_a_step()))


class Placer:
    """For one rank, which has an equal share of its node's RAM and disk."""

    def __init__(self, job: Job, trace: Trace, machine: Machine) -> None:
        self._home = machine.home
        self._resident = resident = at_home(job, trace, machine.home, wrapped=True)
        self._footprint = resident.footprint
        self.limits = {
            tier: nbytes // (1 if tier == "gpu" else job.ranks_per_node)
            for tier, nbytes in machine.capacity_bytes.items()
        }
        self.limits["nvme"] = max(self.limits["nvme"] - checkpoint_bytes(resident), 0)
        self._memories: list[Tier] = list(resident.runtime)
        room_bytes = min(self.limits[tier] for tier in self._memories)
        self._geometry = Geometry.choose(self._home, sum(self._footprint.weights), room_bytes)
        self._rings = {t: self._geometry.ring_bytes(torch.device(_DEVICES[t])) for t in self._memories}
        self._has_stand_ins = job.precision.has_masters and job.engine in (Engine.NONE, Engine.GEMINI)

    @property
    def choices(self) -> list[tuple[Kind, ...]]:
        """What may be let go, from the least to the most."""
        movable = self._footprint.movable
        return [movable[: count + 1] for count in range(len(movable))]

    def reserve_bytes(self, tier: Tier) -> int:
        return 0 if tier == "nvme" else DEFAULT_RESERVE.of(self.limits[tier])

    def breakdown(self, kinds: Sequence[Kind]) -> Breakdown:
        tensors = _tensors(self._footprint)
        # Under stage 1 a pass holds all gradients, and the rank's share leaves only after it.
        staying = GRADIENTS if self._resident.job.engine == Engine.ZERO1 else None
        items = [
            Item(nbytes, _DEVICES[self._home], _KINDS[label] in kinds and label != staying, _KINDS[label])
            for label, nbytes in tensors
        ]
        if Kind.GRADIENT in kinds and (nbytes := self._footprint.widened_away_bytes):
            tensors.append((WIDENED, nbytes))
            items.append(Item(nbytes, _DEVICES[self._home]))
        plan = self._plan(items, kinds, paging_bytes=0)
        if plan.paging:
            plan = self._plan(items, kinds, self._paging_bytes())
        held, splits = nowhere(), plan.splits
        for (label, _), split in zip(tensors, splits, strict=True):
            for tier, nbytes in zip(TIERS, split, strict=True):
                held[tier][label] += nbytes
        gone = self._resident.held[self._home] - held[self._home]
        placed = self._streamed(held, kinds, self._paging_bytes() if plan.paging else 0)
        if Kind.ACTIVATION in kinds:
            placed = self._with_activations_away(placed)
        return placed if gone or placed.offloaded_activation_bytes else self._unmoved()

    def _with_activations_away(self, placed: Breakdown) -> Breakdown:
        """No plan places them: what overflows in a pass takes the room that the plan has left below."""
        home, trace, usage = self._home, placed.trace, placed.in_a_pass()
        last = max(trace.moments, key=lambda moment: moment.saved_bytes)
        limit_bytes, reserve_bytes = self.limits[home], self.reserve_bytes(home)
        kept_free_bytes = margin_bytes(trace.largest_activation.nbytes, reserve_bytes)
        # By then the last module has its margin, and the loss has yet to use it.
        cautious_bytes = max(usage[home].total(), placed.in_a_pass(at=last)[home].total() + kept_free_bytes)
        wanted_bytes = min(cautious_bytes - (limit_bytes - reserve_bytes), last.saved_bytes)
        needed_bytes = min(usage[home].total() - limit_bytes, last.saved_bytes)
        held = {tier: contents.copy() for tier, contents in placed.held.items()}
        for tier in TIERS[TIERS.index(home) + 1 :]:
            room_bytes = self.limits[tier] - self.reserve_bytes(tier) - usage[tier].total()
            # As in a plan, what fits nowhere is shown on the disk.
            nbytes = max(min(wanted_bytes, room_bytes), needed_bytes * (tier == "nvme"), 0)
            held[tier][ACTIVATIONS] = nbytes
            wanted_bytes, needed_bytes = wanted_bytes - nbytes, needed_bytes - nbytes
        return replace(placed, held=held)

    def _unmoved(self) -> Breakdown:
        """Even then the step is divided if its temporaries do not fit."""
        home, breakdown = self._home, self._resident
        divided = replace(breakdown, step_bytes=self._streamed_step_bytes())
        breakdown = divided if self._has_stand_ins else breakdown
        is_roomy = _peak_bytes(breakdown) <= self.limits[home] - self.reserve_bytes(home)
        return breakdown if is_roomy else replace(divided, trims_heap=True)

    def _streamed(self, held: Usage, kinds: Sequence[Kind], paging_bytes: int) -> Breakdown:
        widened_bytes = 0 if Kind.GRADIENT in kinds else self._footprint.widened_bytes
        return replace(
            self._resident,
            footprint=replace(self._footprint, widened_bytes=widened_bytes),
            held=held,
            step_bytes=self._streamed_step_bytes(),
            rings=self._rings,
            paging_bytes=paging_bytes,
            trims_heap=True,
        )

    def _streamed_step_bytes(self) -> int:
        update = self._footprint.update
        factor = update.temporaries + PROXY_TEMPORARIES * self._has_stand_ins
        if update.is_sliced:
            return int(factor * min(self._geometry.slot_bytes, update.largest_bytes))
        return int(factor * update.largest_bytes) + update.largest_state_bytes

    def _paging_bytes(self) -> int:
        """Only for weights: the trace has the gradient that is being made."""
        # An engine gathers from its partitions into buffers that are counted already.
        is_plain = self._resident.job.engine == Engine.NONE
        return fetch_bytes(
            is_plain * max(self._footprint.weights), self._geometry, self.reserve_bytes(self._home)
        )

    def _plan(self, items: list[Item], kinds: Sequence[Kind], paging_bytes: int) -> Plan:
        situations = {
            torch.device(_DEVICES[t]): self._situation(t, kinds, paging_bytes) for t in self._memories
        }
        return make_plan(items, situations, self._geometry, self.limits["nvme"])

    def _situation(self, tier: Tier, kinds: Sequence[Kind], paging_bytes: int) -> Situation:
        """As after an iteration that was measured with its paging."""
        pass_bytes = least_pass_bytes = step_bytes = self._resident.runtime[tier]
        if tier == self._home:
            # Gradients that stay peak late in backward, when most activations have gone. Those that may
            # leave are given room for the whole pass.
            held = nowhere() | {tier: self._resident.held[tier].copy()}
            if Kind.GRADIENT in kinds:
                del held[tier][GRADIENTS]
            bare = replace(self._streamed(held, kinds, paging_bytes), rings={})
            gone_bytes = max(moment.saved_bytes for moment in bare.trace.moments) * (Kind.ACTIVATION in kinds)
            lean = replace(bare, held=held | {"nvme": Counter({ACTIVATIONS: gone_bytes})})
            pass_bytes, least_pass_bytes, step_bytes = (
                usage[tier].total() - held[tier].total()
                for usage in (bare.in_a_pass(), lean.in_a_pass(), bare.in_a_step())
            )
        limit_bytes, reserve_bytes = self.limits[tier], self.reserve_bytes(tier)
        step_room_bytes = limit_bytes - reserve_bytes - step_bytes
        # Short of RAM the runtime makes do with one slot, but an estimate should not count on that.
        spare_slot_bytes = self._rings[tier] - self._geometry.slot_bytes if tier == "cpu" else 0
        room = Room(
            now_bytes=step_room_bytes,
            step_bytes=step_room_bytes,
            peak_bytes=limit_bytes - reserve_bytes - pass_bytes,
            hard_now_bytes=limit_bytes - step_bytes - spare_slot_bytes,
            hard_peak_bytes=limit_bytes - least_pass_bytes,
            reserve_bytes=reserve_bytes,
            peak_activation_bytes=pass_bytes - least_pass_bytes,
        )
        return Situation(room, paged_kinds=list(Kind))
