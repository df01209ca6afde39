"""What is compared with what, and the targets."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from offloadctl.units import GiB
from peers.kernels import DeepSpeedAdam, NativeAdam
from peers.raw_disk import Fio
from peers.training import BareTensors, Limited, Offloaded, Plain, UnderZero, WrappedAndNot, ZeroInfinity
from peers.turns import Side


class Row(NamedTuple):
    title: str
    side: str
    against: str
    figure: str
    at_least_as_fast: float | None = None
    at_most_the_time: float | None = None
    same_staging: bool = False
    others_figure: str | None = None
    """If the other side's has another name."""


def _fits(title: str, side: str) -> Row:
    return Row(title, side, side, "iteration", at_most_the_time=1.02, others_figure="unwrapped")


ROWS = {
    "step": Row(
        "All state on disk, against DeepSpeed: drained step",
        "disk",
        "deepspeed",
        "drained",
        2.5,
        others_figure="step",
    ),
    "iteration": Row("The same: iteration", "disk", "deepspeed", "iteration", 2.2),
    "engine": Row(
        "ZeRO-3 with offloadctl, against its own swapping: iteration", "zero", "deepspeed", "iteration", 1
    ),
    "unwrapped": Row(
        "All state on disk, against unwrapped: iteration", "disk", "torch", "iteration", None, 1.2
    ),
    "peak": Row(
        "Adaptive under the plain run's peak, against it: iteration",
        "at-peak",
        "torch",
        "iteration",
        None,
        1.08,
    ),
    "paged": Row(
        "GPT-2 medium paged under 2 GiB, against unwrapped: iteration",
        "paged",
        "medium",
        "iteration",
        None,
        1.8,
    ),
    "small": Row(
        "4,000 tensors of 16 KiB on disk, against unwrapped: drained step",
        "tiny",
        "tiny-plain",
        "drained",
        None,
        4,
    ),
    "fio": Row("The drained step, against fio", "disk", "fio", "drained", None, 1.1),
    "half": Row("Half the state in RAM, against none: drained step", "half", "disk", "drained", None, 0.6),
    "fits": _fits("Everything fits, against unwrapped: iteration", "fits"),
    "fits-small": _fits("The same, with 580 small tensors", "small-fits"),
    "kernel": Row("bf16 update with masters, against DeepSpeed's", "native", "cpu-adam", "update", 1.2),
    "parameters": Row("Ten times the parameters: drained step", "longer", "long", "drained", None, 11, True),
    "tensors": Row("Ten times the tensors: drained step", "more", "many", "drained", None, 11, True),
}
_SMALL_TENSORS = {"n_layer": 48, "n_embd": 32, "n_head": 2, "vocab_size": 512}
_QUICK_SHAPE = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 8192}
_MEDIUM_SHAPE = {"n_layer": 24, "n_embd": 1024, "n_head": 16}
_GPT2_PARAMETERS = 124_439_808
# The staging ring shrinks with a model below this size, and has its full size from here on.
_SCALING_PARAMETERS = 64 * 2**20


def contests(folder: Path, engine: str, update_on: str, quick: bool) -> list[dict[str, Callable[[], Side]]]:
    """The sides of one contest are alive together and take turns."""

    def policy(**placement: str) -> dict[str, object]:
        return {"placement": placement, "update_on": update_on, "nvme": {"path": folder, "engine": engine}}

    gpt2, shrink = (_QUICK_SHAPE, 64) if quick else ({}, 1)
    medium = gpt2 or _MEDIUM_SHAPE
    on_disk, scaling = policy(nvme="100%"), _SCALING_PARAMETERS // shrink
    # Iterations vary by a tenth, and these targets are a fiftieth.
    iterations, small_iterations = (1, 1) if quick else (8, 40)
    return [
        {
            "disk": partial(Offloaded, gpt2, 2, on_disk),
            "fio": partial(Fio, folder, follows="disk"),
            "deepspeed": partial(ZeroInfinity, gpt2, 2, folder),
            "zero": partial(UnderZero, gpt2, 2, folder),
            "half": partial(Offloaded, gpt2, 2, policy(cpu="50%", nvme="50%")),
            "torch": partial(Plain, gpt2, 2),
            "at-peak": partial(Limited, gpt2, 2, folder, follows="torch"),
        },
        {"medium": partial(Plain, medium, 2), "paged": partial(Limited, medium, 2, folder, 2 * GiB)},
        {
            "tiny": partial(BareTensors, 4000 // shrink, 4096, on_disk),
            "tiny-plain": partial(BareTensors, 4000 // shrink, 4096, None),
        },
        {"fits": partial(WrappedAndNot, gpt2, iterations)},
        {"small-fits": partial(WrappedAndNot, _SMALL_TENSORS, small_iterations)},
        {
            "native": partial(NativeAdam, _GPT2_PARAMETERS // shrink),
            "cpu-adam": partial(DeepSpeedAdam, _GPT2_PARAMETERS // shrink),
        },
        {
            "long": partial(BareTensors, 16, scaling // 16, on_disk),
            "longer": partial(BareTensors, 16, 10 * scaling // 16, on_disk),
        },
        {
            "many": partial(BareTensors, scaling // 2**16, 2**16, on_disk),
            "more": partial(BareTensors, 10 * scaling // 2**16, 2**16, on_disk),
        },
    ]
