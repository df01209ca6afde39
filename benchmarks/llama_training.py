"""Trains the Llama in one mode and times it: fp32 weights, bf16 autocast and fused AdamW."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.optim import AdamW, Optimizer

from offloadctl import AdaptiveOffload
from offloadctl.analysis.bench.training import deterministic
from offloadctl.analysis.decoder import Decoder, Shape


@dataclass(frozen=True)
class Workload:
    device: torch.device
    shape: Shape
    batch: int
    sequence: int
    steps: int


@dataclass(frozen=True)
class Mode:
    title: str
    policy: Mapping[str, object] | None = None
    uses_fsdp: bool = False
    is_exact: bool = True
    """Whether the GPU computes the update, so that the losses must be those without offload."""


@dataclass(frozen=True)
class Run:
    parameters: int
    losses: list[float]
    """Before the first step, and after each."""
    iteration_seconds: list[float]
    step_seconds: list[float]
    peak_bytes: int
    placed_bytes: dict[str, int]
    """By tier, where offloadctl placed the state."""


@contextmanager
def _sharded(model: Decoder, device: torch.device) -> Iterator[None]:
    # Slow to import, and no other mode needs it.
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    # A lone rank needs no network, and the machine may have none.
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh(device.type, (1,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=device.type != "cpu"))
        yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def _optimizer(mode: Mode, model: Decoder, device: torch.device) -> Iterator[Optimizer]:
    def adamw() -> AdamW:
        return AdamW(model.parameters(), lr=1e-4, fused=True)

    if mode.uses_fsdp:
        with _sharded(model, device):
            yield adamw()
    elif mode.policy is not None:
        with AdaptiveOffload(adamw(), mode.policy) as opt:
            yield opt
    else:
        yield adamw()


def train(mode: Mode, workload: Workload, wanted_seconds: float) -> Run:
    """The first step creates the state and is not timed. After the second, it stops once time is up."""
    deadline, device = time.perf_counter() + wanted_seconds, workload.device
    module = torch.get_device_module(device)
    module.set_device(device)
    torch.manual_seed(0)
    with device:
        model = Decoder(workload.shape)
        batches = torch.randint(
            workload.shape.vocabulary, (workload.steps + 2, workload.batch, workload.sequence + 1)
        )

    def forward(tokens: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return model(tokens)

    def now() -> float:
        module.synchronize(device)
        return time.perf_counter()

    with deterministic(), _optimizer(mode, model, device) as opt:
        module.reset_peak_memory_stats(device)
        loss = forward(batches[0])
        losses, iterations, steps = [loss.item()], [], []
        # An iteration ends with the next forward pass, so that a loss vouches for every step.
        for tokens in batches[1:]:
            started = now()
            loss.backward()
            step_started = now()
            opt.step()
            steps.append(now() - step_started)
            opt.zero_grad()
            loss = forward(tokens)
            iterations.append(now() - started)
            losses.append(loss.item())
            if len(steps) > 1 and now() + iterations[-1] > deadline:
                break
        return Run(
            parameters=sum(param.numel() for param in model.parameters()),
            losses=losses,
            iteration_seconds=iterations[1:],
            step_seconds=steps[1:],
            peak_bytes=module.max_memory_allocated(device),
            placed_bytes=opt.stats().bytes if isinstance(opt, AdaptiveOffload) else {},
        )
