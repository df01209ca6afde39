"""What a job takes on a machine: without offloadctl, and with the least offload that fits."""

from dataclasses import dataclass

from offloadctl.analysis.models import Model
from offloadctl.analysis.plan.blueprint import blamed_on, build, caveats
from offloadctl.analysis.plan.breakdown import GRADIENTS, MASTERS, PARAMETERS, STATE, Breakdown, Phase
from offloadctl.analysis.plan.job import Job
from offloadctl.analysis.plan.machine import Machine
from offloadctl.analysis.plan.placing import Placer, at_home, checkpoint_bytes
from offloadctl.analysis.plan.trace import Activation, trace
from offloadctl.analysis.plan.traffic import Speeds, Traffic, traffic_of
from offloadctl.policy.placement import TIERS, Tier


@dataclass(frozen=True)
class Overflow:
    phase: Phase
    tier: Tier
    needed_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class Outcome:
    """Bytes of one GPU, and of one node's RAM and disk."""

    fits: bool
    keeps_reserve: bool
    """Whether it fits with the default reserve left free, which also covers an estimate's error."""
    overflows: list[Overflow]
    """In the order of the phases."""
    peak_bytes: dict[Tier, int]
    phases: dict[Phase, dict[Tier, dict[str, int]]]
    """What fills each tier at its fullest, from the largest part down."""


@dataclass(frozen=True)
class Offload:
    """Of one rank."""

    bytes: dict[Tier, dict[str, int]]
    """What lies in each tier below the one that computes."""
    total_bytes: int
    pages: list[str]
    """Which of parameters and gradients are among it."""
    activation_bytes: int
    share_of_state: float
    """Of optimizer state and masters together, as DeepSpeed's `ratio` counts."""


@dataclass(frozen=True)
class Estimate:
    model: str
    traced: str
    parameters: int
    job: Job
    machine: Machine
    fits: bool
    """With offloadctl or without."""
    without_offloadctl: Outcome
    with_offloadctl: Outcome
    offload: Offload
    traffic: Traffic
    checkpoint_bytes: int
    """Of one node. Swap files leave that much of its disk free."""
    surge_bytes: int
    """What a pass can take at once, before the controller can evict."""
    largest_activation: Activation
    notes: tuple[str, ...]
    basis: str = "estimate"


def _outcome(breakdown: Breakdown, placer: Placer) -> Outcome:
    sharers = {tier: 1 if tier == "gpu" else breakdown.job.ranks_per_node for tier in TIERS}
    phases = {
        phase: {t: {what: nbytes * sharers[t] for what, nbytes in usage[t].most_common()} for t in TIERS}
        for phase, usage in breakdown.phases().items()
    }
    totals = {(phase, t): sum(usage[t].values()) for phase, usage in phases.items() for t in TIERS}
    overflows = [
        Overflow(phase, tier, nbytes, placer.limits[tier] * sharers[tier])
        for (phase, tier), nbytes in totals.items()
        if nbytes > placer.limits[tier] * sharers[tier]
    ]
    peaks = {tier: max(totals[phase, tier] for phase in phases) for tier in TIERS}
    keeps_reserve = all(peaks[t] <= (placer.limits[t] - placer.reserve_bytes(t)) * sharers[t] for t in TIERS)
    return Outcome(not overflows, keeps_reserve, overflows, peaks, phases)


def _least_offload(placer: Placer) -> tuple[Breakdown, Outcome]:
    """All but state is slower to move and needs `model=`, so it goes only where state is not enough."""
    tried = [(breakdown, _outcome(breakdown, placer)) for breakdown in map(placer.breakdown, placer.choices)]
    for breakdown, outcome in tried:
        if outcome.keeps_reserve:
            return breakdown, outcome
    fitting = [pair for pair in tried if pair[1].fits]
    return min(fitting or tried, key=lambda pair: pair[1].peak_bytes[pair[0].home])


def _offload(breakdown: Breakdown) -> Offload:
    away = {tier: dict(+breakdown.held[tier]) for tier in TIERS[TIERS.index(breakdown.home) + 1 :]}
    state = {tier: breakdown.held[tier][STATE] + breakdown.held[tier][MASTERS] for tier in TIERS}
    share = sum(state[tier] for tier in away) / max(sum(state.values()), 1)
    pages = [label for label in (GRADIENTS, PARAMETERS) if any(label in each for each in away.values())]
    total_bytes = sum(breakdown.held[tier].total() for tier in away)
    return Offload(away, total_bytes, pages, breakdown.offloaded_activation_bytes, share)


def estimate(model: Model, job: Job, machine: Machine, speeds: Speeds) -> Estimate:
    with blamed_on(model, job):
        blueprint = build(model, job)
        traced = trace(blueprint.module, job, machine.home == "gpu")
    placer = Placer(job, traced, machine)
    breakdown, outcome = _least_offload(placer)
    plain = _outcome(at_home(job, traced, machine.home, wrapped=False), placer)
    return Estimate(
        model=model.name,
        traced=blueprint.origin,
        parameters=traced.parameters,
        job=job,
        machine=machine,
        fits=outcome.fits or plain.fits,
        without_offloadctl=plain,
        with_offloadctl=outcome,
        offload=_offload(breakdown),
        traffic=traffic_of(breakdown, speeds),
        checkpoint_bytes=checkpoint_bytes(breakdown) * job.ranks_per_node,
        surge_bytes=traced.surge_bytes,
        largest_activation=traced.largest_activation,
        notes=tuple(caveats(model, job)),
    )
