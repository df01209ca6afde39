"""What offloading activations costs and gains on the CPU, in a Markdown table.

`time` shows peak memory against seconds for an iteration, and needs about 20 GiB of RAM for all its sides.
`tokens` shows the largest batch that fits one limit. Choose the disk with OFFLOADCTL_NVME_PATH.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from figures import spread
from peers.turns import Sample, Side, take_turns

from offloadctl import AdaptiveOffload
from offloadctl.analysis import pictures
from offloadctl.analysis.decoder import Decoder, Shape, Style
from offloadctl.errors import CapacityError, OffloadError
from offloadctl.sensors.disk import default_swap_folder
from offloadctl.units import KiB, MiB, format_bytes, parse_size

PLAIN, CHECKPOINTING, HOOK = "plain", "torch.utils.checkpoint", "torch.save hook"
BOTH = "torch.utils.checkpoint and offloadctl"
DEFAULTS = {
    "time": {"width": 512, "layers": 8, "vocabulary": 12_800, "seq": 1024, "dropout": 0.1},
    "tokens": {"width": 64, "layers": 128, "vocabulary": 256, "seq": 128, "dropout": 0.0},
}
"""With dropout, attention on the CPU saves its scores."""
_HEAD_WIDTH = 64


class Job(NamedTuple):
    shape: Shape
    dropout: float
    seq: int
    batch: int
    folder: Path


def peak_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KiB


class Training:
    """Every side draws the same weights and tokens."""

    def __init__(self, job: Job, checkpointing: bool = False) -> None:
        torch.manual_seed(0)
        self.job = job
        self.model = Decoder(job.shape, Style(attention_dropout=job.dropout, checkpointing=checkpointing))
        self.opt = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.losses: list[float] = []
        self._turns = itertools.count()

    def wrap(self, limit_bytes: int | None) -> None:
        policy = {"cpu": {"limit": limit_bytes or "auto"}, "nvme": {"path": self.job.folder}}
        self.opt = AdaptiveOffload(self.opt, policy, model=self.model)

    def around_forward(self) -> AbstractContextManager[object]:
        return nullcontext()

    def iterate(self, batch: int) -> Sample:
        tokens = torch.randint(self.job.shape.vocabulary, (batch, self.job.seq + 1))
        started = time.perf_counter()
        with self.around_forward():
            loss = self.model(tokens)
        loss.backward()
        self.opt.step()
        self.opt.zero_grad()
        self.losses.append(loss.item())
        offloaded_bytes = 0
        if isinstance(self.opt, AdaptiveOffload):
            self.opt.flush()
            offloaded_bytes = self.opt.stats().activation_bytes["nvme"]
        return {"seconds": time.perf_counter() - started, "offloaded": offloaded_bytes}

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        return self.iterate(self.job.batch) | {"loss": self.losses[next(self._turns)]}


class Plain(Training):
    """An iteration ahead of the others, whose limits come from its peak with the optimizer's state."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.iterate(job.batch)


class SaveHook(Training):
    """Each saved tensor but the weights goes to a file. The page cache that takes it is not in the RSS."""

    def around_forward(self) -> AbstractContextManager[object]:
        weights = {param.untyped_storage().data_ptr() for param in self.model.parameters()}
        numbers, self._written_bytes = itertools.count(), 0

        def pack(tensor: torch.Tensor) -> torch.Tensor | Path:
            if tensor.untyped_storage().data_ptr() in weights:
                return tensor
            torch.save(tensor, path := self.job.folder / f"saved-{next(numbers)}.pt")
            self._written_bytes += tensor.untyped_storage().nbytes()
            return path

        def unpack(packed: torch.Tensor | Path) -> torch.Tensor:
            return torch.load(packed) if isinstance(packed, Path) else packed

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        sample = super().turn(latest)
        for path in self.job.folder.glob("saved-*.pt"):  # Or the kernel writes them in another side's turn.
            path.unlink()
        return sample | {"offloaded": self._written_bytes}


class Offloaded(Training):
    def __init__(self, job: Job, share: Fraction) -> None:
        super().__init__(job)
        self._share, self._limit_bytes, self._is_refused = share, 0, False

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        if not self._is_refused:
            try:
                if not self.losses:
                    self._limit_bytes = int(self._share * latest[PLAIN]["peak_rss"])
                    self.wrap(self._limit_bytes)
                return super().turn(latest) | {"limit": self._limit_bytes}
            except CapacityError as error:  # One limit that is too low must not cost the other figures.
                print(error, file=sys.stderr)
                self._is_refused = True
                if isinstance(self.opt, AdaptiveOffload):
                    self.opt.flush()
        return {"limit": self._limit_bytes}


