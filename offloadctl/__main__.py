"""Starts the command, whose imports take long enough for a Ctrl-C to fall into."""

import io
import signal
import sys


def start() -> None:
    try:
        from offloadctl.cli.main import main
    except KeyboardInterrupt:
        print("offloadctl: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may have letters that the locale lacks.
    main()


if __name__ == "__main__":
    start()
