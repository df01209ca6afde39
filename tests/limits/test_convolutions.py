"""A layer that cannot fit is refused before it crosses `cpu.limit`."""

from contextlib import suppress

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


LAYERS = {
    "LSTM": lambda: (nn.LSTM(16, 256), torch.randn(128, 64, 16)),
    "wide LSTM": lambda: (nn.LSTM(1024, 1024), torch.randn(8, 8, 1024)),
    "wide convolution": lambda: (nn.Conv2d(1024, 1024, 3), torch.randn(2, 1024, 8, 8)),
    "narrow convolution": lambda: (nn.Conv2d(1, 1, 3), torch.randn(8, 1, 512, 512)),
    "GRU": lambda: (nn.GRU(16, 256, 2), torch.randn(256, 64, 16)),
    "embedding": lambda: (nn.Embedding(1000, 256), torch.randint(1000, (800, 100))),
    "upsampling": lambda: (
        nn.Sequential(nn.Linear(64, 64), nn.Upsample(scale_factor=16)),
        torch.ones(32, 1, 64, 64),
    ),
    "GELU": lambda: (nn.Sequential(nn.Linear(64, 2048), nn.GELU()), torch.randn(8000, 64)),
}


def spare_bytes_after_training(layer, room_bytes):
    limit = limit_above_warm(room_bytes)
    model, inputs = LAYERS[layer]()
    opt = AdaptiveOffload(torch.optim.AdamW(model.parameters()), {"cpu": {"limit": limit}}, model=model)
    with suppress(CapacityError):
        for _ in range(2):
            (model(inputs)[0] if isinstance(model, nn.RNNBase) else model(inputs)).square().mean().backward()
            opt.step()
            opt.zero_grad()
    return limit - peak_bytes()


@pytest.mark.parametrize(
    ("layer", "room_mib"),
    [
        ("LSTM", 100),
        ("LSTM", 135),
        ("wide LSTM", 100),
        ("wide LSTM", 130),
        ("wide convolution", 130),
        ("narrow convolution", 100),
        ("GRU", 100),
        ("embedding", 70),
        ("upsampling", 100),
        ("GELU", 120),
    ],
)
def test_the_limit_holds_in_forward_and_backward(run_forked, layer, room_mib):
    assert run_forked(spare_bytes_after_training, layer=layer, room_bytes=room_mib * MiB) > 0
