"""A step that cannot be sliced fetches a paged weight whole, so it is refused unless that fits too."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError
from tests.children import MiB
from tests.limits.processes import limit_above_warm, peak_bytes


def step_an_embedding(is_sparse, room_bytes):
    limit = limit_above_warm(room_bytes)
    model = nn.Embedding(200_000, 128, sparse=is_sparse, dtype=None if is_sparse else torch.bfloat16)
    inner = (torch.optim.SparseAdam if is_sparse else torch.optim.AdamW)(list(model.parameters()))
    opt = AdaptiveOffload(inner, {"cpu": {"limit": limit}}, model=model)
    model(torch.arange(512)).square().mean().backward()
    try:
        opt.step()
    except CapacityError as error:
        return "halfway" if "halfway" in str(error) else "refused", limit - peak_bytes()
    return "stepped", limit - peak_bytes()


@pytest.mark.parametrize(
    ("is_sparse", "room_mib", "expected"),
    [(False, 235, "refused"), (False, 300, "stepped"), (True, 260, "refused"), (True, 360, "stepped")],
)
def test_the_step_fits_or_is_refused_before_it_begins(run_forked, is_sparse, room_mib, expected):
    outcome, spare_bytes = run_forked(step_an_embedding, is_sparse=is_sparse, room_bytes=room_mib * MiB)
    assert outcome == expected
    assert spare_bytes > 0