def require_equal_losses(losses: Mapping[str, object]) -> None:
    if len(set(losses.values())) > 1:
        sys.exit(f"The losses differ: {losses}")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def print_header(job: Job, about: str, *titles: str) -> None:
    with torch.device("meta"):
        count = sum(param.numel() for param in Decoder(job.shape).parameters())
    print(
        f"A decoder of {count / 1e6:.1f}M parameters, {job.shape.layers} layers of width {job.shape.width}."
    )
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads. {about}\n")
    print_row("", *titles)
    print("|---" * (len(titles) + 1) + "|")


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / MiB:,.0f}" if nbytes else ""


def compare_times(job: Job, args: argparse.Namespace) -> None:
    sides: dict[str, Callable[[], Side]] = {
        PLAIN: partial(Plain, job),
        CHECKPOINTING: partial(Training, job, checkpointing=True),
        HOOK: partial(SaveHook, job),
    }
    for share in args.shares:
        sides[f"offloadctl, {share} of the peak" if share else "offloadctl, no limit"] = partial(
            Offloaded, job, share
        )
    samples = take_turns(sides, args.rounds)
    trained = {name: turns for name, turns in samples.items() if "loss" in turns[-1]}
    about = f"{job.batch} x {job.seq:,} tokens. Medians of {args.rounds} rounds, with each ratio's range."
    print_header(job, about, "Limit, MiB", "Peak RSS, MiB", "Seconds", "Against plain", "In files, MiB")
    for name, turns in samples.items():
        last, limit = turns[-1], mebibytes(turns[-1].get("limit", 0))
        if name not in trained:
            print_row(name, limit, "refused", "", "", "")
            continue
        ratios = [
            ours["seconds"] / plain["seconds"] for ours, plain in zip(turns, samples[PLAIN], strict=True)
        ]
        peak, seconds = mebibytes(last["peak_rss"]), f"{median_seconds(turns):.2f}"
        print_row(name, limit, peak, seconds, spread(ratios), mebibytes(last["offloaded"]))
    require_equal_losses({name: tuple(turn["loss"] for turn in turns) for name, turns in trained.items()})
    print("\nThe losses are equal, bit for bit.")
    if args.plot:
        draw_times(args.plot, trained)


def median_seconds(turns: list[Sample]) -> float:
    return statistics.median(turn["seconds"] for turn in turns)


def draw_times(path: Path, samples: Mapping[str, list[Sample]]) -> None:
    points = {name: (turns[-1]["peak_rss"] / MiB, median_seconds(turns)) for name, turns in samples.items()}
    others = {PLAIN: ("s", pictures.INK_COLOUR), CHECKPOINTING: ("^", pictures.TIER_COLOURS["gpu"])}
    others[HOOK] = ("D", pictures.ALERT_COLOUR)
    with pictures.picture(path) as figure:
        axes = figure.subplots()
        if ours := sorted(point for name, point in points.items() if name not in others):
            colour = pictures.TIER_COLOURS["cpu"]
            axes.plot(*zip(*ours, strict=True), "o-", color=colour, label="offloadctl, at several limits")
        for name, (marker, colour) in others.items():
            axes.plot(*points[name], marker, color=colour, markersize=9, fillstyle="none", label=name)
        axes.set(title="Memory against time", xlabel="Peak RSS, MiB", ylabel="Seconds for an iteration")
        most_mebibytes, most_seconds = (max(figures) for figures in zip(*points.values(), strict=True))
        axes.set(xlim=(0, 1.05 * most_mebibytes), ylim=(0, 1.1 * most_seconds))
        axes.legend(loc="lower left")


def try_batch(job: Job, side: str, limit_bytes: int) -> Sample:
    """After one short iteration, which makes the optimizer's state. Empty if offloadctl refuses."""
    training = Training(job, checkpointing=side != PLAIN)
    try:
        if side == BOTH:
            training.wrap(limit_bytes)
        training.iterate(1)
        first_bytes, sample = peak_rss(), training.iterate(job.batch)
    except CapacityError as error:
        print(error, file=sys.stderr)
        return {}
    return sample | {"first_rss": first_bytes, "peak_rss": peak_rss(), "loss": training.losses[-1]}


