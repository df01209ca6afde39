"""The sides that train: plain torch, offloadctl and DeepSpeed, all with the same AdamW in fp32."""

import os
import statistics
import sys
import threading
import time
import timeit
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch
from gpt2 import build, forward_and_backward, random_loss

from offloadctl import AdaptiveOffload, offloaded_init
from offloadctl.units import MiB
from peers.turns import Sample

ADAMW = {"lr": 1e-3, "weight_decay": 0.01}


def import_deepspeed() -> ModuleType:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    # It compiles its ops with the ninja that was installed with it.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    import deepspeed

    # One rank has no use for this op, which takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def drained_steps(opt: AdaptiveOffload) -> Sample:
    """Two steps with no pass around them to hide I/O under, until the last write is confirmed. Per step."""
    opt.flush()
    before, started = opt.stats(), time.perf_counter()
    opt.step()
    opt.step()
    opt.flush()
    seconds, after = time.perf_counter() - started, opt.stats()
    return {
        "drained": seconds / 2,
        "read": (after.disk_read_bytes - before.disk_read_bytes) / 2,
        "written": (after.disk_written_bytes - before.disk_written_bytes) / 2,
        "staging": after.staging_bytes,
    }


class Plain:
    def __init__(self, shape: Mapping[str, int], iterations: int) -> None:
        self.model, self._iterations = self.make_model(shape), iterations
        self.opt = self.make_optimizer()
        torch.manual_seed(1)
        self.forward_and_backward()
        self.opt.step()
        self._second_loss = self.forward_and_backward()
        self.opt.step()

    def make_model(self, shape: Mapping[str, int]) -> torch.nn.Module:
        return build(**shape)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), fused=True, **ADAMW)

    def forward_and_backward(self) -> float:
        return forward_and_backward(self.model)

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        # Untimed, so that the first timed iteration pays for the writes that one before it leaves behind.
        self.forward_and_backward()
        self.opt.step()
        started, step_seconds = time.perf_counter(), 0.0
        for _ in range(self._iterations):
            self.forward_and_backward()
            step_started = time.perf_counter()
            self.opt.step()
            step_seconds += time.perf_counter() - step_started
        return {
            "iteration": (time.perf_counter() - started) / self._iterations,
            "step": step_seconds / self._iterations,
            "second_loss": self._second_loss,
        }


class WrappedAndNot(Plain):
    """With the model and no policy, where everything must fit.

    Two processes differ by a tenth from their memory layout alone. So one model takes every other step with
    a plain optimizer, which shares the wrapped one's state.
    """

    def make_optimizer(self) -> AdaptiveOffload:
        inner, self._plain = super().make_optimizer(), super().make_optimizer()
        self._plain.state = inner.state
        return AdaptiveOffload(inner, model=self.model)

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        monitor = next(thread for thread in threading.enumerate() if thread.name == "offloadctl-monitor")
        monitors_clock = time.pthread_getcpuclockid(monitor.ident)
        seconds = {self.opt: [], self._plain: []}
        for index in range(self._iterations):
            for opt in reversed(seconds) if index % 2 else seconds:
                # The monitor runs in both, so its CPU time is added to the wrapped one's.
                clocks = [time.CLOCK_MONOTONIC, *[monitors_clock] * (opt is self.opt)]
                started = sum(map(time.clock_gettime, clocks))
                self.forward_and_backward()
                opt.step()
                seconds[opt].append(sum(map(time.clock_gettime, clocks)) - started)
        if self.opt.stats().offload_fraction:
            raise RuntimeError("Not everything fits in this machine's free memory")
        return dict(zip(("iteration", "unwrapped"), map(statistics.mean, seconds.values()), strict=True))


class Offloaded(Plain):
    def __init__(self, shape: Mapping[str, int], iterations: int, policy: Mapping[str, object]) -> None:
        self._policy = policy
        super().__init__(shape, iterations)
        self.opt.flush()

    def make_optimizer(self) -> AdaptiveOffload:
        return AdaptiveOffload(super().make_optimizer(), self._policy)

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        return super().turn(latest) | drained_steps(self.opt)


