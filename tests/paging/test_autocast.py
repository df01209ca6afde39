"""Autocast's copies keep the values that they were cast from, whatever becomes of their weights."""

import copy

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, offloaded_init
from tests.children import MiB, run_child, status_bytes
from tests.training import ADAPTIVE, ON_DISK, Twins, assert_identical, mlp, mlp_loss


def load(model, opt, folder):
    if isinstance(opt, AdaptiveOffload):
        opt.load(folder)
    else:
        model.load_state_dict(opt.saved[0])
        opt.load_state_dict(opt.saved[1])


def come_home_and_step(model, opt, _folder):
    if isinstance(opt, AdaptiveOffload):
        opt.set_policy(ADAPTIVE)
    opt.step()


WRITES = {
    "step": lambda model, opt, _: opt.step(),
    "load": load,
    "load_state_dict": lambda model, opt, _: model.load_state_dict(opt.saved[0]),
    "foreach": lambda model, *_: torch._foreach_mul_([param.data for param in model.parameters()], 0.5),
    "come home": come_home_and_step,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("stays_in_the_block", [False, True], ids=["held by a graph", "and by the cache"])
def test_a_write_while_they_are_alive(write, stays_in_the_block, device, tmp_path):
    twins, results = Twins(model=mlp(device), pages=True).step(), []
    twins.opt.save(tmp_path)
    twins.plain.saved = twins.opt.saved = copy.deepcopy(
        (twins.plain_model.state_dict(), twins.plain.state_dict())
    )
    for model, opt in twins.step().runs:
        with torch.autocast(device.type, torch.bfloat16):
            held = mlp_loss(model, 0)
            if stays_in_the_block:
                write(model, opt, tmp_path)
            again = mlp_loss(model, 1)
        if not stays_in_the_block:
            write(model, opt, tmp_path)
        results.append((again, torch.autograd.grad(held, model[0].weight)))
    assert_identical(*results)
    twins.step().assert_identical()


def steps_in_the_block(is_wrapped):
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    limit_bytes = status_bytes("VmRSS") + 170 * MiB
    torch.manual_seed(0)
    with offloaded_init(ON_DISK if is_wrapped else None, parameter_bytes=320 * MiB):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(80)))
    opt = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
    opt = AdaptiveOffload(opt, {"cpu": {"limit": limit_bytes}}, model) if is_wrapped else opt
    for _ in range(2):
        with torch.autocast("cpu"):
            model(torch.ones(2, 1024)).float().square().mean().backward()
            opt.step()
            opt.zero_grad()
            loss = model(torch.ones(2, 1024)).float().sum().item()
    return {"loss": loss, "sum": model[40].weight.sum().item()}, status_bytes("VmHWM") / limit_bytes


def test_they_stay_within_the_limit():
    (expected, plain_peak), (actual, peak) = (
        run_child(steps_in_the_block, is_wrapped=w) for w in (False, True)
    )
    assert actual == expected
    assert peak <= 1 < plain_peak
