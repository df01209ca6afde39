"""Every later release must load the stored checkpoints. Never write them anew."""

from pathlib import Path

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload
from tests.training import ON_DISK, assert_identical


@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_the_stored_checkpoint_loads(name):
    model = nn.Linear(3, 2, bias=False, dtype=torch.bfloat16)
    model.register_buffer("seen", torch.tensor(0))
    opt = AdaptiveOffload(optim.Adam(model.parameters()), ON_DISK | {"master_weights": True}, model)
    opt.load(Path(__file__).parent / name)
    # One step from weights of 1, at a rate too small for bfloat16 to show, with half the gradient kept.
    gradient = torch.tensor([[1.0, 2, 4], [-1, -2, -4]])
    assert_identical(
        dict(model.state_dict()), {"weight": torch.ones(2, 3, dtype=torch.bfloat16), "seen": torch.tensor(7)}
    )
    assert_identical(
        dict(sorted(opt.state[model.weight].items())),
        {
            "exp_avg": gradient / 2,
            "exp_avg_sq": gradient**2 / 4,
            "master_weight": 1 - gradient.sign() / 1024,
            "step": torch.tensor(1.0),
        },
    )
    group = opt.param_groups[0]
    assert (group["lr"], group["betas"], group["foreach"]) == (1 / 1024, (0.5, 0.75), None)
    assert (group["param_names"], group["best_loss"]) == (["weight"], float("inf"))
