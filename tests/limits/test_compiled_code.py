"""Inductor's code calls no module and no operator, and has to keep to `cpu.limit` all the same."""

from pathlib import Path

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError
from offloadctl.tensors import compiled_buffers
from tests.children import MiB
from tests.limits.processes import limit_above_warm, peak_bytes
from tests.long import long

WIDTH = 1024
ROW_BYTES = 4 * WIDTH
SHORT_BYTES = 17 * MiB
"""Inductor would compile apart for 4,096 rows or fewer."""


class Model(nn.Module):
    """Its loss needs three buffers as wide as its head, and its spare weight only has state."""

    def __init__(self, spare_bytes):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(8, WIDTH)
        self.spares = nn.ParameterList(torch.ones(MiB // 4) for _ in range(spare_bytes // MiB))

    def loss(self, outputs):
        return (outputs.tanh() @ outputs[:WIDTH].T.detach()).square().mean(-1)

    def forward(self, inputs):
        return self.loss(self.head(inputs))


def start(part, room_bytes, spare_bytes=0):
    """The compiler's own memory is taken before the limit is set."""
    model = Model(spare_bytes)
    if part == "loss":
        model.loss = torch.compile(model.loss, dynamic=True, fullgraph=True)
    else:
        model.compile(dynamic=True, fullgraph=True)
    opt = torch.optim.AdamW(model.parameters())

    def iterate(nbytes):
        model(torch.linspace(0, 1, nbytes // ROW_BYTES * 8).reshape(-1, 8).clone()).mean().backward()
        for spare in model.spares:
            spare.grad = torch.ones_like(spare)
        opt.step()
        opt.zero_grad()
        return model.head.weight.sum().item()

    iterate(SHORT_BYTES)
    torch.compiler.set_stance("fail_on_recompile")
    limit = limit_above_warm(room_bytes)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    opt = AdaptiveOffload(opt, {"cpu": {"limit": limit, "reserve": "24MiB"}}, model)
    return opt, iterate, limit


def a_long_batch(part, copies):
    opt, iterate, limit = start(part, copies * 64 * MiB)
    iterate(SHORT_BYTES)
    with pytest.raises(CapacityError) as refusal:
        iterate(64 * MiB)
    message = str(refusal.value)
    del refusal
    iterate(SHORT_BYTES)
    opt.close()
    return (
        message,
        limit - peak_bytes(),
        torch._C._dynamo.guards._empty_strided_cpu is compiled_buffers._allocate,
    )


@pytest.mark.parametrize(
    ("part", "copies"),
    [("model", 1.5), *(pytest.param(*job, marks=long) for job in [("model", 2.5), ("loss", 2.5)])],
)
def test_what_cannot_fit_is_refused_before_it_crosses(run_forked, part, copies):
    message, spare_bytes, is_restored = run_forked(a_long_batch, part=part, copies=copies)
    assert "Compiled code was about to take 64 MiB" in message
    assert spare_bytes > 0
    assert is_restored


def a_long_batch_beside_state(room_bytes):
    opt, iterate, limit = start("model", room_bytes, spare_bytes=96 * MiB)
    totals = [iterate(SHORT_BYTES), iterate(64 * MiB), iterate(SHORT_BYTES)]
    return totals, limit - peak_bytes(), opt.stats().offload_fraction


@long
def test_state_makes_way_in_the_middle_of_a_graph(run_forked):
    expected, spare_bytes, _ = run_forked(a_long_batch_beside_state, room_bytes=1000 * MiB)
    totals, spare_bytes, offloaded = run_forked(a_long_batch_beside_state, room_bytes=170 * MiB)
    assert totals == expected
    assert spare_bytes > 0
    assert offloaded > 0


def a_graph_on_a_gradient_and_its_moments():
    """They are the largest, and so the first to leave. All are too large to leave holes in malloc's heap."""
    model = nn.Sequential(nn.Linear(WIDTH, 9 * WIDTH), nn.Linear(9 * WIDTH, WIDTH - 64))
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(2, WIDTH)).sum().backward()
    opt.step()
    state = opt.state[model[0].weight]
    operands = model[0].weight.grad, state["exp_avg"], state["exp_avg_sq"]
    combine = torch.compile(lambda a, b, c: (a * b * c).repeat(5, 1), fullgraph=True)
    expected = combine(*operands)[0].clone()
    opt = AdaptiveOffload(opt, {"cpu": {"limit": limit_above_warm(150 * MiB), "reserve": "8MiB"}}, model)
    model(torch.ones(2, WIDTH))
    before = opt.stats().offload_fraction
    return torch.equal(combine(*operands)[0], expected), before, opt.stats().offload_fraction


def test_what_a_graph_works_on_does_not_make_way_for_its_buffers(run_forked):
    is_right, before, after = run_forked(a_graph_on_a_gradient_and_its_moments)
    assert is_right
    assert before == 0 < after
