"""The entry point: which subcommands there are, and how any of them ends."""

import errno
from collections.abc import Sequence
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from offloadctl.cli import bench, doctor, plan, policy, report, run
from offloadctl.cli.output import ExitCode, print_error
from offloadctl.errors import CapacityError, OffloadError


def _end(message: str, code: ExitCode) -> NoReturn:
    print_error(message)
    raise typer.Exit(code)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Here and not around the app, because typer swallows Ctrl-C without a word."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            _end("interrupted", ExitCode.INTERRUPTED)
        except OffloadError as error:
            _end(str(error), ExitCode.NO if isinstance(error, CapacityError) else ExitCode.BAD_INPUT)
        except OSError as error:
            if error.errno == errno.EPIPE:  # As under `| head`, which typer ends quietly.
                raise
            _end(f"{error.filename}: {error.strerror}" if error.filename else str(error), ExitCode.BAD_INPUT)


app = typer.Typer(
    cls=_Commands,
    help="Run, measure, plan and inspect the offloading of PyTorch training state across GPU, RAM and NVMe.",
    epilog="Exit codes: 0 fine, 1 the answer is no or problems were found, 2 bad input, 130 Ctrl-C.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# The command's own options are not ours, with or without a "--" before it.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(doctor.doctor)
app.command()(plan.plan)
app.command()(report.report)
app.add_typer(bench.app, name="bench")
app.add_typer(policy.app, name="policy")


def main(arguments: Sequence[str] | None = None) -> None:
    app(arguments, prog_name="offloadctl")
