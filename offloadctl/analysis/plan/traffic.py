"""What a placement costs in every iteration: bytes moved, time, and wear of the disk.

This is the one place that follows the runtime's schedule. benchmarks/plan_clock.py holds it against that.
"""

from collections import Counter
from dataclasses import dataclass
from operator import add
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
from offloadctl.analysis.plan.job import Engine, Job
from offloadctl.analysis.plan.machine import Speeds
from offloadctl.analysis.plan.work import Work
from offloadctl.analysis.recipe import Precision

# What a consumer drive of 2 TB is rated for.
SSD_ENDURANCE_BYTES = 1200 * 10**12
_DAY_SECONDS = 86_400
# Round figures for products of matrices: an A100 in 16 bits and in fp32, and a server's CPU.
_GPU_TFLOPS, _GPU_FP32_TFLOPS, _CPU_TFLOPS = 220, 17, 0.3
# On a GPU, further kernels widen the gradient, take edits of a weight over into its master, and round that.
_MASTER_PASSES = 11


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


class _Moves(NamedTuple):
    fetched_bytes: int
    stored_bytes: int


def _moves(away: Contents, job: Job) -> list[_Moves]:
    """By phase: all forward passes, all backward passes, and the step. Clipping moves nothing."""
    weights, gradients, passes = away[PARAMETERS] + away[FROZEN], away[GRADIENTS], job.accumulate
    for_backward = weights * (1 + job.checkpointing) + away[ACTIVATIONS]
    updated = sum(away[label] for label in (STATE, MASTERS, PARAMETERS, AVERAGED, WIDENED))
    for_reference = away[FROZEN] * job.reference if job.lora else away[REFERENCE]
    writes = passes + (job.ranks > 1 and job.engine == Engine.NONE)  # DDP copies the averages into them.
    return [
        _Moves(passes * (weights + for_reference), passes * away[ACTIVATIONS]),
        _Moves(passes * for_backward + (writes - 1) * gradients, writes * gradients),
        _Moves(updated + gradients, updated),
    ]


def _over_the_link(breakdown: Breakdown) -> list[_Moves]:
    held = breakdown.held
    away: Contents = held["cpu"] + held["nvme"] if breakdown.home == "gpu" else Counter()
    moves = _moves(away, breakdown.job)
    if breakdown.update_home != breakdown.home:
        # What the optimizer steps goes down with its gradients, and comes up again.
        weights, gradients = (held["gpu"][label] for label in (PARAMETERS, GRADIENTS))
        if breakdown.footprint.widened_away_bytes:
            weights, gradients = held["gpu"][MASTERS], breakdown.footprint.widened_away_bytes - away[WIDENED]
        moves[-1] = _Moves(weights + away[AVERAGED], weights + gradients + away[AVERAGED])
    return moves


def _on_the_disk(job: Job, away: Contents) -> list[_Moves]:
    """Of a whole node."""
    return [_Moves(*(job.ranks_per_node * n for n in moves)) for moves in _moves(away, job)]


def _waiting_seconds(breakdown: Breakdown, speeds: Speeds) -> list[float]:
    """By phase, for the transfers of weights and gradients that no computing hides."""
    job, held = breakdown.job, breakdown.held
    # What comes from the disk needs slots, and gets them only once a pass waits for it.
    forward, backward, _ = (
        moves.fetched_bytes / speeds.disk_bytes_per_second
        for moves in _on_the_disk(job, Counter({**held["nvme"], ACTIVATIONS: 0}))
    )
    # Backward begins and ends with the largest tensors, the output layer's and the embedding's.
    ends_bytes = 2 * max(weight.nbytes for weight in breakdown.trace.weights if weight.is_trained)
    in_ram_bytes = held["cpu"][GRADIENTS] * (breakdown.home == "gpu")
    backward += job.accumulate * min(ends_bytes, in_ram_bytes) / speeds.link_bytes_per_second
    return [forward, backward, 0]


def _compute_seconds(breakdown: Breakdown, speeds: Speeds) -> list[float]:
    """By phase."""
    job, trace, footprint = breakdown.job, breakdown.trace, breakdown.footprint
    gpu_tflops = _GPU_FP32_TFLOPS if job.precision == Precision.FP32 else _GPU_TFLOPS
    tflops = speeds.tflops or (gpu_tflops if breakdown.home == "gpu" else _CPU_TFLOPS)
    rates = {"gpu": speeds.gpu_bytes_per_second, "cpu": speeds.ram_bytes_per_second / job.ranks_per_node}
    rate, gradient_bytes = rates[breakdown.home], sum(footprint.sizes(GRADIENTS))

    def of_passes(work: Work) -> float:
        products = max(work.operations / (tflops * 1e12), work.factor_bytes / rate)
        return job.accumulate * (products + work.touched_bytes / rate)

    stepped_bytes = 2 * sum(footprint.sizes(STATE, MASTERS, PARAMETERS)) + gradient_bytes
    if breakdown.update_home == "gpu" and breakdown.job.engine == Engine.NONE:
        stepped_bytes += _MASTER_PASSES * sum(footprint.sizes(MASTERS))
    seconds = [
        of_passes(trace.forward) * (1 + job.reference),
        # Each pass but the first adds to the gradients, and clipping reads and scales them.
        of_passes(trace.backward) + 3 * job.accumulate * gradient_bytes / rate,
        stepped_bytes / rates[breakdown.update_home],
    ]
    return [each * (speeds.compute_seconds or sum(seconds)) / sum(seconds) for each in seconds]


def traffic_of(breakdown: Breakdown, speeds: Speeds, defers_step: bool) -> Traffic:
    job, compute = breakdown.job, _compute_seconds(breakdown, speeds)
    link, disk = _over_the_link(breakdown), _on_the_disk(job, breakdown.held["nvme"])
    # The link works both ways at once, beside the disk and beside the computing.
    transfers = [
        max(max(a) / speeds.link_bytes_per_second, sum(b) / speeds.disk_bytes_per_second)
        for a, b in zip(link, disk, strict=True)
    ]
    phases = list(map(max, map(add, compute, _waiting_seconds(breakdown, speeds)), transfers))
    if defers_step:
        # The first forward pass runs in the time in which the step leaves the device idle.
        idle_seconds = phases[-1] - compute[-1] * (breakdown.update_home == breakdown.home)
        phases[0] -= min(compute[0] / job.accumulate / (1 + job.reference), idle_seconds)
    up, down = map(sum, zip(*link, strict=True))
    read, written = map(sum, zip(*disk, strict=True))
    per_day = round(written * _DAY_SECONDS / sum(phases))
    days = SSD_ENDURANCE_BYTES / per_day if per_day else None
    return Traffic(speeds, up, down, read, written, sum(transfers), sum(compute), sum(phases), per_day, days)
