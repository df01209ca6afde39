"""What is saved comes back exactly, under any policy."""

import copy
from collections import OrderedDict, deque
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from offloadctl.checkpoint import shard_layout
from offloadctl.checkpoint.manifest import MOST_SHARDS
from tests.checkpoint.folders import shards_of
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp, mlp_loss

MASTERS = {"master_weights": True}


def resume(twins, folder, make, policy, pages=False):
    """Go on with a new wrapped optimizer, which with `pages` gets blank weights as well."""
    twins.opt.save(folder)
    twins.opt.close()
    for param in twins.model.parameters() if pages else ():
        param.data.zero_()
    twins.inner = make(twins.model.parameters())
    twins.opt = AdaptiveOffload(twins.inner, policy, twins.model if pages else None)
    twins.opt.load(folder)
    return twins


def train(model, opt, steps):
    for step in steps:
        opt.zero_grad()
        mlp_loss(model, step).backward()
        opt.step()


@pytest.mark.parametrize("pages", [False, True])
@pytest.mark.parametrize(
    ("before", "after"), [(ON_DISK, ADAPTIVE), (ADAPTIVE, HALF_ON_DISK), (HALF_ON_DISK, ON_DISK)]
)
def test_a_run_resumes_under_another_policy(before, after, pages, device, folder):
    twins = Twins(optim.AdamW, before, mlp(device), pages=pages).step(2)
    resume(twins, folder, optim.AdamW, after, pages)
    assert (twins.opt.stats().bytes["nvme"] > 0) == (after != ADAPTIVE)
    twins.assert_identical()
    twins.step(2).assert_identical()


@pytest.mark.parametrize(
    "make",
    [
        *(optim.Adafactor, optim.Adagrad, optim.ASGD, optim.NAdam, optim.SGD),
        pytest.param(partial(optim.LBFGS, lr=0.01, max_iter=3), id="LBFGS"),
        pytest.param(partial(optim.Adam, fused=True, amsgrad=True), id="fused"),
        pytest.param(lambda params: optim.Adam(params, lr=torch.tensor(0.01)), id="tensor lr"),
    ],
)
def test_each_kind_of_state(make, device, folder):
    twins = resume(Twins(make, ON_DISK, mlp(device)).step(2), folder, make, HALF_ON_DISK)
    twins.assert_identical()
    twins.step(2).assert_identical()


def test_state_keeps_dtypes_that_torchs_loader_would_cast(folder):
    twins = Twins(optim.NAdam, ON_DISK, mlp(dtype=torch.bfloat16)).step(2)
    resume(twins, folder, optim.NAdam, ON_DISK).step(2).assert_identical()
    assert {state["mu_product"].dtype for state in twins.opt.state.values()} == {torch.float32}


@pytest.mark.parametrize("make", [partial(optim.SGD, momentum=0.9), optim.SparseAdam])
def test_sparse_state(make, folder):
    def loss(model, seed):
        return model(torch.tensor([seed, 7, 7])).square().sum()

    twins = Twins(make, ON_DISK, nn.Embedding(50, 9, sparse=True), loss).step(2)
    resume(twins, folder, make, ON_DISK).step(2).assert_identical()


def awkward(device):
    torch.manual_seed(0)
    shapes = [(), (0,), (3, 0), (1,), (1, 5, 1), *((size,) for size in range(2, 40, 3))]
    tensors = [*map(torch.randn, shapes), torch.randn(300, 200).t(), torch.randn(7, dtype=torch.complex64)]
    tensors.append(torch.randn(2, 40, 30, 30).to(memory_format=torch.channels_last))
    return nn.ParameterList(tensor.to(device) for tensor in tensors)


def awkward_loss(model, seed):
    return sum((param - seed).abs().square().sum() for param in model)


