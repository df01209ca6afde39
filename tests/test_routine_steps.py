"""Steps that rely on what an earlier one found out."""

import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, register_optimizer
from offloadctl.tiers.tiers import HOST
from offloadctl.update.calls import Calls
from offloadctl.update.inventory import Inventory, is_paged
from offloadctl.update.slices import SlicedParam
from tests.faults.simulated_sensors import Machine
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp, mlp_loss

NATIVE = {"update_on": "cpu"}


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum("/offloadctl/" in name for name in calls)


def calls_in_a_step(small_tensors, policy):
    params = [nn.Parameter(torch.ones(size)) for size in [1 << 18] + [4] * small_tensors]
    opt = AdaptiveOffload(optim.AdamW(params, fused=True), policy)
    for param in params:
        param.grad = torch.ones_like(param)
    return min(python_calls(opt.step) for _ in range(5))


@pytest.mark.parametrize(
    ("policy", "most_calls"), [(ADAPTIVE, 0.1), (HALF_ON_DISK, 30), (HALF_ON_DISK | NATIVE, 50)]
)
def test_a_small_resident_tensor_costs_next_to_no_python(policy, most_calls):
    assert calls_in_a_step(401, policy) - calls_in_a_step(1, policy) <= 400 * most_calls


@pytest.mark.parametrize("update_on", ["compute", "cpu"])
def test_tensors_of_one_shape_are_each_stepped_as_their_own_layout_needs(update_on):
    def train(policy):
        torch.manual_seed(0)
        shared = torch.randn(2, 200, 200)
        weights = [torch.randn(200, 200) for _ in range(4)] + [torch.randn(200, 200).t(), *shared]
        weights += [torch.randn(200, 400)[:, ::2], torch.randn(200, 200).double()]
        params = list(map(nn.Parameter, weights))
        opt = AdaptiveOffload(optim.AdamW(params), policy | {"update_on": update_on})
        for step in range(4):
            for param in params:
                param.grad = torch.randn_like(param)
            params[1].grad = params[1].grad.t()
            if step == 2:
                opt.state[params[2]]["exp_avg"] = opt.state[params[2]]["exp_avg"].t().contiguous().t()
                opt.state[params[3]]["exp_avg"] = torch.stack([opt.state[params[3]]["exp_avg"]] * 2)[1]
            opt.step()
        return params

    assert_identical(train(ON_DISK), train(ADAPTIVE))


def native_run(policy, edit=lambda state: None, dtype=torch.float32):
    model = mlp(dtype=dtype)
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), policy | NATIVE | {"master_weights": True})
    for step in range(6):
        opt.zero_grad()
        mlp_loss(model, step).backward()
        opt.step()
        if step == 2:
            for state in opt.state.values():
                edit(state)
    return model, opt


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "edit",
    [
        lambda state: None,
        lambda state: state.update(mask=state["exp_avg"] > 0),
        lambda state: state.update(exp_avg=torch.stack([state["exp_avg"]] * 2, -1)[..., 0]),
        lambda state: state["exp_avg"].numel() == 5 and state.clear(),
    ],
    ids=["untouched", "with a mask", "with gaps", "one reset"],
)
def test_the_native_kernel_gives_the_same_wherever_the_state_is(edit, dtype):
    runs = [native_run(policy, edit, dtype) for policy in (ADAPTIVE, HALF_ON_DISK, ON_DISK)]
    expected, *others = ([(p, opt.state[p]) for p in model.parameters()] for model, opt in runs)
    for actual in others:
        assert_identical(actual, expected)


@pytest.mark.parametrize("policy", [ADAPTIVE, HALF_ON_DISK, ON_DISK], ids=["in RAM", "half", "on disk"])
@pytest.mark.parametrize(
    ("key", "dtype", "message"),
    [
        ("exp_avg", torch.bfloat16, "exp_avg must be a float32"),
        ("exp_avg", torch.float64, "exp_avg must be a float32"),
        ("max_exp_avg_sq", torch.float32, "amsgrad"),
    ],
)
def test_state_that_the_native_kernel_cannot_take_is_refused_before_any_change(key, dtype, message, policy):
    model, opt = native_run(policy)
    state, before = opt.state[model[4].bias], copy.deepcopy(model.state_dict())
    sound = dict(state)
    state[key] = torch.zeros_like(model[4].bias, dtype=dtype)
    with pytest.raises(ValueError, match=message):
        opt.step()
    assert_identical(model.state_dict(), before)
    state.clear()
    state.update(sound)
    opt.step()
    assert state["step"] == 7


