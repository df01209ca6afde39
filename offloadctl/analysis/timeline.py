"""Draws a run: headroom, placement and time by step, with the reasons for its moves."""

import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offloadctl.analysis.history import PHASES, Episode, Refusal, Run, Sample, largest
from offloadctl.analysis.pictures import (
    ALERT_COLOUR,
    INK_COLOUR,
    MUTED_COLOUR,
    TIER_COLOURS,
    TIER_NAMES,
    picture,
)
from offloadctl.policy.mistakes import shorten
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.units import GiB, MiB, format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PHASE_COLOURS = {
    "program": "#CDD2D8",
    "computing": "#56B4E9",
    "waiting": TIER_COLOURS["nvme"],
    "moving": ALERT_COLOUR,
    "planning": "#7B5EA7",
}
_MOST_MARKS = 9
_LINE_INCHES = 0.24
_ERROR_COLUMNS, _ERROR_CHARS = 100, 800
# A step that holds an evaluation or a checkpoint would flatten all the others.
_TALLEST_OVER_MEDIAN = 5
_BADGE: dict[str, Any] = {"color": "white", "size": 9, "weight": "bold", "ha": "center", "va": "center"}


def steps_of(episode: Episode) -> str:
    first, last = episode.first_step, episode.last_step
    return f"{first:,}" if first == last else f"{first:,}-{last:,}"


def route_of(episode: Episode) -> str:
    return f"{TIER_NAMES[episode.source]} to {TIER_NAMES[episode.target]}"


def moment_of(refusal: Refusal) -> str:
    return f"after step {refusal.steps:,}" if refusal.steps else "before the first step"


class _Series:
    """The samples as stairs, each as wide as its steps."""

    def __init__(self, run: Run) -> None:
        timeline = run.timeline()
        self.samples: list[Sample] = list(timeline.values())
        first = min(stream.first_step for stream in run.streams)
        last = max(stream.latest.step for stream in run.streams)
        self.edges = [max(step, first) - 0.5 for step in timeline] + [last + 0.5]

    def stack(self, axes: "Axes", layers: Iterable[tuple[str, str, list[float]]]) -> list[float]:
        """Each layer is a label, a colour and its values. Returns the top."""
        below = [0.0] * len(self.samples)
        for label, colour, values in layers:
            top = [base + value for base, value in zip(below, values, strict=True)]
            axes.stairs(top, self.edges, baseline=below, fill=True, color=colour, label=label, linewidth=0)
            below = top
        return below


def _size_unit(largest_bytes: float) -> tuple[int, str]:
    return (GiB, "GiB") if largest_bytes >= 2 * GiB else (MiB, "MiB")


def _legend(axes: "Axes") -> None:
    """Above the panel and to the right of its title, where it hides no data."""
    style: dict[str, Any] = {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 1, "borderpad": 0}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1.03), ncols=5, borderaxespad=0, **style)


def _draw_others(axes: "Axes", series: _Series, tiers: list[Tier]) -> None:
    used = {tier: [sample.other_bytes.get(tier, 0) for sample in series.samples] for tier in tiers}
    unit, axes_label = _size_unit(max(map(max, used.values()), default=0))
    for tier, sizes in used.items():
        style: dict[str, Any] = {"color": TIER_COLOURS[tier], "label": TIER_NAMES[tier], "linewidth": 2}
        axes.stairs([size / unit for size in sizes], series.edges, baseline=None, **style)
    axes.set_title("Used by the rest of the program")
    axes.set_ylabel(axes_label)
    axes.margins(y=0.15)
    if tiers:
        _legend(axes)


def _draw_headroom(axes: "Axes", series: _Series, tier: Tier, tightest: str) -> None:
    rooms = [sample.headroom.get(tier) for sample in series.samples]
    most_bytes = max(max(room.free_bytes, room.reserve_bytes) for room in rooms if room)
    unit, axes_label = _size_unit(most_bytes)
    free = [room.free_bytes / unit if room else float("nan") for room in rooms]
    reserve = [room.reserve_bytes / unit if room else 0 for room in rooms]
    colour = TIER_COLOURS[tier]
    axes.stairs(free, series.edges, baseline=None, color=colour, linewidth=2, label="least free", zorder=3)
    axes.stairs(reserve, series.edges, fill=True, color=ALERT_COLOUR, alpha=0.18, label="reserve")
    axes.set_title(f"{TIER_NAMES[tier]} headroom under {shorten(tightest, 40)}")
    axes.set_ylabel(axes_label)
    axes.set_ylim(top=1.12 * max(most_bytes, 1) / unit)
    _legend(axes)


def _draw_bytes(
    axes: "Axes", series: _Series, sizes: Sequence[Mapping[Tier, int]], tiers: Sequence[Tier], title: str
) -> None:
    """`sizes` has an entry for each sample."""
    unit, axes_label = _size_unit(max(sum(each.values()) for each in sizes))
    values = {tier: [each[tier] / unit for each in sizes] for tier in tiers}
    series.stack(axes, ((TIER_NAMES[tier], TIER_COLOURS[tier], values[tier]) for tier in tiers))
    axes.set_title(title)
    axes.set_ylabel(axes_label)
    axes.set_ylim(bottom=0)
    _legend(axes)


def _draw_fraction(axes: "Axes", series: _Series) -> None:
    percent = [100 * sample.offload_fraction for sample in series.samples]
    axes.stairs(percent, series.edges, baseline=None, color=INK_COLOUR, linewidth=1.6)
    axes.set_title("Offload fraction")
    axes.set_ylim(-6, 106)
    axes.set_yticks([0, 50, 100], ["0%", "50%", "100%"])


