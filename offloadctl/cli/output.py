"""What every subcommand shares: options, exit codes, and printing.

Results go to stdout and all else to stderr, so that `--json` leaves only JSON on stdout. A `str` is always
printed as it is, never as rich markup: for colour, pass a `rich.text.Text`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from offloadctl.units import parse_size

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# A pipe or a file has no width, and rich's guess of 80 would fold the tables.
_PIPE_COLUMNS = 120


class ExitCode(IntEnum):
    FINE = 0
    NO = 1
    """The question was answered with no, or problems were found."""
    BAD_INPUT = 2
    INTERRUPTED = 130


JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]


def size_option(*names: str, help: str, suffix: str = "") -> Any:
    """An option in bytes that is typed as 48GiB: `ram: Annotated[int | None, size_option(help=...)]`."""
    return typer.Option(*names, help=help, metavar="SIZE", parser=lambda text: _parse_size(text, suffix))


def _parse_size(text: str | int, suffix: str) -> int:
    try:
        return text if isinstance(text, int) else parse_size(text.removesuffix(suffix))
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} {error}") from None


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = max(made.width, _PIPE_COLUMNS)
    return made


def plain(text: str, style: str = "") -> Text:
    """Text that can neither carry markup nor steer the terminal."""
    return Text(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text), style)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def show(*parts: RenderableType, is_code: bool = False) -> None:
    """Print each to stdout, on lines of its own. Code is never broken, so that it can be pasted."""
    out = console()
    for part in parts:
        # Unwrapped in a pipe, where a line is what grep sees.
        is_line = isinstance(part, str | Text) and not out.is_terminal
        out.print(plain(part) if isinstance(part, str) else part, soft_wrap=is_line or is_code)


def note(message: str) -> None:
    """Print what is not a result."""
    console(stderr=True).print(plain(message), soft_wrap=True)


def print_error(message: str) -> None:
    note(f"offloadctl: {' '.join(line.strip() for line in message.splitlines())}")


def print_json(value: object, *, indent: int | None = 2) -> None:
    """Dataclasses and paths are converted, and a number that is not finite becomes null."""
    print(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=indent), flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]], *, title: str | None = None) -> Table:
    """A heading that starts with ">" makes its column right-aligned, for numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title_justify="left")
    if title is not None:
        made.title = plain(title, "bold")
    for column in columns:
        heading = plain(column.removeprefix(">"))
        made.add_column(heading, justify="right" if column.startswith(">") else "left", overflow="fold")
    for row in rows:
        made.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def waiting(description: str) -> AbstractContextManager[object]:
    """A spinner on a terminal. Elsewhere nothing, so that a mistake found meanwhile is the only line."""
    return console(stderr=True).status(plain(description))


class Meter:
    """How far some long work has come."""

    def __init__(self, bar: Progress, description: str, total: float | None) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=total)
        self._description = ""
        self.describe(description)

    def describe(self, description: str) -> None:
        """Say what happens now. Off a terminal that is one more line, so do it per stage, not per step."""
        if description != self._description and not self._bar.console.is_terminal:
            note(description)
        self._description = description
        self._bar.update(self._task, description=plain(description).plain)

    def advance(self, amount: float = 1) -> None:
        self._bar.advance(self._task, amount)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Meter]:
    """A bar on stderr, which is gone when the work ends."""
    errors = console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        SpinnerColumn(),
        label,
        BarColumn(),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not errors.is_terminal,
    ) as bar:
        yield Meter(bar, description, total)
