"""What the simulator expects of gpu_step.py's modes, at the rates that were measured on the real machine."""

import gc
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from link_rates import DiskRate, KernelRates, PcieRates
from llama_training import Mode, Run, Workload, train

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.simulated_gpu import hollow_host
from tests.simulated_gpu.rates import Rates


def predict(
    modes: Mapping[str, Mode],
    workload: Workload,
    pcie: PcieRates,
    kernels: KernelRates,
    disk: DiskRate | None,
) -> dict[str, Run]:
    """Needs a process that does not use the real GPU."""
    rates = Rates(
        kernels.flops_16_bit,
        kernels.flops_32_bit,
        kernels.device_memory,
        kernels.processors,
        upload=pcie.both,
        download=pcie.both,
        host_memory=kernels.host_memory,
    )
    if disk:
        # A simulated disk reads and writes in turns.
        rates = replace(rates, disk_read=2 * disk.both, disk_write=2 * disk.both)
    machine = hollow_host.Machine(rates, kernels.gpu_bytes, psutil.virtual_memory().total)
    runs = {}
    for name, mode in modes.items():
        gc.collect()
        with hollow_host.running(machine):
            runs[name] = train(mode, replace(workload, device=torch.device("simgpu:0")), math.inf)
    return runs