def _draw_time(axes: "Axes", series: _Series) -> None:
    means = {
        name: [sample.seconds.get(name, 0) / max(sample.timed_steps, 1) for sample in series.samples]
        for name in PHASES
    }
    totals = [sum(parts) for parts in zip(*means.values(), strict=True) if any(parts)] or [1.0]
    tallest = min(max(totals), _TALLEST_OVER_MEDIAN * statistics.median(totals))
    tallest = max(tallest, sorted(totals)[len(totals) * 9 // 10])
    scale, unit = (1, "seconds") if tallest >= 2 else (1000, "ms")
    labels = {"program": "forward, backward", "computing": "update", "waiting": "disk wait"}
    layers = (
        (labels.get(name, name), _PHASE_COLOURS[name], [scale * s for s in means[name]]) for name in PHASES
    )
    series.stack(axes, layers)
    axes.set_title("Time per step")
    axes.set_ylabel(unit)
    axes.set_ylim(0, 1.05 * scale * tallest)
    _legend(axes)


def _badge(axes: "Axes", number: int, episode: Episode, at: tuple[float, float], transform: Any) -> None:
    circle = {"boxstyle": "circle,pad=0.25", "facecolor": TIER_COLOURS[episode.target], "edgecolor": "white"}
    axes.text(*at, str(number), transform=transform, bbox=circle, zorder=5, **_BADGE)


def _mark_moves(panels: list["Axes"], badged: "Axes", series: _Series, episodes: list[Episode]) -> None:
    crowded_steps, previous, row = (series.edges[-1] - series.edges[0]) / 30, float("-inf"), 0
    for number, episode in enumerate(episodes, 1):
        at = episode.first_step - 0.5
        for axes in panels:
            axes.axvline(at, color=MUTED_COLOUR, linewidth=0.9, linestyle=":", zorder=2)
        row = (row + 1) % 4 if at - previous < crowded_steps else 0
        _badge(badged, number, episode, (at, 0.86 - 0.22 * row), badged.get_xaxis_transform())
        previous = at


def _list_moves(axes: "Axes", episodes: list[Episode], count: int, has_activations: bool) -> None:
    axes.axis("off")
    title = "Moves" if count == len(episodes) else f"The {len(episodes)} largest of {count:,} moves"
    axes.set_title(title if episodes else f"Nothing {'else ' * has_activations}moved between tiers")
    widest = max((len(steps_of(episode)) for episode in episodes), default=0)
    indent = 0.085 + 0.011 * widest
    for number, episode in enumerate(episodes, 1):
        height = 1 - (number - 0.5) / len(episodes)
        _badge(axes, number, episode, (0.012, height), axes.transAxes)
        what = f"{format_bytes(episode.bytes)} {route_of(episode)}"
        texts = f"step {steps_of(episode)}", what, shorten(episode.reason, 64 - widest)
        for left, text in zip((0.04, 0.04 + indent, 0.3 + indent), texts, strict=True):
            axes.text(left, height, text, transform=axes.transAxes, va="center", size=10, in_layout=False)


def _latest_error_lines(run: Run) -> list[str]:
    if not (refusals := run.refusals()):
        return []
    text = f"Error {moment_of(refusals[-1])}: {shorten(refusals[-1].message, _ERROR_CHARS)}"
    return textwrap.wrap(text, _ERROR_COLUMNS)


def draw_timeline(run: Run, path: Path) -> None:
    series, total, (episodes, forgotten) = _Series(run), run.total(), run.episodes()
    marked = largest(episodes, _MOST_MARKS)
    memories = [tier for tier in TIERS if tier in total.headroom]
    heights = [0.8, *[1.0] * len(memories), 1.2, 0.55]
    heights += [0.8] * bool(total.activation_bytes) + [1.3] * bool(total.timed_steps)
    heights.append(_LINE_INCHES * max(len(marked), 0.1))
    error_lines = _latest_error_lines(run)
    with picture(path, sum(heights) + 0.36 * len(heights) + 0.5 + _LINE_INCHES * len(error_lines)) as figure:
        if error_lines:
            figure.suptitle("\n".join(error_lines), x=0.01, ha="left", size=10, color=ALERT_COLOUR)
        *panels, listing = figure.subplots(len(heights), height_ratios=heights)
        _draw_others(panels[0], series, memories)
        for axes, tier in zip(panels[1:], memories, strict=False):
            _draw_headroom(axes, series, tier, total.headroom[tier].source)
        placement, fraction, *optional = panels[1 + len(memories) :]
        of_ranks = f", mean of {len(run.streams)}" * (len(run.streams) > 1)
        has_gpu = any(sample.bytes["gpu"] for sample in series.samples)
        placed = [sample.bytes for sample in series.samples]
        _draw_bytes(placement, series, placed, TIERS if has_gpu else TIERS[1:], f"Bytes per tier{of_ranks}")
        _draw_fraction(fraction, series)
        if holders := [tier for tier in TIERS if total.activation_bytes[tier]]:
            activations = [sample.activation_bytes for sample in series.samples]
            _draw_bytes(optional[0], series, activations, holders, f"Offloaded activations{of_ranks}")
        if total.timed_steps:
            _draw_time(optional[-1], series)
        for axes in panels:
            axes.set_xlim(series.edges[0], series.edges[-1])
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.tick_params(labelbottom=axes is panels[-1])
            axes.grid(visible=False, axis="x")
        panels[-1].set_xlabel("step" if run.stride == 1 else f"step, {run.stride:,} to a bar")
        figure.align_ylabels(panels)
        _mark_moves(panels, placement, series, marked)
        _list_moves(listing, marked, len(episodes) + forgotten, bool(total.activation_bytes))
