"""Forked loader workers keep no copy of optimizer state. They share weights and gradients as ever."""

import ctypes
import gc
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from offloadctl import AdaptiveOffload, OffloadError
from tests.children import MiB
from tests.training import HALF_ON_DISK, ON_DISK, assert_identical, mlp, mlp_loss

ON_CPU = {"update_on": "cpu"}
WEIGHT_BYTES = 64 * MiB
STATE_BYTES = 2 * WEIGHT_BYTES


class Calls(torch.utils.data.Dataset):
    def __init__(self, function):
        self._function = function

    def __len__(self):
        return 100

    def __getitem__(self, _):
        return self._function()


@contextmanager
def two_workers(function):
    """What `function` returned in each. They live until the block ends."""
    options = {"num_workers": 2, "multiprocessing_context": "fork", "prefetch_factor": 1, "timeout": 120}
    batches = iter(DataLoader(Calls(function), batch_size=None, **options))
    try:
        yield [next(batches), next(batches)]
    finally:
        del batches


def summed_pss(pids):
    ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for later is not the workers' doing.
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def unshare_python_objects():
    """Counting references copies their pages sooner or later, which would look like 100 MiB of state."""
    gc.collect()
    gc.get_referents(*gc.get_objects())


def growth_after_the_fork(later_policy):
    """Beyond the parent's copy of the weights and its staging. The gradients are never written again."""
    params = [torch.rand(MiB, requires_grad=True) for _ in range(WEIGHT_BYTES // (4 * MiB))]
    for param in params:
        param.grad = torch.rand(MiB)
    opt = AdaptiveOffload(torch.optim.AdamW(params, fused=True), ON_CPU)
    for _ in range(2):
        opt.step()
    assert opt.stats().bytes["cpu"] == STATE_BYTES
    staging_before = opt.stats().staging_bytes
    with two_workers(os.getpid) as workers:
        pids = {os.getpid(), *workers}
        assert len(pids) == 3
        unshare_python_objects()
        before = summed_pss(pids)
        if later_policy:
            opt.set_policy(later_policy)
        for _ in range(3):
            opt.step()
        opt.flush()
        growth, stats = summed_pss(pids) - before, opt.stats()
    return growth - WEIGHT_BYTES - (stats.staging_bytes - staging_before), stats.bytes


def test_steps_after_a_fork_do_not_copy_the_state(run_forked):
    growth, placed = run_forked(growth_after_the_fork, later_policy=None)
    assert placed["cpu"] == STATE_BYTES
    assert growth / STATE_BYTES < 0.25


def test_state_that_spills_after_a_fork_is_freed(run_forked):
    growth, placed = run_forked(growth_after_the_fork, later_policy=ON_CPU | ON_DISK)
    assert placed["nvme"] == STATE_BYTES
    # Not -1, because the first spill starts threads and writes to more of the shared heap.
    assert growth / STATE_BYTES < -0.25


TOUCHES = {
    "an operator": lambda tensor: tensor.abs().sum().item(),
    "an element": lambda tensor: tensor[-1, -1].item(),
    "a copy": lambda tensor: tensor.clone().abs().sum().item(),
    "a list": lambda tensor: tensor.tolist()[-1][-1],
    "an array": lambda tensor: float(tensor.numpy()[-1, -1]),
    "a write": lambda tensor: tensor.add_(1)[-1, -1].item(),
}


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except RuntimeError as error:
        if "offloadctl" not in str(error):
            raise
    except OffloadError:
        pass
    return "refused"


class Job:
    def __init__(self, policy, names_model=False):
        self.model = mlp()
        inner = torch.optim.AdamW(self.model.parameters())
        self.opt = AdaptiveOffload(inner, ON_CPU | policy, self.model if names_model else None)
        self.steps = 0
        self.step(2)
        self.state = self.opt.state[self.model[2].weight]["exp_avg"]

    def step(self, count):
        for _ in range(count):
            self.steps += 1
            self.opt.zero_grad()
            mlp_loss(self.model, self.steps).backward()
            self.opt.step()

    def assert_as_without_workers(self):
        """Beside a wrapped job, because `update_on: cpu` rounds differently from torch."""
        alone = Job({})
        alone.step(self.steps - alone.steps)
        assert_identical(*([job.model.state_dict(), job.opt.state_dict()] for job in (self, alone)))


def touch_state_in_workers(policy):
    job = Job(policy)
    with two_workers(lambda: {name: attempt(touch, job.state) for name, touch in TOUCHES.items()}) as seen:
        job.step(2)
    job.step(1)
    job.assert_as_without_workers()
    return seen


@pytest.mark.parametrize("policy", [{}, HALF_ON_DISK, ON_DISK], ids=["in RAM", "half on disk", "on disk"])
def test_a_worker_that_touches_state_is_refused_and_the_parent_is_unharmed(run_forked, policy):
    assert run_forked(touch_state_in_workers, policy=policy) == [dict.fromkeys(TOUCHES, "refused")] * 2


def read_an_earlier_alias_in_workers(kind):
    job = Job({})
    state = job.state
    alias = {"view": lambda: state[1:], "detached": state.detach, "array": state.numpy}[kind]()

    def read():
        return float(abs(alias).sum())

    expected = read()
    with two_workers(lambda: attempt(read)) as seen:
        job.step(2)
    job.assert_as_without_workers()
    return expected, seen


@pytest.mark.parametrize("kind", ["view", "detached", "array"])
def test_an_alias_of_state_from_before_the_fork_is_right_or_refused(run_forked, kind):
    expected, seen = run_forked(read_an_earlier_alias_in_workers, kind=kind)
    assert expected > 0
    assert set(seen) <= {expected, "refused"}


def run_the_model_in_workers(names_model):
    job = Job({}, names_model)
    expected = mlp_loss(job.model, 0).item()
    with two_workers(lambda: mlp_loss(job.model, 0).item()) as seen:
        job.step(2)
    job.assert_as_without_workers()
    return expected, seen


@pytest.mark.parametrize("names_model", [False, True], ids=["state", "model"])
def test_a_worker_can_use_resident_weights(run_forked, names_model):
    expected, seen = run_forked(run_the_model_in_workers, names_model=names_model)
    assert seen == [expected] * 2
