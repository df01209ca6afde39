"""Closing is cheap, and leaves the process as it was."""

from collections import Counter

import pytest
import torch
from torch import nn, optim
from torch.nn.modules import module as modules

from offloadctl import AdaptiveOffload, _native
from offloadctl.memory.heap import Thresholds
from offloadctl.tiers import swap_file
from tests.children import run_child
from tests.training import ON_DISK, mlp, mlp_loss


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()
    for owner, name in (
        (swap_file, "allocate_space"),
        (swap_file, "punch_hole"),
        (swap_file.os, "ftruncate"),
    ):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name: counts.update([name]) or real(*a))
    return counts


def test_many_small_tensors_take_few_calls_to_the_file_system(calls, tmp_path):
    model = nn.ParameterList(torch.ones(2048) for _ in range(500))
    opt = AdaptiveOffload(optim.AdamW(model.parameters()), ON_DISK | {"offload": "optimizer"}, model)
    for param in model:
        param.grad = torch.ones_like(param)
    opt.step()
    opt.save(tmp_path / "saved")
    opt.load(tmp_path / "saved")
    opt.load_state_dict(torch.load(_saved(opt, tmp_path)))
    assert opt.stats().bytes["nvme"] == 2 * 500 * 2048 * 4
    opt.close()
    assert 0 < calls.total() < 30, calls


def _saved(opt, folder):
    torch.save(opt.state_dict(), folder / "state.pt")
    return folder / "state.pt"


def _global_hooks():
    kinds = ("forward_pre", "buffer_registration", "parameter_registration")
    return sum(len(getattr(modules, f"_global_{kind}_hooks")) for kind in kinds)


def train_and_close():
    thresholds, real = [], _native.set_malloc_thresholds
    _native.set_malloc_thresholds = lambda *values: (thresholds.append(values), real(*values))
    model = mlp()
    with AdaptiveOffload(optim.AdamW(model.parameters()), ON_DISK) as opt:
        opt.run(lambda: mlp_loss(model, 0).backward())
        opt.step()
        during = _global_hooks()
    return during, _global_hooks(), [Thresholds(values).name for values in thresholds]


def test_closing_removes_global_hooks_and_resets_malloc():
    assert list(run_child(train_and_close)) == [3, 0, ["KEEP_TOP", "DEFAULT"]]
