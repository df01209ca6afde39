"""What the figures mean: what stayed in RAM and why, and which mode to train in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from offloadctl.analysis.bench.results import Memory, Results, Row, Status, format_size
from offloadctl.analysis.bench.workload import Mode

MEMORY_NAMES: dict[Memory, str] = {"gpu": "GPU memory", "cpu": "RAM"}
_SECONDS_A_DAY = 86_400
# Peaks differ by about this share from run to run.
_NOISE = 0.05
_FURTHEST = {"nvme-all": "parameters and gradients", "adaptive": "activations"}


@dataclass(frozen=True)
class Recommendation:
    mode: str | None
    """None if no mode will do."""
    policy: dict[str, Any] | None
    text: str
    code: list[str]


def _trade(row: Row, other: Row, memory: Memory) -> str:
    saved_bytes = other.peak_bytes(memory) - row.peak_bytes(memory)
    amount = f"{format_size(abs(saved_bytes))} ({abs(saved_bytes) / other.peak_bytes(memory):.0%})"
    return (
        f"Against {other.label}, {row.label} needs {amount} {'less' if saved_bytes >= 0 else 'more'} "
        f"{MEMORY_NAMES[memory]}, and a step takes {row.seconds / other.seconds:.2f} times as long."
    )


def _why_it_stayed(row: Row, results: Results) -> str | None:
    parts, on_gpu = row.parts("cpu"), results.setup.gpu_name is not None
    model_bytes = parts["parameters"] + parts["gradients"]
    if row.mode == "cpu" and on_gpu:
        return f"cpu keeps {format_size(parts['optimizer'])} of optimizer state in RAM, where it was sent."
    if row.mode == "nvme" and not on_gpu:
        return f"nvme moves only optimizer state: {format_size(model_bytes)} of weights and gradients stay."
    if row.mode == "nvme-all":
        return (
            f"nvme-all keeps {format_size(parts['libraries'])} of Python and libraries, and "
            f"{format_size(parts['transient'])} that comes and goes within a step or while loading: "
            "activations, which only adaptive moves, and the weights and gradients in use or read ahead."
        )
    if row.mode != "adaptive":
        return None
    sizes = {"": row.runs[0].offloaded_bytes, " of activations": row.activation_bytes}
    if moved := " and ".join(f"{format_size(nbytes)}{what}" for what, nbytes in sizes.items() if nbytes):
        return f"{row.label} moved {moved}, and kept all that fits beside its reserve."
    hint = f" Give it less room with --{results.setup.compute_memory}-limit."
    return f"{row.label} moved nothing, because everything fits.{hint}"


def _caveats(row: Row) -> Iterator[str]:
    if row.status is not Status.OK:
        verb = "failed" if row.status is Status.FAILED else "ran out of memory"
        yield f"{row.label} {verb}: {row.reason}"
    if swapped_bytes := max((run.swapped_out_bytes for run in row.runs), default=0):
        yield f"{row.label} had {format_size(swapped_bytes)} in the system's swap, which its RSS misses."
    if not all(math.isfinite(loss) for run in row.runs for loss in run.losses):
        yield f"{row.label} has losses that are not finite, so comparing them shows nothing."
    elif row.losses_match is False:
        yield f"{row.label} does not have the first mode's losses."


def notes(results: Results) -> list[str]:
    lines = []
    if results.setup.gpu_name is None and any(row.mode == "cpu" for row in results.rows):
        lines.append("Without a GPU, none and cpu are the same placement: everything is in RAM.")
    lines += filter(None, (_why_it_stayed(row, results) for row in results.finished if not row.is_sweep))
    return lines + [line for row in results.rows for line in _caveats(row)]


def nvme_against_cpu(results: Results) -> list[str]:
    in_ram = results.finished_mode("cpu")
    if in_ram is None and results.setup.gpu_name is None:
        in_ram = results.finished_mode("none")
    on_disk = filter(None, map(results.finished_mode, ("nvme", "nvme-all")))
    return [_trade(row, in_ram, "cpu") for row in on_disk if in_ram]


def _fits(row: Row, results: Results) -> bool:
    limits: dict[Memory, int | None] = {"cpu": results.cpu_limit_bytes, "gpu": results.gpu_limit_bytes}
    # A sweep's policy must not be recommended where it would let the job grow past the user's limit.
    allowed = {"cpu": row.cpu_limit_bytes or 0, "gpu": row.gpu_limit_bytes or 0}
    return all(max(row.peak_bytes(m), allowed[m]) <= limit for m, limit in limits.items() if limit)


def _best(rows: list[Row]) -> Row:
    """The fastest. But `adaptive` also follows changes in headroom, so it wins where the spreads overlap."""
    fastest = min(rows, key=lambda row: row.seconds)
    slowest_step = fastest.step_seconds.most if fastest.step_seconds else 0
    as_fast = [row for row in rows if row.step_seconds and row.step_seconds.least <= slowest_step]
    return next((row for row in as_fast if row.mode == "adaptive"), fastest)


def _wear(row: Row) -> str:
    if not row.written_bytes_per_step:
        return ""
    daily_bytes = round(row.written_bytes_per_step / row.seconds * _SECONDS_A_DAY)
    return f" That writes {format_size(daily_bytes)} a day: compare that with the SSD's endurance."


def _code(mode: str, policy: dict[str, Any] | None, results: Results) -> list[str]:
    if policy is None:
        return []
    lines = [f"policy = {policy!r}"]
    if not Mode(mode).moves_the_model:
        return [*lines, "opt = AdaptiveOffload(optimizer, policy)"]
    setup = results.setup
    device = "" if setup.gpu_name is None else f", {setup.device!r}"
    return [
        *lines,
        f"with offloaded_init(policy{device}, parameter_bytes={setup.parameter_bytes:_}): model = ...",
        "opt = AdaptiveOffload(optimizer, policy, model=model)",
    ]


def _nothing_will_do(results: Results) -> str:
    if results.has_problems:
        return "None: no mode both fitted and trained correctly."
    tried = {row.mode for row in results.rows if not row.is_sweep}
    if untried := [
        f"{mode}, which moves {what} too" for mode, what in _FURTHEST.items() if mode not in tried
    ]:
        return f"None of these modes fits. Try {', or '.join(untried)}."
    return "No mode fits. Lower --batch or --sequence, use pure-bf16, or allow more memory."


def _without_offloading(results: Results, plain: Row) -> Recommendation:
    memory = results.setup.compute_memory
    text = (
        f"This job fits in {format_size(plain.peak_bytes(memory))} of {MEMORY_NAMES[memory]} without "
        "offloading. Use adaptive, which moves nothing until memory runs short."
    )
    leanest = min(results.finished, key=lambda row: row.peak_bytes(memory))
    if leanest.peak_bytes(memory) < (1 - _NOISE) * plain.peak_bytes(memory):
        text += f" The least measured is {format_size(leanest.peak_bytes(memory))}, with {leanest.label}."
        text += _wear(leanest)
    policy = Mode("adaptive", results.cpu_limit_bytes, results.gpu_limit_bytes).policy(results.workload)
    return Recommendation("adaptive", policy, text, _code("adaptive", policy, results))


def recommend(results: Results) -> Recommendation:
    is_strict = results.workload.deterministic
    sound = [row for row in results.finished if not (is_strict and row.losses_match is False)]
    if not (rows := [row for row in sound if _fits(row, results)]):
        return Recommendation(None, None, _nothing_will_do(results), [])
    if rows[0].mode == "none" and not results.has_problems:
        return _without_offloading(results, rows[0])
    best, baseline = _best(rows), results.finished[0]
    peaks = " and ".join(f"{format_size(best.peak_bytes(m))} of {MEMORY_NAMES[m]}" for m in results.memories)
    text = f"Use {best.label}: no mode that fits was clearly faster. It peaks at {peaks}."
    if best is not baseline:
        text += f" {_trade(best, baseline, results.setup.compute_memory)}"
    return Recommendation(best.mode, best.policy, text + _wear(best), _code(best.mode, best.policy, results))
