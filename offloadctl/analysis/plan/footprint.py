"""What one rank holds under each engine at its default settings, wherever that is placed."""

from dataclasses import dataclass, replace

import torch

from offloadctl.analysis.plan.job import Engine, Job
from offloadctl.analysis.plan.trace import Trace
from offloadctl.policy.placement import Kind
from offloadctl.update.config import UpdateConfig
from offloadctl.update.state_probe import StateProbe
from offloadctl.update.units import unit_of

# DeepSpeed's reduce_bucket_size, sub_group_size and stage3_max_live_parameters, in elements.
_ZERO_BUCKET = 500_000_000
_ZERO_SUB_GROUP = 1_000_000_000
_ZERO_LIVE = 1_000_000_000
# The chunk in use, the next one, and one of gradients. A chunk holds at least the largest parameter.
_GEMINI_GATHERED_CHUNKS = 3
_BESIDE_THE_MODEL = (Kind.OPTIMIZER, Kind.ACTIVATION)
_BUT_WEIGHTS = (*_BESIDE_THE_MODEL, Kind.GRADIENT)
_EVERYTHING = (*_BUT_WEIGHTS, Kind.PARAMETER)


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


@dataclass(frozen=True)
class Footprint:
    """Each list has the bytes of single tensors."""

    weights: list[int]
    gradients: list[int]
    masters: list[int]
    update: Update
    movable: tuple[Kind, ...] = _BESIDE_THE_MODEL
    """In the order in which they leave."""
    gradients_last: bool = False
    """Whether they are there between steps too."""
    bucket_bytes: int = 0
    gathered_bytes: int = 0
    """Whole weights, while a pass uses them."""
    widened_bytes: int = 0
    """The engine's fp32 copy of the gradients, during a step."""
    widened_away_bytes: int = 0
    """What that copy takes instead among the state, once gradients may leave."""


def _update(job: Job, shapes: list[torch.Size], on_gpu: bool) -> Update:
    """Asks the real optimizer, through the controller's probe."""
    dtype = torch.float32 if job.precision.update_bytes == 4 else torch.bfloat16
    optimizer = job.optimizer.of([torch.zeros(1, requires_grad=True)])
    probe, group = StateProbe(optimizer), optimizer.param_groups[0]
    if on_gpu and group["foreach"] is None and not group.get("fused"):
        group["foreach"] = True
    states, temporaries = {}, 0.0
    for shape in set(shapes):
        param = torch.empty(shape, dtype=dtype, device="meta")
        # Adagrad may create state only in its constructor, and the probe then starts from that.
        optimizer.state[param] = optimizer.state[group["params"][0]]
        profile = probe.profile(group, param, UpdateConfig(False, on_cpu=True), {})
        states[shape] = [tensor.nbytes for tensor in profile.state_of(param).values()]
        temporaries = max(temporaries, profile.temporaries)
    sizes = [shape.numel() * dtype.itemsize for shape in shapes]
    # ZeRO-3 steps one sub-group at a time.
    at_once = sum(sizes) if group["foreach"] and job.engine != Engine.ZERO3 else max(sizes)
    return Update(
        state=[nbytes for shape in shapes for nbytes in states[shape]],
        largest_state_bytes=max(map(sum, states.values())),
        largest_bytes=max(sizes),
        temporary_bytes=int(temporaries * at_once),
        temporaries=temporaries,
        is_sliced=unit_of(optimizer) == "slice" and (on_gpu or dtype == torch.float32),
    )


def _pieces(elements: int, most: int) -> list[int]:
    return [min(most, elements - start) for start in range(0, elements, most)]


def _plain(job: Job, trace: Trace, on_gpu: bool, wrapped: bool) -> Footprint:
    weights = [shape.numel() * job.precision.weight_bytes for shape in trace.shapes]
    masters = [4 * shape.numel() for shape in trace.shapes] if job.precision.has_masters else []
    alone = Footprint(weights, weights, masters, _update(job, trace.shapes, on_gpu))
    alone = replace(alone, widened_bytes=0 if wrapped else sum(masters))
    if job.ranks == 1:
        return replace(alone, movable=_EVERYTHING)
    return replace(alone, bucket_bytes=sum(weights))


def _zero(job: Job, trace: Trace, on_gpu: bool) -> Footprint:
    width, share = job.precision.weight_bytes, -(-trace.parameters // job.ranks)
    # On the CPU, the part of a bucket that is never touched takes no memory.
    bucket_bytes = width * (_ZERO_BUCKET if on_gpu else min(_ZERO_BUCKET, trace.parameters))
    if job.engine != Engine.ZERO3:
        return Footprint(
            weights=[trace.parameters * width],
            gradients=[width * (trace.parameters if job.engine == Engine.ZERO1 else share)],
            masters=[4 * share],
            update=_update(job, [torch.Size([share])], on_gpu),
            movable=_BUT_WEIGHTS,
            bucket_bytes=bucket_bytes,
            widened_bytes=4 * share,
            widened_away_bytes=4 * share,
        )
    groups, has_masters = _pieces(share, _ZERO_SUB_GROUP), job.precision.has_masters
    return Footprint(
        weights=[width * elements for elements in groups],
        gradients=[width * share],
        masters=[4 * elements for elements in groups] if has_masters else [],
        update=_update(job, [torch.Size([elements]) for elements in groups], on_gpu),
        movable=_EVERYTHING if has_masters else _BUT_WEIGHTS,
        gradients_last=True,
        bucket_bytes=bucket_bytes,
        gathered_bytes=width * min(trace.parameters, _ZERO_LIVE),
        widened_bytes=4 * groups[0],
        widened_away_bytes=4 * share,
    )


def _gemini(job: Job, trace: Trace, on_gpu: bool, wrapped: bool) -> Footprint:
    shares = [-(-shape.numel() // job.ranks) for shape in trace.shapes]
    weights = [2 * share for share in shares]
    update = _update(job, [torch.Size([share]) for share in shares], on_gpu)
    return Footprint(
        weights=weights,
        # With masters of its own, Gemini writes gradients over the 16-bit weights.
        gradients=weights if wrapped or job.accumulate > 1 else [],
        masters=[4 * share for share in shares],
        # By itself it takes only fused optimizers.
        update=update if wrapped else replace(update, temporary_bytes=0),
        movable=_EVERYTHING,
        gathered_bytes=_GEMINI_GATHERED_CHUNKS * 2 * max(shape.numel() for shape in trace.shapes),
    )


def footprint_of(job: Job, trace: Trace, on_gpu: bool, wrapped: bool) -> Footprint:
    """`wrapped` is with offloadctl."""
    if job.engine == Engine.NONE:
        return _plain(job, trace, on_gpu, wrapped)
    return _gemini(job, trace, on_gpu, wrapped) if job.engine == Engine.GEMINI else _zero(job, trace, on_gpu)
