"""Trains in one mode and measures it. Peaks are the whole process's, so each mode needs a fresh one."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from offloadctl import AdaptiveOffload, _native, offloaded_init
from offloadctl.analysis.bench import models
from offloadctl.analysis.bench.footprint import swap_footprint
from offloadctl.analysis.bench.fresh_process import tick
from offloadctl.analysis.bench.results import Memory, Run, Setup
from offloadctl.analysis.bench.workload import Mode, Workload
from offloadctl.analysis.recipe import Precision
from offloadctl.control.rescue import is_out_of_memory
from offloadctl.errors import CapacityError, IncompleteStepError, OffloadError
from offloadctl.sensors.process import read_process_memory
from offloadctl.sensors.procfs import field_bytes, read_file
from offloadctl.tensors.registry import managed_storage
from offloadctl.transfer.mover import at_home, split_of


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.get_device_module(name)
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OffloadError(f"cannot compute on {name}: {str(error).splitlines()[0]}") from error


def prepare(workload: Workload) -> Setup:
    device = _device(workload.device)
    is_cpu = device.type == "cpu"
    gpu_name = None if is_cpu else torch.get_device_module(device).get_device_properties(device).name
    parameters = models.prepare(workload)
    nbytes = parameters * workload.precision.weight_bytes
    return Setup(str(device), gpu_name, parameters, nbytes, str(torch.__version__), torch.get_num_threads())


@contextmanager
def deterministic() -> Iterator[None]:
    """Attention's backward pass otherwise adds in any order, and no two runs would have the same losses."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    was_enabled, did_fill = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor would be timed too.
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)
        settings.fill_uninitialized_memory = did_fill


def _bytes_by_tier(tensors: Iterable[object]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            storage = managed_storage(tensor)
            is_away = storage is not None and storage.evicted
            split = split_of(storage) if storage and is_away else at_home(tensor.device, tensor.nbytes)
            totals.update(split._asdict())
    return totals


class Training:
    def __init__(self, mode: Mode, workload: Workload, setup: Setup) -> None:
        self._workload, self._device = workload, _device(workload.device)
        self._device_module = torch.get_device_module(self._device)
        self._device_module.set_device(self._device)
        policy = mode.policy(workload)
        torch.manual_seed(0)
        if mode.moves_the_model:
            with offloaded_init(policy, self._device, setup.parameter_bytes):
                self._learner = models.build(workload, None)
        else:
            self._learner = models.build(workload, self._device)
        model = self._learner.model.to(self._device)
        if self._learner.is_random and self._device.type != "cpu":
            models.draw_again(model)
        self.opt = workload.optimizer.of(model.parameters())
        if policy is not None:
            # It is never closed, because that would bring the weights home, and raise the peak.
            self.opt = AdaptiveOffload(self.opt, policy, model if mode.moves_the_model else None)
        torch.manual_seed(1)

    def _now(self) -> float:
        self._device_module.synchronize(self._device)
        return time.perf_counter()

    def _step(self) -> float:
        workload = self._workload
        self.opt.zero_grad()
        tokens = torch.randint(self._learner.vocabulary, (workload.batch, workload.sequence + 1))
        with torch.autocast(self._device.type, torch.bfloat16, workload.precision is Precision.AUTOCAST):
            loss = self._learner.loss(tokens.to(self._device))
        loss.backward()
        self.opt.step()
        tick()
        return loss.item()

    def steps(self, count: int) -> tuple[list[float], list[float]]:
        """Losses and seconds. The clock never stops, since a step's last writes outlast it."""
        losses, times = [], [self._now()]
        for index in range(count):
            losses.append(self._step())
            if index == count - 1 and isinstance(self.opt, AdaptiveOffload):
                self.opt.flush()
            times.append(self._now())
        return losses, [end - start for start, end in pairwise(times)]

    def _written_bytes(self) -> int:
        return self.opt.stats().disk_written_bytes if isinstance(self.opt, AdaptiveOffload) else 0

    def run(self) -> Run:
        first_losses, _ = self.steps(1)
        footprints, written_bytes = [swap_footprint(self._workload.swap_folder)], self._written_bytes()
        losses, step_seconds = self.steps(self._workload.steps)
        footprints.append(swap_footprint(self._workload.swap_folder))
        stats = self.opt.stats() if isinstance(self.opt, AdaptiveOffload) else None
        parts = self._parts(stats.staging_bytes if stats else 0)
        return Run(
            peak_rss_bytes=sum(parts["cpu"].values()),
            peak_gpu_bytes=sum(parts["gpu"].values()) if "gpu" in parts else None,
            parts=parts,
            swapped_out_bytes=field_bytes(read_file("/proc/self/status"), b"\nVmSwap:") or 0,
            page_cache_bytes=max(footprint.page_cache_bytes for footprint in footprints),
            disk_bytes=max(footprint.disk_bytes for footprint in footprints),
            written_bytes_per_step=(self._written_bytes() - written_bytes) // self._workload.steps,
            offloaded_bytes=round(stats.offload_fraction * sum(stats.bytes.values())) if stats else 0,
            activation_bytes=stats.activation_bytes if stats else {"cpu": 0, "nvme": 0},
            engine=stats.engine if stats else None,
            step_seconds=step_seconds,
            losses=first_losses + losses,
        )

    def _parts(self, staging_bytes: int) -> dict[Memory, dict[str, int]]:
        """Each peak, divided into what is there after a step, gradients included, and what came and went."""
        params = list(self._learner.model.parameters())
        kinds = {
            "parameters": _bytes_by_tier(params),
            "gradients": _bytes_by_tier(param.grad for param in params),
            "optimizer": _bytes_by_tier(v for state in self.opt.state.values() for v in state.values()),
        }
        # What malloc has kept of freed activations is no part of the libraries.
        _native.trim_heap()
        memory = read_process_memory("/proc/self")
        in_ram = {kind: tiers["cpu"] for kind, tiers in kinds.items()} | {"staging": staging_bytes}
        parts: dict[Memory, dict[str, int]] = {
            "cpu": _divided(memory.resident_peak_bytes, memory.resident_bytes, in_ram)
        }
        if self._device.type != "cpu":
            parts["gpu"] = _divided(
                self._device_module.max_memory_allocated(self._device),
                self._device_module.memory_allocated(self._device),
                {kind: tiers["gpu"] for kind, tiers in kinds.items()} | {"staging": 0},
            )
        return parts


def _divided(peak_bytes: int, present_bytes: int, known: dict[str, int]) -> dict[str, int]:
    """The parts add up to the peak, even if the kernel has swapped some of the known ones out."""
    parts, left_bytes = {}, present_bytes
    for name, nbytes in known.items():
        parts[name] = min(nbytes, left_bytes)
        left_bytes -= parts[name]
    return {"libraries": left_bytes, **parts, "transient": peak_bytes - present_bytes}


def train(mode: Mode, workload: Workload, setup: Setup) -> Run:
    """Every way of running out of memory that can be caught is a CapacityError."""
    try:
        with deterministic() if workload.deterministic else nullcontext():
            return Training(mode, workload, setup).run()
    except IncompleteStepError as error:
        if isinstance(cause := error.__cause__, CapacityError) or (cause and is_out_of_memory(cause)):
            raise CapacityError(str(error)) from None
        raise
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise CapacityError(str(error).partition("\n")[0] or "an allocation failed") from None
        raise
