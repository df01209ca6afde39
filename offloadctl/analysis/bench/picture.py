"""The benchmark as a picture: each mode's memory and time, and under them the sweep."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offloadctl.analysis.bench.advice import MEMORY_NAMES
from offloadctl.analysis.bench.results import PARTS, Memory, Results, Row, format_size
from offloadctl.analysis.pictures import ALERT_COLOUR, INK_COLOUR, MUTED_COLOUR, TIER_COLOURS, picture
from offloadctl.units import GiB, MiB

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_PART_COLOURS = {
    "libraries": "#C4C9CF",
    "parameters": "#0072B2",
    "gradients": "#56B4E9",
    "optimizer": "#E69F00",
    "staging": INK_COLOUR,
    "transient": "#CC79A7",
}
_BAR_HEIGHT = 0.62
_SWEEP_INCHES = 3.4


def _unit(results: Results, memory: Memory) -> tuple[str, int]:
    largest_bytes = max((row.peak_bytes(memory) for row in results.finished), default=0)
    return ("GiB", GiB) if largest_bytes >= 10 * GiB else ("MiB", MiB)


def _label_bar(axes: "Axes", text: str, x: float, y: int, colour: str = INK_COLOUR) -> None:
    axes.annotate(text, (x, y), (5, 0), textcoords="offset points", va="center", size=10, color=colour)


def _draw_memory(axes: "Axes", results: Results, rows: Sequence[Row], memory: Memory) -> None:
    unit, unit_bytes = _unit(results, memory)
    for y, row in enumerate(rows):
        if not row.runs:
            _label_bar(axes, row.status, 0, y, ALERT_COLOUR)
            continue
        left = 0.0
        for part, nbytes in row.parts(memory).items():
            axes.barh(y, nbytes / unit_bytes, _BAR_HEIGHT, left, color=_PART_COLOURS[part])
            left += nbytes / unit_bytes
        _label_bar(axes, format_size(row.peak_bytes(memory)), left, y)
    axes.set(title=f"Peak {MEMORY_NAMES[memory]}", xlabel=unit)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1e-3) * (1.12 if len(results.memories) == 1 else 1.3))


def _draw_times(axes: "Axes", rows: Sequence[Row]) -> None:
    for y, row in enumerate(rows):
        if spread := row.step_seconds:
            whiskers = [[spread.median - spread.least], [spread.most - spread.median]]
            axes.barh(y, spread.median, _BAR_HEIGHT, color=MUTED_COLOUR, xerr=whiskers, capsize=3)
            _label_bar(axes, f"{spread.median:.2f} s", spread.most, y)
    axes.set(title="Time per step", xlabel="seconds: median and range")
    axes.set_xlim(0, axes.get_xlim()[1] * 1.25)


def _draw_modes(figure: "SubFigure", results: Results, rows: Sequence[Row]) -> None:
    from matplotlib.patches import Patch

    ratios = [2, 1] if len(results.memories) == 1 else [1.2, 1.2, 1]
    *memories, times = figure.subplots(1, len(ratios), sharey=True, width_ratios=ratios)
    for axes, memory in zip(memories, results.memories, strict=True):
        _draw_memory(axes, results, rows, memory)
    _draw_times(times, rows)
    times.set_yticks(range(len(rows)), [row.label for row in rows])
    times.set_ylim(len(rows) - 0.5, -0.5)
    for axes in (*memories, times):
        axes.grid(visible=False, axis="y")
        axes.tick_params(axis="y", length=0, labelsize=11)
    patches = [Patch(color=_PART_COLOURS[part], label=name) for part, name in PARTS.items()]
    figure.legend(
        handles=patches,
        loc="outside lower center",
        ncols=6,
        handlelength=1,
        columnspacing=1.1,
        handletextpad=0.5,
        fontsize=9.5,
    )


def _draw_sweep(axes: "Axes", results: Results) -> None:
    memory, baseline = results.setup.compute_memory, results.finished[0]
    unit, unit_bytes = _unit(results, memory)

    def point(row: Row) -> tuple[float, float]:
        return results.saved_bytes(row) / unit_bytes, 100 * results.time_lost(row)

    def draw(rows: Sequence[Row], style: str, colour: str, label: str) -> None:
        spreads = [spread for row in rows if (spread := row.step_seconds)]
        scale = 100 / baseline.seconds
        whiskers = [
            [(s.median - s.least) * scale for s in spreads],
            [(s.most - s.median) * scale for s in spreads],
        ]
        xs, ys = zip(*map(point, rows), strict=True)
        axes.errorbar(xs, ys, whiskers, fmt=style, color=colour, elinewidth=0.8, capsize=2, label=label)

    swept = [row for row in results.finished if row.is_sweep]
    # The others would sit on the baseline, or on the curve.
    fixed = [
        row
        for row in results.finished
        if row is baseline or row.mode.startswith("nvme") or (row.mode == "cpu" and memory == "gpu")
    ]
    draw(swept, "o-", TIER_COLOURS["cpu"], f"adaptive, under the {memory}.limit shown")
    draw(fixed, "s", TIER_COLOURS["nvme"], "a fixed placement")
    for row in swept:
        limit = format_size(row.gpu_limit_bytes or row.cpu_limit_bytes or 0)
        axes.annotate(
            limit,
            point(row),
            (-6, 6),
            textcoords="offset points",
            ha="right",
            size=10,
            color=TIER_COLOURS["cpu"],
        )
    for row in fixed:
        axes.annotate(row.label, point(row), (7, -5), textcoords="offset points", va="top", size=10)
    axes.set(
        title=f"Memory saved against time lost, compared with {baseline.label}",
        xlabel=f"{MEMORY_NAMES[memory]} saved, {unit}",
        ylabel="time lost per step",
    )
    axes.yaxis.set_major_formatter("{x:.0f}%")
    axes.margins(x=0.12, y=0.12)
    axes.legend(loc="upper left")


def draw_results(results: Results, path: Path) -> None:
    rows = [row for row in results.rows if not row.is_sweep]
    heights = [1.45 + 0.36 * len(rows)]
    if any(row.is_sweep for row in results.finished):
        heights.append(_SWEEP_INCHES)
    with picture(path, sum(heights) + 0.35) as figure:
        figure.suptitle(results.title, size=11, wrap=True)
        top, *below = figure.subfigures(
            len(heights), 1, squeeze=False, height_ratios=heights, hspace=0.04
        ).flat
        _draw_modes(top, results, rows)
        for panel in below:
            _draw_sweep(panel.subplots(), results)
