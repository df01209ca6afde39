"""With `update_on: cpu`, gradients go down during backward."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl.tensors.registry import managed_storage
from offloadctl.update.inventory import is_paged
from tests.training import assert_identical

WIDTH, LAYERS = 136, 4
POLICY = {"update_on": "cpu", "master_weights": True}


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)


def halve(model):
    for param in model.parameters():
        param.grad.div_(2)


class Run:
    def __init__(self, gpu, names_model, make=torch.optim.AdamW, policy=POLICY):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(gpu, torch.bfloat16)
        self.opt = AdaptiveOffload(make(self.model.parameters()), policy, self.model if names_model else None)
        self.gone = []
        """After each pass, how many gradients have left."""

    def backward(self):
        inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(len(self.gone)))
        self.model(inputs.to(self.model[0].weight)).float().square().mean().backward()
        self.gone.append(sum(is_paged(param.grad) for param in self.model.parameters()))

    def step(self, count=1, passes=1, before_step=clip):
        for _ in range(count):
            self.opt.zero_grad()
            for _ in range(passes):
                self.backward()
            self.opt.flush()  # As in a large model, where most have long arrived.
            before_step(self.model)
            self.opt.step()
        return self

    def result(self):
        params = list(self.model.parameters())
        return params, [param.grad for param in params], self.opt.state_dict()


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
def test_they_leave_in_the_last_pass_and_clipping_does_not_bring_them_back(gpu, make):
    run = Run(gpu, names_model=True, make=make).step(5, passes=2)
    assert run.gone[-2] == 0
    assert run.gone[-1] >= LAYERS - 1  # The last one may have no later hook to send it.
    assert not any(managed_storage(layer.weight.grad).has_our_memory for layer in run.model[1:])
    assert {type(param) for param in run.model.parameters()} == {nn.Parameter}
    assert_identical(run.result(), Run(gpu, names_model=False, make=make).step(5, passes=2).result())


def test_a_pass_or_a_plan_that_was_not_foreseen_changes_nothing(gpu):
    def train(run):
        run.step(3).step(passes=3).step(3)
        run.step(before_step=lambda _: run.opt._session.controller.invalidate())
        return run.step(before_step=lambda _: run.opt.set_policy(POLICY | {"offload": "optimizer"})).step()

    run = train(Run(gpu, names_model=True))
    assert run.gone[-3] > 0
    assert run.gone[-1] == 0
    assert_identical(run.result(), train(Run(gpu, names_model=False)).result())


def test_a_program_that_rewrites_them_keeps_them_on_the_gpu(gpu):
    run = Run(gpu, names_model=True).step(6, before_step=halve)
    assert run.gone[1] > 0
    assert run.gone[-2:] == [0, 0]
    assert_identical(run.result(), Run(gpu, names_model=False).step(6, before_step=halve).result())


def test_they_give_up_their_ram_before_state_goes_to_the_disk(gpu):
    run = Run(gpu, names_model=True).step(3)
    assert run.gone[-1] > 0
    run.opt._session.store.forecast.cap(torch.device("cpu"), 0)
    run.step()
    assert run.opt.stats().bytes["nvme"] > 0
    assert not any(is_paged(param.grad) for param in run.model.parameters())
    assert_identical(run.result(), Run(gpu, names_model=False).step(4).result())


def test_they_stay_if_ram_has_filled_since_the_plan(gpu, monkeypatch):
    run = Run(gpu, names_model=True).step()
    assert run.opt._session.controller.gradients.leave_early
    headroom = run.opt._session.store.headroom
    gauge = headroom._gauge
    monkeypatch.setattr(
        headroom, "_gauge", lambda d: gauge(d)._replace(spare_bytes=WIDTH) if d.type == "cpu" else gauge(d)
    )
    monkeypatch.setattr(run.opt._session.controller, "reserve", lambda _: False)
    run.opt.zero_grad()
    run.backward()
    assert run.gone == [0, 0]
