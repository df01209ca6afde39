"""Torch's fused SGD either updates every 16-bit weight on the CPU, or is refused."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch import nn
from torch.optim import SGD

from offloadctl import AdaptiveOffload, OffloadError

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def _without_a_real_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def ones(dtype, device="cpu"):
    param = nn.Parameter(torch.ones(999, dtype=dtype).to(device))
    param.grad = torch.ones_like(param)
    return param


def fused(*params):
    return SGD(params, lr=0.5, fused=True)


@cache
def works_unwrapped(dtype):
    fused(param := ones(dtype)).step()
    return bool((param == 0.5).all())


def refused_if_broken(dtype):
    refusal = pytest.raises(OffloadError, match=r"fused=True\) is broken.*master_weights")
    return nullcontext() if works_unwrapped(dtype) else refusal


def test_wrapping(dtype):
    with refused_if_broken(dtype):
        AdaptiveOffload(fused(ones(dtype)))


def test_a_refused_group_is_not_added(dtype):
    opt = AdaptiveOffload(fused(param := ones(torch.float32)))
    with refused_if_broken(dtype):
        opt.add_param_group({"params": ones(dtype)})
    assert len(opt.param_groups) == 1 + works_unwrapped(dtype)
    opt.step()
    assert (param == 0.5).all()


@pytest.mark.parametrize("steps_the_inner", [False, True])
def test_a_later_cast_is_refused_with_nothing_lost(dtype, steps_the_inner):
    model = nn.ParameterList([ones(torch.float32)])
    opt = AdaptiveOffload(fused(*model))
    opt.step()
    model.to(dtype)
    with refused_if_broken(dtype):
        (opt.optimizer if steps_the_inner else opt).step()
    if not works_unwrapped(dtype):
        opt.param_groups[0]["fused"] = False
        opt.step()
    assert (model[0] == 0).all()


def test_a_model_that_may_yet_move_to_a_gpu_is_refused_only_at_the_step(dtype, monkeypatch):
    with monkeypatch.context() as machine:
        machine.setattr(torch.cuda, "device_count", lambda: 1)
        opt = AdaptiveOffload(fused(ones(dtype)))
    with refused_if_broken(dtype):
        opt.step()


def test_a_gpus_parameters_that_are_updated_on_the_cpu(dtype, gpu):
    with refused_if_broken(dtype):
        AdaptiveOffload(fused(ones(dtype, gpu)), {"update_on": "cpu"})


def test_masters_are_not_refused(dtype):
    AdaptiveOffload(fused(param := ones(dtype)), {"master_weights": True}).step()
    assert (param == 0.5).all()


def test_frozen_parameters_are_not_refused(dtype):
    AdaptiveOffload(fused(param := ones(torch.float32), torch.ones(99, dtype=dtype))).step()
    assert (param == 0.5).all()
