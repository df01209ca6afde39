"""Gives the controller's placement function the room that its sensors would find."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from offloadctl.analysis.plan.breakdown import (
    GRADIENTS,
    MASTERS,
    PARAMETERS,
    STATE,
    Breakdown,
    Usage,
    nowhere,
)
from offloadctl.analysis.plan.footprint import Footprint, footprint_of
from offloadctl.analysis.plan.job import Engine, Job
from offloadctl.analysis.plan.machine import Machine
from offloadctl.analysis.plan.trace import Trace
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.policy.placement import TIERS, Budget, Item, Kind, Room, Tier, place
from offloadctl.tiers.tiers import Geometry
from offloadctl.transfer.pager import paging_bytes, window_bytes

_KINDS = {
    PARAMETERS: Kind.PARAMETER,
    GRADIENTS: Kind.GRADIENT,
    MASTERS: Kind.OPTIMIZER,
    STATE: Kind.OPTIMIZER,
}
_DEVICES: dict[Tier, str] = {"gpu": "cuda:0", "cpu": "cpu"}
# A stand-in for a 16-bit weight needs its gradient in fp32, and the rounded result.
_PROXY_TEMPORARIES = 2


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
        items = [
            Item(nbytes, _DEVICES[self._home], _KINDS[label] in kinds, _KINDS[label])
            for label, nbytes in tensors
        ]
        rooms = {_DEVICES[tier]: self._room(tier, kinds) for tier in self._memories}
        held = nowhere()
        splits = place(items, rooms, self.limits["nvme"], self._geometry.extent_bytes)
        for (label, _), split in zip(tensors, splits, strict=True):
            for tier, nbytes in zip(TIERS, split, strict=True):
                held[tier][label] += nbytes
        gone = self._resident.held[self._home] - held[self._home]
        if not gone:
            return self._unmoved()
        return self._streamed(held, self._paging_bytes() if gone[PARAMETERS] or gone[GRADIENTS] else 0)

    def _unmoved(self) -> Breakdown:
        """Even then the step is divided if its temporaries do not fit."""
        home, breakdown = self._home, self._resident
        divided = replace(breakdown, step_bytes=self._streamed_step_bytes())
        breakdown = divided if self._has_stand_ins else breakdown
        is_roomy = _peak_bytes(breakdown) <= self.limits[home] - self.reserve_bytes(home)
        return breakdown if is_roomy else replace(divided, trims_heap=True)

    def _streamed(self, held: Usage, paging_bytes: int = 0) -> Breakdown:
        return replace(
            self._resident,
            held=held,
            step_bytes=self._streamed_step_bytes(),
            rings=self._rings,
            paging_bytes=paging_bytes,
            trims_heap=True,
        )

    def _streamed_step_bytes(self) -> int:
        update = self._footprint.update
        factor = update.temporaries + _PROXY_TEMPORARIES * self._has_stand_ins
        if update.is_sliced:
            return int(factor * min(self._geometry.slot_bytes, update.largest_bytes))
        return int(factor * update.largest_bytes) + update.largest_state_bytes

    def _paging_bytes(self) -> int:
        """Only for weights: the trace has the gradient that is being made."""
        window = window_bytes(self._geometry, self.reserve_bytes(self._home))
        # An engine gathers from its partitions into buffers that are counted already.
        is_plain = self._resident.job.engine == Engine.NONE
        return paging_bytes(window, is_plain * max(self._footprint.weights))

    def _room(self, tier: Tier, kinds: Sequence[Kind]) -> Room:
        if tier != self._home:
            other_bytes = self._resident.runtime[tier] + self._rings[tier]
            return self._room_beside(tier, other_bytes, other_bytes, 0)
        # Gradients that stay peak late in backward, when most activations have gone. Those that may leave
        # are given room for the whole pass.
        held = nowhere() | {tier: self._resident.held[tier].copy()}
        if Kind.GRADIENT in kinds:
            del held[tier][GRADIENTS]
        streamed = self._streamed(held)
        other_bytes = _peak_bytes(streamed) - streamed.held[tier].total()
        # A GPU's ring is there only during the step.
        ring_bytes = self._rings[tier] if tier == "cpu" else 0
        return self._room_beside(tier, other_bytes - ring_bytes, other_bytes, self._paging_bytes())

    def _room_beside(self, tier: Tier, resident_bytes: int, streaming_bytes: int, paging_bytes: int) -> Room:
        target, ceiling = (
            Budget(limit - resident_bytes, limit - streaming_bytes, paging_bytes)
            for limit in (self.limits[tier] - self.reserve_bytes(tier), self.limits[tier])
        )
        return Room(target, ceiling)
