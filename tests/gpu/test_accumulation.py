"""Accumulated gradients have segments of their own, and state visits the GPU between two passes' logits."""

import copy
import gc
import io
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from offloadctl import AdaptiveOffload
from offloadctl.tensors.storage import State
from offloadctl.units import KiB, MiB
from tests import simulated_gpu
from tests.training import assert_identical

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)]
WIDTH, LAYERS, ROWS = 128, 16, 4
LOGITS_BYTES = 2 * MiB
RESERVE_BYTES = 2560 * KiB
CAPACITY_BYTES = 8800 * KiB
SETTLING_STEPS = 6


class Run:
    """With `is_wrapped`, on a GPU that has room for a part of the state."""

    def __init__(
        self, gpu, is_wrapped, names_model=False, make=torch.optim.AdamW, capacity_bytes=CAPACITY_BYTES
    ):
        gc.collect()
        simulated_gpu.use_segments(256)
        simulated_gpu.set_capacity(capacity_bytes if is_wrapped else 64 * MiB)
        torch.simgpu.reset_peak_memory_stats()
        torch.manual_seed(0)
        self.gpu, self.passes, self.visitors_at_logits, self.visitors_at_step = gpu, 0, [], []
        self.model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).to(gpu)
        self.opt = make(self.model.parameters(), fused=True)
        if is_wrapped:
            policy = {"gpu": {"reserve": f"{RESERVE_BYTES}B"}}
            self.opt = AdaptiveOffload(self.opt, policy, self.model if names_model else None)

    def visitors(self):
        storages = self.opt._session.store.storages if isinstance(self.opt, AdaptiveOffload) else ()
        return [storage for storage in storages if storage.blocks and storage.state is not State.OFFLOADED]

    def backward(self):
        self.passes += 1
        inputs = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(self.passes))
        hidden = self.model(inputs.to(self.gpu))
        self.visitors_at_logits.append(len(self.visitors()))
        hidden.repeat(1, LOGITS_BYTES // hidden.nbytes).add_(1).sum().add(hidden.square().sum()).backward()

    def step(self, count=1, passes=3, before_step=id, after_step=id, set_to_none=True):
        for _ in range(count):
            self.visitors_at_logits.clear()
            for _ in range(passes):
                self.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.visitors_at_step.append(len(self.visitors()))
            before_step(self)
            self.opt.step()
            after_step(self)
            self.opt.zero_grad(set_to_none)
        return self

    def state(self):
        return [self.opt.state[param] for param in self.model.parameters()]

    def result(self):
        tensors = [*self.model.parameters(), *(tensor for state in self.state() for tensor in state.values())]
        copies = [tensor.detach().cpu() for tensor in tensors]
        getattr(self.opt, "close", dict)(discard=True)
        self.model = self.opt = None
        return copies


def flushes():
    return torch.simgpu.memory_stats_as_nested_dict()["num_alloc_retries"]


@pytest.mark.parametrize("names_model", [False, True])
def test_state_comes_up_in_the_last_pass_and_is_gone_before_the_second(gpu, names_model):
    expected = Run(gpu, is_wrapped=False).step(SETTLING_STEPS + 3).result()
    run = Run(gpu, is_wrapped=True, names_model=names_model).step(SETTLING_STEPS)
    before = flushes(), run.opt._session.store.mover.moved_bytes
    run.step(3)
    count = run.visitors_at_step[-1]
    assert count > 0
    assert run.visitors_at_step[-3:] == [count] * 3
    assert run.visitors_at_logits == [count, 0, 0]
    assert sum(storage.nbytes for storage in run.visitors()) <= RESERVE_BYTES // 2
    # No plan takes it for the program's memory, and the allocator has not had to stop the device.
    assert (flushes(), run.opt._session.store.mover.moved_bytes) == before
    assert_identical(run.result(), expected)


def test_no_state_comes_up_while_gradients_are_paged(gpu, monkeypatch):
    run, staged = Run(gpu, is_wrapped=True, names_model=True, capacity_bytes=7900 * KiB), []
    monkeypatch.setattr(run.opt._session.store.pager, "stage", staged.append)
    assert run.step(SETTLING_STEPS + 4).opt._session.is_paging
    assert not staged


def edit_state(run):
    for state in run.state():
        state["exp_avg"].mul_(0.5)


def reload_state(run):
    torch.save(run.opt.state_dict(), file := io.BytesIO())
    run.opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))


def evaluate(run):
    with torch.no_grad():
        run.model(torch.ones(ROWS, WIDTH, device=run.gpu))


def replan(run):
    if isinstance(run.opt, AdaptiveOffload):
        run.opt._session.controller.invalidate()


