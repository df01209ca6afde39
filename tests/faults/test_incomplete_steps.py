"""An error that invites a retry comes only from a step that has changed nothing."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import optim

from offloadctl import AdaptiveOffload, CapacityError, IncompleteStepError, OffloadError
from offloadctl.control import stepper
from offloadctl.control.controller import Controller
from offloadctl.control.rescue import Rescuer
from offloadctl.transfer.pager import Pager
from offloadctl.update import calls as update
from tests.faults.runs import Run, Undivided
from tests.training import ADAPTIVE, ON_DISK


def throw(error):
    raise error


SHORTAGES = {
    "torch's allocator": lambda *_: torch.empty(1 << 60, dtype=torch.uint8),
    "C++": lambda *_: torch.zeros(1).expand(1 << 50).unbind(),
    "Python": lambda *_: bytearray(1 << 60),
    "a GPU": lambda *_: throw(torch.OutOfMemoryError("CUDA out of memory.")),
    "a tier": lambda *_: throw(CapacityError("nvme: no folder can take another 2 MiB.")),
}
shortages = pytest.mark.parametrize("run_out", SHORTAGES.values(), ids=SHORTAGES)


def failing_after(owner, name, run_out):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: (original(*args, **kwargs), run_out()))


@contextmanager
def incomplete():
    with pytest.raises(IncompleteStepError, match=r"\S The step stopped halfway, so load a") as raised:
        yield
    assert not isinstance(raised.value, CapacityError | RuntimeError | MemoryError)
    assert str(raised.value).count("load a checkpoint") == 1


PATHS = {
    "own": (optim.AdamW, ADAPTIVE, stepper, "step_undivided"),
    "slices": (optim.AdamW, ON_DISK, update, "step_part"),
    "whole parameters": (optim.Adafactor, ON_DISK, update, "step_part"),
    "undivided": (Undivided, ON_DISK, stepper, "step_everything"),
    "after the update": (optim.AdamW, ON_DISK, Controller, "free_staging"),
    "after an undivided update": (Undivided, ON_DISK, Controller, "free_staging"),
}


@shortages
@pytest.mark.parametrize("path", PATHS)
def test_running_out_after_a_change_asks_for_a_checkpoint(path, run_out, device):
    make, policy, *where = PATHS[path]
    run = Run(make, policy, device=device).step().backward()
    with failing_after(*where, run_out), incomplete():
        run.opt.step()
    run.assert_refused()
    run.load().step(2).assert_identical()


@shortages
@pytest.mark.parametrize("make", [optim.AdamW, Undivided])
def test_running_out_before_any_change_can_be_repeated(make, run_out):
    run = Run(make).step().backward()
    with failing_after(Pager, "drain", run_out), pytest.raises(CapacityError) as raised:
        run.opt.step()
    assert "load a checkpoint" not in str(raised.value)
    run.finish_step().assert_identical()


@shortages
def test_a_hook_that_runs_out_after_the_update_invites_no_second_step(run_out):
    run = Run().step().backward()
    with run.opt.register_step_post_hook(run_out), incomplete():
        run.opt.step()


def test_a_closure_that_runs_out_raises_torchs_error_and_can_be_repeated():
    run = Run().step()
    with pytest.raises(torch.OutOfMemoryError):
        run.opt.step(SHORTAGES["a GPU"])
    run.step().assert_identical()


def test_a_later_call_of_an_engines_step_is_halfway():
    first, second = (torch.ones(9, requires_grad=True) for _ in range(2))
    first.grad, second.grad = torch.ones(9), torch.ones(9)
    opt = AdaptiveOffload(optim.AdamW([first]), ON_DISK)
    opt.step()
    opt.param_groups[0]["params"] = [second]
    with failing_after(Pager, "drain", SHORTAGES["a tier"]), incomplete():
        opt.step()


def test_the_class_is_right_even_without_the_memory_to_explain():
    run = Run().step().backward()
    with (
        failing_after(update, "step_part", SHORTAGES["a GPU"]),
        patch.object(Rescuer, "explain", SHORTAGES["Python"]),
        incomplete(),
    ):
        run.opt.step()


def test_a_scaler_that_runs_out_never_unscales_twice():
    run, scaler = Run(pages=True).step(), torch.amp.GradScaler("cpu")
    run.opt.zero_grad()
    scaler.scale(run.loss(run.model, 2)).backward()
    with (
        failing_after(torch, "_amp_foreach_non_finite_check_and_unscale_", SHORTAGES["a tier"]),
        pytest.raises(OffloadError, match="Repeat the whole pass") as raised,
    ):
        scaler.step(run.opt)
    assert not isinstance(raised.value, CapacityError)
    scaler.scale(run.loss(run.model, 2)).backward()
    scaler.step(run.opt)
    run.plain.zero_grad()
    run.loss(run.plain_model, 2).backward()
    run.plain.step()
    run.assert_identical()
