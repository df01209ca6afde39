"""An estimate's conclusion in words: whether it fits, how long it takes, and what would help."""

from collections.abc import Iterator, Sequence

from offloadctl.analysis.plan.advice import Advice
from offloadctl.analysis.plan.breakdown import ACTIVATIONS, LOGITS
from offloadctl.analysis.plan.estimate import Estimate, Outcome, Overflow
from offloadctl.analysis.plan.machine import TIER_NAMES
from offloadctl.analysis.plan.policy_file import usage_hint
from offloadctl.analysis.plan.traffic import SSD_ENDURANCE_BYTES
from offloadctl.units import format_bytes

_TIGHT = ", but with little to spare, so it may not"


def verdict(estimate: Estimate, advice: Sequence[Advice]) -> list[str]:
    lines = [
        _headline(estimate),
        *(f"  {note}" for note in estimate.notes),
        f"Without offloadctl: {_conclusion(estimate.without_offloadctl)}",
        f"With offloadctl: {_conclusion(estimate.with_offloadctl)}",
    ]
    if estimate.with_offloadctl.fits:
        lines += filter(None, [_least_offload(estimate), usage_hint(estimate), *_costs(estimate)])
    else:
        lines += _causes(estimate)
    if advice:
        lines.append("Any of these would make it faster:" if estimate.fits else "It fits with any of these:")
    width = max((len(each.options) for each in advice), default=0)
    for each in advice:
        gain = f", {each.speedup:.1f} times the tokens a second" if each.speedup else ""
        lines.append(f"  {each.options:{width}}  {each.what}: {_spelt(each.iteration_seconds)}{gain}")
    return lines


def _spelt(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 9.95 else f"{max(seconds, 0.001):.2g} s"


def _headline(estimate: Estimate) -> str:
    plain, offloaded, traffic = estimate.without_offloadctl, estimate.with_offloadctl, estimate.traffic
    if not estimate.fits:
        answer = "It does not fit."
    else:
        needs_none = not offloaded.fits or (plain.keeps_reserve and not estimate.offload.total_bytes)
        how, outcome = ("without offloading", plain) if needs_none else ("with offloadctl", offloaded)
        seconds = traffic.compute_seconds if needs_none else traffic.iteration_seconds
        pace = f"about {_spelt(seconds)} an iteration" + " plus communication" * (estimate.job.ranks > 1)
        answer = f"It fits {how}, at {pace}{_TIGHT * (not outcome.keeps_reserve)}."
    return answer + " This is an approximation:" * bool(estimate.notes)


def _conclusion(outcome: Outcome) -> str:
    if outcome.fits:
        return f"fits{_TIGHT * (not outcome.keeps_reserve)}."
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
    what += " and masters" if estimate.job.precision.has_masters and not estimate.job.lora else ""
    others = list(offload.pages)
    others += [f"{format_bytes(offload.activation_bytes)} of activations"] * bool(offload.activation_bytes)
    what += f", with {', '.join(others)}" if others else ""
    return f"{'Each rank' if estimate.job.ranks > 1 else 'It'} moves {places}: {what}."


def _costs(estimate: Estimate) -> Iterator[str]:
    traffic = estimate.traffic
    moves = {
        "to each GPU": traffic.to_gpu_bytes,
        "back": traffic.from_gpu_bytes,
        "read from disk": traffic.disk_read_bytes,
        "written": traffic.disk_written_bytes,
    }
    if moved := ", ".join(f"{format_bytes(nbytes)} {where}" for where, nbytes in moves.items() if nbytes):
        yield (
            f"Transfers take {_spelt(traffic.transfer_seconds)} an iteration, and computing "
            f"{_spelt(traffic.compute_seconds)}: {moved}."
        )
    if (days := traffic.ssd_days) is not None:
        yield (
            f"Each node writes {traffic.disk_written_bytes_per_day / 1e12:,.1f} TB a day. A typical SSD, "
            f"rated for {SSD_ENDURANCE_BYTES // 10**12:,} TB, would last {days:,.{int(days < 10)}f} days."
        )


def _causes(estimate: Estimate) -> Iterator[str]:
    outcome, largest = estimate.with_offloadctl, estimate.largest_activation
    in_memory = [overflow for overflow in outcome.overflows if overflow.tier != "nvme"]
    worst = max(in_memory or outcome.overflows, key=lambda each: each.needed_bytes - each.available_bytes)
    (what, nbytes), tier = _largest_part(outcome, worst), TIER_NAMES[worst.tier]
    if worst.tier in outcome.limited_by_policy:
        yield f"The policy limits the {tier} to less than the machine has."
    if len(in_memory) < len(outcome.overflows) and (not in_memory or estimate.machine.capacity_bytes["nvme"]):
        yield f"Swap files leave {format_bytes(estimate.checkpoint_bytes)} of the disk free for a checkpoint."
    if in_memory and what in estimate.kept_by_policy:
        yield f"The cause is {what}, {format_bytes(nbytes)}, which the policy does not let move."
    elif in_memory and what in (ACTIVATIONS, LOGITS):
        yield (
            f"Activations cannot leave the {tier} while they are in use. One operator works on "
            f"{largest.name}, with {format_bytes(largest.nbytes)} for each copy."
        )
    elif in_memory:
        yield f"The cause is {what}, {format_bytes(nbytes)}, which cannot leave the {tier} in this job."
    if estimate.logit_bytes:
        yield f"The logits and their copies take up to {format_bytes(estimate.logit_bytes)}."
