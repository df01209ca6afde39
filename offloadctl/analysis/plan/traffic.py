"""What a placement costs in every iteration: bytes moved, time, and wear of the disk."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from offloadctl.analysis.plan.breakdown import ACTIVATIONS, WIDENED, Breakdown, Contents
from offloadctl.analysis.plan.footprint import (
    AVERAGED,
    FROZEN,
    GRADIENTS,
    MASTERS,
    PARAMETERS,
    REFERENCE,
    STATE,
)
from offloadctl.analysis.plan.work import Work
from offloadctl.analysis.recipe import Precision

# What a consumer drive of 2 TB is rated for.
SSD_ENDURANCE_BYTES = 1200 * 10**12
_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Speeds:
    link_bytes_per_second: int
    """Of each GPU, in each direction."""
    disk_bytes_per_second: int
    """Of a node's disks, for reads and writes together."""
    compute_seconds: float | None = None
    """Of an iteration with nothing offloaded."""


@dataclass(frozen=True)
class Traffic:
    """Of one iteration. The link's figures are of each GPU, and the disk's of each node."""

    speeds: Speeds
    to_gpu_bytes: int
    from_gpu_bytes: int
    disk_read_bytes: int
    disk_written_bytes: int
    transfer_seconds: float
    compute_seconds: float
    iteration_seconds: float
    disk_written_bytes_per_day: int
    ssd_days: float | None
    """Until a typical drive has been written as much as it is rated for."""


class _Device(NamedTuple):
    operations_per_second: float
    bytes_per_second: float

    def seconds(self, work: Work) -> float:
        return work.operations / self.operations_per_second + work.touched_bytes / self.bytes_per_second


# Round figures for what training sustains: an A100 in 16 bits and in fp32, and a server's CPU.
_GPU, _GPU_FP32, _CPU = _Device(200e12, 1.5e12), _Device(17e12, 1.5e12), _Device(0.3e12, 0.1e12)


class _Moves(NamedTuple):
    fetched_bytes: int
    stored_bytes: int


def _moves(away: Contents, passes: int) -> tuple[_Moves, _Moves, _Moves]:
    """In all forward passes, in all backward passes, and in the step."""
    weights, updated = away[PARAMETERS] + away[FROZEN], away[STATE] + away[MASTERS] + away[PARAMETERS]
    gradients, updated = away[GRADIENTS], updated + away[AVERAGED] + away[WIDENED]
    return (
        _Moves(passes * (weights + away[REFERENCE]), passes * away[ACTIVATIONS]),
        _Moves(passes * (weights + away[ACTIVATIONS]) + (passes - 1) * gradients, passes * gradients),
        _Moves(updated + gradients, updated),
    )


def _compute_seconds(breakdown: Breakdown) -> list[float]:
    """By phase, as `_moves` has them."""
    job, trace, footprint = breakdown.job, breakdown.trace, breakdown.footprint
    devices = {"gpu": _GPU_FP32 if job.precision == Precision.FP32 else _GPU, "cpu": _CPU}
    device = devices[breakdown.home]
    stepped_bytes = 2 * sum(footprint.sizes(STATE, MASTERS, PARAMETERS)) + sum(footprint.sizes(GRADIENTS))
    return [
        job.accumulate * (1 + job.reference) * device.seconds(trace.forward),
        job.accumulate * device.seconds(trace.backward),
        devices[breakdown.update_home].seconds(Work(touched_bytes=stepped_bytes)),
    ]


def _over_the_link(breakdown: Breakdown) -> tuple[_Moves, ...]:
    held = breakdown.held
    away: Contents = held["cpu"] + held["nvme"] if breakdown.home == "gpu" else Counter()
    forward, backward, step = _moves(away, breakdown.job.accumulate)
    if breakdown.update_home != breakdown.home:
        weight_bytes, gradient_bytes = (held["gpu"][label] for label in (PARAMETERS, GRADIENTS))
        step = _Moves(weight_bytes + away[AVERAGED], weight_bytes + gradient_bytes + away[AVERAGED])
    return forward, backward, step


def traffic_of(breakdown: Breakdown, speeds: Speeds) -> Traffic:
    job, compute = breakdown.job, _compute_seconds(breakdown)
    if speeds.compute_seconds is not None:
        compute = [seconds * speeds.compute_seconds / sum(compute) for seconds in compute]
    link, disk = _over_the_link(breakdown), _moves(breakdown.held["nvme"], job.accumulate)
    # The link works both ways at once, and beside the disk.
    transfers = [
        max(max(a) / speeds.link_bytes_per_second, job.ranks_per_node * sum(b) / speeds.disk_bytes_per_second)
        for a, b in zip(link, disk, strict=True)
    ]
    seconds = sum(map(max, compute, transfers))
    up, down = map(sum, zip(*link, strict=True))
    read, written = (job.ranks_per_node * sum(column) for column in zip(*disk, strict=True))
    per_day = round(written * _DAY_SECONDS / seconds)
    days = SSD_ENDURANCE_BYTES / per_day if per_day else None
    return Traffic(speeds, up, down, read, written, sum(transfers), sum(compute), seconds, per_day, days)
