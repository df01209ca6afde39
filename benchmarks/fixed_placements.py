"""Adaptive placement beside the best fixed one, at each limit of `offloadctl bench --sweep`, on the CPU.

The best is the one with the fewest bytes on disk whose peak leaves the default reserve free. Adaptive should
take at most 3% longer. Choose the disk with OFFLOADCTL_NVME_PATH.
"""

import argparse
import math
import statistics
import sys
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from figures import spread

from offloadctl import OffloadError
from offloadctl.analysis.bench.comparison import Comparison, sweep_modes
from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.analysis.bench.results import Setup
from offloadctl.analysis.bench.training import Training, train
from offloadctl.analysis.bench.workload import Mode, Workload, choose_folder
from offloadctl.sensors.process import read_process_memory
from offloadctl.units import MiB, parse_size

RESERVE, TARGET, TIMED_STEPS = 0.1, 1.03, 10
# Room is believed only after it has lasted for some steps.
SETTLING_STEPS = 12
# What may move, and with AdamW the percentage of it that the line above already puts on disk.
OFFLOADS = {"optimizer": 0, "optimizer+gradients": 66, "all": 75}
MOST_PROBES = 4
HEADER = """\
| Limit, MiB | Fixed placement | On disk, MiB | Adaptive's | Peak, MiB | Adaptive's | Time ratio |
|---|---|---|---|---|---|---|"""


@dataclass(frozen=True)
class Fixed(Mode):
    """Its name is a key of OFFLOADS."""

    percent_on_disk: int = 0

    @property
    def moves_the_model(self) -> bool:
        return self.name != "optimizer"

    def policy(self, workload: Workload) -> dict[str, Any]:
        shares = {"cpu": f"{100 - self.percent_on_disk}%", "nvme": f"{self.percent_on_disk}%"}
        offload = "all" if self.name == "all" else self.name.split("+")
        return Mode("nvme").policy(workload) | {"placement": shares, "offload": offload}

    def __str__(self) -> str:
        return f"{self.percent_on_disk}% of {self.name} on disk"


class Search:
    """Every limit gains from the peaks that were measured for the others."""

    def __init__(self, workload: Workload, setup: Setup) -> None:
        self._workload, self._setup = workload, setup
        self.peaks: dict[str, dict[int, int]] = {offload: {} for offload in OFFLOADS}

    def _peak_bytes(self, offload: str, percent: int) -> int:
        if percent not in self.peaks[offload]:
            print(f"Measuring {(fixed := Fixed(offload, percent_on_disk=percent))}", file=sys.stderr)
            run = in_fresh_process(partial(train, fixed, self._workload, self._setup))
            if isinstance(run, Failure):
                raise OffloadError(f"{fixed}: {run.reason}")
            self.peaks[offload][percent] = run.peak_rss_bytes
        return self.peaks[offload][percent]

    def least_on_disk(self, most_bytes: float) -> Fixed | None:
        offload = next((each for each in OFFLOADS if self._peak_bytes(each, 100) <= most_bytes), None)
        if offload is None:
            return None
        if self._peak_bytes(offload, OFFLOADS[offload]) <= most_bytes:
            self._peak_bytes(offload, 0)
        peaks = self.peaks[offload]
        for probes_left in range(MOST_PROBES, -1, -1):
            fits = min(percent for percent, peak in peaks.items() if peak <= most_bytes)
            fails = max((percent for percent in peaks if percent < fits), default=None)
            if fails is None or not probes_left:
                break
            slope = (peaks[fails] - peaks[fits]) / (fits - fails)
            if (guess := fails + math.ceil((peaks[fails] - most_bytes) / slope)) >= fits:
                break
            self._peak_bytes(offload, guess)
        return Fixed(offload, percent_on_disk=fits)


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    """An iteration's, for each round."""
    disk_bytes: list[int] = field(default_factory=list)


def take_turns(
    adaptive: Mode, fixed: Fixed, workload: Workload, setup: Setup, rounds: int
) -> tuple[Timing, Timing, int]:
    """Also returns adaptive's peak. They share a process, since two that train alike differ by up to 10%."""
    training, current = Training(adaptive, workload, setup), adaptive
    training.steps(SETTLING_STEPS)
    peak_bytes = read_process_memory("/proc/self").resident_peak_bytes
    timings = {adaptive: Timing(), fixed: Timing()}
    for number in range(rounds):
        for mode in reversed(timings) if number % 2 else timings:
            if mode != current:
                training.opt.set_policy((current := mode).policy(workload))
                training.steps(SETTLING_STEPS if mode == adaptive else SETTLING_STEPS // 3)
            timings[mode].seconds.append(statistics.mean(training.steps(TIMED_STEPS)[1]))
            timings[mode].disk_bytes.append(training.opt.stats().bytes["nvme"])
    return timings[adaptive], timings[fixed], peak_bytes


def compared(limit_bytes: int, search: Search, workload: Workload, setup: Setup, rounds: int) -> list[str]:
    if (fixed := search.least_on_disk((1 - RESERVE) * limit_bytes)) is None:
        return ["none fits", *[""] * 5]
    turns = in_fresh_process(
        partial(take_turns, Mode("adaptive", limit_bytes), fixed, workload, setup, rounds)
    )
    if isinstance(turns, Failure):
        raise OffloadError(f"under {limit_bytes / MiB:,.0f} MiB: {turns.reason}")
    ours, theirs, peak_bytes = turns
    ratios = [own / other for own, other in zip(ours.seconds, theirs.seconds, strict=True)]
    on_disk = [statistics.median(side.disk_bytes) for side in (theirs, ours)]
    peaks = [search.peaks[fixed.name][fixed.percent_on_disk], peak_bytes]
    return [str(fixed), *(f"{nbytes / MiB:,.0f}" for nbytes in (*on_disk, *peaks)), spread(ratios)]


def limits_of_the_sweep(comparison: Comparison, setup: Setup, search: Search) -> list[int]:
    progress = SimpleNamespace(describe=partial(print, file=sys.stderr), advance=lambda: None)
    results = comparison.measure(setup, progress)
    same_as = {"cpu": ("optimizer", 0), "nvme": ("optimizer", 100), "nvme-all": ("all", 100)}
    for name, (offload, percent) in same_as.items():
        if row := results.finished_mode(name):
            search.peaks[offload][percent] = row.peak_rss_bytes
    return [mode.cpu_limit_bytes for mode in sweep_modes(results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="builtin:60M", help="as for `offloadctl bench`")
    parser.add_argument("--limits", nargs="+", type=parse_size, metavar="SIZE", help="instead of the sweep's")
    parser.add_argument("--rounds", type=int, default=8, help="turns for each side and limit")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    job = {"steps": 6, "batch": 1, "sequence": 128, "device": "cpu", "deterministic": False}
    workload = Workload(args.model, choose_folder(None), **job)
    comparison = Comparison(workload)
    setup = comparison.prepare()
    search, lines = Search(workload, setup), []
    for limit_bytes in args.limits or limits_of_the_sweep(comparison, setup, search):
        cells = compared(limit_bytes, search, workload, setup, args.rounds)
        lines.append(f"| {limit_bytes / MiB:,.0f} | {' | '.join(cells)} |")
        print(lines[-1], file=sys.stderr)
    print(f"{args.model}, torch {torch.__version__}, {setup.threads} threads. Adaptive's time over the fixed")
    print(f"placement's: the median of {args.rounds} rounds and their range, to be at most {TARGET}.\n")
    print(HEADER, *lines, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except OffloadError as error:
        sys.exit(str(error))
