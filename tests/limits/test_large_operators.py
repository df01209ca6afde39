"""No allocator enforces `cpu.limit`, so it has to hold against a single operator too."""

import mmap
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as modules
from torch.utils.checkpoint import checkpoint

from offloadctl import AdaptiveOffload, CapacityError, _native
from offloadctl.units import GiB
from tests.children import MiB, cap_data, status_bytes
from tests.limits.engine_job import TiedModel
from tests.limits.losses import LOSSES
from tests.limits.processes import ballast, limit_above_warm, peak_bytes, resident_bytes_when_warm

VOCABULARY = 1 << 15
LOGIT_BYTES = 96 * MiB
TOKENS = LOGIT_BYTES // (4 * VOCABULARY)


def build(head=nn.Linear, width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, width), nn.Linear(width, width), head(width, VOCABULARY))


def wrap(model, room_bytes, names_model=True):
    limit = limit_above_warm(room_bytes)
    inner = torch.optim.AdamW(param for param in model.parameters() if param.requires_grad)
    return AdaptiveOffload(inner, {"cpu": {"limit": limit}}, model if names_model else None), limit


def backward(model, tokens, loss="cross entropy"):
    labels = torch.arange(tokens) % VOCABULARY
    LOSSES[loss](model(labels), labels).backward()


def iterate(model, opt, tokens):
    backward(model, tokens)
    opt.step()
    opt.zero_grad()


def refusal_of_the_loss(copies, head):
    model = build()
    model[-1].requires_grad_(head != "frozen")
    opt, limit = wrap(model, copies * LOGIT_BYTES, names_model=head != "unnamed")
    with pytest.raises(CapacityError) as refusal:
        backward(model, TOKENS)
    message = str(refusal.value)
    del refusal
    for _ in range(3):
        iterate(model, opt, 8)
    return message, limit - peak_bytes()


@pytest.mark.parametrize(
    ("copies", "head"),
    [(0.8, "trained"), (1.7, "trained"), (2.7, "trained"), (1.7, "frozen"), (2.7, "unnamed")],
)
def test_a_loss_that_cannot_fit_is_refused_before_it_crosses(run_forked, copies, head):
    message, spare_bytes = run_forked(refusal_of_the_loss, copies=copies, head=head)
    assert "the output of Linear(16, 32768) takes 96 MiB" in message
    assert "a loss or attention that works in chunks" in message
    assert spare_bytes > 0


def refusal_while_the_monitor_moves_state():
    model, has_begun = build(), threading.Event()
    opt, limit = wrap(model, 1.7 * LOGIT_BYTES)
    store, labels = opt._session.store, torch.arange(TOKENS)

    def move_slowly():
        with store.lock, store.forecast.paused():
            has_begun.set()
            time.sleep(0.5)

    logits = model(labels)
    threading.Thread(target=move_slowly).start()
    has_begun.wait()
    with pytest.raises(CapacityError):
        functional.cross_entropy(logits, labels)
    return limit - peak_bytes()


def test_an_operator_is_checked_while_the_monitor_moves_state(run_forked):
    assert run_forked(refusal_while_the_monitor_moves_state) > 0


def refusal_of_a_tie_that_is_not_shown():
    limit = limit_above_warm(120 * MiB)
    model = TiedModel()
    _opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"cpu": {"limit": limit}})
    with pytest.raises(CapacityError, match="training needs at least"):
        model(torch.arange(8)).backward()
    return limit - peak_bytes()


def test_a_first_backward_is_refused_before_it_crosses_without_the_model_too(run_forked):
    assert run_forked(refusal_of_a_tie_that_is_not_shown) > 0


class ChunkedHead(nn.Linear):
    def forward(self, hidden):
        def loss(part):
            return functional.linear(part, self.weight, self.bias).logsumexp(-1).sum()

        return sum(checkpoint(loss, part, use_reentrant=False) for part in hidden.chunk(3))


def evaluate(model):
    with torch.no_grad():
        return model(torch.arange(TOKENS)).amax(-1).sum()


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return evaluate(model)


def train_on(loss):
    def run(model):
        backward(model, TOKENS, loss)
        return model[1].weight.grad.sum()

    return run


