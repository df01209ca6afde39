"""`offloadctl report`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from time import sleep
from typing import Annotated

import typer
from rich.live import Live

from offloadctl.analysis.history import History, Run
from offloadctl.analysis.log_file import LogFile
from offloadctl.analysis.pictures import check_picture_path
from offloadctl.analysis.timeline import draw_timeline
from offloadctl.cli import output, report_tables
from offloadctl.cli.output import JsonOption, counted, size_option
from offloadctl.errors import OffloadError
from offloadctl.units import MiB, format_bytes

_FOLLOWED_TAIL_BYTES = 8 * MiB
_POLL_SECONDS = 0.5
_LONG_LOG_BYTES = 16 * MiB


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="LOG...", help="The file in the policy's `log`, or one from each node."),
    ],
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the timeline as .png, .svg or .pdf.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show a running job until Ctrl-C.")] = False,
    number: Annotated[
        int | None,
        typer.Option(
            "--run", metavar="N", min=1, help="Which run of the log, from 1. The default is the last."
        ),
    ] = None,
    rank: Annotated[int | None, typer.Option(metavar="N", min=0, help="Show only this rank.")] = None,
    tail: Annotated[int | None, size_option(help="Read only this much of the end, such as 100MiB.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show from a job's log what moved, why, where the time went, and what did not fit.

    Give the job a policy with `log: run.jsonl` first.
    """
    if follow and (plot or number):
        raise OffloadError(
            "--follow shows the latest run in the terminal, so it takes neither --plot nor --run"
        )
    if plot:
        check_picture_path(plot)
    tail_bytes = _FOLLOWED_TAIL_BYTES if follow and tail is None else tail
    with ExitStack() as stack:
        logs = [stack.enter_context(closing(LogFile(path, tail_bytes))) for path in paths]
        if follow:
            _follow(logs, rank, as_json)
        runs = _read(logs, tail_bytes).runs()
    if not runs:
        raise logs[0].without_records()
    number = number or len(runs)
    run = _chosen(runs, number, rank)
    _mention_damage(logs)
    if plot:
        draw_timeline(run, plot)
    if as_json:
        output.print_json(report_tables.summary(run, number, runs, logs))
    else:
        output.show(*report_tables.overview(run, number, runs))
        output.note(f"\nWrote {plot}" if plot else "\nAdd --plot timeline.png for the picture.")


def _read(logs: list[LogFile], tail_bytes: int | None) -> History:
    history, sizes = History(), [log.path.stat().st_size for log in logs]
    total_bytes = sum(size if tail_bytes is None else min(size, tail_bytes) for size in sizes)
    with ExitStack() as stack:
        description, is_long = f"Reading {format_bytes(total_bytes)} of log", total_bytes > _LONG_LOG_BYTES
        meter = stack.enter_context(output.progress(description, total_bytes)) if is_long else None
        # By age, so that the parts of a rotated log may be named in any order.
        for log in sorted(logs, key=lambda log: log.path.stat().st_mtime):
            shown_bytes = 0
            for record in log.records():
                history.add(record)
                if meter and log.read_bytes - shown_bytes > MiB:
                    meter.advance(log.read_bytes - shown_bytes)
                    shown_bytes = log.read_bytes
    return history


def _only(run: Run, rank: int | None) -> Run:
    return Run([stream for stream in run.streams if rank in (None, stream.latest.rank)])


def _chosen(runs: list[Run], number: int, rank: int | None) -> Run:
    if number > len(runs):
        raise OffloadError(f"--run {number}: the log has {counted(len(runs), 'run')}")
    if not (run := _only(runs[number - 1], rank)).streams:
        ranks = report_tables.spell_ranks(runs[number - 1].ranks)
        raise OffloadError(f"--rank {rank}: run {number} has only these ranks: {ranks}")
    return run


def _mention_damage(logs: list[LogFile]) -> None:
    for log in logs:
        skipped = [counted(log.damaged_lines, "damaged line")] * bool(log.damaged_lines)
        skipped += ["the half-written last line"] * log.is_half_written
        if skipped:
            output.note(f"{log.path}: skipped {' and '.join(skipped)}")


def _polls(logs: list[LogFile], rank: int | None) -> Iterator[tuple[Run, bool]]:
    """For ever: the latest run, and whether it has changed."""
    history, run = History(), Run([])
    while True:
        has_news = False
        for log in logs:
            for record in log.new_records():
                history.add(record)
                has_news |= rank in (None, record.rank)
            if log.damaged_lines and not log.has_records:
                raise log.without_records()
        if has_news:
            run = _only(history.runs()[-1], rank)
        yield run, has_news
        sleep(_POLL_SECONDS)


def _follow(logs: list[LogFile], rank: int | None, as_json: bool) -> None:
    for log in logs:
        if log.path.exists() and not log.path.is_file():
            raise OffloadError(f"{log.path} is not a regular file, so it cannot be followed")
    waiting = f"Waiting for a record in {', '.join(str(log.path) for log in logs)}"
    console = output.console()
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for run, _ in _polls(logs, rank):
                live.update(
                    report_tables.present(run) if run.streams else output.plain(waiting), refresh=True
                )
    for count, (run, has_news) in enumerate(_polls(logs, rank)):
        if not (count or run.streams):
            output.note(waiting)
        elif has_news and run.streams and as_json:
            output.print_json(report_tables.present_state(run), indent=None)
        elif has_news and run.streams:
            output.show(report_tables.present(run), "")
