"""A billion-parameter stack of linear layers, trained with AdamW in 1 GiB of resident memory.

An iteration is compared with its computing alone and its transfers alone, in turns. The computing is timed
in another process, on a stack that is short enough to fit, and scaled by the number of layers.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from figures import spread
from torch import nn

from offloadctl import AdaptiveOffload, offloaded_init
from offloadctl.analysis.bench.transfers import BareTransfers
from offloadctl.sensors.disk import default_swap_folder
from offloadctl.units import KiB, format_bytes

SHORT_LAYERS = 24


def build(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(layers):
        model.append(nn.Linear(width, width, bias=False))
        # Keeps the signal's size, where the default would shrink it into slow denormal numbers.
        model[-1].weight.data.mul_(3**0.5)
    return model


def iterate(model: nn.Module, opt: torch.optim.Optimizer, rows: int, width: int) -> float:
    started = time.perf_counter()
    opt.zero_grad()
    model(torch.randn(rows, width)).square().mean().backward()
    opt.step()
    return time.perf_counter() - started


def compute_seconds(layers: int, rows: int, width: int) -> float:
    model = build(SHORT_LAYERS, width)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    return [iterate(model, opt, rows, width) for _ in range(3)][-1] * layers / SHORT_LAYERS


def transfer_seconds(read_bytes: int, written_bytes: int, file_bytes: int) -> float:
    folder = default_swap_folder()
    assert folder is not None, "no local disk was found"
    bare = BareTransfers(folder, file_bytes, "auto")
    started = time.perf_counter()
    bare.run(read_bytes, written_bytes)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=240)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=16, help="the batch size")
    parser.add_argument("--limit", default="1GiB")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    policy = {"cpu": {"limit": args.limit}}
    with offloaded_init(policy):
        model = build(args.layers, args.width)
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True), policy, model=model)
    for _ in range(2):
        iterate(model, opt, args.rows, args.width)
    times: dict[str, list[float]] = {"iteration": [], "computing alone": [], "transfers alone": []}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        for _ in range(args.rounds):
            before = opt.stats()
            times["iteration"].append(iterate(model, opt, args.rows, args.width))
            after = opt.stats()
            moved = (
                after.disk_read_bytes - before.disk_read_bytes,
                after.disk_written_bytes - before.disk_written_bytes,
            )
            times["computing alone"].append(
                other_process.submit(compute_seconds, args.layers, args.rows, args.width).result()
            )
            times["transfers alone"].append(
                other_process.submit(transfer_seconds, *moved, after.bytes["nvme"]).result()
            )
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KiB
    count = sum(param.numel() for param in model.parameters())
    print(f"{count:,} parameters, {format_bytes(sum(after.bytes.values()))} with gradients and state")
    print(f"An iteration reads {format_bytes(moved[0])} and writes {format_bytes(moved[1])}")
    print(f"Peak RSS {format_bytes(peak_bytes)}")
    for name, seconds in times.items():
        print(f"{name:16} {spread(seconds)} s")
    print(f"{'ratio':16} {spread([ours / max(alone) for ours, *alone in zip(*times.values(), strict=True)])}")
    opt.close(discard=True)


if __name__ == "__main__":
    main()