def train_in_chunks(model):
    model(torch.arange(TOKENS)).backward()
    return model[1].weight.grad.sum()


JOBS = {
    "no_grad": evaluate,
    "autocast": under_autocast,
    "chunks": train_in_chunks,
    **{loss: train_on(loss) for loss in ("cross entropy", "capped", "smoothed")},
}


def run_job(name, room_bytes=None):
    model = build(ChunkedHead if name == "chunks" else nn.Linear)
    before_bytes = resident_bytes_when_warm()
    _wrapped = room_bytes and wrap(model, room_bytes)
    return JOBS[name](model).item(), peak_bytes() - before_bytes


@pytest.mark.parametrize("name", JOBS)
def test_what_fits_by_less_than_a_copy_runs_with_the_same_bits(run_forked, name):
    expected, rise_bytes = run_forked(run_job, name=name)
    assert run_forked(run_job, name=name, room_bytes=rise_bytes + LOGIT_BYTES // 2)[0] == expected


def add_with_little_to_spare():
    """Less than a product of that size would need for its panels."""
    model, operand = build(), ballast(48 * MiB)
    opt, limit = wrap(model, 2 * LOGIT_BYTES)
    iterate(model, opt, 8)
    with torch.no_grad():
        _logits = model(torch.arange(TOKENS))
    _native.trim_heap()
    _others = ballast(limit - status_bytes("VmRSS") - operand.nbytes - 13 * MiB)
    _sum = operand + operand
    with pytest.raises(CapacityError):
        operand + operand
    return limit - peak_bytes()


def test_only_a_product_needs_room_for_panels(run_forked):
    assert run_forked(add_with_little_to_spare) > 0


def a_sudden_batch(before):
    """Its logits take 4 GiB."""
    model = build(width=4)
    opt, limit = wrap(model, 3 * GiB)
    for _ in range(3 * (before != "nothing")):
        iterate(model, opt, 8)
    _graph = model(torch.arange(8)) if before == "a forward pass" else None
    if before == "a short pass":
        backward(model, 8)
    with pytest.raises(CapacityError, match="the output of Linear"):
        backward(model, 4 * GiB // (4 * VOCABULARY))
    spare_bytes = limit - peak_bytes()
    opt.close()
    has_hooks = modules._global_forward_pre_hooks or model[0].weight._post_accumulate_grad_hooks
    return spare_bytes, bool(has_hooks)


@pytest.mark.parametrize("before", ["nothing", "steps", "a forward pass", "a short pass"])
def test_a_batch_is_seen_coming_far_from_the_limit(run_forked, before):
    spare_bytes, has_hooks = run_forked(a_sudden_batch, before=before)
    assert spare_bytes > 0
    assert not has_hooks


def allocate_unseen(when):
    model, messages = build(), []
    opt, _ = wrap(model, 100 * MiB)
    iterate(model, opt, 8)
    if when == "between iterations":
        ballast(160 * MiB)
    else:
        model[1].register_forward_hook(lambda *_: None if messages else [ballast(160 * MiB), None][1])
    for _ in range(3):
        try:
            iterate(model, opt, 8)
        except CapacityError as error:
            messages.append(str(error))
    return messages


def test_an_allocation_that_no_hook_can_see_is_reported_once(run_forked):
    [message] = run_forked(allocate_unseen, when="in a pass")
    assert "over cpu.limit" in message
    assert "RLIMIT_DATA" in message


def test_a_peak_between_iterations_ends_no_training(run_forked):
    assert run_forked(allocate_unseen, when="between iterations") == []


def run_out_beside_a_mapping():
    _as_a_library_might = mmap.mmap(-1, 2 * GiB, flags=mmap.MAP_PRIVATE)
    model = build()
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), model=model)
    cap_data(LOGIT_BYTES * 3 // 2)
    with pytest.raises(CapacityError) as refusal:
        opt.run(lambda: backward(model, TOKENS))
    return str(refusal.value)


def test_a_mapping_is_not_blamed_on_activations(run_forked):
    assert "not the main cause, but mappings that were never touched" in run_forked(run_out_beside_a_mapping)
