"""What the PCIe link, the disk and the kernels reach when nothing else is going on, in bytes a second."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from offloadctl.analysis.bench.transfers import BareTransfers
from offloadctl.sensors.disk import default_swap_folder


@dataclass(frozen=True)
class PcieRates:
    device_name: str
    upload: float
    download: float
    both: float
    """Each way, while both directions are busy."""


@dataclass(frozen=True)
class DiskRate:
    folder: Path
    both: float
    """Each way, while it reads and writes."""


@dataclass(frozen=True)
class KernelRates:
    flops_16_bit: float
    flops_32_bit: float
    device_memory: float
    host_memory: float
    """Both read and written."""
    processors: int
    gpu_bytes: int


def _rate(transfer: Callable[[], None], nbytes: int, rounds: int) -> float:
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        transfer()
        seconds.append(time.perf_counter() - started)
    return nbytes / statistics.median(seconds)


def measure_pcie(device: torch.device, nbytes: int) -> PcieRates:
    """With torch's own pinned memory and copies, so that the yardstick owes nothing to offloadctl."""
    module = torch.get_device_module(device)
    on_host = [torch.zeros(nbytes, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    on_gpu = [torch.zeros(nbytes, dtype=torch.uint8, device=device) for _ in range(2)]
    upload = module.Stream(device), on_gpu[0], on_host[0]
    download = module.Stream(device), on_host[1], on_gpu[1]

    def transfer(*copies: tuple[torch.Stream, torch.Tensor, torch.Tensor]) -> None:
        for stream, target, source in copies:
            with module.stream(stream):
                target.copy_(source, non_blocking=True)
        module.synchronize(device)

    module.synchronize(device)
    cases = [(upload,), (download,), (upload, download)]
    rates = [_rate(partial(transfer, *copies), nbytes, rounds=7) for copies in cases]
    return PcieRates(module.get_device_properties(device).name, *rates)


def measure_kernels(device: torch.device, nbytes: int) -> KernelRates:
    module, side = torch.get_device_module(device), math.isqrt(nbytes // 16)

    def rate(kernel: Callable[[], object], amount: int) -> float:
        return _rate(lambda: (kernel(), module.synchronize(device)), amount, rounds=7)

    def product(dtype: torch.dtype) -> float:
        matrix = torch.randn(side, side, dtype=dtype, device=device)
        return rate(lambda: matrix @ matrix, 2 * side**3)

    def memory(where: torch.device | str) -> float:
        return rate(torch.ones(nbytes // 4, device=where).neg_, 2 * nbytes)

    properties = module.get_device_properties(device)
    return KernelRates(
        product(torch.bfloat16),
        product(torch.float32),
        memory(device),
        memory("cpu"),
        properties.multi_processor_count,
        properties.total_memory,
    )


def measure_disk(nbytes: int) -> DiskRate:
    folder = default_swap_folder()
    if folder is None:
        raise FileNotFoundError("no local disk was found; set OFFLOADCTL_NVME_PATH")
    with closing(BareTransfers(folder, nbytes, "auto")) as bare:
        return DiskRate(folder, _rate(bare.run, nbytes, rounds=3))
