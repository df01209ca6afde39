"""A Llama's training step on a GPU with its optimizer state in each tier, beside what the links can carry.

Each row has a fresh process. Choose the disk's folder with OFFLOADCTL_NVME_PATH. The exit status is 1 if
something failed or if losses that must be equal are not. It is never so for being slow, nor for a failure of
another library or of the simulator.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from link_rates import DiskRate, KernelRates, PcieRates, measure_disk, measure_kernels, measure_pcie
from llama_training import Mode, Run, Workload, train, with_fsdp2, with_zero_offload
from prediction import predict

from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.analysis.decoder import Shape
from offloadctl.units import GiB, MiB, format_bytes

MODES = {
    "none": Mode("no offload"),
    "half": Mode("half in RAM", {"placement": {"gpu": "50%", "cpu": "50%"}}),
    "ram": Mode("all in RAM", {"placement": {"cpu": "100%"}}),
    "cpu": Mode("update_on: cpu", {"update_on": "cpu"}, is_exact=False),
    "fsdp2": Mode("FSDP2 CPU offload", peer=with_fsdp2, is_exact=False),
    "zero": Mode("ZeRO-Offload", peer=with_zero_offload, is_exact=False),
    # Last, so that a slow disk has all the time that the others leave, and takes none of theirs.
    "nvme": Mode("all on NVMe", {"placement": {"nvme": "100%"}}),
}
TARGET_RATIO = 1.2
ROW = "{:18} {:>5} {:>11} {:>9} {:>11} {:>11}  {}"
PREDICTION_ROW = "{:18} {:>11} {:>11} {:>9} {:>11}"
# Of the time left, in equal shares: enough for a slow mode, and a hung one still leaves some to the rest.
_SHARES_BEFORE_TIMEOUT = 3

Runner = Callable[[Callable[[], Any], float], Any]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    for field in fields(Shape):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--sequence", type=int, default=512)
    parser.add_argument("--steps", type=int, default=7, help="timed steps; fewer when time runs short")
    parser.add_argument("--seconds", type=float, default=300, help="the time limit for everything")
    parser.add_argument("--probe-mib", type=int, default=1024, help="the size of the transfers for the rates")
    offloading = list(MODES)[1:]
    usable = [name for name in offloading if name != "zero" or find_spec("deepspeed")]
    parser.add_argument("--modes", nargs="+", choices=offloading, default=usable)
    parser.add_argument("--no-prediction", action="store_true", help="leave the simulator out")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.get_device_module(args.device).is_available():
        parser.error(f"torch {torch.__version__} finds no {args.device.type} device")
    return args


def loss_gap(run: Run, baseline: Run) -> float:
    """The largest difference over the steps that both took. NaN if any loss is."""
    pairs = zip(run.losses, baseline.losses, strict=False)
    return torch.tensor([abs(ours - theirs) for ours, theirs in pairs], dtype=torch.float64).max().item()


def describe_losses(mode: Mode, run: Run, baseline: Run | Failure) -> str:
    if run is baseline or isinstance(baseline, Failure):
        return f"{run.losses[0]:.4f} to {run.losses[-1]:.4f}"
    if (gap := loss_gap(run, baseline)) == 0:
        return "equal"
    return f"DIFFER by {gap:.1e}" if mode.is_exact else f"within {gap:.1e} (the CPU rounds differently)"


def row(mode: Mode, run: Run | Failure, baseline: Run | Failure) -> str:
    if isinstance(run, Failure):
        return f"{mode.title:18} FAILED: {run.reason}"
    offloaded_bytes = sum(run.placed_bytes.get(tier, 0) for tier in ("cpu", "nvme"))
    return ROW.format(
        mode.title,
        len(run.step_seconds),
        f"{median(run.iteration_seconds):.3f} s",
        f"{median(run.step_seconds):.3f} s",
        format_bytes(run.peak_bytes),
        format_bytes(offloaded_bytes) if run.placed_bytes else "-",
        describe_losses(mode, run, baseline),
    )


def describe_pcie(rates: PcieRates | Failure) -> str:
    if isinstance(rates, Failure):
        return f"PCIe FAILED: {rates.reason}"
    return (
        f"PCIe to {rates.device_name}, pinned: up {rates.upload / GiB:.1f} GiB/s, down "
        f"{rates.download / GiB:.1f} GiB/s, both at once {rates.both / GiB:.1f} GiB/s each way"
    )


def describe_disk(rate: DiskRate | Failure) -> str:
    if isinstance(rate, Failure):
        return f"Disk FAILED: {rate.reason}"
    return f"Disk at {rate.folder}: reading and writing at once {rate.both / GiB:.2f} GiB/s each way"


def describe_kernels(rates: KernelRates | Failure) -> str:
    if isinstance(rates, Failure):
        return f"Kernels FAILED: {rates.reason}"
    return (
        f"Kernels: bf16 {rates.flops_16_bit / 1e12:.0f} TFLOP/s, GPU memory {rates.device_memory / GiB:.0f} "
        f"GiB/s, RAM {rates.host_memory / GiB:.0f} GiB/s"
    )


def describe_predictions(runs: dict[str, Run], predictions: dict[str, Run] | Failure) -> str:
    if isinstance(predictions, Failure):
        return f"No prediction by the simulator: {predictions.reason}"
    lines = [PREDICTION_ROW.format("At these rates", "iteration", "simulated", "step", "simulated")]
    for name, simulated in predictions.items():
        both = runs[name], simulated
        seconds = [*(run.iteration_seconds for run in both), *(run.step_seconds for run in both)]
        lines.append(PREDICTION_ROW.format(MODES[name].title, *(f"{median(each):.3f} s" for each in seconds)))
    return "\n".join(lines)


def against_link(run: Run, tier: str, bytes_per_second: float) -> str:
    """A step moves the tier's bytes once each way, and both ways at once."""
    nbytes = run.placed_bytes[tier]
    transfer_seconds = nbytes / bytes_per_second
    ratio = median(run.step_seconds) / transfer_seconds
    return f"{ratio:.2f} times the {transfer_seconds:.3f} s that {format_bytes(nbytes)} each way take"


