"""Fetching an offloaded tensor outside a pass keeps to the limit."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, _native, offloaded_init
from tests.children import MiB, status_bytes
from tests.limits.processes import ballast, limit_above_warm, peak_bytes


def fetch_with_no_room_for_the_ring():
    limit = limit_above_warm(300 * MiB)
    model = nn.Embedding(200_000, 128).requires_grad_(False)
    policy = {"cpu": {"limit": limit}}
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), policy, model=model)
    opt.sleep()
    opt._session.store.tiers.drop_ring(torch.device("cpu"))
    _native.trim_heap()
    _others = ballast(limit - status_bytes("VmRSS") - model.weight.nbytes - 3 * MiB)
    with pytest.raises(CapacityError):
        model.weight.sum()
    return limit - peak_bytes()


def test_a_fetch_that_fits_only_without_the_ring_is_refused(run_forked):
    assert run_forked(fetch_with_no_room_for_the_ring) > 0


def replace_every_weight():
    limit = limit_above_warm(40 * MiB)
    policy = {"cpu": {"limit": limit, "reserve": "12MiB"}}
    with offloaded_init(policy):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(100))).requires_grad_(False)
    opt = AdaptiveOffload(torch.optim.SGD(model[-1].requires_grad_().parameters()), policy, model)
    model(torch.ones(512)).sum().backward()
    opt.step()
    for param in model.parameters():
        param.data = 2 * param.detach()
    return limit - peak_bytes()


def test_weights_that_replace_offloaded_ones_leave_in_their_turn(run_forked):
    assert run_forked(replace_every_weight) > 0