@pytest.mark.parametrize("pages", [False, True])
@pytest.mark.parametrize("policy", [ADAPTIVE, HALF_ON_DISK])
def test_awkward_tensors_keep_their_strides_and_open_in_safetensors(policy, pages, device, folder):
    twins = Twins(optim.Adam, policy, awkward(device), awkward_loss, pages).step(2)
    resume(twins, folder, optim.Adam, policy, pages)
    stock = load_file(*shards_of(folder))
    for index, (plain, param) in enumerate(zip(twins.plain_model, twins.model, strict=True)):
        expected = twins.plain.state[plain]["exp_avg"]
        assert twins.opt.state[param]["exp_avg"].stride() == expected.stride()
        expected = torch.view_as_real(expected) if expected.is_complex() else expected
        assert_identical(stock[f"optimizer.state.{index}.exp_avg"], expected.cpu())
    twins.step().assert_identical()


def test_state_takes_the_memory_format_of_its_new_parameter(folder):
    param = nn.Parameter(torch.randn(8, 6, 3, 3))
    param.grad = torch.randn_like(param)
    saver = AdaptiveOffload(optim.Adam([param]))
    saver.step()
    saver.save(folder)
    other = nn.Parameter(param.detach().to(memory_format=torch.channels_last))
    loader = AdaptiveOffload(optim.Adam([other]), ON_DISK)
    loader.load(folder)
    assert loader.state[other]["exp_avg"].stride() == other.stride()
    assert_identical(loader.state[other], saver.state[param])


def test_many_shards(folder, monkeypatch):
    monkeypatch.setattr(shard_layout, "SHARD_BYTES", 1)
    model = nn.ParameterList(torch.randn(1001) for _ in range(40))
    twins = resume(Twins(model=model, loss=awkward_loss).step(), folder, optim.AdamW, ON_DISK)
    assert len(shards_of(folder)) == MOST_SHARDS
    assert sum(len(load_file(path)) for path in shards_of(folder)) == 3 * 40
    twins.step().assert_identical()


def test_hyperparameters_and_unusual_state(folder):
    extras = {
        "numbers": [float("inf"), -float("inf"), float("nan"), -0.0, 0.1 + 0.2, 1, 1.0, 10**30, 1 - 2j, True],
        "nested": (None, [(), {"tuple": [1]}], {1: "a", (2, 3): b"\0\xff", None: "\ud800"}),
        "kinds": [{1}, frozenset("a"), OrderedDict(a=1), deque([1], 3), torch.Size([2]), torch.bfloat16],
        "others": [torch.device("cpu"), np.float32(0.1), np.float64(0.1), np.int64(3)],
        "bytes": torch.arange(200, dtype=torch.uint8),
        "flags": [torch.tensor([True, False]), torch.ones(3).to(torch.float8_e4m3fn)],
        "view": torch.arange(12.0).view(3, 4)[:, 1],
        "text": "rounded",
    }
    twins = Twins(lambda _: optim.Adam(mlp().named_parameters(), betas=(0.8, 0.9)))
    twins.opt.param_groups[0].update(extras)
    twins.opt.state[twins.opt.param_groups[0]["params"][0]].update(copy.deepcopy(extras), step=torch.ones(()))
    twins.opt.state["shared"] = {"count": 3}
    expected = repr(twins.opt.state_dict())
    twins.opt.save(folder)
    loaded = AdaptiveOffload(optim.Adam(mlp().parameters()), ON_DISK)
    loaded.load(folder)
    assert repr(loaded.state_dict()) == expected
    assert loaded.param_groups[0]["param_names"][0] == "0.weight"


def test_saving_before_the_first_step_and_loading_that_resets_the_state(folder):
    twins = Twins()
    twins.opt.save(folder)
    twins.step().opt.load(folder)
    assert not twins.opt.state
    assert twins.opt.stats().bytes["nvme"] == 0


def test_training_goes_on_after_a_load_in_inference_mode(folder):
    twins = Twins(pages=True).step()
    with torch.inference_mode():
        twins.opt.save(folder)
        twins.opt.load(folder)
    twins.step().assert_identical()


def test_a_scheduler_stays_in_effect(folder):
    twins = Twins()
    schedulers = [optim.lr_scheduler.ExponentialLR(opt, 0.5) for _, opt in twins.runs]
    for _ in range(3):
        twins.step().opt.save(folder)
        twins.opt.param_groups[0]["lr"] = 99
        twins.opt.load(folder)
        for scheduler in schedulers:
            scheduler.step()
    twins.assert_identical()
    assert twins.opt.param_groups[0]["lr"] == 1e-3 / 8


