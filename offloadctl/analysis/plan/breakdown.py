"""What fills each tier in each phase of a job, given where its tensors are placed."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from offloadctl.analysis.plan.footprint import FROZEN, GRADIENTS, MASTERS, PARAMETERS, STATE, Footprint
from offloadctl.analysis.plan.job import Engine, Job, UpdateOn
from offloadctl.analysis.plan.recorder import Moment
from offloadctl.analysis.plan.trace import Trace
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.units import GiB, MiB

Phase = Literal["set-up", "first step", "steady state", "between steps", "saving"]
Contents = Counter[str]
"""Bytes by what they are."""
Usage = dict[Tier, Contents]

ACTIVATIONS, LOGITS, TEMPORARIES, BUFFERS = "activations", "logits", "step temporaries", "engine buffers"
UNFINISHED, CASTS, WIDENED = "unfinished gradients", "copies of weights", "fp32 gradients"
STAGING, HOLES, SAVING, RUNTIME = "staging", "freed, kept by malloc", "copies for saving", "runtime"

# Python with torch and transformers imported, as measured with torch's CPU build.
_CPU_PROCESS_BYTES = 400 * MiB
# These three are round figures, not measurements.
_CUDA_PROCESS_BYTES = 2 * GiB
_CUDA_CONTEXT_BYTES = 768 * MiB
_NCCL_BYTES = 512 * MiB
# An aligned request needs more than its size, so a tensor does not fit the hole that its equal left, and
# the heap outgrows what is alive in it. By how much varies from run to run: this is a typical figure.
_HEAP_GROWTH = 1.5


def nowhere() -> Usage:
    return {tier: Counter() for tier in TIERS}


@dataclass(frozen=True)
class Breakdown:
    """One rank's."""

    job: Job
    trace: Trace
    footprint: Footprint
    home: Tier
    held: Usage
    """Parameters, gradients, masters and state, when they all exist.

    Below `home` it has the activations that leave, whose blocks are kept from one iteration to the next.
    """
    step_bytes: int
    """What the update takes besides, where it runs."""
    rings: dict[Tier, int]
    paging_bytes: int = 0
    wrapped: bool = False
    trims_heap: bool = False

    @property
    def update_home(self) -> Tier:
        return "cpu" if self.wrapped and self.job.update_on == UpdateOn.CPU else self.home

    @property
    def runtime(self) -> dict[Tier, int]:
        if self.home == "cpu":
            return {"cpu": _CPU_PROCESS_BYTES}
        return {"gpu": _CUDA_CONTEXT_BYTES + _NCCL_BYTES * (self.job.ranks > 1), "cpu": _CUDA_PROCESS_BYTES}

    @property
    def offloaded_activation_bytes(self) -> int:
        return sum(contents[ACTIVATIONS] for contents in self.held.values())

    def phases(self) -> dict[Phase, Usage]:
        # An engine makes masters at set-up. offloadctl by itself waits for the first step.
        unborn = (STATE, MASTERS) if self.wrapped and self.job.engine == Engine.NONE else (STATE,)
        idle = () if self.footprint.gradients_last else (GRADIENTS,)
        between = self._usage(idle, {HOLES: self._hole_bytes(0)})
        return {
            "set-up": self._usage((*unborn, *idle, ACTIVATIONS, WIDENED)),
            "first step": self._fuller(self.in_a_pass(unborn), self.in_a_step(is_first=True)),
            "steady state": self._fuller(self.in_a_pass(), self.in_a_step()),
            "between steps": between,
            "saving": {tier: between[tier] + Counter({SAVING: self._saving_bytes(tier)}) for tier in TIERS},
        }

    def in_a_pass(self, absent: tuple[str, ...] = (), at: Moment | None = None) -> Usage:
        """At the fullest moment of forward and backward, unless one is given."""
        gone_bytes = self.offloaded_activation_bytes
        at_home, highest_heap_bytes = self.held[self.home], self._hole_bytes(0)
        all_along = self.footprint.gradients_last or self.job.accumulate > 1
        lasting_bytes = at_home[GRADIENTS] * all_along
        made_bytes, final_bytes = at_home[GRADIENTS] - lasting_bytes, self.trace.moments[-1].gradient_bytes
        # An offloaded weight is cast again when it is needed.
        cast_share = (at_home[PARAMETERS] + at_home[FROZEN]) / sum(self.footprint.sizes(PARAMETERS, FROZEN))

        def contents(moment: Moment) -> dict[str, int]:
            return {
                # The first to leave are the last to come back.
                ACTIVATIONS: moment.activation_bytes + max(moment.saved_bytes - gone_bytes, 0),
                LOGITS: moment.logit_bytes,
                UNFINISHED: moment.unfinished_bytes,
                CASTS: int(moment.cast_bytes * cast_share),
                GRADIENTS: lasting_bytes + made_bytes * moment.gradient_bytes // final_bytes,
                HOLES: max(highest_heap_bytes - moment.heap_bytes, 0),
            }

        peak = max(map(contents, [at] if at else self.trace.moments), key=lambda each: sum(each.values()))
        usage = self._usage(absent, {BUFFERS: self.footprint.gathered_bytes, STAGING: self.paging_bytes})
        del usage[self.home][GRADIENTS]
        usage[self.home] += Counter(peak)
        return usage

    def in_a_step(self, is_first: bool = False) -> Usage:
        # New state goes into the holes that the activations left.
        taken_bytes = self.trace.moments[-1].heap_bytes + is_first * self.held[self.home][STATE]
        extra = {WIDENED: self.footprint.widened_bytes, HOLES: self._hole_bytes(taken_bytes)}
        usage = self._usage((), extra | {STAGING: self.rings.get("gpu", 0)})
        usage[self.update_home] += Counter({TEMPORARIES: self.step_bytes})
        return usage

    def _usage(self, absent: tuple[str, ...], at_home: dict[str, int] | None = None) -> Usage:
        usage = nowhere()
        for tier in TIERS:
            usage[tier] += Counter({k: nbytes for k, nbytes in self.held[tier].items() if k not in absent})
            usage[tier] += Counter({RUNTIME: self.runtime.get(tier, 0)})
        usage["cpu"] += Counter({STAGING: self.rings.get("cpu", 0)})
        usage[self.home] += Counter({BUFFERS: self.footprint.bucket_bytes}) + Counter(at_home)
        return usage

    def _hole_bytes(self, taken_bytes: int) -> int:
        """malloc's heap stays at its highest, unless offloadctl trims it, as it does when RAM is short."""
        if self.home != "cpu" or self.trims_heap:
            return 0
        most_bytes = max(moment.heap_bytes for moment in self.trace.moments)
        return max(int(_HEAP_GROWTH * most_bytes) - taken_bytes, 0)

    def _saving_bytes(self, tier: Tier) -> int:
        if self.wrapped or tier == "nvme":
            return 0
        job, footprint = self.job, self.footprint
        if job.engine != Engine.GEMINI:
            # torch.save copies one storage at a time off the GPU.
            return (
                max(footprint.sizes(STATE, MASTERS), default=0) if (tier, self.home) == ("cpu", "gpu") else 0
            )
        # Rank 0 collects all state in RAM. On the way, every rank of the node unpickles each parameter's
        # state onto the first GPU, beside that GPU's own buffer for the gather.
        if tier == "cpu":
            return sum(footprint.update.state) * job.ranks // job.ranks_per_node
        gathered_bytes = footprint.update.largest_state_bytes * job.ranks * (job.ranks_per_node + 1)
        return gathered_bytes + _CUDA_CONTEXT_BYTES * (job.ranks_per_node - 1) if self.home == "gpu" else 0

    @staticmethod
    def _fuller(first: Usage, second: Usage) -> Usage:
        return {tier: max(first[tier], second[tier], key=Counter.total) for tier in TIERS}
