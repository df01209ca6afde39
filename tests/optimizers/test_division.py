"""The parts of a step do what one call would, or the optimizer is refused before anything has changed."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, OffloadError, register_optimizer
from offloadctl.update.inventory import is_paged
from tests.training import ON_DISK, Twins, assert_identical, mlp


class Momentum(torch.optim.Optimizer):
    """Counts steps in a tensor of its group."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        self.begin()
        for group in self.param_groups:
            count = group.setdefault("count", torch.tensor(0)).add_(1)
            for param in [param for param in group["params"] if param.grad is not None]:
                state = self.state[param]
                state["moment"] = state.get("moment", 0) * 0.5 + self.direction(param)
                param.sub_(state["moment"], alpha=group["lr"] / int(count))
        return loss

    def begin(self):
        pass

    def direction(self, param):
        return param.grad

    def stepping(self):
        return [param for group in self.param_groups for param in group["params"] if param.grad is not None]


class GlobalNorm(Momentum):
    def direction(self, param):
        return param.grad / max(sum(each.grad.norm() for each in self.stepping()), 1)


class ByPosition(Momentum):
    def direction(self, param):
        return param.grad / (1 + list(map(id, self.stepping())).index(id(param)))


class RarelyCounting(Momentum):
    calls = 0

    def begin(self):
        self.calls += 1

    def direction(self, param):
        return param.grad * (2 if self.calls % 100 == 0 else 1)


class OneDrawAStep(Momentum):
    def begin(self):
        self.noise = torch.rand(())

    def direction(self, param):
        return param.grad * self.noise


class Noisy(Momentum):
    def direction(self, param):
        return param.grad + torch.randn_like(param)


def declared(cls, unit="parameter"):
    register_optimizer(cls := type(cls.__name__, (cls,), {}), unit)
    return cls


@pytest.mark.parametrize(
    ("cls", "unit", "advice"),
    [
        *((cls, "parameter", "everything") for cls in (GlobalNorm, ByPosition, RarelyCounting, OneDrawAStep)),
        (GlobalNorm, "slice", "everything"),
        (Noisy, "slice", "parameter"),
    ],
)
def test_a_false_declaration_is_refused_at_wrapping(cls, unit, advice):
    model = mlp()
    inner, random_state = declared(cls, unit)(model.parameters()), torch.get_rng_state()
    attributes = set(vars(inner))
    with pytest.raises(OffloadError, match=f'unit="{advice}"'):
        AdaptiveOffload(inner, ON_DISK)
    assert_identical(torch.get_rng_state(), random_state)
    assert (set(vars(inner)), inner.state) == (attributes, {})


@pytest.mark.parametrize("unit", ["slice", "parameter"])
def test_a_count_in_a_tensor_advances_once_in_every_group(unit):
    cls = declared(Momentum, unit)
    twins = Twins(lambda params: cls([{"params": list(params)}, {"params": [nn.Parameter(torch.ones(2))]}]))
    twins.step(3).assert_identical()
    assert [int(group["count"]) for group in twins.opt.param_groups] == [3, 3]


def test_random_numbers_are_drawn_in_order_around_parameters_that_share_memory():
    results = []
    for is_wrapped in (False, True):
        torch.manual_seed(0)
        shared = torch.zeros(300, 300)
        params = [nn.Parameter(values) for values in (shared, torch.zeros(300, 300), shared[:100])]
        opt = declared(Noisy)(params)
        opt = AdaptiveOffload(opt, ON_DISK) if is_wrapped else opt
        for _ in range(3):
            for param in params:
                param.grad = torch.ones_like(param)
            opt.step()
        results.append(params)
    assert_identical(*results)


class Watching(Momentum):
    """Notes how many parameters' state is resident. It shares a table, and takes addresses as kernels do."""

    def __init__(self, params):
        super().__init__(params)
        self.table, self.all_states, self.seen = torch.ones(4), self.state, []

    def direction(self, param):
        state = self.state[param]
        state["table"] = self.table
        # No tiny parameter shows how large this is.
        state.setdefault("blocks", torch.zeros(param.numel() // 2 + 1))
        for tensor in (param, param.grad, *state.values()):
            tensor.data_ptr()
        resident = sum(not is_paged(each["blocks"]) for each in self.all_states.values() if "blocks" in each)
        self.seen.append(resident)
        return param.grad


def test_neither_a_shared_table_nor_addresses_nor_unforeseen_sizes_keep_state_resident():
    model = nn.Sequential(*(nn.Linear(301, 301, bias=False) for _ in range(12)))
    twins = Twins(declared(Watching), ON_DISK, model, lambda model, _: model(torch.ones(301)).sum(), True)
    for _ in range(2):
        stats = twins.step().opt.stats()
        assert (stats.offload_fraction, stats.held_in_place_bytes) == (1, 0)
    assert max(twins.inner.seen) <= 3 < max(twins.plain.seen)
    twins.assert_identical()


def test_a_view_that_a_step_keeps_of_a_paged_weight_stays_right():
    class Keeping(Momentum):
        def direction(self, param):
            return param.grad + self.kept.setdefault(id(param), param.detach().view(-1)).view_as(param)

    def make(params):
        opt = declared(Keeping)(params)
        opt.kept = {}
        return opt

    Twins(make, pages=True).step(3).assert_identical()
