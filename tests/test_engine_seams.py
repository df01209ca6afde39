"""What engines need of the core, without an engine."""

import mmap

import numpy
import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl.optimizer import under_engine
from offloadctl.policy.trend import FIRST_PATIENCE_STEPS
from offloadctl.tensors.registry import managed_storage
from tests.training import ADAPTIVE, ON_DISK, Twins, assert_identical

ELEMENTS = 400_003


def flat(seed, dtype=torch.float32, device="cpu"):
    return torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def test_views_made_at_home_follow_their_state_out_and_back():
    twins = Twins(policy=ADAPTIVE).step()
    state, expected = (opt.state[model[2].weight]["exp_avg"] for model, opt in reversed(twins.runs))
    views = [state[3:], state.data.view(-1).narrow(0, 7, 100), state.view(torch.int32).t(), state[0, 0]]
    twins.opt.set_policy(ON_DISK)
    twins.step(2)
    assert twins.opt.stats().bytes["cpu"] == 0
    assert_identical(
        views, [expected[3:], expected.view(-1)[7:107], expected.view(torch.int32).t(), expected[0, 0]]
    )
    views[1].zero_()
    expected.view(-1)[7:107].zero_()
    twins.opt.set_policy(ADAPTIVE)
    twins.step().assert_identical()
    assert {type(view) for view in views} == {torch.Tensor}


@pytest.mark.parametrize("export", [lambda view: view.numpy(), numpy.from_dlpack])
def test_a_view_whose_memory_was_handed_out_still_holds_its_state_in_place(export):
    twins = Twins(policy=ADAPTIVE).step()
    state = twins.opt.state[twins.model[2].weight]["exp_avg"]
    view = state[3:]
    array = export(view)
    twins.opt.set_policy(ON_DISK)
    assert twins.step(2).opt.stats().bytes["cpu"] == state.nbytes
    twins.assert_identical()
    assert_identical(torch.tensor(array), twins.plain.state[twins.plain_model[2].weight]["exp_avg"][3:])


class Zero:
    """Steps one flat master a call, and rounds it into the weights."""

    def __init__(self, policy, device="cpu", count=3):
        self.weights = [flat(seed, torch.bfloat16, device) for seed in range(count)]
        self.masters = [weight.float().requires_grad_() for weight in self.weights]
        self.fragments = [tensor.data[5:50] for tensor in (*self.weights, *self.masters)]
        self.opt = torch.optim.AdamW(self.masters)
        if policy:
            self.opt = under_engine(self.opt, policy, lambda: self.masters, lambda: self.weights)

    def step(self, seed):
        for weight, master in zip(self.weights, self.masters, strict=True):
            master.grad = flat(seed, device=master.device)
            self.opt.param_groups[0]["params"] = [master]
            self.opt.step()
            weight.data.copy_(master.data)
            self.opt.param_groups[0]["params"], master.grad = [], None


@pytest.mark.parametrize(("offload", "in_memory"), [(["optimizer"], 2), (["optimizer", "parameters"], 0)])
def test_an_engines_masters_and_parameters_move(device, offload, in_memory):
    plain, wrapped = Zero(None, device), Zero(ON_DISK | {"offload": offload}, device)
    for seed in range(3):
        plain.step(seed)
        wrapped.step(seed)
    assert all(managed_storage(master).evicted for master in wrapped.masters)
    wrapped.opt._session.store.drain()
    stats = wrapped.opt.stats()
    assert (stats.steps, stats.bytes["nvme"]) == (3, (14 - in_memory) * 3 * ELEMENTS)
    for name in ("weights", "masters", "fragments"):
        assert_identical(getattr(wrapped, name), getattr(plain, name), name)


def test_the_calls_of_one_iteration_do_not_make_the_forecast_forget_its_peak():
    zero = Zero(ADAPTIVE, count=2 * FIRST_PATIENCE_STEPS + 1)
    zero.opt.set_policy({"cpu": {"limit": "8GiB", "reserve": "16MiB"}})
    # Not a tensor, which malloc might put in a hole that earlier tests have left resident.
    with mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        zero.opt.stats()  # A reading, which the monitor might take too late.
    zero.step(0)
    limit = zero.opt.stats().limits["cpu"]
    assert limit.room_bytes < limit.limit_bytes - limit.used_bytes - (128 << 20)


def test_parameters_that_are_parts_of_an_offloaded_chunk_are_stepped_with_a_divisor(device):
    chunk, start = flat(0, torch.bfloat16, device), flat(0, torch.bfloat16, device)
    parts = [slice(0, 1001), slice(1001, ELEMENTS)]
    params = [nn.Parameter(chunk[part]) for part in parts]
    masters = [start[part].float().requires_grad_() for part in parts]
    opt = under_engine(torch.optim.AdamW(params), ON_DISK | {"master_weights": True}, None, lambda: [chunk])
    plain = torch.optim.AdamW(masters)
    for seed, divisor in enumerate([3.0, -1, 1024.0]):
        for param, master, part in zip(params, masters, parts, strict=True):
            param.grad = flat(seed, torch.bfloat16, device)[part].clone()
            master.grad = param.grad.float().div_(abs(divisor))
        opt.step(div_scale=divisor)
        plain.step()
        assert opt.stats().bytes["nvme"] == 14 * ELEMENTS
    assert_identical(chunk, torch.cat(masters).bfloat16())


def test_the_divisor_reaches_a_parameter_without_a_master():
    param, expected = nn.Parameter(flat(0)), nn.Parameter(flat(0))
    param.grad, expected.grad = flat(1), flat(1) / 3
    AdaptiveOffload(torch.optim.SGD([param]), {"master_weights": True}).step(div_scale=3)
    torch.optim.SGD([expected]).step()
    assert_identical(param.grad, flat(1))
    assert_identical(param, expected)


def test_a_flat_master_is_cut_loaded_and_read_without_a_visit(device, monkeypatch):
    zero = Zero(ON_DISK, device, count=1)
    zero.step(0)
    master, expected = zero.masters[0].detach(), flat(7, torch.bfloat16, device)
    with monkeypatch.context() as patch:
        patch.setattr(type(managed_storage(master)), "allocate", lambda *_: pytest.fail("it was fetched"))
        master.copy_(expected)
        master.narrow(0, 1001, 300_000)[5:-5].copy_(expected[:299_990])
        expected[1006:300_996] = expected[:299_990].clone()
        assert_identical(
            torch.empty(9000, device=device).copy_(master[1000:10_000]), expected[1000:10_000].float()
        )
    assert_identical(master, expected.float())
    assert_identical(master[7::3], expected.float()[7::3])
