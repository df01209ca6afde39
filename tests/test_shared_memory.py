"""Parameters and state whose memory is not theirs alone, or not laid out as usual."""

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, assert_identical

ON_CPU = {"update_on": "cpu", "master_weights": True}


def train(params, policy, change=lambda opt: None, **step_arguments):
    torch.manual_seed(0)
    opt = optim.AdamW(params, lr=0.1, amsgrad=True)
    opt = AdaptiveOffload(opt, policy) if policy else opt
    for step in range(5):
        for param in params:
            param.grad = torch.empty_like(param).copy_(torch.randn(param.shape))
        opt.step(**step_arguments)
        if step == 1:
            change(opt)
    if policy:
        assert (opt.stats().bytes["nvme"] > 0) == (policy["placement"] != "adaptive")
    return params, [dict(opt.state[param]) for param in params]


def tied_through_data():
    weight = torch.ones(300, 301)
    return [nn.Parameter(view) for view in (weight[:9], weight.t(), weight[100:], weight)]


def test_parameters_on_the_same_memory_are_stepped_in_their_order():
    assert_identical(train(tied_through_data(), HALF_ON_DISK), train(tied_through_data(), None))
    assert_identical(*(train(tied_through_data(), ON_CPU | where) for where in (HALF_ON_DISK, ADAPTIVE)))


def cut_from_one_buffer(opt):
    for state in opt.state.values():
        state["exp_avg"], state["exp_avg_sq"] = torch.stack([state["exp_avg"], state["exp_avg_sq"]])


def lay_out_by_columns(opt):
    for state in opt.state.values():
        state["exp_avg"] = state["exp_avg"].t().contiguous().t()


@pytest.mark.parametrize("change", [cut_from_one_buffer, lay_out_by_columns])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_kernel_steps_state_however_it_was_loaded(dtype, change):
    def run(where, *change):
        params = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in [(300, 301), (), (0,), (7,)]]
        return train(params, ON_CPU | where, *change, div_scale=3)

    expected = run(ADAPTIVE)
    assert not expected[0][0].eq(1).all()
    for where in (ADAPTIVE, ON_DISK):
        assert_identical(run(where, change), expected)
