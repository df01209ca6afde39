"""An estimate's conclusion in words: whether it fits, why not, and what would help."""

from offloadctl.analysis.plan import breakdown
from offloadctl.analysis.plan.estimate import Estimate, Outcome, Overflow
from offloadctl.analysis.plan.job import Attention, Job
from offloadctl.analysis.plan.trace import LOGITS
from offloadctl.policy.placement import Tier
from offloadctl.units import format_bytes

TIER_NAMES: dict[Tier, str] = {"gpu": "GPU", "cpu": "RAM", "nvme": "disk"}


def verdict(estimate: Estimate) -> list[str]:
    lines = [
        f"Without offloadctl: {_conclusion(estimate.without_offloadctl)}",
        f"With offloadctl: {_conclusion(estimate.with_offloadctl)}",
    ]
    return [*lines, _least_offload(estimate) if estimate.with_offloadctl.fits else _remedy(estimate)]


def _conclusion(outcome: Outcome) -> str:
    if outcome.fits:
        return "fits." if outcome.keeps_reserve else "fits, but with under 10% to spare, so it may not."
    first = outcome.overflows[0]
    what, nbytes = _largest_part(outcome, first)
    return (
        f"does not fit. {first.phase.capitalize()} needs {format_bytes(first.needed_bytes)} of "
        f"{TIER_NAMES[first.tier]}, and has {format_bytes(first.available_bytes)}. "
        f"The largest part is {what}, {format_bytes(nbytes)}."
    )


def _largest_part(outcome: Outcome, overflow: Overflow) -> tuple[str, int]:
    return next(iter(outcome.phases[overflow.phase][overflow.tier].items()))


def _least_offload(estimate: Estimate) -> str:
    offload = estimate.offload
    if not offload.total_bytes:
        return "Nothing has to be offloaded."
    places = " and ".join(
        f"{format_bytes(sum(contents.values()))} to {TIER_NAMES[tier]}"
        for tier, contents in offload.bytes.items()
        if contents
    )
    what = f"{offload.share_of_state:.0%} of the optimizer's state"
    what += " and masters" if estimate.job.precision.has_masters else ""
    others = [f"{format_bytes(offload.activation_bytes)} of activations"] * bool(offload.activation_bytes)
    others += offload.pages
    what += f", with {' and '.join(others)}" if others else ""
    mover = "Each rank" if estimate.job.ranks > 1 else "It"
    return f"The least offload that fits: {what}. {mover} moves {places}."


def _remedy(estimate: Estimate) -> str:
    outcome = estimate.with_offloadctl
    in_memory = [overflow for overflow in outcome.overflows if overflow.tier != "nvme"]
    worst = max(in_memory or outcome.overflows, key=lambda each: each.needed_bytes - each.available_bytes)
    missing = format_bytes(worst.needed_bytes - worst.available_bytes)
    if not in_memory:
        could_recompute = estimate.offload.activation_bytes > 0 and not estimate.job.checkpointing
        return (
            f"Offloading needs {missing} more RAM or disk on each node. "
            f"Swap files leave {format_bytes(estimate.checkpoint_bytes)} of the disk free for a checkpoint."
            + " With --checkpointing, fewer activations have to leave."
            * could_recompute
        )
    what, nbytes = _largest_part(outcome, worst)
    if what == breakdown.ACTIVATIONS:
        largest = estimate.largest_activation
        return (
            f"Activations cannot leave the {TIER_NAMES[worst.tier]} while they are in use, and "
            f"{format_bytes(nbytes)} are at once. One operator works on {largest.name}, with "
            f"{format_bytes(largest.nbytes)} for each copy. {missing} is missing. "
            f"Try {', '.join(_for_activations(estimate))}."
        )
    return (
        f"Offloading cannot help: the cause is {what}, {format_bytes(nbytes)}, which cannot leave the "
        f"{TIER_NAMES[worst.tier]}. {missing} is missing. Try {', '.join(_measures(what, estimate.job))}."
    )


def _for_activations(estimate: Estimate) -> list[str]:
    job, are_logits = estimate.job, estimate.largest_activation.name == LOGITS
    measures = {
        "a loss that computes the logits in chunks": are_logits,
        "--attention sdpa": job.attention == Attention.EAGER and not are_logits,
        "a smaller --batch": job.batch > 1,
        "a shorter --sequence": True,
    }
    return [measure for measure, applies in measures.items() if applies]


def _measures(cause: str, job: Job) -> list[str]:
    if cause == breakdown.GRADIENTS and job.engine.shards_weights:
        return ["more --ranks"]
    is_replicated = job.ranks > 1 and not job.engine.shards_weights
    return ["--zero 3" if is_replicated and cause != breakdown.RUNTIME else "more memory"]
