"""`master_weights` and `update_on: cpu`, against the same arithmetic written out by hand."""

import copy
from functools import partial

import pytest
import torch
from torch import optim

from offloadctl import AdaptiveOffload, OffloadError, PolicyError
from offloadctl.update import native_adam
from tests.exactness.outcomes import outcome_of
from tests.exactness.setups import Unknown
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK, Twins, assert_identical, mlp, mlp_loss

MASTERS = {"master_weights": True}
MAKERS = {
    "AdamW": optim.AdamW,
    "amsgrad": partial(optim.Adam, amsgrad=True, fused=True),
    "SGD": optim.SGD,
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "NAdam": optim.NAdam,
    "Adafactor": optim.Adafactor,
    "LBFGS": partial(optim.LBFGS, max_iter=3, lr=0.1),
}


def step_with_kernel(opt, closure):
    """On whole tensors. The kernel has tests of its own, against float64."""
    closure()
    for group in opt.param_groups:
        for param in group["params"]:
            names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
            if not (state := opt.state[param]):
                state |= {"step": torch.tensor(0.0)} | {name: torch.zeros_like(param) for name in names}
            moments = [*(state[name] for name in names), None][:3]
            step = state["step"].add_(1).item()
            native_adam.update(group, [native_adam.Slice(param.data, param.grad, None, *moments, step)])


class ByHand:
    def __init__(self, model, make, dtype=torch.float32, update_on="compute"):
        self.model = model
        self.copies = [
            p.detach().to("cpu" if update_on == "cpu" else p.device, dtype, copy=True).requires_grad_()
            for p in model.parameters()
        ]
        self.opt = make(self.copies)
        is_native = update_on == "cpu" and dtype == torch.float32 and isinstance(self.opt, optim.Adam)
        self._step = partial(step_with_kernel, self.opt) if is_native else self.opt.step

    @torch.no_grad()
    def write_weights(self):
        for param, values in zip(self.model.parameters(), self.copies, strict=True):
            param.copy_(values)

    def step(self, seed):
        def closure():
            self.write_weights()
            loss = backward(self.model, seed)
            for param, values in zip(self.model.parameters(), self.copies, strict=True):
                values.grad = param.grad.to(values)
            return loss

        self._step(closure)
        self.write_weights()


def backward(model, seed):
    model.zero_grad()
    loss = mlp_loss(model, seed)
    loss.backward()
    return loss


def train_both(model, opt, reference, policies, first_seed=0):
    for seed, policy in enumerate(policies, first_seed):
        opt.set_policy(policy)
        opt.step(partial(backward, model, seed))
        reference.step(seed)
    assert_identical(list(model.parameters()), list(reference.model.parameters()))
    assert not torch.equal(model[0].weight, mlp(model[0].weight.device, model[0].weight.dtype)[0].weight)


@pytest.mark.parametrize("first", [ADAPTIVE, ON_DISK], ids=["fits", "disk"])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_masters_equal_mixed_precision_by_hand(make, first, device):
    model, reference = mlp(device, torch.bfloat16), ByHand(mlp(device, torch.bfloat16), make)
    opt = AdaptiveOffload(make(model.parameters()), MASTERS | first)
    train_both(model, opt, reference, [first, HALF_ON_DISK, ADAPTIVE, ON_DISK])
    assert opt.stats().offload_fraction == 1
    assert_identical([opt.state[p]["master_weight"] for p in model.parameters()], reference.copies)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_update_on_cpu_equals_a_cpu_optimizer_by_hand(make, masters, dtype, device):
    model, reference = (
        mlp(device, dtype),
        ByHand(mlp(device, dtype), make, torch.float32 if masters else dtype, "cpu"),
    )
    opt = AdaptiveOffload(make(model.parameters()), {"update_on": "cpu", "master_weights": masters})
    train_both(model, opt, reference, [ADAPTIVE, HALF_ON_DISK, ON_DISK, ADAPTIVE])
    # Where it steps the parameters themselves, torch's loader casts NAdam's fp32 scalar as it does unwrapped.
    for each in [opt, *[reference.opt] * (device.type == "cpu" and not masters)]:
        each.load_state_dict(copy.deepcopy(each.state_dict()))
    train_both(model, opt, reference, [ADAPTIVE], first_seed=9)
    assert opt.stats().bytes["gpu"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
def test_the_kernel_gives_the_same_bits_once_steps_have_settled(dtype):
    model, reference = mlp(dtype=dtype), ByHand(mlp(dtype=dtype), optim.AdamW, update_on="cpu")
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), MASTERS | {"update_on": "cpu"})
    for seed in range(5):
        model[2].weight.data[seed] = reference.copies[2].data[seed] = 0.25
        backward(model, seed)
        for param in model.parameters():
            param.grad.mul_(4)
        opt.step(div_scale=4)
        reference.step(seed)
    assert_identical(list(model.parameters()), list(reference.model.parameters()))
    assert opt.state[model[0].weight]["step"] == 5
    assert len(opt._session.stepper._cached().native_ids) == len(opt.state)