@pytest.mark.parametrize("make", [optim.AdamW, optim.NAdam, optim.SGD])
def test_many_steps_with_nothing_moving_are_identical(make, device):
    Twins(make, HALF_ON_DISK, mlp(device)).step(12).assert_identical()


@pytest.mark.parametrize("layer", [2, 4], ids=["large", "small"])
@pytest.mark.parametrize("keeps_the_old", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["sliced", "whole"])
def test_state_that_the_user_replaces_or_resets_is_stepped_and_placed_again(layer, keeps_the_old, dtype):
    twins = Twins(policy=ON_DISK if layer == 2 else HALF_ON_DISK, model=mlp(dtype=dtype)).step(3)
    placed = twins.opt.stats().bytes
    old = []
    for model, opt in twins.runs:
        old += [*opt.state[model[layer].weight].values()] * keeps_the_old
        opt.state[model[layer].weight]["exp_avg"] = torch.ones_like(model[layer].weight)
    assert twins.step(8 if keeps_the_old else 1).opt.stats().bytes == placed
    twins.step(2)
    for model, opt in twins.runs:
        old += [*opt.state[model[layer].weight].values()] * keeps_the_old
        opt.state[model[layer].weight].clear()
    assert twins.step(8 if keeps_the_old else 1).opt.stats().bytes == placed
    twins.assert_identical()


def test_groups_may_be_merged_between_steps():
    twins = Twins(lambda params: optim.AdamW([{"params": [param]} for param in params]), HALF_ON_DISK).step(3)
    for model, opt in twins.runs:
        opt.param_groups[:] = [opt.param_groups[0] | {"params": list(model.parameters())}]
    twins.step(2).assert_identical()


def test_a_model_that_becomes_16_bit_gets_its_masters():
    twins = Twins(optim.SGD, {"master_weights": True}).step(3)
    twins.model.bfloat16()
    twins.step()
    assert all("master_weight" in twins.opt.state[param] for param in twins.model.parameters())


def test_gradients_that_were_placed_away_come_back():
    with Machine() as machine:
        model = nn.Sequential(nn.Linear(33, 400), *(nn.Linear(400, 400) for _ in range(5)))
        twins = Twins(optim.SGD, {"offload": "gradients"}, model, pages=True)
        machine.fit(twins.opt, twins.model)
        twins.step(3)
        machine.leave_room(HOST, 2_700_000)
        twins.step().opt.flush()
        machine.relax()
        assert twins.opt.stats().bytes["nvme"] > 0
        assert twins.step(12).opt.stats().bytes["nvme"] == 0
        twins.assert_identical()


def test_plans_do_not_pile_up_when_every_step_has_other_gradients():
    params = [nn.Parameter(torch.ones(9)) for _ in range(30)]
    opt = AdaptiveOffload(optim.AdamW(params), ON_DISK)
    for skipped in [None, *params]:
        for param in params:
            param.grad = None if param is skipped else torch.ones(9)
        opt.step()
    assert 0 < sum(map(len, opt._session.stepper._caches)) <= 5


def test_a_step_on_replaced_parameters_counts_as_one():
    opt = AdaptiveOffload(optim.SGD([torch.ones(9)]))
    for _ in range(3):
        opt.param_groups[0]["params"] = [torch.ones(9)]
        opt.step()
    assert opt.stats().steps == 3


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.ASGD, torch.optim.Rprop])
def test_experts_that_take_turns_are_stepped_in_packs_under_one_plan(make, device, monkeypatch):
    torch.manual_seed(0)
    experts = nn.ModuleList(nn.Conv2d(4, 6, 3) for _ in range(24)).to(
        device, memory_format=torch.channels_last
    )

    def routed(model, step):
        chosen = [expert for index, expert in enumerate(model) if step == 1 or (index + step) % 7]
        return sum(parameter.sin().sum() for expert in chosen for parameter in expert.parameters())

    twins = Twins(make, ON_DISK, experts, routed).step(2)
    inventory, calls = twins.opt._session.inventory, []
    monkeypatch.setattr(inventory, "survey", lambda *_, **__: pytest.fail("It planned again"))
    monkeypatch.setattr(SlicedParam, "__init__", lambda *_: pytest.fail("It cut a small tensor into slices"))
    monkeypatch.setattr(Calls, "step", lambda *args, step=Calls.step: calls.append(1) or step(*args))
    twins.step(6)
    assert len(calls) <= 2 * 6
    monkeypatch.undo()
    twins.assert_identical()


