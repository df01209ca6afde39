"""Fetching an offloaded tensor needs room for the staging ring too."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, _native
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
