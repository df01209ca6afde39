"""What the benchmark measured. These are also its JSON."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from offloadctl.analysis.bench.workload import Workload
from offloadctl.units import GiB, MiB, format_bytes

Memory = Literal["gpu", "cpu"]
PARTS = {
    "libraries": "Python and libraries",
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "staging": "staging",
    "transient": "activations and temporaries",
}


def format_size(nbytes: int) -> str:
    """A tenth of a GiB is too coarse to tell two modes of a small model apart."""
    return f"{nbytes / MiB:.0f} MiB" if 10 * MiB <= abs(nbytes) < 10 * GiB else format_bytes(nbytes)


@dataclass(frozen=True)
class Setup:
    device: str
    gpu_name: str | None
    parameters: int
    parameter_bytes: int
    torch_version: str
    threads: int

    @property
    def compute_memory(self) -> Memory:
        return "cpu" if self.gpu_name is None else "gpu"


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


@dataclass(frozen=True)
class Run:
    """One process's training."""

    peak_rss_bytes: int
    peak_gpu_bytes: int | None
    parts: dict[Memory, dict[str, int]]
    """What each peak is made of, by the keys of PARTS."""
    swapped_out_bytes: int
    """What the kernel moved to the system's swap, which RSS misses."""
    page_cache_bytes: int
    disk_bytes: int
    written_bytes_per_step: int
    offloaded_bytes: int
    activation_bytes: dict[str, int]
    """What "cpu" and "nvme" held of offloaded activations in the last step."""
    engine: str | None
    step_seconds: list[float]
    losses: list[float]


class Status(StrEnum):
    OK = "ok"
    OUT_OF_MEMORY = "out of memory"
    FAILED = "failed"


@dataclass(frozen=True)
class Row:
    """A mode over all its rounds. Sizes are the largest of any round, and times are of all steps."""

    mode: str
    status: Status
    peak_rss_bytes: int
    """Of a mode that did not finish, the last that was seen."""
    policy: dict[str, Any] | None
    cpu_limit_bytes: int | None = None
    gpu_limit_bytes: int | None = None
    is_sweep: bool = False
    reason: str | None = None
    peak_gpu_bytes: int | None = None
    page_cache_bytes: int | None = None
    disk_bytes: int | None = None
    written_bytes_per_step: int | None = None
    activation_bytes: int | None = None
    """Offloaded ones, in all tiers."""
    step_seconds: Spread | None = None
    losses_match: bool | None = None
    """None for the mode that the others are compared with."""
    runs: list[Run] = field(default_factory=list)

    @property
    def label(self) -> str:
        limits = [format_size(n) for n in (self.gpu_limit_bytes, self.cpu_limit_bytes) if n]
        return f"{self.mode} {' + '.join(limits)}".strip()

    @property
    def seconds(self) -> float:
        return self.step_seconds.median if self.step_seconds else math.nan

    def peak_bytes(self, memory: Memory) -> int:
        return self.peak_rss_bytes if memory == "cpu" else self.peak_gpu_bytes or 0

    def parts(self, memory: Memory) -> dict[str, int]:
        highest = max(self.runs, key=lambda run: sum(run.parts[memory].values()))
        return highest.parts[memory]


@dataclass(frozen=True)
class Results:
    workload: Workload
    setup: Setup
    rows: list[Row]
    cpu_limit_bytes: int | None = None
    gpu_limit_bytes: int | None = None

    @property
    def finished(self) -> list[Row]:
        return [row for row in self.rows if row.status is Status.OK]

    @property
    def memories(self) -> list[Memory]:
        return ["cpu"] if self.setup.gpu_name is None else ["gpu", "cpu"]

    @property
    def title(self) -> str:
        workload, setup = self.workload, self.setup
        where = setup.gpu_name or f"the CPU with {setup.threads} thread{'s' * (setup.threads > 1)}"
        return (
            f"{workload.model}, {setup.parameters / 1e6:,.0f}M parameters, {workload.precision}, "
            f"{workload.optimizer}, {workload.batch}x{workload.sequence} tokens, on {where}"
        )

    @property
    def has_problems(self) -> bool:
        failed = any(row.status is Status.FAILED for row in self.rows)
        differ = any(row.losses_match is False for row in self.rows)
        return failed or (differ and self.workload.deterministic)

    def finished_mode(self, name: str) -> Row | None:
        return next((row for row in self.finished if row.mode == name and not row.is_sweep), None)

    def saved_bytes(self, row: Row) -> int:
        """Of the memory that the model computes in, against the baseline."""
        memory = self.setup.compute_memory
        return self.finished[0].peak_bytes(memory) - row.peak_bytes(memory)

    def time_lost(self, row: Row) -> float:
        """As a share of the baseline's step."""
        return row.seconds / self.finished[0].seconds - 1
