"""`offloadctl run`: this process becomes the command, so signals, streams and the exit code are its own."""

import errno
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from offloadctl.errors import OffloadError
from offloadctl.integrations.launcher.environment import search_path, variables

if TYPE_CHECKING:
    from offloadctl.policy.schema import Policy

# Python ignores these for itself, which a program that it starts would inherit.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def become(command: Sequence[str], policy: "Policy | None") -> NoReturn:
    if not command or not command[0]:
        raise OffloadError("no command to run; write it as in: offloadctl run -- python train.py")
    command, environment = _reachable(list(command)), os.environ | variables(policy)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in _IGNORED_BY_PYTHON}
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        raise OffloadError(f"cannot run {command[0]}: {_why_not(command[0], error)}") from None


def _reachable(command: list[str]) -> list[str]:
    """Mend or refuse a command that plainly would not load our `sitecustomize`."""
    program, *arguments = command
    name = program.rpartition("/")[2]
    if name == "env":
        for index, argument in enumerate(arguments):
            variable, is_assignment, value = argument.partition("=")
            if not is_assignment:
                return [program, *arguments[:index], *_reachable(arguments[index:])]
            if variable == "PYTHONPATH":
                arguments[index] = f"{variable}={search_path(value)}"
    elif re.fullmatch(r"python[\d.]*", name):
        for argument in arguments:
            if not (flags := re.match(r"-([bBdEiIOPqRsSuvx]+)", argument)):
                break
            if ignoring := sorted(set(flags[1]) & set("EIS")):
                raise OffloadError(
                    f"{name} -{ignoring[0]} skips the start-up file through which offloadctl gets in; leave "
                    "that option out, or call offloadctl.enable() in the program"
                )
            if flags[0] != argument:
                break
    return [program, *arguments]


def _why_not(program: str, error: OSError) -> str:
    is_file = os.path.isfile(program)  # noqa: PTH113
    if is_file and program.endswith(".py"):
        return f"write it with its interpreter, as in: offloadctl run -- python {program}"
    if error.errno == errno.ENOEXEC:
        return "it is no program, and has no #! line; put its interpreter before it"
    if error.errno != errno.ENOENT:
        return str(error.strerror)
    if is_file:
        return "the interpreter on its #! line is missing" if "/" in program else f"write ./{program}"
    if re.match(r"\w+=", program):
        return "set variables before the prefix, as in: NAME=value offloadctl run -- python train.py"
    if " " in program:
        return "no such command; give it without quotes around the whole, or after: sh -c"
    return "no such file" if "/" in program else "no such command on PATH"
