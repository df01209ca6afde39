"""The first iteration of a paged model, which has no measured peak to plan with."""

import torch
from torch import nn

from offloadctl import AdaptiveOffload
from tests.children import MiB, run_child, status_bytes

RESERVE = 24 * MiB


def accumulate_into_a_tied_weight():
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()  # Imports what a first step would.
    limit = status_bytes("VmRSS") + 680 * MiB
    layers = [
        nn.Linear(512, 2048, bias=False) if i % 2 == 0 else nn.Linear(2048, 512, bias=False)
        for i in range(32)
    ]
    model = nn.Sequential(nn.Embedding(24576, 512), *layers, nn.Linear(512, 24576, bias=False))
    model[-1].weight = model[0].weight
    opt = AdaptiveOffload(
        torch.optim.AdamW(model.parameters()), {"cpu": {"limit": limit, "reserve": RESERVE}}, model
    )
    activations = []
    for layer in layers:
        layer.register_forward_hook(lambda *_: activations.append(torch.ones(6 * MiB // 4)))
    for _ in range(2):
        model(torch.arange(4)).sum().backward()
    return limit, status_bytes("VmHWM"), opt.stats().offload_fraction


def test_room_is_kept_for_the_gradients_of_a_tied_weight():
    limit, peak, fraction = run_child(accumulate_into_a_tied_weight)
    assert peak < limit - RESERVE
    assert fraction > 0
