"""What would make a job fit, or run faster. Each piece of advice is planned before it is given."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from offloadctl.analysis.plan.estimate import Estimate, Estimator, Fit, Scenario, fit_of
from offloadctl.analysis.plan.job import Attention, Engine, UpdateOn
from offloadctl.analysis.plan.machine import TIER_NAMES
from offloadctl.analysis.plan.settings import adaptive
from offloadctl.analysis.plan.trace import THE_LOGITS
from offloadctl.analysis.recipe import OptimizerName
from offloadctl.errors import OffloadError
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.units import GiB, MiB, format_bytes, spell_size

_SIZE_OPTIONS: dict[Tier, str] = {"gpu": "--gpu", "cpu": "--ram", "nvme": "--disk"}
_ADAMS = (OptimizerName.ADAM, OptimizerName.ADAMW, OptimizerName.ADAMW_FUSED)
# Six significant bits, which is a step of at most 3%.
_ROUND_NUMBERS = sorted({digits << shift for digits in range(1, 64) for shift in range(25)})
_ROUND_SIZES = [n * MiB for n in _ROUND_NUMBERS if n < 8192 or n % 1024 == 0]
_MOST_TRACES, _CLOSE_ENOUGH = 3, 1.05
_LARGEST_GPU_BYTES = 288 * GiB
_CRAWLING, _WORTHWHILE = 2.0, 1.15
_MOST_PASSES, _MORE_DISKS = 64, 4


@dataclass(frozen=True)
class Advice:
    options: str
    """To add to the command."""
    what: str
    iteration_seconds: float
    speedup: float | None
    """In tokens a second, for a job that fits as it is."""


@dataclass(frozen=True)
class _Change:
    options: str
    what: str
    scenario: Scenario


def _crawls(estimate: Estimate) -> bool:
    return estimate.traffic.iteration_seconds > _CRAWLING * estimate.traffic.compute_seconds


def _with_job(scenario: Scenario, **changes: Any) -> Scenario:
    return replace(scenario, job=replace(scenario.job, **changes))


def _with_size(scenario: Scenario, tier: Tier, nbytes: int) -> Scenario:
    sizes = scenario.machine.capacity_bytes | {tier: nbytes}
    return replace(scenario, machine=replace(scenario.machine, capacity_bytes=sizes))


def _with_ample(scenario: Scenario, tiers: Iterable[Tier]) -> Scenario:
    for tier in tiers:
        scenario = _with_size(scenario, tier, _ROUND_SIZES[-1])
    return scenario


def _can_be_had(scenario: Scenario) -> bool:
    return scenario.machine.capacity_bytes["gpu"] <= _LARGEST_GPU_BYTES


def _together(changes: list[_Change]) -> _Change:
    """Each was made on top of those before it."""
    options, what = " ".join(c.options for c in changes), ", ".join(c.what for c in changes)
    return _Change(options, what, changes[-1].scenario)


def _more_memory(scenario: Scenario, tier: Tier, nbytes: int) -> _Change:
    more = format_bytes(nbytes - scenario.machine.capacity_bytes[tier])
    what = f"{more} more {TIER_NAMES[tier]} " + ("memory" if tier == "gpu" else "on each node")
    return _Change(f"{_SIZE_OPTIONS[tier]} {spell_size(nbytes)}", what, _with_size(scenario, tier, nbytes))


class Adviser:
    def __init__(self, estimator: Estimator, scenario: Scenario, estimate: Estimate) -> None:
        self._estimator, self._scenario, self._estimate = estimator, scenario, estimate
        self._job, self._trace = scenario.job, estimator.trace(scenario)

    def advise(self) -> list[Advice]:
        if not self._estimate.fits:
            changes = [*self._smaller_passes(self._scenario), *self._other_settings(), *self._larger_tiers()]
            return self._fitting(changes) or self._fitting(self._combinations())
        if not (self._estimate.with_offloadctl.fits and _crawls(self._estimate)):
            return []
        least = self._estimate.with_offloadctl.fit
        planned = (self._planned(change, least) for change in (*self._speed_ups(), *self._other_settings()))
        gains = [(advice.speedup or 0, advice) for advice in planned if advice]
        return [advice for gain, advice in sorted(gains, key=lambda pair: -pair[0]) if gain >= _WORTHWHILE]

    def _fitting(self, changes: Iterable[_Change]) -> list[Advice]:
        return [advice for change in changes if (advice := self._planned(change, Fit.TIGHT))]

    def _planned(self, change: _Change, least: Fit) -> Advice | None:
        scenario, options, before = change.scenario, change.options, self._estimate.traffic
        job = scenario.job
        if scenario.has_total_batch and job.batch * job.accumulate != self._job.batch * self._job.accumulate:
            # Given only one of the two, the other would change to keep the total.
            options += f" --accumulate {job.accumulate}" if "--batch" in options else f" --batch {job.batch}"
        try:
            if given := scenario.speeds.compute_seconds:
                # The user's figure is for the job as it was.
                seconds = float(f"{given * self._effort(scenario) / self._effort(self._scenario):.4g}")
                if not math.isclose(seconds, given, rel_tol=0.01):
                    scenario = replace(scenario, speeds=replace(scenario.speeds, compute_seconds=seconds))
                    options += f" --compute-seconds {seconds:g}"
            after = self._estimator.estimate(scenario)
        except OffloadError:  # Not every model can recompute its layers, for one.
            return None
        if after.with_offloadctl.fit < least:
            return None
        seconds, speedup = after.traffic.iteration_seconds, None
        if self._estimate.fits:
            speedup = before.iteration_seconds / seconds * job.tokens / self._job.tokens
        remark = "" if after.with_offloadctl.keeps_reserve else ", with little to spare"
        return Advice(options, change.what + remark, seconds, speedup)

    def _effort(self, scenario: Scenario) -> float:
        trace = self._estimator.trace(scenario)
        return scenario.job.accumulate * (trace.forward.operations + trace.backward.operations)

    def _other_settings(self) -> Iterator[_Change]:
        scenario, job, estimate = self._scenario, self._job, self._estimate
        if (policy := scenario.policy) and (free := adaptive(policy)) != policy:
            yield _Change("--adaptive", "offloadctl decides what moves", replace(scenario, policy=free))
        if estimate.offload.activation_bytes or not estimate.fits:
            if not job.checkpointing:
                yield _Change("--checkpointing", "fewer activations", _with_job(scenario, checkpointing=True))
            if job.attention == Attention.EAGER:
                fused = _with_job(scenario, attention=Attention.SDPA)
                yield _Change("--attention sdpa", "attention that keeps no scores", fused)
        if estimate.largest_activation.name == THE_LOGITS and not job.chunked_loss:
            chunked = _with_job(scenario, chunked_loss=True)
            yield _Change("--chunked-loss", "a loss that computes the logits in chunks", chunked)
            if not (job.checkpointing or estimate.fits):
                both = _with_job(chunked, checkpointing=True)
                yield _Change("--chunked-loss --checkpointing", "fewer logits and activations", both)
        if job.ranks > 1 and not job.engine.shards_weights:
            with suppress(OffloadError):
                sharded = _with_job(scenario, engine=Engine.ZERO3)
                yield _Change("--zero 3", "the ranks share the weights", sharded)
        if job.optimizer in _ADAMS and job.engine == Engine.NONE:
            narrow = _with_job(scenario, optimizer=OptimizerName.ADAMW_8BIT)
            yield _Change("--optimizer adamw-8bit", "smaller state, and other results", narrow)

    def _speed_ups(self) -> Iterator[_Change]:
        scenario, job, traffic = self._scenario, self._job, self._estimate.traffic
        if disk_bytes := self._estimate.with_offloadctl.peak_bytes["nvme"]:
            usable = 1 - DEFAULT_RESERVE.of(GiB) / GiB
            wanted_bytes = scenario.machine.capacity_bytes["cpu"] + disk_bytes / usable
            for nbytes in [size for size in _ROUND_SIZES if size > wanted_bytes][:1]:
                yield _more_memory(scenario, "cpu", nbytes)
            rate = _MORE_DISKS * scenario.speeds.disk_bytes_per_second
            faster = replace(scenario, speeds=replace(scenario.speeds, disk_bytes_per_second=rate))
            yield _Change(f"--disk-rate {spell_size(rate)}", f"{_MORE_DISKS} times as many disks", faster)
        # Enough passes to take as long as the waiting does now.
        doublings = math.ceil(math.log2(traffic.iteration_seconds / traffic.compute_seconds))
        if (passes := min(job.accumulate << doublings, _MOST_PASSES)) > job.accumulate:
            accumulating = _with_job(scenario, accumulate=passes)
            yield _Change(f"--accumulate {passes}", "a larger batch for each step", accumulating)
        if scenario.machine.home == "gpu" and job.update_on == UpdateOn.COMPUTE:
            on_cpu = _with_job(scenario, update_on=UpdateOn.CPU)
            yield _Change("--update-on cpu", "state does not travel to the GPU", on_cpu)

    def _smaller_passes(self, scenario: Scenario) -> Iterator[_Change]:
        names = {"batch": "the largest batch"}
        if self._estimator.tracer(scenario).blueprint.takes_text:
            names["sequence"] = "the longest sequence"
        for name, what in names.items():
            if (size := self._largest(scenario, name)) is not None:
                yield _Change(f"--{name} {size}", what, _with_job(scenario, **{name: size}))

    def _largest(self, given: Scenario, name: str) -> int | None:
        """A trace is slow, so the search scales the latest one, and only its answer is traced."""
        size, trace, power = getattr(self._job, name), self._trace, 1.0
        sizes = [n for n in _ROUND_NUMBERS if n < size]

        def guess(other: int) -> Fit:
            return fit_of(_with_job(given, **{name: other}), trace.scaled((other / size) ** power))

        if not sizes or not (goal := guess(1)):
            return None
        best = None
        for _ in range(_MOST_TRACES):
            if not (count := bisect_left(sizes, True, key=lambda n: guess(n) < goal)):
                break
            if (found := sizes[count - 1]) < _CLOSE_ENOUGH * (best or 0):
                break
            scenario = _with_job(given, **{name: found})
            try:
                traced = self._estimator.trace(scenario)
            except OffloadError:  # Some models take only some lengths.
                break
            if fit_of(scenario, traced) >= goal:
                best, sizes = found, sizes[count:]
            else:
                sizes = sizes[: count - 1]
            # Attention's scores grow with the square of the sequence.
            growth = math.log(traced.peak_activation_bytes / trace.peak_activation_bytes, found / size)
            size, trace, power = found, traced, min(max(growth, 1), 2)
        return best

    def _tiers(self) -> tuple[Tier, ...]:
        return TIERS[TIERS.index(self._scenario.machine.home) :]

    def _larger_tiers(self) -> Iterator[_Change]:
        for tier in reversed(self._tiers()):
            change = self._least_memory(self._scenario, tier)
            if change and (tier != "gpu" or _can_be_had(change.scenario)):
                yield change

    def _combinations(self) -> Iterator[_Change]:
        """For a job that no one change makes fit. A smaller pass spares it a GPU that may not exist."""
        ample = _with_ample(self._scenario, lower := self._tiers()[1:])
        larger = list(self._larger_machine(self._scenario, self._tiers()))
        if fit_of(ample, self._trace) < Fit.ROOMY and (smaller := next(self._smaller_passes(ample), None)):
            here = replace(self._scenario, job=smaller.scenario.job)
            yield _together([replace(smaller, scenario=here), *self._larger_machine(here, lower)])
            larger = larger if larger and _can_be_had(larger[-1].scenario) else []
        if larger:
            yield _together(larger)

    def _larger_machine(self, scenario: Scenario, tiers: tuple[Tier, ...]) -> Iterator[_Change]:
        """Each tier in turn gets as little as will do, while those below it are ample."""
        for at, tier in enumerate(tiers):
            if change := self._least_memory(_with_ample(scenario, tiers[at + 1 :]), tier):
                scenario = _with_size(scenario, tier, change.scenario.machine.capacity_bytes[tier])
                yield replace(change, scenario=scenario)

    def _least_memory(self, scenario: Scenario, tier: Tier) -> _Change | None:
        """None if more of it does not help."""

        def fit(nbytes: int) -> Fit:
            return fit_of(_with_size(scenario, tier, nbytes), self._estimator.trace(scenario))

        now_bytes = scenario.machine.capacity_bytes[tier]
        sizes = [nbytes for nbytes in _ROUND_SIZES if nbytes > now_bytes]
        if not sizes or not (goal := fit(sizes[-1])) or fit(now_bytes) >= goal:
            return None
        return _more_memory(scenario, tier, sizes[bisect_left(sizes, True, key=lambda n: fit(n) >= goal)])
