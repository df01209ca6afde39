"""What a job takes on a machine: without offloadctl, and with the least offload that fits."""

from dataclasses import dataclass
from enum import IntEnum

from offloadctl.analysis.models import Model
from offloadctl.analysis.plan.blueprint import blamed_on, build, caveats
from offloadctl.analysis.plan.breakdown import Breakdown, Phase
from offloadctl.analysis.plan.footprint import GRADIENTS, MASTERS, STATE, WEIGHTS
from offloadctl.analysis.plan.job import Job
from offloadctl.analysis.plan.limits import Limits, limits_of, sharers
from offloadctl.analysis.plan.machine import Machine, Speeds
from offloadctl.analysis.plan.placing import Placer, at_home
from offloadctl.analysis.plan.trace import Activation, Trace, Tracer
from offloadctl.analysis.plan.traffic import Traffic, traffic_of
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.policy.schema import Policy


@dataclass(frozen=True)
class Scenario:
    job: Job
    machine: Machine
    speeds: Speeds
    policy: Policy | None = None
    """The user's own."""
    has_total_batch: bool = False
    """Whether a ds_config's train_batch_size decides the batch or the passes, unless options give both."""


@dataclass(frozen=True)
class Overflow:
    phase: Phase
    tier: Tier
    needed_bytes: int
    available_bytes: int


class Fit(IntEnum):
    NO = 0
    TIGHT = 1
    ROOMY = 2


@dataclass(frozen=True)
class Outcome:
    """Bytes of one GPU, and of one node's RAM and disk."""

    fits: bool
    keeps_reserve: bool
    """Whether it fits with the reserve left free, which also covers an estimate's error."""
    overflows: list[Overflow]
    """In the order of the phases."""
    peak_bytes: dict[Tier, int]
    phases: dict[Phase, dict[Tier, dict[str, int]]]
    """What fills each tier at its fullest, from the largest part down."""
    limited_by_policy: tuple[Tier, ...]

    @property
    def fit(self) -> Fit:
        return Fit(self.fits + self.keeps_reserve)


@dataclass(frozen=True)
class Offload:
    """Of one rank."""

    bytes: dict[Tier, dict[str, int]]
    """What lies in each tier below the one that computes."""
    total_bytes: int
    pages: list[str]
    """Which gradients and weights are among it."""
    activation_bytes: int
    share_of_state: float
    """Of optimizer state and masters together, as DeepSpeed's `ratio` counts."""


@dataclass(frozen=True)
class Estimate:
    model: str
    traced: str
    parameters: int
    trained_parameters: int
    job: Job
    machine: Machine
    fits: bool
    """With offloadctl or without. Under the user's own policy, only with it."""
    without_offloadctl: Outcome
    with_offloadctl: Outcome
    offload: Offload
    kept_by_policy: tuple[str, ...]
    """What its `offload` leaves out."""
    traffic: Traffic
    checkpoint_bytes: int
    """Of one node. Swap files leave that much of its disk free."""
    surge_bytes: int
    """What a pass can take at once, before the controller can evict."""
    largest_activation: Activation
    logit_bytes: int
    """The most that all copies of the logits take at once."""
    notes: tuple[str, ...]
    """Where it is only an approximation."""
    basis: str = "estimate"


def _outcome(breakdown: Breakdown, limits: Limits) -> Outcome:
    ranks = {tier: sharers(tier, breakdown.job.ranks_per_node) for tier in TIERS}
    phases = {
        phase: {t: {what: nbytes * ranks[t] for what, nbytes in usage[t].most_common()} for t in TIERS}
        for phase, usage in breakdown.phases().items()
    }
    totals = {(phase, t): sum(usage[t].values()) for phase, usage in phases.items() for t in TIERS}
    most = {tier: limits.most_bytes[tier] * ranks[tier] for tier in TIERS}
    overflows = [
        Overflow(phase, t, nbytes, most[t]) for (phase, t), nbytes in totals.items() if nbytes > most[t]
    ]
    peaks = {tier: max(totals[phase, tier] for phase in phases) for tier in TIERS}
    keeps_reserve = all(peaks[t] <= most[t] - limits.reserve_bytes[t] * ranks[t] for t in TIERS)
    return Outcome(not overflows, keeps_reserve, overflows, peaks, phases, limits.set_by_policy)