class Noisy(optim.Optimizer):
    """It draws random numbers, so its parameters' order shows. From `average_from` on it has more state."""

    def __init__(self, params, average_from=None):
        super().__init__(params, {"average_from": average_from})

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                noise = torch.rand(param.shape).to(param.device)
                param.sub_(state.setdefault("sum", torch.zeros_like(param)).add_(param.grad * noise))
                if state["step"] == group["average_from"]:
                    state["average"] = param.clone()


register_optimizer(Noisy, "parameter")


def seeded_loss(model, step):
    torch.manual_seed(step)
    return mlp_loss(model, step)


@pytest.fixture
def surveys(monkeypatch):
    calls, survey = [], Inventory.survey
    monkeypatch.setattr(
        Inventory, "survey", lambda *args, **kwargs: calls.append(1) or survey(*args, **kwargs)
    )
    return calls


@pytest.mark.parametrize("policy", [ON_DISK, HALF_ON_DISK], ids=["on disk", "half"])
@pytest.mark.parametrize(
    ("make", "dtype"),
    [(optim.AdamW, torch.bfloat16), (optim.Adafactor, torch.float32), (Noisy, torch.float32)],
)
def test_whole_parameters_are_stepped_under_one_plan(make, dtype, policy, device, surveys):
    twins = Twins(make, policy, mlp(device, dtype), seeded_loss).step(2)
    placed = twins.opt.stats().bytes
    surveys.clear()
    twins.step(5)
    assert not surveys
    assert twins.opt.stats().bytes == placed
    twins.assert_identical()


@pytest.mark.parametrize("policy", [ON_DISK, HALF_ON_DISK], ids=["on disk", "half"])
def test_a_paged_model_is_stepped_under_one_plan_until_its_gradients_change(policy, device, surveys):
    twins = Twins(policy=policy, model=mlp(device), pages=True).step(3)
    for is_trained in (True, False, True):
        for model, _ in twins.runs:
            model[0].requires_grad_(is_trained)
        twins.step(2)
        surveys.clear()
        twins.step(3)
        assert not surveys
        gradients = [param.grad for param in twins.model.parameters() if param.grad is not None]
        assert len(gradients) == (6 if is_trained else 4)
        assert policy != ON_DISK or all(map(is_paged, gradients))
    twins.assert_identical()


@pytest.mark.parametrize("is_managed", [False, True], ids=["trained model", "managed model"])
def test_a_frozen_weight_that_joins_a_paged_model_is_placed_by_the_next_step(is_managed, device, surveys):
    twins, other = Twins(model=mlp(device), pages=True), mlp(device)
    twins.opt.manage(other)
    twins.step(4)
    model = other if is_managed else twins.model
    model.late = nn.Parameter(torch.ones(300, device=device), requires_grad=False)
    twins.opt.step()
    assert is_paged(model.late)
    twins.opt.step()
    surveys.clear()
    twins.opt.step()
    assert not surveys


def test_a_gradient_that_replaces_a_paged_one_is_placed_by_the_next_step(device):
    twins = Twins(model=mlp(device), pages=True).step(4)
    for model, opt in twins.runs:
        model[2].weight.grad = torch.ones_like(model[2].weight)
        opt.step()
    assert is_paged(twins.model[2].weight.grad)
    twins.assert_identical()


def test_state_that_an_optimizer_adds_after_many_steps_is_placed_at_once():
    twins = Twins(partial(Noisy, average_from=6), ON_DISK, loss=seeded_loss).step(5)
    before = twins.opt.stats().bytes
    assert twins.step().opt.stats().bytes == before | {"nvme": 2 * before["nvme"]}
    twins.step(2).assert_identical()


def test_room_is_planned_for_a_whole_parameter_that_was_idle(surveys):
    def loss(model, step):
        torch.manual_seed(step)
        return sum(param.sin().sum() for param in (model if step in (1, 5) else model[:1]))

    weights = nn.ParameterList([torch.randn(9), torch.randn(600, 600)])
    twins = Twins(Noisy, ON_DISK, weights, loss).step(3)
    surveys.clear()
    twins.step()
    assert not surveys
    twins.step()
    assert surveys
    twins.assert_identical()
