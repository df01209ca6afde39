"""Where the time of GPT-2 medium goes when it is paged under 2 GiB, and how fast the disk lets it be.

The bounds are the unwrapped iteration beside a bare loop that reads and writes as many bytes, with no copy
and no checksum. Choose the disk with OFFLOADCTL_NVME_PATH. It needs 9 GiB of RAM and 10 GiB of that disk.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from bare_disk import BareDisk
from figures import spread
from gpt2 import random_loss
from peers.training import Limited, Plain
from peers.turns import Sample, take_turns

from offloadctl.sensors.disk import default_swap_folder
from offloadctl.units import GiB, MiB

SHAPE = {"n_layer": 24, "n_embd": 1024, "n_head": 16}
PASSES = ("forward", "backward")
PHASES = (*PASSES, "step")
FILE_BYTES = 4 * GiB


def phases_of(side: Plain) -> Sample:
    """One iteration."""
    sample, process, losses = dict[str, float](), psutil.Process(), []

    def forward() -> None:
        side.model.zero_grad()
        losses.append(random_loss(side.model, side.model.config.vocab_size))

    for phase, run in zip(PHASES, (forward, lambda: losses.pop().backward(), side.opt.step), strict=True):
        before, started = process.io_counters(), time.perf_counter()
        run()
        sample[phase], after = time.perf_counter() - started, process.io_counters()
        sample[f"{phase} read"] = after.read_bytes - before.read_bytes
        sample[f"{phase} written"] = after.write_bytes - before.write_bytes
    return sample | {"iteration": sum(sample[phase] for phase in PHASES)}


class Paged(Limited):
    def __init__(self, folder: Path) -> None:
        self._policy = {"cpu": {"limit": 2 * GiB}, "nvme": {"path": folder}}
        Plain.__init__(self, SHAPE, 1)
        self.opt.flush()

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        phases_of(self)  # Untimed: a virtual machine takes back the pages that lay free meanwhile.
        sample = phases_of(self)
        self.opt.flush()
        return sample


class Unwrapped(Plain):
    def __init__(self, path: Path) -> None:
        super().__init__(SHAPE, 1)
        self._disk = BareDisk(path, FILE_BYTES)
        self._disk.seconds(written_bytes=FILE_BYTES)

    def _seconds_beside(self, paged: Sample, phases: tuple[str, ...], *work: Callable[[], object]) -> float:
        moved = (sum(paged[f"{phase} {way}"] for phase in phases) for way in ("read", "written"))
        with ThreadPoolExecutor(1) as thread:
            started, moving = time.perf_counter(), thread.submit(self._disk.seconds, *moved)
            for run in work:
                run()
            moving.result()
            return time.perf_counter() - started

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        beside = partial(self._seconds_beside, latest["paged"])
        return phases_of(self) | {
            "by phase": beside(PASSES, self.forward_and_backward) + beside(("step",), self.opt.step),
            "overlapped": beside(PHASES, self.forward_and_backward, self.opt.step),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args, parent = parser.parse_args(), default_swap_folder()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if parent is None:
        parser.error("no local disk was found. Set OFFLOADCTL_NVME_PATH")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        sides = {
            "paged": partial(Paged, Path(folder)),
            "plain": partial(Unwrapped, Path(folder, "bare")),
        }
        paged, plain = take_turns(sides, args.rounds).values()

    def median(samples: list[Sample], figure: str) -> float:
        return statistics.median(sample[figure] for sample in samples)

    print("| Phase | Paged, s | Unwrapped, s | Read, MiB | Written, MiB |\n|---|---|---|---|---|")
    for phase in PHASES:
        moved = " | ".join(f"{median(paged, f'{phase} {way}') / MiB:,.0f}" for way in ("read", "written"))
        print(f"| {phase} | {median(paged, phase):.2f} | {median(plain, phase):.2f} | {moved} |")
    print("\n| Iteration | Times the unwrapped one |\n|---|---|")
    for title, samples, figure in (
        ("Paged", paged, "iteration"),
        ("Bound, with each phase's bytes moved during it", plain, "by phase"),
        ("Bound, with all bytes moved in the background", plain, "overlapped"),
    ):
        ratios = [ours[figure] / theirs["iteration"] for ours, theirs in zip(samples, plain, strict=True)]
        print(f"| {title} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
