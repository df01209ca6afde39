"""Starts the command, whose imports take long enough for a Ctrl-C to fall into."""

import io
import signal
import sys
from contextlib import suppress


def _run_at_once() -> None:
    """Without a policy to check, the command need not wait for those imports. They report any mistake."""
    from offloadctl.errors import OffloadError
    from offloadctl.integrations.launcher.command import become

    with suppress(OffloadError):
        become(sys.argv[3:], None)


def start() -> None:
    try:
        if sys.argv[1:3] == ["run", "--"]:
            _run_at_once()
        from offloadctl.cli.main import main
    except KeyboardInterrupt:
        print("offloadctl: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may have letters that the locale lacks.
    main()


if __name__ == "__main__":
    start()
