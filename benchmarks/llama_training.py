"""Trains the Llama in one mode and times it: fp32 weights, bf16 autocast and fused AdamW."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, distributed, nn
from torch.optim import AdamW

from offloadctl import AdaptiveOffload
from offloadctl.analysis.bench.training import deterministic
from offloadctl.analysis.decoder import Decoder, Shape

ADAMW = {"lr": 1e-4, "weight_decay": 0.01}


@dataclass(frozen=True)
class Workload:
    device: torch.device
    shape: Shape
    batch: int
    sequence: int
    steps: int


@dataclass(frozen=True)
class Training:
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], None]
    step: Callable[[], None]
    """It also clears the gradients."""
    placed_bytes: Callable[[], dict[str, int]] = dict


@dataclass(frozen=True)
class Mode:
    title: str
    policy: Mapping[str, object] | None = None
    peer: Callable[["_Autocast", torch.device], AbstractContextManager[Training]] | None = None
    """Another library's way to offload."""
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


class _Autocast(nn.Module):
    """Inside the model, because DeepSpeed's engine turns off an autocast around it."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return self.decoder(tokens)


@contextmanager
def _lone_rank(device: torch.device) -> Iterator[None]:
    # It needs no network, and the machine may have none.
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", RANK="0", WORLD_SIZE="1")
    os.environ.update(LOCAL_RANK=str(device.index or 0))
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def _with_adamw(model: _Autocast, policy: Mapping[str, object] | None) -> Iterator[Training]:
    def step() -> None:
        opt.step()
        opt.zero_grad()

    opt = AdamW(model.parameters(), fused=True, **ADAMW)
    if policy is None:
        yield Training(model, Tensor.backward, step)
    else:
        with AdaptiveOffload(opt, policy) as opt:
            yield Training(model, Tensor.backward, step, lambda: opt.stats().bytes)


@contextmanager
def with_fsdp2(model: _Autocast, device: torch.device) -> Iterator[Training]:
    # Slow to import, and no other mode needs it.
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    with _lone_rank(device):
        mesh = distributed.init_device_mesh(device.type, (1,))
        for module in (*model.decoder.layers, model.decoder):
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=device.type != "cpu"))
        with _with_adamw(model, None) as training:
            yield training


@contextmanager
def with_zero_offload(model: _Autocast, device: torch.device) -> Iterator[Training]:
    """ZeRO-2 with its own CPU Adam, which it compiles on first use."""
    # It looks for the ninja that was installed with it.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    import deepspeed

    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    with _lone_rank(device):
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        yield Training(engine, engine.backward, engine.step)


def train(mode: Mode, workload: Workload, wanted_seconds: float) -> Run:
    """The first step creates the state and is not timed. After the second, it stops once time is up."""
    deadline, device = time.perf_counter() + wanted_seconds, workload.device
    module = torch.get_device_module(device)
    module.set_device(device)
    torch.manual_seed(0)
    with device:
        model = _Autocast(Decoder(workload.shape))
        batches = torch.randint(
            workload.shape.vocabulary, (workload.steps + 2, workload.batch, workload.sequence + 1)
        )

    def mark() -> torch.Event:
        """Synchronizing instead would keep a step from ending under the next pass."""
        event = module.Event(enable_timing=True)
        event.record()
        return event

    setup = mode.peer(model, device) if mode.peer else _with_adamw(model, mode.policy)
    with deterministic(), setup as training:
        module.reset_peak_memory_stats(device)
        loss = training.forward(batches[0])
        losses, iterations, steps = [loss.item()], [], []
        # An iteration ends with the next forward pass, so that a loss vouches for every step.
        for tokens in batches[1:]:
            started = mark()
            training.backward(loss)
            step_started = mark()
            training.step()
            step_ended = mark()
            loss = training.forward(tokens)
            ended = mark()
            ended.synchronize()
            steps.append(step_started.elapsed_time(step_ended) / 1000)
            iterations.append(started.elapsed_time(ended) / 1000)
            losses.append(loss.item())
            if len(steps) > 1 and time.perf_counter() + iterations[-1] > deadline:
                break
        return Run(
            parameters=sum(param.numel() for param in model.parameters()),
            losses=losses,
            iteration_seconds=iterations[1:],
            step_seconds=steps[1:],
            peak_bytes=module.max_memory_allocated(device),
            placed_bytes=training.placed_bytes(),
        )
