"""Under a limit, only the activations that do not fit leave, and only after the optimizer's state."""

import json
import re
from functools import partial

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, IncompleteStepError
from offloadctl.analysis.decoder import Decoder, Shape, Style
from offloadctl.control import shortfall
from offloadctl.tiers.tiers import HOST
from tests.children import MiB, cap_data
from tests.limits.processes import peak_bytes, resident_bytes_when_warm

WIDTH, DEPTH = 32, 48
LONG_ROWS = 8 * MiB // (4 * WIDTH)
"""A layer then saves 8 MiB."""


def train(batches, room_mib=None, limit_kind="cpu.limit", **policy):
    resident_bytes = resident_bytes_when_warm()
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(DEPTH) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    opt, limit = torch.optim.AdamW(model.parameters()), None
    if room_mib:
        limit = resident_bytes + room_mib * MiB
        if limit_kind == "cpu.limit":
            policy["cpu"] = {"limit": limit}
        else:
            cap_data(room_mib * MiB)
        opt = AdaptiveOffload(opt, policy, model)
    losses, offloaded = [], []
    for rows in batches:
        loss = model(torch.randn(rows, WIDTH)).square().mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
        offloaded.append(opt.stats().activation_bytes["nvme"] if room_mib else 0)
    return {"losses": losses, "offloaded": offloaded, "rise": peak_bytes() - resident_bytes}


BATCHES = [LONG_ROWS, 8, 8, 8, 8, 8, 8, LONG_ROWS, LONG_ROWS]


@pytest.fixture(scope="module")
def plain(run_forked):
    run = run_forked(train, batches=BATCHES)
    assert run["rise"] > DEPTH * 8 * MiB
    return run


@pytest.mark.parametrize("limit_kind", ["cpu.limit", "RLIMIT_DATA"])
def test_long_batches_train_from_the_first_iteration(run_forked, plain, limit_kind):
    run = run_forked(train, batches=BATCHES, room_mib=220, limit_kind=limit_kind)
    assert run["losses"] == plain["losses"]
    assert run["rise"] < 220 * MiB
    assert [bool(nbytes) for nbytes in run["offloaded"]] == [rows == LONG_ROWS for rows in BATCHES]


def test_a_long_batch_needs_no_warning_and_only_its_overflow_leaves(run_forked, tmp_path):
    log = tmp_path / "log.jsonl"
    run = run_forked(train, batches=[8] * 6 + [LONG_ROWS], room_mib=400, log=str(log))
    assert run["rise"] < 400 * MiB
    assert 0 < run["offloaded"][-1] < DEPTH * 8 * MiB * 2 // 3
    assert json.loads(log.read_text().splitlines()[-1])["activation_bytes"]["nvme"] == run["offloaded"][-1]


def refused_for_the_disk(nvme):
    with pytest.raises(CapacityError) as refusal:
        train([LONG_ROWS], room_mib=220, nvme=nvme)
    return str(refusal.value)


@pytest.mark.parametrize("nvme", ["off", {"limit": "20MiB"}], ids=["off", "full"])
def test_a_refusal_says_when_they_had_nowhere_to_go(run_forked, nvme):
    message = run_forked(refused_for_the_disk, nvme=nvme)
    assert "No lower tier has room for activations" in message
    assert "with nvme on and more space" in message


@pytest.mark.parametrize("missing_bytes", [1, 100 * MiB])
def test_it_says_so_however_little_is_missing(missing_bytes):
    """That depends on where the pass was when it met the limit."""
    model = nn.Linear(WIDTH, WIDTH)
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), {"nvme": "off"}, model)
    opt._session.inventory.activations_lack_room = True
    usage = shortfall.Usage(HOST, opt._session.inventory, opt._session.store)
    message = str(shortfall.of_memory(usage, missing_bytes, model.weight.nbytes, 0, opt.policy))
    assert "No lower tier has room for activations" in message
    assert "with nvme on and more space" in message
    needed, allowed = re.search("at least (.*?), but .* allows (.*?),", message).groups()
    assert needed != allowed


def train_in_closures(keeps_graph, room_mib=None):
    resident_bytes = resident_bytes_when_warm()
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(DEPTH) for part in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))
    opt = torch.optim.LBFGS(model.parameters(), max_iter=2)
    if room_mib:
        opt = AdaptiveOffload(opt, {"cpu": {"limit": resident_bytes + room_mib * MiB}}, model)

    def closure(inputs):
        opt.zero_grad()
        loss = model(inputs).square().mean()
        if keeps_graph:  # This pass calls no gradient's hook.
            torch.autograd.grad(loss, model[0].bias, retain_graph=True)
        loss.backward()
        return loss

    losses, have_left = [], []
    for rows in (8, LONG_ROWS, 8):
        losses.append(opt.step(partial(closure, torch.randn(rows, WIDTH))).item())
        have_left.append(bool(room_mib and opt.stats().activation_bytes["nvme"]))
    return losses, peak_bytes() - resident_bytes, have_left


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_they_leave_in_the_closure_of_an_undivided_step(keeps_graph, run_forked):
    expected, plain_rise, _ = run_forked(train_in_closures, keeps_graph=keeps_graph)
    losses, rise, have_left = run_forked(train_in_closures, keeps_graph=keeps_graph, room_mib=220)
    assert losses == expected
    assert rise < 220 * MiB < plain_rise
    assert have_left == [False, True, False]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / WIDTH for _ in range(DEPTH))

    def forward(self, first=None, values=None):
        if values is None:
            values = first["values"] if isinstance(first, dict) else first
        for weight in self.weights:
            values = (values @ weight).tanh()
        return values


