"""How much `sleep()` frees, and its time beside that of the same transfers alone.

On the CPU the bytes go to the disk that OFFLOADCTL_NVME_PATH names. From a GPU they go to RAM.
`--device simgpu` gives the simulated time of an H100, with the checkout on PYTHONPATH.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from checkpoint import bare_seconds, status_bytes
from figures import spread
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl._native import SlabPool
from offloadctl.sensors.disk import default_swap_folder
from offloadctl.tiers.blocks import MemoryBlock
from offloadctl.tiers.gpu import DRIVER_LIBRARIES, GpuLink
from offloadctl.units import MiB, format_bytes

Clock = Callable[[], float]
COPY_BYTES = 16 * MiB


def simulated_clock() -> Clock:
    simulator = import_module("tests.simulated_gpu")
    simulator.install()
    DRIVER_LIBRARIES["simgpu"] = simulator.driver_path()
    simulator.set_capacity(80 << 30)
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


def to_disk(nbytes: int) -> dict[str, float]:
    parent = default_swap_folder()
    assert parent is not None, "no local disk was found"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        return {"direct writes": bare_seconds(Path(folder, "bare"), nbytes)}


def to_ram(nbytes: int, device: torch.device, now: Clock) -> dict[str, float]:
    link, pool = GpuLink(device), SlabPool()
    source = MemoryBlock(torch.empty(COPY_BYTES, dtype=torch.uint8, device=device), 0, COPY_BYTES, None, None)
    slabs = (pool.take(COPY_BYTES) for _ in range(nbytes // COPY_BYTES))
    targets = [MemoryBlock(torch.frombuffer(s, dtype=torch.uint8), 0, COPY_BYTES, s, None) for s in slabs]
    seconds = {}
    for name in ("copies that pin new RAM", "copies into pinned RAM"):
        started = now()
        for event in [link.download([(source, target)]) for target in targets]:
            event.wait()
        seconds[name] = now() - started
    link.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=1536, help="of weights and state")
    parser.add_argument("--tensor-mib", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    now = simulated_clock() if args.device == "simgpu" else time.perf_counter
    device = torch.empty(0, device=args.device).device
    opt = trained(args.mib * MiB, args.tensor_mib * MiB, device)
    bare = to_disk if device.type == "cpu" else partial(to_ram, device=device, now=now)
    seconds, shares, ratios = [], [], dict[str, list[float]]()
    for _ in range(1 + args.rounds):  # They take turns, since a disk's rate drifts.
        before, started = used_bytes(device), now()
        nbytes = opt.sleep()
        seconds.append(now() - started)
        shares.append(100 * (before - used_bytes(device)) / nbytes)
        opt.wake()
        for name, alone in bare(nbytes).items():
            ratios.setdefault(name, []).append(seconds[-1] / alone)
    where = "a simulated H100" if args.device == "simgpu" else device
    print(
        f"{format_bytes(nbytes)} on {where}: {spread(shares[1:], 0)}% given back in {spread(seconds[1:])} s"
    )
    for name, values in ratios.items():
        print(f"times the time of {name}: {spread(values[1:])}, and {values[0]:.2f} at the first call")


if __name__ == "__main__":
    main()
