"""Adaptive placement beside the best fixed one, at each limit of `offloadctl bench --sweep`, on the CPU.

The best is the one with the fewest bytes on disk whose peak leaves the default reserve free. Adaptive should
take at most 3% longer. Choose the disk with OFFLOADCTL_NVME_PATH.
"""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from figures import spread
from peers.turns import Sample, take_turns

from offloadctl import CapacityError, OffloadError
from offloadctl.analysis.bench.comparison import Comparison, sweep_modes
from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.analysis.bench.results import Setup
from offloadctl.analysis.bench.training import Training, train
from offloadctl.analysis.bench.workload import Mode, Workload, choose_folder
from offloadctl.sensors.process import read_process_memory
from offloadctl.units import MiB, parse_size

RESERVE, TARGET, SETTLING_STEPS = 0.1, 1.03, 10
# What may move, and with AdamW the percentage of it that the line above already puts on disk.
OFFLOADS = {"optimizer": 0, "optimizer+gradients": 66, "all": 75}
MOST_PROBES = 4
HEADER = """\
| Limit, MiB | Fixed placement | On disk, MiB | Adaptive's | Peak, MiB | Adaptive's | Time ratio | Met |
|---|---|---|---|---|---|---|---|"""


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


class Side:
    def __init__(self, mode: Mode, workload: Workload, setup: Setup) -> None:
        self._training = Training(mode, workload, setup)
        self._second_loss = self._training.steps(SETTLING_STEPS if mode.name == "adaptive" else 2)[0][1]

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        _, [seconds] = self._training.steps(1)  # Until its last write is confirmed.
        return {
            "iteration": seconds,
            "on_disk": self._training.opt.stats().bytes["nvme"],
            "peak_rss": read_process_memory("/proc/self").resident_peak_bytes,
            "second_loss": self._second_loss,
        }


def compared(limit_bytes: int, fixed: Fixed, workload: Workload, setup: Setup, rounds: int) -> list[str]:
    modes = {"fixed": fixed, "adaptive": Mode("adaptive", limit_bytes)}
    try:
        samples = take_turns({name: partial(Side, m, workload, setup) for name, m in modes.items()}, rounds)
    except CapacityError:
        return [str(fixed), *[""] * 4, "adaptive was refused", "no"]
    sides = samples["fixed"], samples["adaptive"]
    ratios = [ours["iteration"] / theirs["iteration"] for theirs, ours in zip(*sides, strict=True)]
    on_disk = [statistics.median(sample["on_disk"] for sample in side) for side in sides]
    peaks = [side[-1]["peak_rss"] for side in sides]
    is_met = statistics.median(ratios) <= TARGET and peaks[1] <= limit_bytes
    sizes = [f"{nbytes / MiB:,.0f}" for nbytes in (*on_disk, *peaks)]
    # The search's runs are shorter.
    sizes[2] += " (in the reserve)" * (peaks[0] > (1 - RESERVE) * limit_bytes)
    return [str(fixed), *sizes, spread(ratios), "yes" if is_met else "no"]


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
    parser.add_argument("--rounds", type=int, default=12, help="timed iterations for each side and limit")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    job = {"steps": 6, "batch": 1, "sequence": 128, "device": "cpu", "deterministic": False}
    workload = Workload(args.model, choose_folder(None), **job)
    comparison = Comparison(workload)
    setup = comparison.prepare()
    search, lines = Search(workload, setup), []
    for limit_bytes in args.limits or limits_of_the_sweep(comparison, setup, search):
        fixed = search.least_on_disk((1 - RESERVE) * limit_bytes)
        cells = (
            compared(limit_bytes, fixed, workload, setup, args.rounds) if fixed else ["none fits", *[""] * 6]
        )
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
