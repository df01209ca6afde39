"""Logs of any length and shape, made from a record as a real run wrote it."""

import json
import re

from offloadctl.units import MiB

STARTED = 1_800_000_000.0


def record(template, step, *, rank=0, started=STARTED, nvme=0, free=500 * MiB, moves=(), **changes):
    """Of 100 MiB in all, with a step every second."""
    limit = template["limits"]["cpu"] | {"least_free_bytes": free, "reserve_bytes": 100 * MiB}
    fields = {
        "time": started + step,
        "started": started,
        "rank": rank,
        "pid": 100 + rank,
        "steps": step,
        "bytes": {"gpu": 0, "cpu": 100 * MiB - nvme, "nvme": nvme},
        "offload_fraction": nvme / (100 * MiB),
        "limits": {"cpu": limit},
        "step_phases": {"planning": 0.01, "moving": 0.0, "waiting": 0.04, "computing": 0.2},
        "between_steps": {"moving": 0.0, "waiting": 0.06, "other": 0.69},
        "moves": list(moves),
    }
    return json.dumps(template | fields | changes).encode() + b"\n"


def move(nbytes, reason="short of room under cpu.limit", source="cpu", target="nvme"):
    return {"source": source, "target": target, "bytes": nbytes, "when": "in the step", "reason": reason}


def append(path, *lines):
    with path.open("ab") as file:
        file.writelines(lines)


def svg_text(path):
    """matplotlib draws text as paths, and repeats it in comments."""
    return re.findall(r"<!-- (.*?) -->", path.read_text())
