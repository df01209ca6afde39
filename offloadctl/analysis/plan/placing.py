"""Gives the controller's planner the room that its sensors would find."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from offloadctl.analysis.plan.breakdown import ACTIVATIONS, WIDENED, Breakdown, Usage, nowhere
from offloadctl.analysis.plan.footprint import (
    FROZEN,
    GRADIENTS,
    KINDS,
    MASTERS,
    PARAMETERS,
    STATE,
    WEIGHTS,
    footprint_of,
)
from offloadctl.analysis.plan.job import Engine, Job
from offloadctl.analysis.plan.limits import limits_of
from offloadctl.analysis.plan.machine import Machine
from offloadctl.analysis.plan.trace import Trace
from offloadctl.control.deferral import WORTHWHILE_SHARE
from offloadctl.control.planner import Plan, Situation, fetch_bytes, make_plan, margin_bytes
from offloadctl.memory.forecast import Room
from offloadctl.policy.placement import TIERS, Item, Kind, Tier
from offloadctl.policy.schema import Policy, Shares
from offloadctl.tiers.tiers import Geometry
from offloadctl.update.plan import PROXY_TEMPORARIES

_DEVICES: dict[Tier, str] = {"gpu": "cuda:0", "cpu": "cpu"}
# In the order in which they leave.
_POLICY_KINDS = {
    "optimizer": Kind.OPTIMIZER,
    "activations": Kind.ACTIVATION,
    "gradients": Kind.GRADIENT,
    "parameters": Kind.PARAMETER,
}


def _has_own_masters(job: Job) -> bool:
    """Whether any masters are offloadctl's, and not the engine's."""
    return job.engine in (Engine.NONE, Engine.GEMINI)


def _home_of(label: str, breakdown: Breakdown) -> Tier:
    is_the_updates = label == STATE or (label == MASTERS and _has_own_masters(breakdown.job))
    return breakdown.update_home if is_the_updates else breakdown.home


def at_home(job: Job, trace: Trace, home: Tier, wrapped: bool) -> Breakdown:
    """Nothing offloaded."""
    footprint, held = footprint_of(job, trace.weights, home == "gpu", wrapped), nowhere()
    made = Breakdown(job, trace, footprint, home, held, footprint.update.temporary_bytes, {}, wrapped=wrapped)
    for label in KINDS:
        held[_home_of(label, made)][label] = sum(footprint.sizes(label))
    return made


def _peak_bytes(breakdown: Breakdown) -> int:
    return max(usage[breakdown.home].total() for usage in (breakdown.in_a_pass(), breakdown.in_a_step()))


class Placer:
    """For one rank, which has an equal share of its node's RAM and disk."""

    def __init__(self, job: Job, trace: Trace, machine: Machine, policy: Policy) -> None:
        self._home, self._policy = machine.home, policy
        self._shares = policy.placement if isinstance(policy.placement, Shares) else None
        self._resident = resident = at_home(job, trace, machine.home, wrapped=True)
        self._footprint = footprint = resident.footprint
        self.checkpoint_bytes = sum(footprint.sizes(PARAMETERS, FROZEN, MASTERS, STATE))
        """The controller keeps that much of the disk free."""
        self.limits = limits_of(machine, policy, job.ranks_per_node, self.checkpoint_bytes)
        self._most, self._reserves = self.limits.most_bytes, self.limits.reserve_bytes
        self._memories: list[Tier] = list(resident.runtime)
        room_bytes = min(self._most[tier] for tier in self._memories)
        self._geometry = Geometry.choose(self._home, sum(footprint.sizes(*WEIGHTS)), room_bytes)
        self._rings = {t: self._geometry.ring_bytes(torch.device(_DEVICES[t])) for t in self._memories}
        self._updates_apart = resident.update_home != self._home
        self._has_stand_ins = self._updates_apart or (
            _has_own_masters(job) and bool(footprint.sizes(MASTERS))
        )

    def _allows(self, name: str) -> bool:
        if (named := self._policy.offload) is not None:
            return name in named
        # Under fixed shares, activations move only when they are named.
        return name != "activations" or not self._shares

    @property
    def kept_by_policy(self) -> tuple[str, ...]:
        """The labels of what it does not let move."""
        kept = [kind for name, kind in _POLICY_KINDS.items() if not self._allows(name)]
        return tuple(
            label for label, kind in (KINDS | {ACTIVATIONS: Kind.ACTIVATION}).items() if kind in kept
        )

    @property
    def choices(self) -> list[tuple[Kind, ...]]:
        """What may be let go, from the least to the most."""
        footprint = self._footprint
        free = {KINDS[label] for label in KINDS if label not in footprint.staying and footprint.sizes(label)}
        free |= {Kind.OPTIMIZER, Kind.GRADIENT} if footprint.widened_away_bytes else {Kind.OPTIMIZER}
        free.add(Kind.ACTIVATION)
        kinds = tuple(kind for name, kind in _POLICY_KINDS.items() if kind in free and self._allows(name))
        return [kinds] if self._shares or not kinds else [kinds[: count + 1] for count in range(len(kinds))]

    def breakdown(self, kinds: Sequence[Kind]) -> Breakdown:
        placed = self._place(kinds, held_over_bytes=0)
        if self.defers_step(placed) and placed.rings and not self._shares:
            return self._place(kinds, held_over_bytes=placed.trace.last_module.total_bytes)
        return placed

    def _place(self, kinds: Sequence[Kind], held_over_bytes: int) -> Breakdown:
        """`held_over_bytes` is what the next forward pass takes while the step is unfinished."""
        labels, items = [], []
        for label, kind in KINDS.items():
            home, is_free = _DEVICES[_home_of(label, self._resident)], label not in self._footprint.staying
            sizes = self._footprint.sizes(label)
            # Planning takes long for many items, and state is cut anywhere, so it need not be told apart.
            for nbytes in [sum(sizes)] if sizes and kind == Kind.OPTIMIZER else sizes:
                labels.append(label)
                items.append(Item(nbytes, home, is_free and kind in kinds, kind, label == FROZEN))
        if Kind.GRADIENT in kinds and (nbytes := self._footprint.widened_away_bytes):
            labels.append(WIDENED)
            items.append(Item(nbytes, _DEVICES[self._home]))
        plan = self._plan(items, kinds, 0, held_over_bytes)
        if plan.paging:
            plan = self._plan(items, kinds, self._paging_bytes(), held_over_bytes)
        held = nowhere()
        for (label, split), count in Counter(zip(labels, plan.splits, strict=True)).items():
            for tier, nbytes in zip(TIERS, split, strict=True):
                held[tier][label] += count * nbytes
        has_moved = self._updates_apart or self._resident.held[self._home] - held[self._home]
        placed = self._streamed(held, kinds, self._paging_bytes() if plan.paging else 0)
        if Kind.ACTIVATION in kinds:
            placed = self._with_activations_away(placed)
        if not (has_moved or placed.offloaded_activation_bytes):
            return self._unmoved()
        # A GPU reaches pinned RAM directly, so RAM needs a ring only for the disk or an update.
        is_used = {"gpu": has_moved, "cpu": self._updates_apart or placed.held["nvme"].total()}
        return replace(placed, rings={tier: n for tier, n in self._rings.items() if is_used[tier]})

    def defers_step(self, placed: Breakdown) -> bool:
        """Whether the step ends under the next forward pass, by the rules of control/deferral.py."""
        home = self._home
        gone = self._resident.held[home] - placed.held[home]
        is_paged = any(KINDS[label] != Kind.OPTIMIZER for label in gone)
        is_divided = placed.job.engine == Engine.NONE and self._footprint.update.is_sliced
        if is_paged or not is_divided or not self._allows("parameters"):
            return False
        spare_bytes = self._most[home] - self._reserves[home] - placed.in_a_step()[home].total()
        return placed.trace.last_module.total_bytes - spare_bytes <= WORTHWHILE_SHARE * gone.total()

    def _with_activations_away(self, placed: Breakdown) -> Breakdown:
        """No plan places them: what overflows in a pass takes the room that the plan has left below."""
        home, trace, usage = self._home, placed.trace, placed.in_a_pass()
        last = trace.last_module
        limit_bytes, reserve_bytes = self._most[home], self._reserves[home]
        kept_free_bytes = margin_bytes(trace.largest_activation.nbytes, reserve_bytes)
        # By then the last module has its margin, and the loss has yet to use it.
        cautious_bytes = max(usage[home].total(), placed.in_a_pass(at=last)[home].total() + kept_free_bytes)
        wanted_bytes = min(cautious_bytes - (limit_bytes - reserve_bytes), last.saved_bytes)
        needed_bytes = min(usage[home].total() - limit_bytes, last.saved_bytes)
        held = {tier: contents.copy() for tier, contents in placed.held.items()}
        for tier in TIERS[TIERS.index(home) + 1 :]:
            room_bytes = self._most[tier] - self._reserves[tier] - usage[tier].total()
            # As in a plan, what fits nowhere is shown on the disk.
            nbytes = max(min(wanted_bytes, room_bytes), needed_bytes * (tier == "nvme"), 0)
            held[tier][ACTIVATIONS] = (
                int(getattr(self._shares, tier) * last.saved_bytes) if self._shares else nbytes
            )
            wanted_bytes, needed_bytes = wanted_bytes - nbytes, needed_bytes - nbytes
        return replace(placed, held=held)

    def _unmoved(self) -> Breakdown:
        """Even then the step is divided if its temporaries do not fit."""
        home, breakdown = self._home, self._resident
        divided = replace(breakdown, step_bytes=self._streamed_step_bytes())
        breakdown = divided if self._has_stand_ins else breakdown
        is_roomy = _peak_bytes(breakdown) <= self._most[home] - self._reserves[home]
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
        largest_bytes = max(self._footprint.sizes(*WEIGHTS)) if is_plain else self._footprint.fetched_bytes
        return fetch_bytes(largest_bytes, self._geometry, self._reserves[self._home])

    def _plan(
        self, items: list[Item], kinds: Sequence[Kind], paging_bytes: int, held_over_bytes: int
    ) -> Plan:
        situations = {
            torch.device(_DEVICES[t]): self._situation(
                t, kinds, paging_bytes, held_over_bytes * (t == self._home)
            )
            for t in self._memories
        }
        shares = (self._shares, kinds) if self._shares else None
        return make_plan(items, situations, self._geometry, self._most["nvme"], shares)

    def _situation(
        self, tier: Tier, kinds: Sequence[Kind], paging_bytes: int, held_over_bytes: int
    ) -> Situation:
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
        elif self._updates_apart:
            step_bytes += self._streamed_step_bytes()
        limit_bytes, reserve_bytes = self._most[tier], self._reserves[tier]
        # Gradients settle in the cached segments that the largest activations had, and strand a part of them.
        sizes = (self._resident.trace.largest_activation.nbytes, sum(self._footprint.sizes(GRADIENTS)))
        room_bytes = limit_bytes - reserve_bytes - min(sizes) * (tier == "gpu")
        step_room_bytes = room_bytes - step_bytes - held_over_bytes
        # Short of RAM the runtime makes do with one slot, but an estimate should not count on that.
        spare_slot_bytes = self._rings[tier] - self._geometry.slot_bytes if tier == "cpu" else 0
        room = Room(
            now_bytes=step_room_bytes,
            step_bytes=step_room_bytes,
            peak_bytes=room_bytes - pass_bytes,
            hard_now_bytes=limit_bytes - step_bytes - spare_slot_bytes,
            hard_peak_bytes=limit_bytes - least_pass_bytes,
            reserve_bytes=reserve_bytes,
            peak_activation_bytes=pass_bytes - least_pass_bytes,
        )
        return Situation(room, paged_kinds=list(Kind))
