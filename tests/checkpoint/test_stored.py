"""Every later release must load the stored checkpoints. Never write them anew."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload
from tests.checkpoint.folders import strays_in
from tests.training import ON_DISK, assert_identical

STORED = Path(__file__).parent


@pytest.mark.parametrize("as_replicas", [False, True])
@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_the_stored_checkpoint_loads(name, as_replicas, folder):
    for place in ("rank-0-of-2", "rank-1-of-2") if as_replicas else (".",):
        shutil.copytree(STORED / name, folder / place)
    model = nn.Linear(3, 2, bias=False, dtype=torch.bfloat16)
    model.register_buffer("seen", torch.tensor(0))
    opt = AdaptiveOffload(optim.Adam(model.parameters()), ON_DISK | {"master_weights": True}, model)
    opt.load(folder)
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


def test_the_stored_dtensors_load():
    """Two ranks divided the first parameter by rows, and the second by columns."""
    model = nn.ParameterList(torch.zeros(3, 5) for _ in range(2))
    opt = AdaptiveOffload(optim.SGD(model.parameters(), momentum=1), ON_DISK, model)
    opt.load(STORED / "version_2_sharded")
    gradient = torch.arange(15.0).view(3, 5)
    for param in model:
        assert_identical([param, opt.state[param]["momentum_buffer"]], [0 - gradient, gradient])


def test_the_stored_views_load():
    """Of one storage with the numbers up to 12. The parameters also share their `step`."""
    model = nn.ParameterList(torch.zeros(2, 4) for _ in range(2))
    opt = AdaptiveOffload(optim.SGD(model.parameters()), ON_DISK, model)
    opt.load(STORED / "version_3")
    first, second = (opt.state[param] for param in model)
    numbers = torch.arange(12.0)
    for each in (numbers[4:].view(4, 2).t(), second["momentum_buffer"]):
        each.neg_()
    assert_identical(first, {"momentum_buffer": numbers[:8].view(2, 4), "step": torch.tensor(1.0)})
    assert first["step"] is second["step"]
    assert_identical(list(model), [torch.ones(2, 4)] * 2)


def test_what_version_1_saved_under_ddp_loads_and_can_be_saved_over(folder):
    """One step from weights of 1, at a rate of a half. Its keys have DDP's prefix."""
    shutil.copytree(STORED / "version_1_ddp", folder)
    model = nn.Linear(3, 2, bias=False)
    model.register_buffer("rank", torch.tensor(5))
    opt = AdaptiveOffload(optim.SGD(model.parameters()), ON_DISK, model)
    opt.load(folder)
    gradient = torch.tensor([[1.0, 2, 4], [1, 2, 4]])
    assert_identical(dict(model.state_dict()), {"weight": 1 - gradient / 2, "rank": torch.tensor(0)})
    assert_identical(opt.state[model.weight], {"momentum_buffer": gradient})
    opt.save(folder)
    assert not strays_in(folder)
