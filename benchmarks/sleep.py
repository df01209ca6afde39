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
| Device | Bytes | In tensors of | Given back, % | Sleep, s | Ratio | At the first call | Wake, s | Ratio |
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


def trained(nbytes: int, tensor_bytes: int, device: torch.device) -> AdaptiveOffload:
    """Weights and AdamW's state after a step, of `nbytes` in all."""
    count = nbytes // (3 * tensor_bytes)
    model = nn.ParameterList(torch.randn(tensor_bytes // 4, device=device) for _ in range(count))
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


def measure(device_name: str, mib: int, tensor_mib: int, rounds: int) -> str:
    """A line of the table."""
    now = simulated_clock() if device_name == "simgpu" else time.perf_counter
    device = torch.empty(0, device=device_name).device
    opt = trained(mib * MiB, tensor_mib * MiB, device)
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
        format_bytes(nbytes),
        format_bytes(tensor_mib * MiB),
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
    parser.add_argument("--mib", nargs="+", type=int, default=[1536, 6144], help="of weights and state")
    parser.add_argument("--tensor-mib", nargs="+", type=int, default=[16])
    parser.add_argument("--rounds", type=int, default=5, help="after the first call")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < min(args.tensor_mib) <= max(args.tensor_mib) <= min(args.mib) // 3:
        parser.error("--rounds must be at least 1, and --tensor-mib from 1 to a third of --mib")
    print(HEADER)
    for case in product(args.device, args.mib, args.tensor_mib):
        result = in_fresh_process(partial(measure, *case, args.rounds))
        if isinstance(result, Failure):
            raise SystemExit(f"{case[0]}: {result.reason}")
        print(result, flush=True)


if __name__ == "__main__":
    main()
