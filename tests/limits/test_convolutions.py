"""A convolution or an LSTM that cannot fit is refused before it crosses `cpu.limit`."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError
from tests.children import MiB
from tests.limits.processes import limit_above_warm, peak_bytes


def refusal_of_a_layer(is_recurrent):
    limit = limit_above_warm(120 * MiB)
    model = nn.LSTM(16, 256) if is_recurrent else nn.Conv2d(1, 64, 3, padding=1)
    _opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), {"cpu": {"limit": limit}}, model=model)
    with pytest.raises(CapacityError):
        model(torch.ones(512, 64, 16) if is_recurrent else torch.ones(40, 1, 128, 128))
    return limit - peak_bytes()


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_layer_that_cannot_fit_is_refused_first(run_forked, is_recurrent):
    assert run_forked(refusal_of_a_layer, is_recurrent=is_recurrent) > 0
