"""`offloadctl run`."""

from typing import Annotated

import typer

from offloadctl.integrations.launcher.command import become
from offloadctl.policy.loader import load_policy


def run(
    command: Annotated[
        list[str] | None, typer.Argument(help="The training command, unedited.", metavar="-- COMMAND")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Without one, only what does not fit moves.")
    ] = None,
) -> None:
    """Run a command, and offload what it trains with Trainer, accelerate, Lightning or DeepSpeed.

    It reaches every Python that the command starts. Signals, streams and the exit code are the command's.
    """
    become(command or [], None if policy is None else load_policy(policy))
