"""Trains a decoder on the simulated GPU's virtual clock: bf16 weights, fp32 masters and AdamW."""

import gc
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, pairwise, takewhile
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import AdamW

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from offloadctl import AdaptiveOffload, register_optimizer
from offloadctl.analysis.decoder import Decoder, Shape, Style
from offloadctl.units import GiB, MiB
from tests.simulated_gpu import clock, hollow_host, rates
from tests.simulated_gpu.clock import Lane, Log
from tests.simulated_gpu.hollow_host import Machine

H100 = Machine(rates.H100, 81_559 * MiB)
RTX_4090 = Machine(rates.RTX_4090, 24_564 * MiB)
LLAMA_3_8B = Shape(width=4096, layers=32, heads=32, feed_forward=14_336, vocabulary=128_256)
LLAMA_3 = Style(key_heads=8, checkpointing=True)
_BOUNDLESS_BYTES = 16_384 * GiB


@dataclass(frozen=True)
class Job:
    machine: Machine
    policy: Mapping[str, object] | None
    """None is plain torch, on a GPU of the same speed that is large enough."""
    batch: int
    micro_batches: int = 1
    sequence: int = 2048
    names_model: bool = False
    clips: bool = True
    is_fused: bool = True
    is_sliced: bool = True
    shape: Shape = LLAMA_3_8B
    style: Style = LLAMA_3


@dataclass(frozen=True)
class Phase:
    """By the host's time, which may be ahead of the GPU's."""

    name: str
    begin: float
    end: float


@dataclass(frozen=True)
class Measurement:
    """Of the iterations after the warm-up. Its figures are for one of them.

    The host goes through those iterations earlier than the GPU, so each has a window of its own.
    """

    all_seconds: list[float]
    """Each iteration's on the GPU, from the first."""
    iterations: int
    host_window: tuple[float, float]
    gpu_window: tuple[float, float]
    phases: list[Phase]
    whole_log: Log
    placed_bytes: dict[str, int]
    real_seconds: float

    @property
    def seconds(self) -> float:
        return sum(self.all_seconds[-self.iterations :]) / self.iterations

    @cached_property
    def log(self) -> Log:
        """Each lane within its window."""
        of_gpu = self.whole_log.on(Lane.KERNELS, Lane.UPLOAD, Lane.DOWNLOAD).between(*self.gpu_window)
        of_host = self.whole_log.on(Lane.HOST_WAITS, Lane.CPU_KERNELS, Lane.DISK).between(*self.host_window)
        return Log([*of_gpu.intervals, *of_host.intervals])

    def busy_seconds(self, *lanes: Lane) -> float:
        return self.log.on(*lanes).seconds() / self.iterations

    def host_seconds(self, phase: str | None = None) -> float:
        """In Python and launches: neither waiting, nor in a CPU kernel."""
        away = self.log.on(Lane.HOST_WAITS, Lane.CPU_KERNELS)
        first, last = self.host_window
        measured = (each for each in self.phases if first <= each.begin < last)
        spans = [(each.begin, each.end) for each in measured if phase in (None, each.name)]
        return sum(end - begin - away.between(begin, end).seconds() for begin, end in spans) / self.iterations

    def waits(self) -> Log:
        """Those that the program asked for. A full queue only says that the host is well ahead."""
        return Log(each for each in self.log.on(Lane.HOST_WAITS).intervals if each.name != "full queue")

    def link_alone_seconds(self) -> float:
        """While either direction is busy and no kernel runs."""
        return self.busy_seconds(Lane.KERNELS, Lane.UPLOAD, Lane.DOWNLOAD) - self.busy_seconds(Lane.KERNELS)


class _WholeAdamW(AdamW):
    """Stands for the optimizers that need whole parameters, such as 8-bit ones and Muon."""


register_optimizer(_WholeAdamW, "parameter")


class _PlainMasters:
    """What mixed precision takes without offloadctl."""

    def __init__(self, model: Decoder, make: partial[AdamW]) -> None:
        self._weights = list(model.parameters())
        self._masters = [weight.detach().float() for weight in self._weights]
        for master in self._masters:
            master.grad = torch.empty_like(master)
        self._optimizer = make(self._masters)
        self.zero_grad = model.zero_grad

    @torch.no_grad()
    def step(self) -> None:
        torch._foreach_copy_([each.grad for each in self._masters], [each.grad for each in self._weights])
        self._optimizer.step()
        torch._foreach_copy_(self._weights, self._masters)


@contextmanager
def _optimizer(job: Job, model: Decoder) -> Iterator[AdaptiveOffload | _PlainMasters]:
    make = partial(AdamW if job.is_sliced else _WholeAdamW, lr=1e-4, fused=job.is_fused or None)
    if job.policy is None:
        yield _PlainMasters(model, make)
        return
    policy = {"master_weights": True, **job.policy}
    opt = AdaptiveOffload(make(model.parameters()), policy, model if job.names_model else None)
    try:
        yield opt
    finally:
        opt.close(discard=True)


def _train(job: Job, warm_ups: int, iterations: int) -> Measurement:
    with torch.device("meta"):
        model = Decoder(job.shape, job.style).bfloat16()
    model.to_empty(device="simgpu")
    if job.style.is_tied:
        model.head.weight = model.embedding.weight
    tokens: Tensor = torch.zeros(job.batch, job.sequence + 1, dtype=torch.long, device="simgpu")
    phases: list[Phase] = []

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        begin = clock.now()
        yield
        phases.append(Phase(name, begin, clock.now()))

    def micro_batch() -> None:
        with phase("forward"):
            loss = model(tokens)
        with phase("backward"):
            loss.backward()

    def update() -> None:
        if job.clips:
            with phase("clip"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with phase("step"):
            opt.step()
            opt.zero_grad()

    parts = [*[micro_batch] * job.micro_batches, update]
    with _optimizer(job, model) as opt:
        on_host, on_gpu, began = [clock.now()], [clock.stream_ends()], time.process_time()
        for _ in range(warm_ups + iterations):
            for part in parts:
                part()
            on_host.append(phases[-1].end)
            on_gpu.append(clock.stream_ends())
        real_seconds = (time.process_time() - began) / (warm_ups + iterations)
        placed_bytes = opt.stats().bytes if isinstance(opt, AdaptiveOffload) else {}
        # Copies that the host queues until it has caught up may still run within the GPU's window.
        for part in takewhile(lambda _: clock.now() < on_gpu[-1], cycle(parts)):
            part()
        return Measurement(
            all_seconds=[end - begin for begin, end in pairwise(on_gpu)],
            iterations=iterations,
            host_window=(on_host[warm_ups], on_host[-1]),
            gpu_window=(on_gpu[warm_ups], on_gpu[-1]),
            phases=phases,
            whole_log=Log.read().between(on_host[warm_ups], clock.now()),
            placed_bytes=placed_bytes,
            real_seconds=real_seconds,
        )


def measure(job: Job, warm_ups: int = 6, iterations: int = 2) -> Measurement:
    machine = job.machine if job.policy is not None else replace(job.machine, gpu_bytes=_BOUNDLESS_BYTES)
    gc.collect()
    with hollow_host.running(machine):
        return _train(job, warm_ups, iterations)