def main(argv: Sequence[str] | None = None, runner: Runner = in_fresh_process) -> int:
    args = parse(argv)
    shape = Shape(**{field.name: getattr(args, field.name) for field in fields(Shape)})
    workload = Workload(args.device, shape, args.batch, args.sequence, args.steps)
    names = list(dict.fromkeys(["none", *args.modes]))
    deadline = time.monotonic() + args.seconds

    def measure(function: Callable[[], Any], shares: int) -> Any:
        left_seconds = max(deadline - time.monotonic(), 0)
        return runner(function, left_seconds * min(_SHARES_BEFORE_TIMEOUT / shares, 1))

    print(f"torch {torch.__version__}, {shape}, {args.batch}x{args.sequence} tokens")
    # The simulator has a share too, and comes last: a real GPU's time is for measuring.
    last_shares = int(not args.no_prediction)
    pcie = measure(partial(measure_pcie, args.device, args.probe_mib * MiB), len(names) + last_shares + 3)
    print(describe_pcie(pcie))
    kernels = measure(
        partial(measure_kernels, args.device, args.probe_mib * MiB), len(names) + last_shares + 2
    )
    print(describe_kernels(kernels))
    disk = measure(partial(measure_disk, args.probe_mib * MiB), len(names) + last_shares + 1)
    print(describe_disk(disk), end="\n\n")

    print(ROW.format("", "steps", "iteration", "step", "GPU peak", "offloaded", "losses"))
    runs: dict[str, Run | Failure] = {}
    for name in names:
        shares = len(names) + last_shares - len(runs)
        runs[name] = measure(
            partial(train, MODES[name], workload, (deadline - time.monotonic()) / shares), shares
        )
        print(row(MODES[name], runs[name], runs["none"]), flush=True)

    print("\nTimes are medians. The GPU peak is of torch's tensors, without the CUDA context.")
    if isinstance(baseline := runs["none"], Run):
        print(f"{baseline.parameters:,} parameters in fp32, with bf16 autocast and fused AdamW.")
    if isinstance(run := runs.get("ram"), Run) and isinstance(pcie, PcieRates):
        print(f"A step in RAM takes {against_link(run, 'cpu', pcie.both)} (target: {TARGET_RATIO}).")
    if isinstance(run := runs.get("nvme"), Run) and isinstance(disk, DiskRate):
        print(f"A step on NVMe takes {against_link(run, 'nvme', disk.both)}.")

    own = {name: run for name, run in runs.items() if MODES[name].peer is None}
    if not args.no_prediction and isinstance(pcie, PcieRates) and isinstance(kernels, KernelRates):
        disk_rate = disk if isinstance(disk, DiskRate) else None
        done = {name: run for name, run in own.items() if isinstance(run, Run)}
        modes = {name: MODES[name] for name in done if disk_rate or name != "nvme"}
        predictions = measure(partial(predict, modes, workload, pcie, kernels, disk_rate), 1)
        print(f"\n{describe_predictions(done, predictions)}")

    if any(isinstance(result, Failure) for result in (pcie, kernels, disk, *own.values())):
        return 1
    return int(any(MODES[name].is_exact and loss_gap(run, baseline) != 0 for name, run in own.items()))


if __name__ == "__main__":
    sys.exit(main())
