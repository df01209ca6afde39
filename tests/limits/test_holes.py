"""Under `cpu.limit`, memory that malloc only keeps makes way for a large allocation."""

import torch
from torch import nn

from offloadctl import AdaptiveOffload, offloaded_init
from tests.children import MiB
from tests.limits.processes import limit_above_warm, peak_bytes

WIDTH, TABLE_BYTES, LAYERS = 256, 96 * MiB, 40


def train_a_paged_tied_model():
    """Backward leaves the heap full of holes, and then makes two gradients of the table at once."""
    limit = limit_above_warm(6 * TABLE_BYTES)
    policy, kept = {"cpu": {"limit": limit, "reserve": "32MiB"}, "placement": {"nvme": "100%"}}, []
    with offloaded_init(policy):
        table, head = nn.Embedding(TABLE_BYTES // (4 * WIDTH), WIDTH), nn.Linear(WIDTH, 1, bias=False)
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    head.weight = table.weight
    model = nn.ModuleList([table, *layers, head])
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), policy | {"offload": ["parameters"]}, model)
    for _ in range(4):
        hidden = table(torch.arange(6144))
        for layer in layers:
            hidden = layer(hidden)
        kept.append(hidden.detach())  # It lies above them, so the heap cannot shrink.
        head(hidden[:1]).sum().backward()
        opt.step()
        opt.zero_grad()
    return limit, peak_bytes()


def test_holes_do_not_lift_the_gradients_of_a_tied_weight_over_the_limit(run_forked):
    limit, peak = run_forked(train_a_paged_tied_model)
    assert peak <= limit, f"{(peak - limit) / MiB:.0f} MiB over the limit"
