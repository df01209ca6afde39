"""The limit: fio reads and writes, at once and with direct I/O, the bytes that another side just moved."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from offloadctl.units import MiB, round_up
from peers.turns import Sample


class _Setup(NamedTuple):
    engine: str
    block_bytes: int
    depth: int
    threads: int
    """In each direction."""


_SETUPS = (
    _Setup("libaio", 1 * MiB, 32, 1),
    _Setup("libaio", 8 * MiB, 4, 1),
    _Setup("psync", 8 * MiB, 1, 1),
    _Setup("psync", 2 * MiB, 1, 4),
)
_TRIALS = 3
# As offloadctl's are. With small pages, each request splits into many, and fio can be half as fast.
_HUGE_BUFFERS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class Fio:
    """Uses whichever setup is fastest in its first turn, which is not counted."""

    def __init__(self, folder: Path, follows: str) -> None:
        self._folder, self._follows = folder, follows
        self._setup: _Setup | None = None

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        moved = {"read": int(latest[self._follows]["read"]), "write": int(latest[self._follows]["written"])}
        if not all(moved.values()):
            raise RuntimeError(f"{self._follows} must both read and write in a step, but moved {moved}")
        if self._setup is None:
            self._file_bytes = round_up(max(moved.values()), 8 * MiB)
            # Blocks that were never written are read without the disk.
            self._seconds(_SETUPS[0], {"write": self._file_bytes})
            trials = [[self._seconds(setup, moved) for setup in _SETUPS] for _ in range(_TRIALS)]
            _, self._setup = min(zip(map(statistics.median, zip(*trials, strict=True)), _SETUPS, strict=True))
            print(f"fio is fastest with {self._setup}", file=sys.stderr)
        # Two steps' worth, as for the side that it follows. This process's memory is not fio's.
        seconds = self._seconds(self._setup, {direction: 2 * nbytes for direction, nbytes in moved.items()})
        return {"drained": seconds / 2, "peak_rss": 0}

    def _seconds(self, setup: _Setup, moved: Mapping[str, int]) -> float:
        """By fio's own clock, which leaves out its start."""
        share_bytes = self._file_bytes // setup.threads
        command = ["fio", "--output-format=json", "--filename=fio.data", "--direct=1", "--thread"]
        command += [f"--ioengine={setup.engine}", f"--bs={setup.block_bytes}", f"--iodepth={setup.depth}"]
        command += [
            f"--numjobs={setup.threads}",
            f"--size={share_bytes}",
            f"--offset_increment={share_bytes}",
        ]
        for direction, nbytes in moved.items():
            command += [f"--name={direction}", f"--rw={direction}", f"--io_size={nbytes // setup.threads}"]
        jobs = json.loads(subprocess.check_output(command, cwd=self._folder, env=os.environ | _HUGE_BUFFERS))[
            "jobs"
        ]
        reports = [job[job["jobname"]] for job in jobs]
        # It moves whole blocks, so a little more or less than it was asked to.
        scale = sum(moved.values()) / sum(report["io_bytes"] for report in reports)
        return scale * max(report["runtime"] for report in reports) / 1000
