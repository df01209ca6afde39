"""Runs each mode in a fresh process, and puts their figures side by side."""

import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.analysis.bench.results import Results, Row, Run, Setup, Spread, Status, format_size
from offloadctl.analysis.bench.workload import MODE_NAMES, Mode, Workload
from offloadctl.errors import CapacityError, OffloadError
from offloadctl.units import GiB, MiB

SWEEP_POINTS = 5
_SWEEP_ENDS = ("none", "nvme-all")
_KILLED = "its process was killed with SIGKILL, which is what the kernel does when RAM runs out"


class Progress(Protocol):
    def describe(self, description: str) -> None: ...

    def advance(self, amount: float = 1) -> None: ...


def _in_training(function: str, *arguments: object) -> Any:
    """Imports torch in the child alone, so that the parent adds next to nothing to what is measured."""
    # torch would create this folder for a compiler that never runs.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.gettempdir())
    from offloadctl.analysis.bench import training

    return getattr(training, function)(*arguments)


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    mode_names: Collection[str] = MODE_NAMES
    rounds: int = 1
    sweep: bool = False
    cpu_limit_bytes: int | None = None
    gpu_limit_bytes: int | None = None

    @property
    def modes(self) -> list[Mode]:
        """From the least offload to the most, whatever order they were asked for in."""
        wanted = {*self.mode_names, *(_SWEEP_ENDS if self.sweep else ())}
        adaptive = Mode("adaptive", self.cpu_limit_bytes, self.gpu_limit_bytes)
        return [adaptive if name == "adaptive" else Mode(name) for name in MODE_NAMES if name in wanted]

    @property
    def total_steps(self) -> int:
        return (len(self.modes) + SWEEP_POINTS * self.sweep) * self.rounds * (self.workload.steps + 1)

    def prepare(self) -> Setup:
        """Raises for whatever would make every mode fail alike."""
        setup: Setup | Failure = in_fresh_process(partial(_in_training, "prepare", self.workload))
        if isinstance(setup, Failure):
            cause = "" if setup.error_type else f"cannot prepare {self.workload.model}: "
            raise OffloadError(cause + setup.reason)
        if self.gpu_limit_bytes and setup.gpu_name is None:
            raise OffloadError("a GPU limit was given, but the model computes on the CPU")
        return setup

    def measure(self, setup: Setup, progress: Progress) -> Results:
        rows = self._rows(self.modes, setup, progress)
        results = Results(self.workload, setup, rows, self.cpu_limit_bytes, self.gpu_limit_bytes)
        if self.sweep:
            swept = self._rows(sweep_modes(results), setup, progress)
            rows = rows + [replace(row, is_sweep=True) for row in swept]
        return replace(results, rows=_with_losses_compared(rows))

    def _rows(self, modes: Sequence[Mode], setup: Setup, progress: Progress) -> list[Row]:
        """The modes take turns, since a machine's speed drifts."""
        outcomes: dict[Mode, list[Run | Failure]] = {mode: [] for mode in modes}
        for index in range(self.rounds):
            for mode, so_far in outcomes.items():
                if not any(isinstance(outcome, Failure) for outcome in so_far):
                    progress.describe(self._description(mode, index))
                    train = partial(_in_training, "train", mode, self.workload, setup)
                    so_far.append(in_fresh_process(train, on_tick=progress.advance))
        return [_row(mode, self.workload, so_far) for mode, so_far in outcomes.items()]

    def _description(self, mode: Mode, round_index: int) -> str:
        limit_bytes = mode.gpu_limit_bytes or mode.cpu_limit_bytes
        under = f" under {format_size(limit_bytes)}" if limit_bytes else ""
        turn = f", round {round_index + 1} of {self.rounds}" if self.rounds > 1 else ""
        return f"Training in mode {mode.name}{under}{turn}"


def sweep_modes(results: Results) -> list[Mode]:
    """`adaptive` under limits that are spread evenly from the highest peak down to the lowest."""
    memory = results.setup.compute_memory
    # A small model's nvme-all can peak highest of all, because of its staging buffers.
    peaks = [row.peak_bytes(memory) for row in results.finished if row.mode != "nvme-all"]
    top_bytes = max(peaks, default=0)
    gap_bytes = (
        top_bytes - min((row.peak_bytes(memory) for row in results.finished), default=0)
    ) / SWEEP_POINTS
    if gap_bytes <= 0:
        return []
    limits = dict.fromkeys(_round_size(top_bytes - index * gap_bytes) for index in range(SWEEP_POINTS))
    if memory == "cpu":
        return [Mode("adaptive", cpu_limit_bytes=limit) for limit in limits]
    return [Mode("adaptive", results.cpu_limit_bytes, limit) for limit in limits]


def _round_size(nbytes: float) -> int:
    """To three digits, as a person would write a limit."""
    unit_bytes = GiB if nbytes >= 10 * GiB else MiB
    return max(round(float(f"{nbytes / unit_bytes:.3g}") * unit_bytes / MiB), 1) * MiB


def _row(mode: Mode, workload: Workload, outcomes: Sequence[Run | Failure]) -> Row:
    row = Row(mode.name, Status.OK, 0, mode.policy(workload), mode.cpu_limit_bytes, mode.gpu_limit_bytes)
    if isinstance(failure := outcomes[-1], Failure):
        ran_out = failure.was_killed or failure.error_type is CapacityError
        return replace(
            row,
            status=Status.OUT_OF_MEMORY if ran_out else Status.FAILED,
            reason=_KILLED if failure.was_killed else failure.reason,
            peak_rss_bytes=failure.peak_rss_bytes,
        )
    runs = [run for run in outcomes if isinstance(run, Run)]
    return replace(
        row,
        peak_rss_bytes=max(run.peak_rss_bytes for run in runs),
        peak_gpu_bytes=max(run.peak_gpu_bytes or 0 for run in runs) or None,
        page_cache_bytes=max(run.page_cache_bytes for run in runs),
        disk_bytes=max(run.disk_bytes for run in runs),
        written_bytes_per_step=max(run.written_bytes_per_step for run in runs),
        activation_bytes=max(sum(run.activation_bytes.values()) for run in runs),
        step_seconds=Spread.of([seconds for run in runs for seconds in run.step_seconds]),
        runs=runs,
    )


def _with_losses_compared(rows: list[Row]) -> list[Row]:
    """Exactly, with the first run of all. A loss that is not a number matches nothing."""
    runs = [run for row in rows for run in row.runs]

    def compared(row: Row) -> Row:
        others = [run for run in row.runs if run is not runs[0]]
        pairs = [pair for run in others for pair in zip(run.losses, runs[0].losses, strict=True)]
        return replace(row, losses_match=all(ours == first for ours, first in pairs) if others else None)

    return [compared(row) for row in rows]
