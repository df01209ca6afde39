"""offloadctl beside DeepSpeed, plain torch and fio, as ratios from alternating rounds, in a Markdown table.

Choose the disk with OFFLOADCTL_NVME_PATH. A full run needs about 14 GiB of RAM and 10 GiB of that disk.
DeepSpeed compiles its ops on first use, for some minutes, and needs libaio's headers for that.
"""

import argparse
import shutil
import statistics
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from figures import spread
from peers.rows import ROWS, Row, contests
from peers.turns import Sample, take_turns

from offloadctl.sensors.disk import default_swap_folder
from offloadctl.units import MiB, format_bytes

HEADER = """\
| What | Ratio | Target | Met | Seconds | The other's | Peak RSS, MiB | The other's |
|---|---|---|---|---|---|---|---|"""


def table_line(row: Row, samples: dict[str, list[Sample]]) -> str:
    sides = samples[row.side], samples[row.against]
    ours = [sample[row.figure] for sample in sides[0]]
    theirs = [sample[row.others_figure or row.figure] for sample in sides[1]]
    title, ratios = row.title, [a / b for a, b in zip(ours, theirs, strict=True)]
    unit, target, is_met = "the time", "", None
    if row.at_least_as_fast:
        ratios = [1 / ratio for ratio in ratios]
        unit, target = "as fast", f"at least {row.at_least_as_fast}"
        is_met = statistics.median(ratios) >= row.at_least_as_fast
    if row.at_most_the_time:
        target, is_met = f"at most {row.at_most_the_time}", statistics.median(ratios) <= row.at_most_the_time
    if row.against == "fio":
        read, written = (format_bytes(int(sides[0][-1][figure])) for figure in ("read", "written"))
        title += f" ({read} read, {written} written)"
    if row.same_staging:
        larger, smaller = (int(max(sample["staging"] for sample in side)) for side in sides)
        title += f" (staging {format_bytes(larger)} against {format_bytes(smaller)})"
        target, is_met = f"{target}, same staging", is_met and larger == smaller
    peaks = [f"{side[-1]['peak_rss'] / MiB:,.0f}" if side[-1]["peak_rss"] else "" for side in sides]
    if row.side == row.against:
        peaks[1] = ""
    seconds = [f"{statistics.median(side):.3f}" for side in (ours, theirs)]
    verdict = {None: "", True: "yes", False: "no"}[is_met]
    return f"| {' | '.join([title, f'{spread(ratios)} {unit}', target, verdict, *seconds, *peaks])} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, help="7 by default")
    parser.add_argument("--quick", action="store_true", help="tiny models, only to see that everything runs")
    parser.add_argument("--engine", default="auto", help="the policy's nvme.engine")
    parser.add_argument(
        "--update-on", choices=["cpu", "compute"], default="compute", help="with state on disk"
    )
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row is named {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}")
    if args.rounds is None:
        args.rounds = 2 if args.quick else 7
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    args.rows = [row for name, row in ROWS.items() if name in args.rows or not args.rows]
    args.sides = {side for row in args.rows for side in (row.side, row.against)}
    args.needs_deepspeed = bool(args.sides & {"deepspeed", "zero", "cpu-adam"})
    if "fio" in args.sides and not shutil.which("fio"):
        parser.error("fio is not installed. Install it, or name other rows")
    if args.needs_deepspeed and not find_spec("deepspeed"):
        parser.error("deepspeed is not installed. Install it, or name other rows")
    args.disk = default_swap_folder()
    if args.disk is None:
        parser.error("no local disk was found. Set OFFLOADCTL_NVME_PATH")
    return args


def print_table(args: argparse.Namespace, samples: dict[str, list[Sample]]) -> None:
    libraries = ["torch", "deepspeed"] if args.needs_deepspeed else ["torch"]
    print(", ".join(f"{name} {version(name)}" for name in libraries), end=", ")
    print(f"{torch.get_num_threads()} threads, `engine: {args.engine}`, `update_on: {args.update_on}`.")
    print(f"Medians of {args.rounds} rounds, with each ratio's range.")
    if args.quick:
        print("A quick run on tiny models: the targets do not apply.")
    print(f"\n{HEADER}")
    for row in args.rows:
        if row.side in samples:
            print(table_line(row, samples))


def main() -> None:
    args = parse_arguments()
    samples: dict[str, list[Sample]] = {}
    args.disk.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="offloadctl-peers-", dir=args.disk) as folder:
        try:
            for contest in contests(Path(folder), args.engine, args.update_on, args.quick):
                if sides := {name: side for name, side in contest.items() if name in args.sides}:
                    samples |= take_turns(sides, args.rounds)
        finally:
            # A contest that fails does not cost the ones before it.
            if samples:
                print_table(args, samples)


if __name__ == "__main__":
    main()
