"""A run as tables and as JSON."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from offloadctl.analysis.history import PHASES, Episode, Run, Sample, Stream, largest
from offloadctl.analysis.log_file import LogFile
from offloadctl.analysis.pictures import TIER_NAMES
from offloadctl.analysis.timeline import moment_of, route_of, steps_of
from offloadctl.cli.output import counted, plain, table
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.units import format_bytes

_MOST_MOVES, _MOST_FOLLOWED_MOVES, _MOST_RUNS = 20, 5, 10
_MOST_ERRORS, _MOST_FOLLOWED_ERRORS = 5, 1


def spell_ranks(ranks: list[int]) -> str:
    """Sorted ranks as "0-3, 6"."""
    spans = [[rank for _, rank in span] for _, span in groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)


def _duration(seconds: float) -> str:
    if seconds >= 100:
        return str(timedelta(seconds=round(seconds)))
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def _date(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def _tiers(run: Run) -> list[Tier]:
    has_gpu = any(device != "cpu" for stream in run.streams for device in stream.latest.limits)
    return list(TIERS if has_gpu else TIERS[1:])


def _labelled(run: Run) -> Iterator[tuple[str, Stream]]:
    """Two optimizers of a rank are 0.1 and 0.2."""
    for rank, group in groupby(run.streams, lambda stream: stream.latest.rank):
        streams = list(group)
        for index, stream in enumerate(streams, 1):
            yield (str(rank) if len(streams) == 1 else f"{rank}.{index}"), stream


def _placement_columns(run: Run) -> list[str]:
    return ["rank", ">step", *(f">{TIER_NAMES[tier]}" for tier in _tiers(run)), ">offloaded"]


def _placement_cells(label: str, stream: Stream, tiers: list[Tier]) -> list[str]:
    latest = stream.latest
    sizes = [format_bytes(latest.bytes.get(tier, 0)) for tier in tiers]
    return [label, f"{latest.steps:,}", *sizes, f"{latest.offload_fraction:.0%}"]


def _ranks_table(run: Run) -> Table:
    tiers = _tiers(run)
    rows = (
        [
            *_placement_cells(label, stream, tiers),
            f"{stream.total().offload_fraction:.0%}",
            format_bytes(stream.latest.disk_written_bytes),
            str(stream.latest.retries),
        ]
        for label, stream in _labelled(run)
    )
    columns = [*_placement_columns(run), ">at most", ">disk writes", ">retries"]
    return table(columns, rows, title="At the last record")


def _activations_table(run: Run) -> Table:
    tiers, rows = _tiers(run)[1:], []
    for label, stream in _labelled(run):
        last, most = stream.latest.activation_bytes, stream.total().activation_bytes
        rows.append([label, *(format_bytes(each.get(tier, 0)) for tier in tiers for each in (last, most))])
    columns = [f">{TIER_NAMES[tier]}, {when}" for tier in tiers for when in ("last step", "at most")]
    return table(["rank", *columns], rows, title="Offloaded activations")


def _headroom_table(total: Sample) -> Table:
    rows = (
        [
            TIER_NAMES[tier],
            *map(format_bytes, (room.free_bytes, room.reserve_bytes, room.limit_bytes)),
            room.source,
        ]
        for tier, room in total.headroom.items()
    )
    return table(["tier", ">free", ">reserve", ">limit", "set by"], rows, title="The least headroom")


def _moves_table(run: Run, episodes: list[Episode], title: str) -> Table:
    has_ranks = len(run.ranks) > 1
    rows = (
        [
            steps_of(episode),
            *[spell_ranks(episode.ranks)] * has_ranks,
            format_bytes(episode.bytes),
            route_of(episode),
            f"{episode.reason} ({', '.join(episode.when)})",
        ]
        for episode in episodes
    )
    return table([">step", *["ranks"] * has_ranks, ">bytes", "move", "why"], rows, title=title)


def _time_table(total: Sample) -> Table:
    whole = sum(total.seconds.values()) or 1.0
    rows = (
        [label, _duration(total.seconds[name] / total.timed_steps), f"{total.seconds[name] / whole:.0%}"]
        for name, label in PHASES.items()
    )
    return table(["phase", ">per step", ">share"], rows, title="Where the time went")


def _runs_table(runs: list[Run]) -> Table:
    rows = [
        [str(number), _date(run.started), f"{run.steps:,}", spell_ranks(run.ranks), f"{run.error_count:,}"]
        for number, run in list(enumerate(runs, 1))[-_MOST_RUNS:]
    ]
    return table([">run", "started", ">steps", "ranks", ">errors"], rows, title="Choose another with --run")


def _errors(run: Run, most: int) -> Iterator[RenderableType]:
    """No table, so that in a pipe each message is one line."""
    shown = run.refusals()[-most:]
    if earlier := run.error_count - sum(refusal.count for refusal in shown):
        yield from ("", plain(f"Not shown: {counted(earlier, 'earlier error')}.", "bold red"))
    for refusal in shown:
        ranks = f" on rank{'s' * (len(refusal.ranks) > 1)} {spell_ranks(refusal.ranks)}"
        what = "Error" if refusal.count == 1 else f"Error, {refusal.count:,} times, the last"
        heading = f"{what} {moment_of(refusal)}{ranks * (len(run.ranks) > 1)}:"
        yield from ("", plain(heading, "bold red"), plain(refusal.message))


def overview(run: Run, number: int, runs: list[Run]) -> Iterator[RenderableType]:
    total, (episodes, forgotten) = run.total(), run.episodes()
    first_step = min(stream.first_step for stream in run.streams)
    yield (
        f"Run {number} of {len(runs)}: {counted(run.steps, 'step')} on {counted(len(run.ranks), 'rank')} "
        f"in {_duration(max(run.ended - run.started, 0))}, from {_date(run.started)}"
        + f"; shown from step {first_step:,}"
        * (first_step > 1)
    )
    yield from _errors(run, _MOST_ERRORS)
    yield from ("", _ranks_table(run), "")
    if total.activation_bytes:
        yield from (_activations_table(run), "")
    yield from (_headroom_table(total), "")
    shown, count = largest(episodes, _MOST_MOVES), len(episodes) + forgotten
    title = "Moves" if len(shown) == count else f"The {len(shown)} largest of {count:,} moves"
    no_moves = f"No {'other ' * bool(total.activation_bytes)}move between tiers was logged."
    yield _moves_table(run, shown, title) if shown else no_moves
    if total.timed_steps:
        yield from ("", _time_table(total))
    if len(runs) > 1:
        yield from ("", _runs_table(runs))


def _headroom_cell(stream: Stream, tier: Tier) -> Text:
    if (room := Sample.of(stream.latest).headroom.get(tier)) is None:
        return plain("")
    return plain(format_bytes(room.free_bytes), "red" if room.spare_bytes < 0 else "")


def present(run: Run) -> Group:
    """Each rank as of its latest record, the latest error, and the latest moves."""
    tiers, now = _tiers(run), time.time()
    rows: Iterator[list[str | Text]] = (
        [
            *_placement_cells(label, stream, tiers),
            *(_headroom_cell(stream, tier) for tier in tiers[:-1]),
            _duration(stream.latest.step_seconds),
            f"{_duration(max(now - stream.latest.time, 0))} ago",
        ]
        for label, stream in _labelled(run)
    )
    free = (f">{TIER_NAMES[tier]} free" for tier in tiers[:-1])
    ranks = table([*_placement_columns(run), *free, ">step()", ">seen"], rows)
    parts = [ranks, *_errors(run, _MOST_FOLLOWED_ERRORS)]
    if any(any(stream.latest.activation_bytes.values()) for stream in run.streams):
        parts += ["", _activations_table(run)]
    if episodes := run.episodes()[0][-_MOST_FOLLOWED_MOVES:]:
        parts += ["", _moves_table(run, episodes, "The latest moves")]
    return Group(*parts)


def _latest(stream: Stream) -> dict[str, Any]:
    return stream.latest.model_dump(exclude={"event", "decision", "moves", "between_steps"})


def present_state(run: Run) -> dict[str, Any]:
    moves = run.episodes()[0][-_MOST_FOLLOWED_MOVES:]
    return {"ranks": [_latest(stream) for stream in run.streams], "moves": moves, "errors": run.refusals()}


def _outline(run: Run) -> dict[str, Any]:
    return {"started": run.started, "ended": run.ended, "steps": run.steps, "error_count": run.error_count}


def _extremes(total: Sample) -> dict[str, Any]:
    return {
        "most_offload_fraction": total.offload_fraction,
        "least_headroom": {tier: room._asdict() for tier, room in total.headroom.items()},
        "most_other_bytes": total.other_bytes,
        "most_activation_bytes": {tier: total.activation_bytes[tier] for tier in TIERS[1:]},
        "seconds_per_step": {name: seconds / total.timed_steps for name, seconds in total.seconds.items()},
    }


def summary(run: Run, number: int, runs: list[Run], logs: list[LogFile]) -> dict[str, Any]:
    episodes, forgotten = run.episodes()
    return {
        "run": number,
        **_outline(run),
        "errors": run.refusals(),
        **_extremes(run.total()),
        "ranks": [_latest(stream) | _extremes(stream.total()) for stream in run.streams],
        "moves": episodes,
        "moves_left_out": forgotten,
        "moved_bytes": sum(stream.moved_bytes for stream in run.streams),
        "runs": [_outline(each) | {"ranks": each.ranks} for each in runs],
        "skipped_lines": sum(log.damaged_lines + log.is_half_written for log in logs),
    }
