"""Under `cpu.limit`, a batch size that has worked keeps working, and pressure that has ended is forgotten."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from tests.children import MiB
from tests.limits.processes import ballast, peak_bytes, resident_bytes_when_warm, with_default_reserve
from tests.training import assert_identical

WEIGHT_BYTES = 48 * MiB
LOGIT_BYTES = 3 * WEIGHT_BYTES
VOCABULARY = 1 << 18
SMALL, LARGE = 1, LOGIT_BYTES // (4 * VOCABULARY)


def build():
    """The head is narrow, so that a large batch is one allocation and little else."""
    torch.manual_seed(0)
    layers = [nn.Linear(1024, 1024, bias=False) for _ in range(WEIGHT_BYTES // (4 * MiB))]
    model = nn.Sequential(*layers, nn.Linear(1024, 1), nn.Linear(1, VOCABULARY, bias=False))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def step(model, opt, rows):
    model(torch.randn(rows, 1024)).mean().backward()
    opt.step()
    opt.zero_grad()


def limit_with(spare_bytes):
    """Weights fit with either the logits, or gradients and state."""
    return with_default_reserve(resident_bytes_when_warm() + WEIGHT_BYTES + LOGIT_BYTES + spare_bytes)


def train_on(batches):
    limit = limit_with(32 * MiB)
    model, inner = build()
    opt, peaks = AdaptiveOffload(inner, {"cpu": {"limit": limit}}), []
    for rows in batches:
        step(model, opt, rows)
        peaks.append(peak_bytes())
    opt.close()
    plain_model, plain = build()
    for rows in batches:
        step(plain_model, plain, rows)
    assert_identical(list(model.parameters()), list(plain_model.parameters()))
    return limit, peaks


@pytest.mark.parametrize("large_at_first", [1, 2])
def test_a_large_batch_that_has_worked_still_does_after_many_small_ones(run_forked, large_at_first):
    limit, peaks = run_forked(train_on, batches=[LARGE] * large_at_first + [SMALL] * 40 + [LARGE])
    assert limit / 10 < LOGIT_BYTES
    assert peaks[-2] <= limit, "the first large batches did not fit"
    assert peaks[-1] <= limit, f"the last batch went {(peaks[-1] - limit) / MiB:.0f} MiB over the limit"


def hold_and_free(arrives_in_a_pass):
    limit = limit_with(64 * MiB)
    model, inner = build()
    opt, held = AdaptiveOffload(inner, {"cpu": {"limit": limit}}), []

    def fraction_after(steps):
        for _ in range(steps):
            step(model, opt, SMALL)
        return opt.stats().offload_fraction

    def take(*_):
        held.append(ballast(2 * WEIGHT_BYTES))

    before = fraction_after(3)
    if arrives_in_a_pass:
        with model[0].register_forward_hook(take):
            fraction_after(1)
    else:
        take()
    during = fraction_after(6)
    held.clear()
    return before, during, fraction_after(20), limit - peak_bytes()


@pytest.mark.parametrize("arrives_in_a_pass", [False, True], ids=["between steps", "in a pass"])
def test_state_comes_back_when_memory_that_was_held_for_steps_is_freed(run_forked, arrives_in_a_pass):
    before, during, after, spare_bytes = run_forked(hold_and_free, arrives_in_a_pass=arrives_in_a_pass)
    assert (before, after) == (0, 0)
    assert during > 0.1
    assert spare_bytes >= 0


def grow_between_large_batches(growth_mib):
    """Gradients leave first, which frees nothing at the moment of the logits."""
    layers = [nn.Linear(1024, 1024, bias=False) for _ in range(48)]
    head = nn.Linear(64, VOCABULARY, bias=False)
    model = nn.Sequential(*layers, nn.Linear(1024, 64), head)
    needed_bytes = 2 * LOGIT_BYTES + head.weight.nbytes + 48 * MiB
    limit = with_default_reserve(resident_bytes_when_warm() + needed_bytes)
    opt, held = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"cpu": {"limit": limit}}, model), []
    step(model, opt, 2 * LARGE)
    for _ in range(growth_mib // 10):
        held.append(ballast(10 * MiB))
        step(model, opt, SMALL)
    before_bytes = peak_bytes()
    step(model, opt, 2 * LARGE)
    return limit, before_bytes, peak_bytes()


def test_a_large_batch_still_works_once_the_model_has_had_to_be_paged(run_forked):
    limit, before_bytes, after_bytes = run_forked(grow_between_large_batches, growth_mib=140)
    assert before_bytes <= limit
    assert after_bytes <= limit, f"the last batch went {(after_bytes - limit) / MiB:.0f} MiB over the limit"