def sleep(run):
    if isinstance(run.opt, AdaptiveOffload):
        run.opt.sleep()
        assert not run.visitors()


SURPRISES = {edit_state: 2, evaluate: 1, replan: 3, Run.backward: 4, reload_state: 5, sleep: 5}


def test_whatever_meets_the_visit_finds_the_state_right(gpu):
    def train(run):
        run.step(SETTLING_STEPS)
        for surprise, steps_to_recover in SURPRISES.items():
            for moment in ("before_step", "after_step"):
                run.step(**{moment: surprise})
                yield run.visitors_at_step[-1]
                run.step(steps_to_recover)
        run.step(passes=1).step(2)

    list(train(plain := Run(gpu, is_wrapped=False)))
    expected = plain.result()
    counts = list(train(run := Run(gpu, is_wrapped=True)))
    assert all(counts)
    assert_identical(run.result(), expected)


def test_it_leaves_the_reserve_free_if_the_first_pass_has_gradients_too(gpu):
    run = Run(gpu, is_wrapped=True).step(SETTLING_STEPS + 2, set_to_none=False)
    assert run.opt.stats().bytes["cpu"] > 0
    assert torch.simgpu.max_memory_allocated() <= CAPACITY_BYTES - RESERVE_BYTES


def test_the_gradients_hooks_are_no_part_of_the_model_and_go_with_the_wrapper(gpu):
    run = Run(gpu, is_wrapped=True).step(2)
    weight = run.model[0].weight
    assert weight._backward_hooks
    run.opt.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save(run.model, io.BytesIO())
    assert not copy.deepcopy(weight)._backward_hooks
    (gradient,) = torch.autograd.grad(weight.square().sum(), weight, create_graph=True)
    assert_identical(torch.autograd.grad(gradient.sum(), weight)[0], torch.full_like(weight, 2))
    ones = torch.ones(2, WIDTH, WIDTH, device=gpu)
    assert_identical(torch.autograd.grad(weight * 2, weight, ones, is_grads_batched=True)[0], 2 * ones)
    run.opt.close(discard=True)
    assert not weight._backward_hooks


@pytest.mark.parametrize(
    "order", [lambda opt: opt.sleep(), lambda opt: opt.set_policy({"placement": {"cpu": 1.0}})]
)
def test_state_that_was_told_to_stay_away_does(gpu, order):
    run = Run(gpu, is_wrapped=True).step(SETTLING_STEPS)
    assert run.visitors_at_step[-1] > 0
    order(run.opt)
    assert run.step().visitors_at_step[-1] == 0


def test_the_programs_own_hooks_act_before_and_after_ours(gpu):
    def train(run):
        def edit(weight):
            weight.grad.mul_(0.9)
            run.opt.state[weight]["exp_avg"].mul_(0.99)

        for weight in run.model.parameters():
            weight.register_hook(lambda gradient: gradient * 2)
        run.step(2)
        for weight in run.model.parameters():
            weight.register_hook(lambda gradient: gradient.add_(1e-3))
            weight.register_post_accumulate_grad_hook(edit)
        return run.step(3).result()

    assert_identical(train(Run(gpu, is_wrapped=True)), train(Run(gpu, is_wrapped=False)))


@pytest.fixture
def _one_rank(monkeypatch):
    """No real backend knows the simulated device."""
    monkeypatch.setitem(distributed.Backend.backend_capability, "fake", ["cpu", "simgpu"])
    distributed.init_process_group("simgpu:fake,cpu:fake", rank=0, world_size=1, store=FakeStore())
    yield
    distributed.destroy_process_group()


def halve_bucket(_, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer().div_(2))
    return future


class RunWithDdp(Run):
    def __init__(self, gpu, is_wrapped, has_views):
        super().__init__(gpu, is_wrapped)
        if is_wrapped:  # For the buckets.
            simulated_gpu.set_capacity(CAPACITY_BYTES + LAYERS * self.model[0].weight.nbytes)
        self.model = nn.parallel.DistributedDataParallel(
            self.model, gradient_as_bucket_view=has_views, init_sync=False
        )
        self.model.register_comm_hook(None, halve_bucket)

    def backward(self):
        with nullcontext() if self.passes % 3 == 2 else self.model.no_sync():
            super().backward()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("has_views", [False, True])
def test_ddp_reduces_the_same_gradients(gpu, has_views):
    expected = RunWithDdp(gpu, False, has_views).step(SETTLING_STEPS + 2).result()
    run = RunWithDdp(gpu, True, has_views).step(SETTLING_STEPS + 2)
    assert run.model.module[0].weight._backward_hooks
    assert any(run.visitors_at_step)
    assert_identical(run.result(), expected)