CALLS = {
    "first": lambda model, values: model(values),
    "second": lambda model, values: model(torch.ones(()), values),
    "in a dict": lambda model, values: model({"values": values}),
    "by keyword": lambda model, values: model(values=values),
}


def refused_without_modules(short_batches, call):
    limit, model = resident_bytes_when_warm() + 220 * MiB, Functional()
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"cpu": {"limit": limit}}, model)

    def iterate(rows):
        CALLS[call](model, torch.randn(rows, WIDTH)).sum().backward()
        opt.step()
        opt.zero_grad()

    for _ in range(short_batches):
        iterate(8)
    for _ in range(2):
        with pytest.raises(CapacityError, match="training needs at least"):
            iterate(LONG_ROWS)
        iterate(8)
    return limit - peak_bytes()


@pytest.mark.parametrize(("short_batches", "call"), [(0, "first"), *((3, call) for call in CALLS)])
def test_a_forward_that_calls_no_module_is_refused_before_it_crosses(run_forked, short_batches, call):
    assert run_forked(refused_without_modules, short_batches=short_batches, call=call) > 0


def run_another_model():
    limit, model = resident_bytes_when_warm() + 50 * MiB, nn.Linear(WIDTH, WIDTH)
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"cpu": {"limit": limit}}, model)
    model(torch.randn(8, WIDTH)).sum().backward()
    opt.step()
    other = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    other(torch.randn(4 * LONG_ROWS, WIDTH))


def test_a_long_batch_of_another_model_is_not_refused(run_forked):
    run_forked(run_another_model)


def refused_in_a_closure(long_call=None):
    limit = resident_bytes_when_warm() + 220 * MiB
    torch.manual_seed(0)
    model, short = Functional(), torch.randn(8, WIDTH)
    opt = torch.optim.LBFGS(model.parameters(), max_iter=3, tolerance_grad=0, tolerance_change=0)

    def closure(batches):
        opt.zero_grad()
        loss = (model(next(batches, short)) - 1).square().mean() + model.weights[-1].square().sum()
        loss.backward()
        return loss

    if long_call is not None:
        opt = AdaptiveOffload(opt, {"cpu": {"limit": limit}}, model)
    opt.step(partial(closure, iter([])))
    if long_call is not None:
        with pytest.raises(IncompleteStepError if long_call else CapacityError):
            opt.step(partial(closure, iter([short] * long_call + [torch.ones(LONG_ROWS, WIDTH)])))
    if not long_call:
        opt.step(partial(closure, iter([])))
    return model.weights[-1].tolist()


def test_lbfgs_goes_on_after_its_first_evaluation_was_refused(run_forked):
    assert run_forked(refused_in_a_closure, long_call=0) == run_forked(refused_in_a_closure)


def test_a_refusal_of_a_later_evaluation_leaves_the_step_incomplete(run_forked):
    run_forked(refused_in_a_closure, long_call=1)


def refused_in_backward():
    limit, model = resident_bytes_when_warm() + 100 * MiB, nn.Sequential(nn.Linear(WIDTH, WIDTH))
    model.scale = nn.Parameter(torch.ones(()))
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"cpu": {"limit": limit}}, model)

    def iterate(rows):
        # Nothing watches these sines, and backward comes to the scale's gradient before it frees them.
        (model(torch.randn(1, WIDTH)).expand(rows, WIDTH).sin().sin().sum() * model.scale).backward()
        opt.step()

    iterate(8)
    with pytest.raises(CapacityError):
        iterate(16 * LONG_ROWS)
    iterate(8)
    return opt.stats().steps


def test_a_pass_that_was_refused_in_backward_leaves_room_for_a_smaller_one(run_forked):
    assert run_forked(refused_in_backward) == 2


def refused_for_logits():
    limit = resident_bytes_when_warm() + 150 * MiB
    model = Decoder(Shape(64, 2, 1, 128, 32_000), Style())
    _opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"cpu": {"limit": limit}}, model)
    with pytest.raises(CapacityError) as refusal:
        model(torch.zeros(8, 513, dtype=torch.long))
    return str(refusal.value), limit - peak_bytes()


def test_logits_that_cannot_fit_are_named_before_they_are_made(run_forked):
    message, spare_bytes = run_forked(refused_for_logits)
    assert "the output of Linear(64, 32000) takes 500 MiB" in message
    assert "a loss or attention that works in chunks" in message
    assert spare_bytes > 0