@pytest.mark.parametrize("make", [optim.AdamW, optim.Adafactor])
@pytest.mark.parametrize("policy", [ADAPTIVE, ON_DISK])
def test_an_edited_weight_refreshes_its_master(make, policy, device):
    model, reference = mlp(device, torch.bfloat16), ByHand(mlp(device, torch.bfloat16), make)
    opt = AdaptiveOffload(make(model.parameters()), MASTERS)
    train_both(model, opt, reference, [policy] * 2)
    model[2].weight.data[100:200] = reference.copies[2].data[100:200] = 0.25
    train_both(model, opt, reference, [policy] * 2)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_resume_keeps_fp32(make, tmp_path):
    model, reference = mlp(dtype=torch.float16), ByHand(mlp(dtype=torch.float16), make)
    opt = AdaptiveOffload(make(model.parameters()), MASTERS)
    train_both(model, opt, reference, [ON_DISK] * 2)
    torch.save(opt.state_dict(), tmp_path / "state.pt")
    opt = AdaptiveOffload(make(model.parameters()), MASTERS | HALF_ON_DISK)
    opt.load_state_dict(torch.load(tmp_path / "state.pt"))
    train_both(model, opt, reference, [HALF_ON_DISK] * 2)


def test_existing_16_bit_state_is_widened():
    model = mlp(dtype=torch.bfloat16)
    inner = optim.AdamW(model.parameters())
    inner.step(partial(backward, model, 0))
    reference = ByHand(copy.deepcopy(model), optim.AdamW)
    reference.opt.load_state_dict(copy.deepcopy(inner.state_dict()))
    train_both(model, AdaptiveOffload(inner, MASTERS | ON_DISK), reference, [ON_DISK] * 2)


def test_fp32_parameters_get_no_master():
    model = mlp()
    opt = AdaptiveOffload(optim.SGD(model.parameters()), MASTERS)
    opt.step(partial(backward, model, 0))
    assert not opt.state


def test_the_arithmetic_cannot_change_or_be_bypassed_midway():
    model = mlp(dtype=torch.bfloat16)
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), MASTERS)
    opt.step(partial(backward, model, 0))
    with pytest.raises(PolicyError, match="cannot change once"):
        opt.set_policy({"master_weights": False})
    with pytest.raises(OffloadError, match="step the wrapper"):
        opt.optimizer.step()


@pytest.mark.parametrize("has_gradients", [True, False])
@pytest.mark.parametrize("make", [Unknown, optim.Adafactor, partial(optim.SGD, momentum=0.9, fused=True)])
def test_a_step_makes_the_same_graphs_stale_as_in_torch(make, has_gradients):
    twins, outcomes = Twins(make, ON_DISK | MASTERS, mlp(dtype=torch.bfloat16)).step(), []
    for model, opt in twins.runs:
        for param in model.parameters():
            opt.state[param]["old"] = param.data  # Which rules out slices.
        loss = mlp_loss(model, 0)
        if not has_gradients:
            opt.zero_grad()
        opt.step()
        outcomes.append(outcome_of(loss.backward))
    assert outcomes[0] == outcomes[1]