class Limited(Plain):
    """Adaptive, with the model, under `limit_bytes` or else under the peak of the side that it `follows`."""

    def __init__(
        self, shape: Mapping[str, int], iterations: int, folder: Path, limit_bytes: int = 0, follows: str = ""
    ) -> None:
        self._arguments, self._folder = (shape, iterations), folder
        self._limit_bytes, self._follows = limit_bytes, follows

    def make_model(self, shape: Mapping[str, int]) -> torch.nn.Module:
        with offloaded_init(self._policy):
            return super().make_model(shape)

    def make_optimizer(self) -> AdaptiveOffload:
        return AdaptiveOffload(super().make_optimizer(), self._policy, model=self.model)

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        if not hasattr(self, "opt"):
            limit_bytes = self._limit_bytes or int(latest[self._follows]["peak_rss"])
            self._policy = {"cpu": {"limit": limit_bytes}, "nvme": {"path": self._folder}}
            super().__init__(*self._arguments)
        sample = super().turn(latest)
        self.opt.flush()
        return sample


class ZeroInfinity(Plain):
    """ZeRO-3 with its optimizer on NVMe, in the fastest settings found. Its step waits for its own I/O."""

    def __init__(self, shape: Mapping[str, int], iterations: int, folder: Path) -> None:
        self._folder = folder
        super().__init__(shape, iterations)

    def make_optimizer(self) -> torch.nn.Module:
        deepspeed = import_deepspeed()
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        pipelined = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
        config = {
            "train_batch_size": 1,
            "gradient_clipping": 0.0,
            "optimizer": {"type": "AdamW", "params": ADAMW},
            "zero_optimization": {
                "stage": 3,
                "sub_group_size": 10_000_000,
                "reduce_bucket_size": 5_000_000,
                "offload_optimizer": {"device": "nvme", "nvme_path": str(self._folder), **pipelined},
            },
            "aio": {"block_size": 8 * MiB, "queue_depth": 32, "intra_op_parallelism": 2},
        }
        return self.start_engine(deepspeed, config)

    def start_engine(self, deepspeed: ModuleType, config: dict[str, object]) -> torch.nn.Module:
        return deepspeed.initialize(
            model=self.model, model_parameters=self.model.parameters(), config=config
        )[0]

    def forward_and_backward(self) -> float:
        loss = random_loss(self.opt, self.model.config.vocab_size)
        self.opt.backward(loss)
        return loss.item()


class UnderZero(ZeroInfinity):
    """The same config, with offloadctl in place of ZeRO's own swapping and kernel."""

    def __init__(self, shape: Mapping[str, int], iterations: int, folder: Path) -> None:
        super().__init__(shape, iterations, folder)
        self.opt.basic_optimizer.flush()

    def start_engine(self, deepspeed: ModuleType, config: dict[str, object]) -> torch.nn.Module:
        from offloadctl.integrations.deepspeed import initialize

        del config["optimizer"]
        return initialize(model=self.model, optimizer=Plain.make_optimizer(self), config=config)[0]

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        sample = super().turn(latest)
        self.opt.basic_optimizer.flush()
        return sample


class BareTensors:
    """Steps alone, on `count` tensors of `length` elements with fixed gradients. No policy is no wrapper."""

    def __init__(self, count: int, length: int, policy: Mapping[str, object] | None) -> None:
        params = [torch.rand(length, requires_grad=True) for _ in range(count)]
        for param in params:
            param.grad = torch.rand(length)
        inner = torch.optim.AdamW(params, fused=True, **ADAMW)
        self._opt = inner if policy is None else AdaptiveOffload(inner, policy)
        self.turn({})

    def turn(self, latest: Mapping[str, Sample]) -> Sample:
        if isinstance(self._opt, AdaptiveOffload):
            return drained_steps(self._opt)
        return {"drained": timeit.timeit(self._opt.step, "import gc; gc.enable()", number=2) / 2}
