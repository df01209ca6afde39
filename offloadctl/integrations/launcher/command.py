"""`offloadctl run`: this process becomes the command, so signals, streams and the exit code are its own."""

import errno
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from offloadctl.errors import OffloadError
from offloadctl.integrations.launcher.environment import variables

if TYPE_CHECKING:
    from offloadctl.policy.schema import Policy

# Python ignores these for itself, which a program that it starts would inherit.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def become(command: Sequence[str], policy: "Policy | None") -> NoReturn:
    if not command or not command[0]:
        raise OffloadError("no command to run; write it as in: offloadctl run -- python train.py")
    environment = os.environ | variables(policy)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in _IGNORED_BY_PYTHON}
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        raise OffloadError(f"cannot run {command[0]}: {_why_not(command[0], error)}") from None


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