def _least_offload(placer: Placer) -> tuple[Breakdown, Outcome]:
    """All but state is slower to move and needs `model=`, so it goes only where state is not enough."""
    tried = []
    for breakdown in map(placer.breakdown, placer.choices):
        tried.append((breakdown, _outcome(breakdown, placer.limits)))
        if tried[-1][1].keeps_reserve:
            return tried[-1]
    fitting = [pair for pair in tried if pair[1].fits]
    return min(fitting or tried, key=lambda pair: pair[1].peak_bytes[pair[0].home])


def fit_of(scenario: Scenario, trace: Trace) -> Fit:
    """With all that may move let go. It is quicker than an estimate, which fits at least as well."""
    placer = Placer(scenario.job, trace, scenario.machine, scenario.policy or Policy())
    return _outcome(placer.breakdown(placer.choices[-1]), placer.limits).fit


def _offload(breakdown: Breakdown) -> Offload:
    away = {tier: dict(+breakdown.held[tier]) for tier in TIERS[TIERS.index(breakdown.home) + 1 :]}
    state = {tier: breakdown.held[tier][STATE] + breakdown.held[tier][MASTERS] for tier in TIERS}
    share = sum(state[tier] for tier in away) / max(sum(state.values()), 1)
    pages = [label for label in (GRADIENTS, *WEIGHTS) if any(label in each for each in away.values())]
    total_bytes = sum(breakdown.held[tier].total() for tier in away)
    return Offload(away, total_bytes, pages, breakdown.offloaded_activation_bytes, share)


class Estimator:
    """For one model. It builds and traces that again only for a job whose pass is different."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tracers: dict[object, Tracer] = {}
        self._traces: dict[object, Trace] = {}

    def tracer(self, scenario: Scenario) -> Tracer:
        job, on_gpu = scenario.job, scenario.machine.home == "gpu"
        key = (job.precision, job.checkpointing, job.attention, job.lora, job.lora and job.engine, on_gpu)
        if key not in self._tracers:
            with blamed_on(self._model, job, "build this model"):
                self._tracers[key] = Tracer(build(self._model, job), job.precision, on_gpu)
        return self._tracers[key]

    def trace(self, scenario: Scenario) -> Trace:
        job, tracer = scenario.job, self.tracer(scenario)
        if (key := (tracer, job.batch, job.sequence)) not in self._traces:
            with blamed_on(self._model, job, "follow a pass of this model without data"):
                self._traces[key] = tracer.trace(job.batch, job.sequence)
        trace = self._traces[key]
        return trace.with_chunked_loss(job.batch * job.sequence) if job.chunked_loss else trace

    def estimate(self, scenario: Scenario) -> Estimate:
        job, machine = scenario.job, scenario.machine
        trace, blueprint = self.trace(scenario), self.tracer(scenario).blueprint
        placer = Placer(job, trace, machine, scenario.policy or Policy())
        breakdown, outcome = _least_offload(placer)
        unlimited = limits_of(machine, Policy(), job.ranks_per_node, checkpoint_bytes=0)
        plain = _outcome(at_home(job, trace, machine.home, wrapped=False), unlimited)
        return Estimate(
            model=self._model.name,
            traced=blueprint.origin,
            parameters=blueprint.parameters,
            trained_parameters=sum(weight.shape.numel() for weight in trace.weights if weight.is_trained),
            job=job,
            machine=machine,
            fits=outcome.fits or (plain.fits and scenario.policy is None),
            without_offloadctl=plain,
            with_offloadctl=outcome,
            offload=_offload(breakdown),
            kept_by_policy=placer.kept_by_policy,
            traffic=traffic_of(breakdown, scenario.speeds, placer.defers_step(breakdown)),
            checkpoint_bytes=placer.checkpoint_bytes * job.ranks_per_node,
            surge_bytes=trace.surge_bytes,
            largest_activation=trace.largest_activation,
            logit_bytes=max(moment.logit_bytes for moment in trace.moments),
            notes=(*blueprint.approximations(), *trace.approximations, *caveats(self._model, job)),
        )
