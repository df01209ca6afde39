"""Runs the sides of a comparison in turns, each in a process that lives through all rounds."""

import math
import multiprocessing
import os
import resource
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Protocol

import psutil

from offloadctl.units import KiB, MiB, format_bytes

Sample = dict[str, float]
"""One turn's figures, by name. Times are in seconds and sizes in bytes."""

# Libraries that are paged in, and logs.
_STRAY_BYTES = 4 * MiB


class Side(Protocol):
    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        """Measure, and leave no I/O in flight. `latest` has every side's last sample."""


_side: Side


def _start(make_side: Callable[[], Side]) -> int:
    global _side
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is for the table alone.
    _side = make_side()
    return os.getpid()


def _turn(latest: Mapping[str, Sample]) -> Sample:
    sample = _side.turn(latest)
    return {"peak_rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KiB, **sample}


class _Player:
    def __init__(self, name: str, make_side: Callable[[], Side], stack: ExitStack) -> None:
        print(f"Starting {name}", file=sys.stderr)
        self.name = name
        self._pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self._process = psutil.Process(self._pool.submit(_start, make_side).result())
        self._moved_bytes = self._disk_bytes()

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        self.require_idle()
        sample = self._pool.submit(_turn, latest).result()
        self._moved_bytes = self._disk_bytes()
        return sample

    def require_idle(self) -> None:
        if (stray_bytes := self._disk_bytes() - self._moved_bytes) > _STRAY_BYTES:
            raise RuntimeError(f"{self.name} moved {format_bytes(stray_bytes)} during another side's turn")

    def _disk_bytes(self) -> int:
        counters = self._process.io_counters()
        return counters.read_bytes + counters.write_bytes


def take_turns(sides: Mapping[str, Callable[[], Side]], rounds: int) -> dict[str, list[Sample]]:
    """After one round to warm up. Every other round runs backwards, so that drift favours no side."""
    samples: dict[str, list[Sample]] = {name: [] for name in sides}
    latest: dict[str, Sample] = {}
    with ExitStack() as stack:
        players = [_Player(name, make_side, stack) for name, make_side in sides.items()]
        for number in range(rounds + 1):
            for player in reversed(players) if number % 2 else players:
                latest[player.name] = player.turn(latest)
                if number:
                    samples[player.name].append(latest[player.name])
            _require_the_same_training(latest)
            print(f"Round {number} of {rounds}", file=sys.stderr)
        for player in players:
            player.require_idle()
    return samples


def _require_the_same_training(latest: Mapping[str, Sample]) -> None:
    losses = {name: sample["second_loss"] for name, sample in latest.items() if "second_loss" in sample}
    if losses and not all(math.isclose(loss, max(losses.values()), rel_tol=1e-5) for loss in losses.values()):
        raise RuntimeError(f"The sides do not train alike. Their losses after one update: {losses}")
