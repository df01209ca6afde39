"""Runs a test's scenario in a fresh process, whose memory can be measured and capped."""

import json
import resource
import subprocess
import sys
from pathlib import Path

MiB = 1 << 20


def run_child(scenario, **arguments):
    """Call a module-level function there, and return what it returns."""
    code = (
        f"import json, sys; from {scenario.__module__} import {scenario.__name__} as scenario;"
        "print(json.dumps(scenario(**json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    child = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parent.parent, timeout=600
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def status_bytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def cap_data(extra_bytes):
    """Let the process map this much more than it has now."""
    limit = status_bytes("VmData") + extra_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
