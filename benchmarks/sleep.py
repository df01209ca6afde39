"""How much `sleep()` frees, and the times of `sleep()` and `wake()` beside those of the same transfers alone.

On the CPU the bytes go to the disk that OFFLOADCTL_NVME_PATH names. From a GPU they go to RAM, which the
first call has to pin. `simgpu` is a simulated H100. Each case runs in a process of its own, so its first call
is a program's first.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from bare_disk import BareDisk
from checkpoint import status_bytes
from figures import spread
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl._native import SlabPool
from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.sensors.disk import default_swap_folder
from offloadctl.tiers.blocks import MemoryBlock
from offloadctl.tiers.gpu import DRIVER_LIBRARIES, GpuLink
from offloadctl.units import MiB, format_bytes

Clock = Callable[[], float]
COPY_BYTES = 16 * MiB
HEADER = """\
| Device | Weights | Bytes | Given back, % | Sleep, s | Ratio | At the first call | Wake, s | Ratio |
|---|---|---|---|---|---|---|---|---|"""


class Alone(NamedTuple):
    """The seconds of bare transfers."""

    first_down: float
    down: float
    up: float


def simulated_clock() -> Clock:
    sys.path.append(str(Path(__file__).parents[1]))
    simulator = import_module("tests.simulated_gpu")
    simulator.install()
    DRIVER_LIBRARIES["simgpu"] = simulator.driver_path()
    simulator.set_capacity(80 << 30)
    simulator.use_segments()
    simulator.make_hollow()
    clock = import_module("tests.simulated_gpu.clock")
    clock.start(import_module("tests.simulated_gpu.rates").H100)
    return clock.now  # type: ignore[no-any-return]


def gpt2_sizes(width: int, layers: int) -> list[int]:
    matrices = [width * width * times for times in (3, 1, 4, 4)]
    vectors = [width * times for times in (1, 1, 3, 1, 1, 1, 4, 1)]
    return [50257 * width, 1024 * width, *(matrices + vectors) * layers, width, width]


def llama_sizes(width: int, inner: int, layers: int, of_keys: int) -> list[int]:
    matrices = [width * rows for rows in (width, of_keys, of_keys, width, inner, inner, inner)]
    return [128256 * width, *[*matrices, width, width] * layers, width]


# The elements of each weight. With AdamW's state they take 12 bytes each.
MODELS = {
    "gpt2": gpt2_sizes(768, 12),
    "gpt2-medium": gpt2_sizes(1024, 24),
    "gpt2-large": gpt2_sizes(1280, 36),
    "llama-1b": llama_sizes(2048, 8192, 16, 512),
    "32x16MiB": [4 * MiB] * 32,
    "128x16MiB": [4 * MiB] * 128,
    "2x256MiB": [64 * MiB] * 2,
}


def trained(sizes: list[int], device: torch.device) -> AdaptiveOffload:
    model = nn.ParameterList(torch.randn(size, device=device) for size in sizes)
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), model=model)
    for param in model:
        param.grad = torch.randn_like(param)
    opt.step()
    opt.zero_grad()
    return opt


def used_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return status_bytes("VmRSS")
    free_bytes, total_bytes = torch.get_device_module(device).mem_get_info(device)
    return int(total_bytes - free_bytes)


def with_disk(nbytes: int) -> Alone:
    parent = default_swap_folder()
    assert parent is not None, "no local disk was found"
    parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        closing(BareDisk(Path(folder, "bare"), nbytes)) as disk,
    ):
        down = disk.seconds(written_bytes=nbytes)
        return Alone(down, down, disk.seconds(read_bytes=nbytes))


def with_ram(nbytes: int, device: torch.device, now: Clock) -> Alone:
    link, pool = GpuLink(device), SlabPool()
    on_gpu = MemoryBlock(torch.empty(COPY_BYTES, dtype=torch.uint8, device=device), 0, COPY_BYTES, None, None)
    slabs = (pool.take(COPY_BYTES) for _ in range(nbytes // COPY_BYTES))
    in_ram = [MemoryBlock(torch.frombuffer(s, dtype=torch.uint8), 0, COPY_BYTES, s, None) for s in slabs]
    seconds = []
    for copy in (link.download, link.download, link.upload):
        started = now()
        for event in [copy([(on_gpu, block)]) for block in in_ram]:
            event.wait()
        seconds.append(now() - started)
    link.close()
    return Alone(*seconds)


def measure(device_name: str, model: str, rounds: int) -> str:
    """A line of the table."""
    now = simulated_clock() if device_name == "simgpu" else time.perf_counter
    device = torch.empty(0, device=device_name).device
    opt = trained(MODELS[model], device)
    bare = with_disk if device.type == "cpu" else partial(with_ram, device=device, now=now)
    sleeps, wakes, shares, alone = [], [], [], []
    for _ in range(1 + rounds):  # They take turns, since a disk's rate drifts.
        before, started = used_bytes(device), now()
        nbytes = opt.sleep()
        sleeps.append(now() - started)
        shares.append(100 * (before - used_bytes(device)) / nbytes)
        started = now()
        opt.wake()
        wakes.append(now() - started)
        alone.append(bare(nbytes))
    cells = [
        "a simulated H100" if device_name == "simgpu" else str(device),
        model,
        format_bytes(nbytes),
        spread(shares, 0),
        spread(sleeps[1:], 3),
        spread([ours / theirs.down for ours, theirs in zip(sleeps[1:], alone[1:], strict=True)]),
        f"{sleeps[0] / alone[0].first_down:.2f}",
        spread(wakes, 3),
        spread([ours / theirs.up for ours, theirs in zip(wakes, alone, strict=True)]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["cpu", "simgpu"])
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["gpt2", "32x16MiB", "2x256MiB"])
    parser.add_argument("--rounds", type=int, default=5, help="after the first call")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(HEADER)
    for case in product(args.device, args.model):
        result = in_fresh_process(partial(measure, *case, args.rounds))
        if isinstance(result, Failure):
            raise SystemExit(f"{case[0]}: {result.reason}")
        print(result, flush=True)


if __name__ == "__main__":
    main()
