"""What one rank holds under each engine, wherever that is placed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from offloadctl.analysis.plan.blueprint import Weight
from offloadctl.analysis.plan.job import Engine, Job, UpdateOn
from offloadctl.analysis.plan.state import Update, update_of
from offloadctl.policy.placement import Kind

PARAMETERS, FROZEN = "parameters", "frozen parameters"
REFERENCE, AVERAGED = "reference model", "averaged model"
GRADIENTS, MASTERS, STATE = "gradients", "fp32 masters", "optimizer state"
WEIGHTS = (PARAMETERS, FROZEN, REFERENCE, AVERAGED)
KINDS = dict.fromkeys(WEIGHTS, Kind.PARAMETER) | {
    GRADIENTS: Kind.GRADIENT,
    MASTERS: Kind.OPTIMIZER,
    STATE: Kind.OPTIMIZER,
}

# The chunk in use, the next one, and one of gradients. A chunk holds at least the largest parameter.
_GEMINI_GATHERED_CHUNKS = 3


@dataclass(frozen=True)
class Footprint:
    tensors: dict[str, list[int]]
    """The bytes of single tensors, by what they are. State is in `update`."""
    update: Update
    staying: tuple[str, ...] = ()
    """What the engine does not let go."""
    gradients_last: bool = False
    """Whether they are there between steps too."""
    bucket_bytes: int = 0
    gathered_bytes: int = 0
    """Whole weights, while a pass uses them."""
    fetched_bytes: int = 0
    """What an engine's weights are fetched in, if that is more than it gathers from."""
    widened_bytes: int = 0
    """The engine's fp32 copy of the gradients, during a step."""
    widened_away_bytes: int = 0
    """What that copy takes instead among the state, once gradients may leave."""

    def sizes(self, *labels: str) -> list[int]:
        return [n for label in labels for n in (self.update.state if label == STATE else self.tensors[label])]


def _pieces(elements: int, most: int) -> list[int]:
    return [min(most, elements - start) for start in range(0, elements, most)]


def _share(amount: int, job: Job) -> int:
    return -(-amount // job.ranks)


def _flat(elements: int) -> Weight:
    """An engine's fp32 master."""
    return Weight(torch.Size([elements]), 4 * elements, is_trained=True, is_inner_matrix=False)


def _plain(job: Job, trained: list[Weight], on_gpu: bool, wrapped: bool) -> Footprint:
    weights = [weight.nbytes for weight in trained]
    # Adapters may be in fp32 beside a 16-bit model.
    has_masters = job.precision.has_masters and trained[0].nbytes < 4 * trained[0].shape.numel()
    masters = [2 * nbytes for nbytes in weights] if has_masters else []
    return Footprint(
        {PARAMETERS: weights, GRADIENTS: weights, MASTERS: masters},
        update_of(job, trained, on_gpu),
        bucket_bytes=sum(weights) if job.ranks > 1 else 0,
        widened_bytes=0 if wrapped else sum(masters),
    )


def _zero(job: Job, weights: Sequence[Weight], on_gpu: bool, steps_on_gpu: bool) -> Footprint:
    elements = sum(weight.shape.numel() for weight in weights if weight.is_trained)
    width, share, bucket = job.precision.weight_bytes, _share(elements, job), job.zero.reduce_bucket_size
    # On the CPU, the part of a bucket that is never touched takes no memory.
    bucket_bytes = width * (bucket if on_gpu else min(bucket, elements))
    if job.engine != Engine.ZERO3:
        # Under stage 1 a pass holds all gradients, and the rank's share leaves only after it.
        has_all = job.engine == Engine.ZERO1
        return Footprint(
            {
                PARAMETERS: [width * elements],
                GRADIENTS: [width * (elements if has_all else share)],
                MASTERS: [4 * share],
            },
            update_of(job, [_flat(share)], steps_on_gpu),
            staying=(PARAMETERS, FROZEN, GRADIENTS) if has_all else (PARAMETERS, FROZEN),
            bucket_bytes=bucket_bytes,
            widened_bytes=4 * share,
            widened_away_bytes=4 * share,
        )
    # A sub-group holds whole partitions.
    least = _share(max(weight.shape.numel() for weight in weights if weight.is_trained), job)
    groups, has_masters = _pieces(share, max(job.zero.sub_group_size, least)), job.precision.has_masters
    live_bytes = width * max(job.zero.stage3_max_live_parameters, least * job.ranks)
    return Footprint(
        {
            PARAMETERS: [width * group for group in groups],
            GRADIENTS: [width * share],
            MASTERS: [4 * group for group in groups] if has_masters else [],
        },
        update_of(job, [_flat(group) for group in groups], steps_on_gpu),
        gradients_last=True,
        bucket_bytes=bucket_bytes,
        gathered_bytes=min(sum(weight.nbytes for weight in weights), live_bytes),
        # In fp32 the weights are their own master, which is flat.
        fetched_bytes=0 if has_masters else width * groups[0],
        widened_bytes=4 * groups[0],
        widened_away_bytes=4 * share,
    )


def _gemini(job: Job, trained: list[Weight], on_gpu: bool, wrapped: bool) -> Footprint:
    shares = [_share(weight.shape.numel(), job) for weight in trained]
    weights = [2 * share for share in shares]
    update = update_of(job, [_flat(share) for share in shares], on_gpu)
    return Footprint(
        {
            PARAMETERS: weights,
            # With masters of its own, Gemini writes gradients over the 16-bit weights.
            GRADIENTS: weights if wrapped or job.accumulate > 1 else [],
            MASTERS: [4 * share for share in shares],
        },
        # By itself it takes only fused optimizers.
        update if wrapped else replace(update, temporary_bytes=0),
        staying=(FROZEN,),
        gathered_bytes=_GEMINI_GATHERED_CHUNKS * max(weight.nbytes for weight in trained),
    )


def footprint_of(job: Job, weights: Sequence[Weight], on_gpu: bool, wrapped: bool) -> Footprint:
    """`wrapped` is with offloadctl."""
    trained = [weight for weight in weights if weight.is_trained]
    steps_on_gpu = on_gpu and not (wrapped and job.update_on == UpdateOn.CPU)
    if job.engine == Engine.NONE:
        footprint = _plain(job, trained, steps_on_gpu, wrapped)
    elif job.engine == Engine.GEMINI:
        footprint = _gemini(job, trained, steps_on_gpu, wrapped)
    else:
        footprint = _zero(job, weights, on_gpu, steps_on_gpu)
    sizes = [_share(w.nbytes, job) if job.engine == Engine.ZERO3 else w.nbytes for w in weights]
    untrained = {
        FROZEN: [nbytes for nbytes, weight in zip(sizes, weights, strict=True) if not weight.is_trained],
        REFERENCE: sizes if job.reference and not job.lora else [],
        AVERAGED: sizes if job.averaged else [],
    }
    return replace(footprint, tensors=footprint.tensors | untrained)
