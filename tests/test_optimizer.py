"""The wrapper is a `torch.optim.Optimizer`, and behaves as the one that it wraps."""

import copy
import gc
import json
import pickle
import sys
import threading
import warnings
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from offloadctl import AdaptiveOffload, OffloadError, PolicyError
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp, mlp_loss

every_placement = pytest.mark.parametrize(
    "policy", [ADAPTIVE, HALF_ON_DISK, ON_DISK], ids=["fits", "half", "disk"]
)


def swap_files(folder):
    links = (fd.readlink() for fd in Path("/proc/self/fd").iterdir() if fd.exists())
    return [link for link in links if str(link).startswith(str(folder))]


def test_with_room_nothing_moves_and_the_step_is_the_optimizers_own(swap_folder, monkeypatch):
    twins, calls = Twins(policy=None), []
    module = sys.modules["torch.optim.adam"]
    adam = module.adam
    twins.step()
    monkeypatch.setattr(module, "adam", lambda p, *a, **k: (calls.append(p), adam(p, *a, **k)))
    twins.step(2).assert_identical()
    assert [list(map(id, params)) for params in calls[1::2]] == [list(map(id, twins.model.parameters()))] * 2
    stats = twins.opt.stats()
    state_bytes = 2 * sum(param.nbytes for param in twins.model.parameters())
    assert stats.bytes == {"gpu": 0, "cpu": state_bytes, "nvme": 0}
    assert (stats.offload_fraction, stats.staging_bytes, stats.moved_bytes, stats.engine) == (0, 0, 0, None)
    assert not swap_folder.exists()
    assert {type(tensor) for state in twins.opt.state.values() for tensor in state.values()} == {torch.Tensor}


def test_a_step_moves_each_byte_once_each_way():
    twins = Twins().step(2)
    twins.opt.flush()
    before = twins.opt.stats()
    twins.step(2).opt.flush()
    stats = twins.opt.stats()
    assert stats.disk_read_bytes - before.disk_read_bytes == 2 * stats.bytes["nvme"]
    assert stats.disk_written_bytes == 4 * stats.bytes["nvme"]
    assert (stats.offload_fraction, stats.steps) == (1, 4)


@pytest.mark.parametrize("make", [optim.AdamW, optim.Adagrad])
def test_wrapping_an_optimizer_that_has_state(make):
    twins = Twins(make, ADAPTIVE)
    twins.inner = twins.opt = make(twins.model.parameters())
    twins.step(2)
    twins.opt = AdaptiveOffload(twins.inner, ON_DISK)
    assert twins.opt.stats().offload_fraction == 1
    twins.step(2).assert_identical()


@every_placement
@pytest.mark.parametrize("on_inner", [False, True])
def test_schedulers_stay_in_effect_after_a_resume(policy, on_inner):
    twins = Twins(policy=policy)
    scheduled = (twins.plain, twins.inner if on_inner else twins.opt)
    schedulers = [lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10) for opt in scheduled]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(4):
            twins.step()
            for scheduler in schedulers:
                scheduler.step()
            if step == 1:
                twins.opt.load_state_dict(copy.deepcopy(twins.opt.state_dict()))
    twins.assert_identical()


@every_placement
def test_accumulation_clipping_and_a_scaler_with_a_fused_optimizer(policy, device):
    twins = Twins(partial(optim.AdamW, fused=True), policy, mlp(device))
    for model, opt in twins.runs:
        # No power of two, so that dividing and multiplying by the reciprocal differ.
        scaler = torch.amp.GradScaler(device.type, init_scale=1000.0)
        for step in range(4):
            opt.zero_grad(set_to_none=step % 2)
            for micro_batch in range(2):
                scaler.scale(mlp_loss(model, step + micro_batch) * (torch.inf if step == 2 else 1)).backward()
            if step == 1:
                scaler.unscale_(opt)
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
            scaler.step(opt)
            scaler.update()
    twins.assert_identical()