class Search:
    """For one side's largest batch. Each try has a process of its own."""

    def __init__(self, job: Job, side: str, limit_bytes: int) -> None:
        self.tries: dict[int, Sample] = {}
        self.most = 0
        self.too_many: int | None = None
        self._job, self._side, self._limit_bytes = job, side, limit_bytes

    def run(self, first_batch: int, most_tries: int) -> "Search":
        for batch in itertools.islice(self._batches(first_batch), most_tries):
            print(f"Trying {self._side} with {batch * self._job.seq:,} tokens", file=sys.stderr)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = self._job._replace(batch=batch)
                sample = self.tries[batch] = pool.submit(
                    try_batch, job, self._side, self._limit_bytes
                ).result()
            if sample and sample["peak_rss"] <= self._limit_bytes:
                self.most = batch
            else:
                self.too_many = batch
        return self

    def _batches(self, batch: int) -> Iterator[int]:
        while self.too_many is None or self.too_many - self.most > max(self.most // 10, 1):
            yield batch
            batch = self._guess(batch)
            if self.too_many is not None and not self.most < batch < self.too_many:
                batch = (self.most + self.too_many) // 2

    def _guess(self, batch: int) -> int:
        if self._side == BOTH:  # Its peak is near the limit whatever the batch.
            return 4 * batch if len(self.tries) == 1 else 2 * batch
        sample = self.tries[batch]
        growth_bytes = max(sample["peak_rss"] - sample["first_rss"], 1)
        guess = int(1 + (batch - 1) * (self._limit_bytes - sample["first_rss"]) / growth_bytes)
        # At least a tenth away, so that the search ends, and not so far as to exhaust the machine.
        stride = max(batch // 10, 1)
        return (
            min(max(guess, batch + stride), 4 * batch) if batch == self.most else min(guess, batch - stride)
        )


def compare_tokens(job: Job, args: argparse.Namespace) -> None:
    plain = Search(job, PLAIN, args.limit).run(2, args.tries)
    alone = Search(job, CHECKPOINTING, args.limit).run(8 * max(plain.most, 1), args.tries)
    # It begins with a batch that the other has trained, so that their losses can be compared.
    shared_batch = alone.most or min(alone.tries)
    both = Search(job, BOTH, args.limit).run(shared_batch, args.tries - 1)
    searches = {PLAIN: plain, CHECKPOINTING: alone, BOTH: both}
    about = f"Sequences of {job.seq:,} tokens, within {format_bytes(args.limit)}."
    titles = "Tokens that fit", "Too many", "Peak RSS, MiB", "Tokens a second", "In files, MiB"
    print_header(job, about, *titles)
    for name, search in searches.items():
        tokens, figures = search.most * job.seq, ["", "", ""]
        if best := search.tries.get(search.most):
            rate = f"{tokens / best['seconds']:,.0f}"
            figures = [mebibytes(best["peak_rss"]), rate, mebibytes(best["offloaded"])]
        too_many = f"{search.too_many * job.seq:,}" if search.too_many else "not reached"
        print_row(name, f"{tokens:,}", too_many, *figures)
    if both.tries[shared_batch]:
        require_equal_losses(
            {name: searches[name].tries[shared_batch]["loss"] for name in (CHECKPOINTING, BOTH)}
        )
        print(f"\nAt {shared_batch * job.seq:,} tokens, the loss is the same with offloadctl, bit for bit.")
    if args.plot:
        with pictures.picture(args.plot, height_inches=2.5) as figure:
            axes = figure.subplots()
            tokens_that_fit = [search.most * job.seq for search in searches.values()]
            bars = axes.barh(list(searches), tokens_that_fit, color=pictures.TIER_COLOURS["cpu"])
            axes.bar_label(bars, fmt="{:,.0f}", padding=4)
            axes.set(title=f"Tokens that fit in {format_bytes(args.limit)}", xmargin=0.12)
            axes.invert_yaxis()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", nargs="?", choices=DEFAULTS, default="time")
    for name, default in DEFAULTS["time"].items():
        usual = ", ".join(f"{sizes[name]} for {mode}" for mode, sizes in DEFAULTS.items())
        parser.add_argument(f"--{name}", type=type(default), help=usual)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    timing, search = parser.add_argument_group("time"), parser.add_argument_group("tokens")
    timing.add_argument("--batch", type=int, default=4)
    timing.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    timing.add_argument(
        "--shares",
        type=Fraction,
        nargs="+",
        default=[Fraction(1, 2), Fraction(1, 3)],
        help="offloadctl's limits, of the plain peak, where 0 is none: 1/2 1/3",
    )
    search.add_argument("--limit", type=parse_size, default=768 * MiB, help="768MiB")
    search.add_argument("--tries", type=int, default=4, help="for each side, and one fewer for offloadctl")
    args = parser.parse_args()
    vars(args).update({name: size for name, size in DEFAULTS[args.mode].items() if vars(args)[name] is None})
    if min(args.layers, args.vocabulary, args.seq, args.batch, args.rounds, args.limit) < 1:
        parser.error("sizes and --rounds must be above 0")
    if min(args.shares) < 0:
        parser.error("--shares cannot be negative")
    if args.width < 1 or args.width % _HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {_HEAD_WIDTH}")
    if args.tries < 2:
        parser.error("--tries must be at least 2")
    args.disk = default_swap_folder()
    if args.disk is None:
        parser.error("no local disk was found. Set OFFLOADCTL_NVME_PATH")
    try:
        if args.plot:
            pictures.check_picture_path(args.plot)
    except OffloadError as error:
        parser.error(str(error))
    return args


def main() -> None:
    args = parse_arguments()
    shape = Shape(args.width, args.layers, args.width // _HEAD_WIDTH, args.width * 11 // 4, args.vocabulary)
    args.disk.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="offloadctl-activations-", dir=args.disk) as folder:
        compare = compare_times if args.mode == "time" else compare_tokens
        compare(Job(shape, args.dropout, args.seq, args.batch, Path(folder)), args)


if __name__ == "__main__":
    main()
