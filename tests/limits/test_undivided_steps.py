"""No plan knows what an undivided step allocates, so near the limit its operators are checked."""

from pathlib import Path

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, IncompleteStepError
from offloadctl.tensors import operator_hook
from offloadctl.units import GiB
from tests.children import MiB, status_bytes
from tests.limits.processes import limit_above_warm, peak_bytes


class Unknown(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        self.is_watched = bool(operator_hook._listeners)
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            if not (state := self.state[param]):
                state.update(mean=torch.zeros_like(param), scale=torch.zeros(param.shape))
            state["mean"].lerp_(param.grad, 0.1)
            param.sub_(state["mean"].sign() / (state["scale"].sqrt() + 1000))


def lbfgs(params, **options):
    return torch.optim.LBFGS(params, max_iter=3, tolerance_grad=0, tolerance_change=0, **options)


OPTIMIZERS = {
    "unknown": Unknown,
    "LBFGS": lbfgs,
    "line search": lambda params: lbfgs(params, line_search_fn="strong_wolfe"),
}


def stepper(opt, model):
    inputs, targets = torch.randn(2, 16, model[0].in_features)

    def closure():
        opt.zero_grad()
        (loss := (model(inputs) - targets).square().mean()).backward()
        return loss

    return lambda: opt.step(closure)


def train(name, layers, width, room_bytes):
    limit = limit_above_warm(room_bytes)
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))
    opt = AdaptiveOffload(OPTIMIZERS[name](model.parameters()), {"cpu": {"limit": limit}}, model=model)
    step = stepper(opt, model)
    try:
        step()
        step()
    except (CapacityError, IncompleteStepError) as error:
        return str(error), limit - peak_bytes()
    return None, limit - peak_bytes()


@pytest.mark.parametrize(
    ("name", "layers", "width", "room_mib", "fits"),
    [
        ("LBFGS", 3, 1024, 160, False),
        ("LBFGS", 3, 1024, 300, True),
        ("line search", 3, 1024, 130, False),
        ("unknown", 8, 1024, 120, False),
        ("unknown", 8, 1024, 210, True),
        ("unknown", 1, 3000, 140, False),
    ],
)
def test_the_step_fits_or_is_refused_first(run_forked, name, layers, width, room_mib, fits):
    refusal, spare_bytes = run_forked(train, name=name, layers=layers, width=width, room_bytes=room_mib * MiB)
    assert spare_bytes > 0
    assert refusal is None if fits else "a step that cannot be divided" in refusal


def is_a_later_step_watched():
    model = nn.Sequential(nn.Linear(8, 8))
    inner = Unknown(model.parameters())
    step = stepper(AdaptiveOffload(inner, {"cpu": {"limit": limit_above_warm(GiB)}}, model=model), model)
    step()
    step()
    return inner.is_watched


def test_a_step_with_room_to_spare_is_not_checked(run_forked):
    assert not run_forked(is_a_later_step_watched)


def fetch_beside_frozen_weights():
    limit_above_warm(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    model[8:].requires_grad_(False)
    policy = {"placement": {"nvme": "100%"}, "offload": ["optimizer"]}
    opt = AdaptiveOffload(Unknown(model[:8].parameters()), policy, model=model)
    stepper(opt, model)()
    limit = status_bytes("VmRSS") + 32 * MiB
    opt.set_policy({"cpu": {"limit": limit}})
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    with pytest.raises(CapacityError, match="all of its state resident"):
        stepper(opt, model)()
    return limit - peak_bytes()


def test_frozen_weights_are_not_taken_for_room_for_the_state(run_forked):
    assert run_forked(fetch_beside_frozen_weights) > 0