def test_the_closure_runs_once_and_its_loss_is_returned():
    twins, losses = Twins().step(), []

    def closure():
        losses.append(mlp_loss(twins.model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [twins.opt.step(closure)] == losses


@every_placement
def test_add_param_group(policy):
    twins = Twins(lambda params: optim.AdamW(list(params)[:2]), policy).step(2)
    for model, opt in twins.runs:
        opt.add_param_group({"params": list(model.parameters())[2:], "lr": 0.1, "amsgrad": True})
    twins.step(2).assert_identical()


@every_placement
def test_each_hook_runs_once(policy):
    twins, seen = Twins(policy=policy), []
    opt = twins.opt

    def note(name):
        return lambda optimizer, *_: seen.append((name, optimizer is opt))

    twins.inner.register_step_pre_hook(note("inner"))
    for name in ("step", "state_dict", "load_state_dict"):
        getattr(opt, f"register_{name}_pre_hook")(note(f"before {name}"))
        getattr(opt, f"register_{name}_post_hook")(note(f"after {name}"))
    mlp_loss(twins.model, 0).backward()
    with register_optimizer_step_post_hook(note("global")):
        opt.step()
    opt.load_state_dict(opt.state_dict())
    names = ["inner", "before step", "after step", "global", "before state_dict", "after state_dict"]
    assert seen == [(name, True) for name in (*names, "before load_state_dict", "after load_state_dict")]


@every_placement
def test_state_can_be_read_edited_replaced_and_reset(policy, device):
    twins = Twins(policy=policy, model=mlp(device)).step(2)
    held = [opt.state[model[2].weight]["exp_avg"] for model, opt in twins.runs]
    twins.step()
    for (model, opt), moment in zip(twins.runs, held, strict=True):
        moment[3:5].mul_(0.5)
        opt.state[model[2].weight]["exp_avg_sq"].data.add_(1)
        opt.state[model[0].weight]["exp_avg"] = torch.ones_like(model[0].weight)
        del opt.state[model[4].weight]
    twins.step(2).assert_identical()
    assert_identical(*held)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(24, 100, 3).to(memory_format=torch.channels_last)
        self.first, self.tied = nn.Linear(100, 100), nn.Linear(100, 100)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(100, 100).requires_grad_(False)
        self.unused, self.sometimes = nn.Linear(9, 9), nn.Linear(100, 200)
        self.empty, self.scalar = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.tensor(2.0))
        self.strided = nn.Parameter(torch.randn(200, 200)[:, ::2])
        self.transposed = nn.Parameter(torch.randn(200, 100).t())
        self.tiny = nn.ParameterList(torch.randn(size) for size in range(1, 120))

    def forward(self, step):
        torch.manual_seed(step)
        hidden = self.tied(self.frozen(self.first(self.conv(torch.randn(2, 24, 4, 4)).mean((2, 3)))))
        hidden = self.sometimes(hidden) if step % 3 == 2 else hidden @ self.transposed
        rest = (
            self.empty.sum() + self.strided.square().mean() + sum(tiny.square().sum() for tiny in self.tiny)
        )
        return hidden.square().mean() * self.scalar + rest


@every_placement
@pytest.mark.parametrize("make", [optim.AdamW, partial(optim.SGD, momentum=0.9), optim.SGD, optim.NAdam])
def test_awkward_parameters(make, policy):
    twins = Twins(make, policy, Awkward(), lambda model, step: model(step))
    twins.step(6).assert_identical()
    for (_, expected), (param, actual) in zip(
        twins.plain.state.items(), twins.opt.state.items(), strict=True
    ):
        if param is twins.model.conv.weight:
            assert [t.stride() for t in actual.values()] == [t.stride() for t in expected.values()]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice():
    Twins(lambda params: optim.AdamW(list(params) * 2)).step(3).assert_identical()


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients(make):
    twins = Twins(
        make,
        ON_DISK,
        nn.Embedding(900, 40, sparse=True),
        lambda m, s: m(torch.tensor([s, 7, 7])).square().sum(),
    )
    twins.step(3).assert_identical()


@every_placement
def test_an_engine_rebinds_param_groups_and_steps_each_alone(policy):
    twins = Twins(lambda params: optim.AdamW({"params": [param]} for param in params), policy)
    for model, opt in twins.runs:
        for step in range(3):
            opt.zero_grad()
            mlp_loss(model, step).backward()
            groups = opt.param_groups
            for group in groups:
                opt.param_groups = [group]
                opt.step()
            opt.param_groups = groups
    twins.assert_identical()


@every_placement
@pytest.mark.parametrize("mmap", [False, True])
def test_state_dicts_pass_between_wrapped_and_unwrapped(policy, mmap, device, tmp_path):
    twins = Twins(policy=policy, model=mlp(device)).step(2)
    for (_, opt), name in zip(twins.runs, ("plain", "wrapped"), strict=True):
        torch.save(opt.state_dict(), tmp_path / name)
    twins.plain = optim.AdamW(twins.plain_model.parameters(), lr=9)
    twins.opt = AdaptiveOffload(optim.AdamW(twins.model.parameters(), lr=9), policy)
    for (_, opt), name in zip(twins.runs, ("wrapped", "plain"), strict=True):
        opt.load_state_dict(torch.load(tmp_path / name, mmap=mmap, weights_only=True))
    assert (twins.opt.stats().bytes["nvme"] > 0) == (policy is not ADAPTIVE)
    twins.step(2).assert_identical()


def test_a_refused_state_dict_leaves_the_optimizer_as_it_was():
    twins = Twins().step(2)
    with pytest.raises(ValueError, match="doesn't match the size"):
        twins.opt.load_state_dict(optim.AdamW(nn.Linear(2, 2).parameters()).state_dict())
    twins.step().assert_identical()


def test_a_held_state_dict_outlives_moves_loading_and_closing():
    twins = Twins().step()
    held = twins.opt.state_dict()
    for policy in (ADAPTIVE, ON_DISK):
        twins.opt.set_policy(policy)
        twins.step()
    twins.opt.load_state_dict(copy.deepcopy(twins.plain.state_dict()))
    last = twins.opt.state_dict()
    twins.opt.close()
    assert_identical(held, twins.plain.state_dict())
    assert_identical(last, twins.plain.state_dict())


def test_the_inner_optimizer_works_when_called_directly():
    twins = Twins().step(2)
    wrapper, twins.opt = twins.opt, twins.inner
    twins.step().assert_identical()
    twins.opt = wrapper
    assert twins.step().opt.stats().offload_fraction == 1
    twins.assert_identical()


def test_the_inner_optimizer_survives_its_wrapper_and_can_be_wrapped_again():
    twins = Twins().step(2)
    twins.opt = twins.inner
    gc.collect()
    twins.opt = AdaptiveOffload(twins.inner, HALF_ON_DISK)
    twins.step().assert_identical()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_copies_train_on_alone(duplicate):
    twins = Twins().step(2)
    original = twins.opt
    twins.model, twins.opt = duplicate((twins.model, twins.opt))
    original.close()
    twins.step(2)
    assert twins.opt.stats().offload_fraction == 1
    twins.assert_identical()


def test_extra_methods_and_attributes_are_the_inner_optimizers():
    class Switchable(optim.AdamW):
        def __init__(self, params):
            super().__init__(params)
            self.mode = "train"

        def eval(self):
            self.mode = "eval"

    twins = Twins(Switchable).step()
    twins.opt.eval()
    assert twins.opt.mode == "eval"
    twins.opt.mode = "other"
    assert twins.inner.mode == "other"
    assert twins.opt.stats().moved_bytes == 0  # streamed: a subclass that only adds methods keeps its unit


def test_close_frees_threads_and_files_and_later_use_raises(swap_folder):
    gc.collect()
    twins = Twins(policy=ADAPTIVE).step()
    twins.opt.close()
    process = psutil.Process()
    before = threading.active_count(), process.num_threads(), process.num_fds()
    twins = Twins()
    with twins.opt as opt:
        twins.step(2)
        assert process.num_fds() > before[2]
    after = threading.active_count(), process.num_threads(), process.num_fds()
    assert all(now <= then for now, then in zip(after, before, strict=True))
    assert list(swap_folder.iterdir()) == []
    opt.close()
    for use in (
        opt.step,
        opt.state_dict,
        twins.inner.step,
        twins.inner.state_dict,
        lambda: AdaptiveOffload(twins.inner),
    ):
        with pytest.raises(OffloadError, match="closed"):
            use()


def test_a_dropped_wrapper_frees_its_files():
    gc.collect()
    before = psutil.Process().num_fds()
    Twins().step(2)
    gc.collect()
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("make", [optim.AdamW, optim.Adafactor])
@every_placement
def test_a_step_leaves_no_tensor_to_the_garbage_collector(make, policy, device):
    twins = Twins(make, policy, mlp(device)).step()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        twins.step()
        gc.collect()
        assert not any(isinstance(found, torch.Tensor) for found in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_bad_arguments():
    twins = Twins()
    with pytest.raises(TypeError, match="optimizer instance"):
        AdaptiveOffload(optim.AdamW)
    for wrapped in (twins.opt, twins.inner):
        with pytest.raises(OffloadError, match="already wrapped"):
            AdaptiveOffload(wrapped)
    for policy, message in (
        ({"placement": {"gpu": 1.0}}, "computes on the CPU"),
        ({"cpu": {"reserve": "999TiB"}}, "leaves nothing"),
        ({"nvme": {"path": "/dev/shm"}}, "RAM"),
    ):
        with pytest.raises(PolicyError, match=message):
            twins.opt.set_policy(policy)
    assert twins.step().opt.stats().offload_fraction == 1


def test_an_error_of_the_optimizer_is_its_own_and_changes_nothing():
    twins = Twins(model=nn.Embedding(9, 4, sparse=True), loss=lambda model, _: model(torch.tensor([1])).sum())
    twins.plain_model.sparse = False
    for _ in range(2):
        twins.model.sparse = True
        twins.opt.zero_grad()
        twins.loss(twins.model, 0).backward()
        with pytest.raises(RuntimeError, match="does not support sparse gradients"):
            twins.opt.step()
        twins.model.sparse = False
        twins.step().assert_identical()


def test_lazy_modules_and_parameter_subclasses():
    class Tagged(nn.Parameter):
        pass

    runs = []
    for wrap in (lambda opt: opt, partial(AdaptiveOffload, policy=ON_DISK)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(33, 900), nn.LazyLinear(7))
        model[0].weight = Tagged(model[0].weight.detach())
        opt = wrap(optim.AdamW(model.parameters()))
        mlp_loss(model, 0).backward()
        opt.step()
        runs.append(list(model.parameters()))
    assert (opt.stats().offload_fraction, opt.stats().moved_bytes) == (1, 0)
    assert_identical(*runs)


@pytest.mark.parametrize("mmap", [False, True])
def test_loading_needs_no_room_for_the_old_state_too(mmap, tmp_path):
    twins = Twins().step()
    twins.opt.set_policy({**ON_DISK, "nvme": {"limit": f"{int(1.2 * twins.opt.stats().bytes['nvme'])}B"}})
    torch.save(twins.plain.state_dict(), tmp_path / "state")
    twins.opt.load_state_dict(torch.load(tmp_path / "state", mmap=mmap))
    twins.step().assert_identical()


def test_changing_the_folder_moves_the_state(swap_folder):
    twins = Twins().step()
    twins.opt.set_policy({**ON_DISK, "nvme": {"path": swap_folder.with_name("other"), "engine": "threads"}})
    twins.step()
    assert {link.parent.name for link in swap_files(swap_folder.parent)} == {"other"}
    twins.assert_identical()


def test_the_log_has_a_record_a_step(tmp_path):
    twins = Twins(policy={**HALF_ON_DISK, "log": tmp_path / "logs" / "run.jsonl"}).step(3)
    records = [json.loads(line) for line in (tmp_path / "logs" / "run.jsonl").read_text().splitlines()]
    assert [(record["event"], record["steps"]) for record in records] == [
        ("step", 1),
        ("step", 2),
        ("step", 3),
    ]
    assert records[-1]["bytes"] == twins.opt.stats().bytes
    assert records[-1]["limits"]["cpu"]["used_bytes"] > 0


def test_a_compiled_training_step():
    twins = Twins()
    twins.opt.step = torch.compile(twins.opt.step, backend="eager")
    twins.step(3).assert_identical()


def test_options_of_an_optimizers_own_loader_reach_it():
    class WithOptions(torch.optim.SGD):
        def load_state_dict(self, state_dict, move_to_device=True):
            self.has_moved = move_to_device
            super().load_state_dict(state_dict)

    opt = AdaptiveOffload(inner := WithOptions(mlp().parameters()))
    opt.load_state_dict(opt.state_dict(), move_to_device=False)
    assert inner.has_moved is False
