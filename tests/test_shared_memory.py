"""Parameters and state whose memory is not theirs alone, or not laid out as usual."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, PolicyError
from tests.exactness.setups import Unknown
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp_loss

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


def square_layers(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(33, 300), *(nn.Linear(300, 300) for _ in range(3))).to(device)


def weight_is_its_state(model, opt):
    for param in model.parameters():
        param.data = opt.state[param]["old"] = param.data.clone()


def weight_is_former_state(model, opt):
    state = opt.state[model[3].weight]
    model[1].weight.data = state["exp_avg"].to(model[1].weight.dtype)
    state["exp_avg"] = torch.zeros_like(state["exp_avg"])


def sharing(key):
    def share(model, opt):
        opt.state[model[3].weight][key] = opt.state[model[1].weight][key]

    return share


def overlapping_moments(model, opt):
    flat = torch.zeros(120_000, device=model[1].weight.device)
    for layer, window in ((1, flat[:90_000]), (3, flat[30_000:])):
        opt.state[model[layer].weight]["exp_avg"] = window.view(300, 300)


TIES = {
    "weight is its state": weight_is_its_state,
    "weight is former state": weight_is_former_state,
    "one moment": sharing("exp_avg"),
    "one counter": sharing("step"),
    "overlapping moments": overlapping_moments,
    "two weights": lambda model, _: setattr(model[3].weight, "data", model[1].weight.data),
}


@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
@pytest.mark.parametrize("foreach", [False, True], ids=["for loop", "foreach"])
@pytest.mark.parametrize("pages", [False, True], ids=["state", "model"])
def test_memory_that_is_tied_between_steps(tie, foreach, pages, device):
    if foreach and device.type == "cuda":
        pytest.skip("CUDA's multi-tensor kernels race on shared bytes")
    twins = Twins(
        partial(optim.AdamW, foreach=foreach), HALF_ON_DISK, square_layers(device), pages=pages
    ).step(3)
    for model, opt in twins.runs:
        tie(model, opt)
    assert twins.step(3).opt.stats().bytes["nvme"] > 0
    twins.assert_identical()


@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_kernel_steps_ties_alike_wherever_they_are(tie, dtype):
    def run(where):
        twins = Twins(policy=ON_CPU | where, model=square_layers("cpu").to(dtype)).step(3)
        tie(twins.model, twins.opt)
        return list(twins.step(3).model.parameters())

    assert_identical(run(ADAPTIVE), run(ON_DISK))


@pytest.mark.parametrize("pages", [False, True], ids=["state", "model"])
@pytest.mark.parametrize("where", [ADAPTIVE, ON_DISK], ids=["adaptive", "disk"])
def test_state_on_a_weights_memory_follows_it_when_the_cpu_updates(where, pages, gpu):
    twins = Twins(policy=ON_CPU | where, model=square_layers(gpu), pages=pages).step(2)
    weight_is_its_state(twins.model, twins.opt)
    twins.step().opt.load_state_dict(twins.opt.state_dict())
    for param in twins.step(2).model.parameters():
        assert_identical(twins.opt.state[param]["old"], param.detach())
        assert twins.opt.state[param]["exp_avg"].is_cpu


def test_state_on_a_weights_memory_follows_it_once_it_has_a_master():
    model = square_layers("cpu").bfloat16()
    inner = optim.AdamW(model.parameters())
    mlp_loss(model, 0).backward()
    inner.step()
    weight_is_its_state(model, inner)
    opt = AdaptiveOffload(inner, ON_DISK | {"master_weights": True})
    opt.step()
    for param in model.parameters():
        assert_identical(opt.state[param]["old"], param.detach())


def test_copies_of_tied_weights_are_not_stepped_at_once():
    twins = Twins(Unknown, {"master_weights": True}, square_layers("cpu").bfloat16()).step(2)
    model, before = twins.model, twins.model[1].weight.detach().clone()
    model[3].weight.data = model[1].weight.data
    with pytest.raises(PolicyError, match="some parameters share memory"):
        twins.step()
    assert torch.equal(model[1].weight, before)
    model[3].weight.data = before.clone()
    assert not torch.equal(twins.step().model[1].weight, before)


def test_a_step_that_writes_its_gradients(device):
    make = partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True)
    twins = Twins(make, model=square_layers(device), pages=True).step(3)
    assert_identical(*([param.grad for param in model.parameters()] for model, _ in twins.runs))


@pytest.mark.parametrize("borrow", [torch.from_numpy, torch.from_dlpack])
def test_a_weight_goes_on_sharing_its_array(borrow):
    twins = Twins(pages=True)
    arrays = [model[2].weight.detach().clone().numpy() for model, _ in twins.runs]
    for array, (model, _) in zip(arrays, twins.runs, strict=True):
        model[2].weight.data = borrow(array)
    twins.step(2)
    for array in arrays:
        array[7] = 0.5
    assert twins.step(2).opt.stats().held_in_place_bytes == arrays[0].nbytes
    assert_identical(*map(torch.from_numpy, arrays))
    twins.assert_identical()
