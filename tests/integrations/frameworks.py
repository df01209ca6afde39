"""What the scenarios of Trainer, accelerate and Lightning share. One process imports all three."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from offloadctl.tiers import gpu as gpu_tier
from tests import simulated_gpu
from tests.children import MiB, status_bytes
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, assert_identical, mlp

STEPS = 6
LARGE_STATE_BYTES = 96 * MiB


class Net(nn.Module):
    def __init__(self, is_large=False):
        super().__init__()
        self.layers = mlp()
        if is_large:
            self.layers.extend([nn.Linear(5, 512), *(nn.Linear(512, 512, bias=False) for _ in range(48))])

    def forward(self, inputs, labels=None):
        return {"loss": (self.layers(inputs).float() - 1).square().mean()}


def samples(count=48):
    rows = torch.randn(count, 33, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "labels": torch.tensor(0)} for row in rows]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


class Shifts:
    """Changes the placement after each step, and remembers where the bytes were."""

    def __init__(self):
        self._disk_bytes = []

    def after_step(self, opt):
        self._disk_bytes.append(opt.stats().bytes["nvme"])
        policy = (ADAPTIVE, HALF_ON_DISK, ON_DISK)[(len(self._disk_bytes) - 1) % 3]
        opt.set_policy(policy | {"offload": opt.policy.offload})

    def check(self, model, pages):
        state_bytes = 2 * sum(param.nbytes for param in model.parameters() if param.requires_grad)
        assert min(self._disk_bytes) == 0 < max(self._disk_bytes)
        if pages and "RANK" not in os.environ:
            assert max(self._disk_bytes) > state_bytes


def weights(model):
    return [param.detach().cpu().clone() for param in model.parameters()]


def assert_trained_alike(actual, expected):
    assert_identical(actual, expected, "weights")
    assert not torch.equal(actual[0], weights(Net())[0])


@contextmanager
def peak_rise():
    """Of the resident size, over the block."""
    Path("/proc/self/clear_refs").write_text("5")
    rise, before = SimpleNamespace(), status_bytes("VmRSS")
    yield rise
    rise.nbytes = status_bytes("VmHWM") - before


def without_a_job_of_one(scenario):
    """The launcher's variables would make even a single rank run under DDP."""

    def run(**arguments):
        if os.environ["WORLD_SIZE"] == "1":
            for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK"):
                del os.environ[name]
        return scenario(**arguments)

    return run


def install_simulated_gpu():
    simulated_gpu.install()
    gpu_tier.DRIVER_LIBRARIES["simgpu"] = simulated_gpu.driver_path()
    return torch.device("simgpu:0")
