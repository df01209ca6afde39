"""What a placement costs at every step: bytes moved, time, and wear of the disk."""

from dataclasses import dataclass

from offloadctl.analysis.plan.breakdown import ACTIVATIONS, GRADIENTS, PARAMETERS, Breakdown, Contents
from offloadctl.analysis.recipe import Precision

_DAY_SECONDS = 86_400
# Round figures for what training sustains: an A100 in 16 bits and in fp32, and a server's CPU.
_GPU_FLOPS, _GPU_FP32_FLOPS, _CPU_FLOPS = 150e12, 15e12, 0.3e12


@dataclass(frozen=True)
class Speeds:
    link_bytes_per_second: int
    """Of each GPU, in each direction."""
    disk_bytes_per_second: int
    """Of a node's disks, for reads and writes together."""
    compute_seconds: float | None = None
    """Of a step with nothing offloaded."""


@dataclass(frozen=True)
class Traffic:
    """Of one step. The link's figures are of each GPU, and the disk's of each node."""

    speeds: Speeds
    to_gpu_bytes: int
    from_gpu_bytes: int
    disk_read_bytes: int
    disk_written_bytes: int
    transfer_seconds: float
    compute_seconds: float
    disk_written_bytes_per_day: int


def _fetched_and_stored(away: Contents, passes: int) -> tuple[int, int]:
    """Weights are fetched for forward, backward and the update. Gradients and activations, once a pass."""
    both_ways = away.total() + (passes - 1) * (away[GRADIENTS] + away[ACTIVATIONS])
    return both_ways + 2 * passes * away[PARAMETERS], both_ways


def _compute_seconds(breakdown: Breakdown) -> float:
    job = breakdown.job
    gpu_flops = _GPU_FP32_FLOPS if job.precision == Precision.FP32 else _GPU_FLOPS
    tokens = job.batch * job.sequence * job.accumulate
    operations = (8 if job.checkpointing else 6) * breakdown.trace.parameters * tokens
    return operations / (gpu_flops if breakdown.home == "gpu" else _CPU_FLOPS)


def traffic_of(breakdown: Breakdown, speeds: Speeds) -> Traffic:
    job, held = breakdown.job, breakdown.held
    up, down = (
        _fetched_and_stored(held["cpu"] + held["nvme"], job.accumulate) if breakdown.home == "gpu" else (0, 0)
    )
    read, written = (
        job.ranks_per_node * nbytes for nbytes in _fetched_and_stored(held["nvme"], job.accumulate)
    )
    # The link works both ways at once, and beside the disk. But activations are all out before any returns.
    link_bytes = up + job.accumulate * breakdown.offloaded_activation_bytes if up else 0
    transfer = max(link_bytes / speeds.link_bytes_per_second, (read + written) / speeds.disk_bytes_per_second)
    compute = _compute_seconds(breakdown) if speeds.compute_seconds is None else speeds.compute_seconds
    per_day = round(written * _DAY_SECONDS / (compute + transfer)) if written else 0
    return Traffic(speeds, up, down, read, written, transfer, compute, per_day)