def test_saving_moves_nothing_and_a_held_state_dict_outlives_a_load(folder):
    twins = Twins(policy=HALF_ON_DISK).step()
    before = twins.opt.stats().bytes
    twins.opt.save(folder)
    assert twins.opt.stats().bytes == before
    held = twins.step().opt.state_dict()
    twins.opt.load(folder)
    assert_identical(dict(sorted(held["state"].items())), twins.plain.state_dict()["state"])
    assert {state["step"].item() for state in twins.opt.state.values()} == {1}


class Counting(optim.Adam):
    calls = restorations = 0

    def state_dict(self):
        return {"base": super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]
        super().load_state_dict(state_dict["base"])

    def __setstate__(self, state):
        super().__setstate__(state)
        self.restorations += 1


def test_overrides_and_hooks_take_part(folder):
    def halve(_, state_dict):
        state = {
            key: value | {"exp_avg": value["exp_avg"].half()} for key, value in state_dict["state"].items()
        }
        return state_dict | {"state": state, "note": "halved"}

    model, seen = mlp(), []
    saver, loader = (AdaptiveOffload(Counting(model.parameters()), ON_DISK) for _ in range(2))
    train(model, saver, [0])
    saver.optimizer.calls = 5
    saver.register_state_dict_post_hook(halve)
    saver.save(folder)
    loader.register_load_state_dict_pre_hook(lambda _, state_dict: seen.append(state_dict["note"]))
    loader.register_load_state_dict_post_hook(lambda opt: seen.append(len(opt.state)))
    loader.load(folder)
    assert (seen, loader.calls, loader.restorations) == (["halved", 6], 5, 1)
    for param, state in saver.state.items():
        assert_identical(loader.state[param], state | {"exp_avg": state["exp_avg"].half().float()})


@pytest.mark.parametrize("update_on", ["compute", "cpu"])
def test_masters_resume_exactly(update_on, device, folder):
    runs = []
    for policy in (ON_DISK, HALF_ON_DISK):
        model = mlp(device, torch.bfloat16)
        policy = policy | MASTERS | {"update_on": update_on}
        opt = AdaptiveOffload(optim.AdamW(model.parameters()), policy, model)
        if runs:
            opt.load(folder)
        else:
            train(model, opt, [0, 1])
            opt.save(folder)
        train(model, opt, [2, 3])
        runs.append([list(model.parameters()), opt.state_dict()])
    assert_identical(*runs)
    assert load_file(*shards_of(folder))["optimizer.state.0.master_weight"].dtype == torch.float32


def test_masters_are_never_dropped_but_may_be_added(folder):
    model = mlp(dtype=torch.bfloat16)
    narrow = AdaptiveOffload(optim.AdamW(model.parameters()))
    train(model, narrow, [0])
    narrow.save(folder)
    wide = AdaptiveOffload(optim.AdamW(model.parameters()), ON_DISK | MASTERS)
    wide.load(folder)
    for param, state in narrow.state.items():
        assert_identical(wide.state[param], {key: value.float() for key, value in state.items()})
    train(model, wide, [1])
    wide.save(folder)
    with pytest.raises(CheckpointError, match="master_weights: true"):
        narrow.load(folder)


def test_a_full_gpu_saves_and_loads_without_taking_any_more(gpu, folder):
    twins = Twins(optim.Adam, HALF_ON_DISK, awkward(gpu), awkward_loss).step()
    module = torch.get_device_module(gpu)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    twins.opt.save(folder)
    twins.opt.load(folder)
    assert module.max_memory_allocated() - before < 4096
    twins.step().assert_identical()


def test_a_checkpoint_moves_between_devices(gpu, folder):
    on_gpu, on_cpu = Twins(model=mlp(gpu), pages=True).step(), Twins(policy=ADAPTIVE, pages=True)
    on_gpu.opt.save(folder)
    on_cpu.opt.load(folder)
    on_cpu.opt.save(folder)
    on_gpu.opt.step()
    on_gpu.opt.load(folder)
    on_gpu.assert_identical()
    assert all(tensor.is_cpu for state in on_cpu.opt.state.values() for tensor in state.values())
