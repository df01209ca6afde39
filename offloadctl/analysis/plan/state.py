"""An optimizer's state, and the temporaries of its step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from offloadctl.analysis.plan.blueprint import Weight
from offloadctl.analysis.plan.job import Engine, Job
from offloadctl.analysis.recipe import OptimizerName
from offloadctl.update.config import UpdateConfig
from offloadctl.update.state_probe import StateProbe
from offloadctl.update.units import unit_of

# bitsandbytes has a scale for each block of this many elements, and leaves smaller tensors in fp32.
_BLOCK_ELEMENTS, _LEAST_8_BIT_ELEMENTS = 256, 4096


@dataclass(frozen=True)
class Update:
    """The optimizer's part."""

    state: list[int]
    largest_state_bytes: int
    """All that belongs to one tensor."""
    largest_bytes: int
    """Of the tensors that it steps."""
    temporary_bytes: int
    """Of its own, undivided step."""
    temporaries: float
    """In sizes of what is stepped."""
    is_sliced: bool


class _Step(NamedTuple):
    """Of one tensor."""

    state: tuple[int, ...]
    temporaries: float = 0.0
    is_sliced: bool = False
    is_foreach: bool = False


@lru_cache(maxsize=4096)
def _step_of(name: OptimizerName, shape: torch.Size, dtype: torch.dtype, on_gpu: bool) -> _Step:
    """Asks the real optimizer, through the controller's probe."""
    if name == OptimizerName.ADAMW_8BIT:
        # From its format, so that planning needs no bitsandbytes. Its kernel works in place.
        if (elements := shape.numel()) < _LEAST_8_BIT_ELEMENTS:
            return _Step(2 * (4 * elements,))
        return _Step(2 * (elements, 4 * -(-elements // _BLOCK_ELEMENTS)))
    optimizer = name.of([torch.zeros(1, 1, requires_grad=True)])
    group = optimizer.param_groups[0]
    if on_gpu and group.get("foreach", False) is None and not group.get("fused"):
        group["foreach"] = True
    param = torch.empty(shape, dtype=dtype, device="meta")
    # Adagrad may create state only in its constructor, and the probe then starts from that.
    optimizer.state[param] = optimizer.state[group["params"][0]]
    profile = StateProbe(optimizer).profile(group, param, UpdateConfig(False, on_cpu=True), {})
    return _Step(
        tuple(tensor.nbytes for tensor in profile.state_of(param).values()),
        profile.temporaries,
        unit_of(optimizer) == "slice" and (on_gpu or dtype == torch.float32),
        bool(group.get("foreach")),
    )


def _optimizer_of(weight: Weight, job: Job) -> OptimizerName:
    """Muon is for the matrices inside a model, and AdamW steps the rest."""
    is_left_over = job.optimizer == OptimizerName.MUON and not weight.is_inner_matrix
    return OptimizerName.ADAMW_FUSED if is_left_over else job.optimizer


def update_of(job: Job, stepped: Sequence[Weight], on_gpu: bool) -> Update:
    dtype = torch.float32 if job.precision.update_bytes == 4 else torch.bfloat16
    steps = [_step_of(_optimizer_of(weight, job), weight.shape, dtype, on_gpu) for weight in stepped]
    sizes = [weight.shape.numel() * dtype.itemsize for weight in stepped]
    temporaries = [int(step.temporaries * nbytes) for step, nbytes in zip(steps, sizes, strict=True)]
    # ZeRO-3 steps one sub-group at a time.
    is_at_once = steps[0].is_foreach and job.engine != Engine.ZERO3
    return Update(
        state=[nbytes for step in steps for nbytes in step.state],
        largest_state_bytes=max(sum(step.state) for step in steps),
        largest_bytes=max(sizes),
        temporary_bytes=sum(temporaries) if is_at_once else max(temporaries),
        temporaries=max(temporaries) / max(sizes),
        is_sliced=all(step.is_sliced for step in steps),
    )
