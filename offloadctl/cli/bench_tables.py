"""How `offloadctl bench` prints."""

from collections.abc import Sequence

from rich.bar import Bar
from rich.table import Table
from rich.text import Text

from offloadctl.analysis.bench import advice
from offloadctl.analysis.bench.results import PARTS, Memory, Results, Row, Spread, format_size
from offloadctl.analysis.bench.transfers import EngineRow
from offloadctl.cli.output import plain, show, table
from offloadctl.units import GiB, format_bytes

_BAR_COLUMNS = 18
_PART_HEADINGS = {
    "libraries": "Python,\nlibraries",
    "optimizer": "optimizer\nstate",
    "transient": "activations,\ntemporaries",
}


def _size(nbytes: int | None) -> str:
    return "" if nbytes is None else format_size(nbytes) if nbytes else "0"


def _spread(spread: Spread | None, unit: float = 1) -> str:
    if spread is None:
        return ""
    median, least, most = spread.median / unit, spread.least / unit, spread.most / unit
    digits = 3 if median < 0.1 else 2 if median < 10 else 1
    return f"{median:.{digits}f} ({least:.{digits}f}-{most:.{digits}f})"


def _losses(row: Row) -> str | Text:
    if not row.runs:
        return plain(row.status, "red")
    if row.losses_match is None:
        return "baseline"
    return "equal" if row.losses_match else plain("DIFFER", "bold red")


def _compact(made: Table) -> Table:
    """So that it fits 80 columns more often."""
    made.collapse_padding = True
    return made


def _modes_table(results: Results) -> Table:
    # With a GPU's column too, 80 columns leave no room for the range beside the median.
    gap = " " if results.setup.gpu_name is None else "\n"
    peaks = [{"gpu": ">peak\nGPU", "cpu": ">peak\nRSS"}[memory] for memory in results.memories]
    columns = [
        "mode",
        *peaks,
        ">page\ncache",
        ">disk\nspace",
        ">written\na step",
        f">seconds{gap}a step\n(range)",
        "losses",
    ]
    rows = [
        [
            row.label,
            *(_size(row.peak_bytes(memory)) if row.runs else "" for memory in results.memories),
            *map(_size, (row.page_cache_bytes, row.disk_bytes, row.written_bytes_per_step)),
            _spread(row.step_seconds).replace(" ", gap),
            _losses(row),
        ]
        for row in results.rows
    ]
    made = _compact(table(columns, rows))
    made.columns[-2].no_wrap = True
    return made


def _parts_table(results: Results, memory: Memory) -> Table:
    columns = ["mode", *(f">{_PART_HEADINGS.get(part, name)}" for part, name in PARTS.items())]
    rows = [[row.label, *(_size(row.parts(memory)[part]) for part in PARTS)] for row in results.finished]
    return _compact(table(columns, rows, title=f"What stayed in {advice.MEMORY_NAMES[memory]}"))


def _activations_table(rows: Sequence[Row]) -> Table:
    cells = [
        [row.label, *(_size(max(run.activation_bytes[tier] for run in row.runs)) for tier in ("cpu", "nvme"))]
        for row in rows
    ]
    return table(["mode", ">to RAM", ">to disk"], cells, title="Activations that left in a step")


def _sweep_chart(results: Results) -> Table:
    rows = sorted(results.finished, key=results.saved_bytes)
    most_saved, most_lost = max(map(results.saved_bytes, rows)), max(map(results.time_lost, rows))
    saved = f">{advice.MEMORY_NAMES[results.setup.compute_memory]} saved"
    title = f"Memory saved against time lost, compared with {results.finished[0].label}"
    chart = table(["mode", saved, "", ">time lost", ""], [], title=title)
    for row in rows:
        chart.add_row(
            plain(row.label),
            plain(_size(results.saved_bytes(row))),
            Bar(most_saved, 0, results.saved_bytes(row), width=_BAR_COLUMNS, color="blue"),
            plain(f"{results.time_lost(row):z.0%}"),
            Bar(most_lost, 0, results.time_lost(row), width=_BAR_COLUMNS, color="yellow"),
        )
    return _compact(chart)


def show_results(results: Results, recommendation: advice.Recommendation, sweep: bool) -> None:
    engines = {run.engine for row in results.rows for run in row.runs if run.engine}
    swap = f"Swap files in {results.workload.swap_folder}" + "".join(f", through {name}" for name in engines)
    show(plain(results.title, "bold"), swap, "", _modes_table(results))
    if results.finished:
        for memory in results.memories:
            show("", _parts_table(results, memory))
    if rows := [row for row in results.finished if row.activation_bytes]:
        show("", _activations_table(rows))
    for lines in (advice.notes(results), advice.nvme_against_cpu(results)):
        if lines:
            show("", *lines)
    if sweep:
        is_swept = any(row.is_sweep for row in results.rows)
        show("", _sweep_chart(results) if is_swept else "There is no sweep: no mode saved memory on another.")
    show("", plain("Recommendation", "bold"), recommendation.text)
    show(*(f"    {line}" for line in recommendation.code), is_code=True)


def show_engines(place: str, nbytes: int, rows: Sequence[EngineRow], fastest: str | None) -> None:
    columns = ["engine", ">write", ">read", ">both at once,\neach way", ">CPU s\na GiB", ">page\ncache"]
    cells = [
        [
            row.engine,
            *(
                _spread(rate, GiB)
                for rate in (row.write_bytes_per_second, row.read_bytes_per_second, row.both_bytes_per_second)
            ),
            f"{row.cpu_seconds_per_gib:.2f}",
            _size(row.page_cache_bytes),
        ]
        for row in rows
        if row.reason is None
    ]
    show(plain(f"{place}, a file of {format_bytes(nbytes)}", "bold"), "GiB/s: median (range)", "")
    show(_compact(table(columns, cells)), "")
    show(*(f"{row.engine}: {row.reason}" for row in rows if row.reason))
    if any(row.is_direct is False for row in rows):
        show("This file system refuses direct I/O, so each transfer passes through the page cache.")
    if fastest is not None:
        show(f"A step reads and writes at once, and the fastest at that is `nvme: {{engine: {fastest}}}`.")
