"""What is neither a reason to refuse a pass, nor a peak to keep room for."""

import gc
import time
from contextlib import suppress

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, CapacityError, _native, register_optimizer
from tests.children import MiB
from tests.faults.faulty_engine import FaultyEngine
from tests.faults.runs import swap_descriptors
from tests.limits.processes import ballast, peak_bytes, resident_bytes_when_warm
from tests.training import ON_DISK, mlp, mlp_loss

WEIGHT_BYTES = 32 * MiB


def start(room_mib, make=torch.optim.AdamW):
    """Weights, gradients and state take 128 MiB."""
    limit = resident_bytes_when_warm() + (room_mib + 32) * MiB
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(WEIGHT_BYTES // (4 * MiB))))
    policy = {"cpu": {"limit": limit, "reserve": 32 * MiB}}
    return model, AdaptiveOffload(make(model.parameters()), policy), limit


def iterate(model, opt, count=1, after_forward=lambda: None):
    for _ in range(count):
        loss = model(torch.ones(2, 1024)).square().mean()
        kept = after_forward()
        loss.backward()
        del kept
        opt.step()
        opt.zero_grad()
    return opt.stats().offload_fraction


def take_memory_for_good_in_the_first_pass():
    (model, opt, limit), kept = start(400), []
    iterate(model, opt, after_forward=lambda: kept.append(ballast(200 * MiB)))
    iterate(model, opt, 3)
    return limit - peak_bytes()


def test_what_the_first_pass_took_for_good_is_not_demanded_again(run_forked):
    assert run_forked(take_memory_for_good_in_the_first_pass) > 0


def go_on_after_a_refusal():
    model, opt, limit = start(400)
    iterate(model, opt, 3, lambda: ballast(200 * MiB))
    _test_set = ballast(200 * MiB)
    with torch.no_grad():
        model(torch.ones(2, 1024))
    with pytest.raises(CapacityError):
        iterate(model, opt, 1, lambda: ballast(200 * MiB))
    iterate(model, opt, 2)
    return limit - peak_bytes()


def test_evaluation_and_a_smaller_batch_run_where_a_large_one_is_refused(run_forked):
    assert run_forked(go_on_after_a_refusal) > 0


def peak_once(when):
    model, opt, _ = start(240)
    if when == "while setting up":
        ballast(160 * MiB)
        return iterate(model, opt, 6)
    iterate(model, opt, 1, lambda: ballast(160 * MiB))
    assert iterate(model, opt, 10) > 0
    opt.set_policy(opt.policy)
    return iterate(model, opt, 2)


@pytest.mark.parametrize("when", ["while setting up", "before set_policy"])
def test_a_peak_that_will_not_come_again_is_forgotten(run_forked, when):
    assert run_forked(peak_once, when=when) == 0


def release_arrays_and_swell():
    model, opt, limit = start(240)
    iterate(model, opt)
    arrays = [state[key].numpy() for state in opt.state.values() for key in ("exp_avg", "exp_avg_sq")]
    iterate(model, opt, 3)
    del arrays
    kept = []
    for layer in model:
        layer.register_forward_hook(lambda *_: kept.append(ballast(18 * MiB)))
    with suppress(CapacityError):
        return iterate(model, opt), limit - peak_bytes()


def test_state_that_was_held_in_place_leaves_once_it_is_free(run_forked):
    fraction, spare_bytes = run_forked(release_arrays_and_swell)
    assert fraction > 0 < spare_bytes


class Rebinding(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            for key in ("first", "second"):
                self.state[param][key] = 0.9 * self.state[param].get(key, 0) + param.grad


def rebind(unit):
    _native.set_malloc_thresholds(MiB, 2 * MiB)  # Holes would hide what is counted twice.
    register_optimizer(Rebinding, unit)
    model, opt, _ = start(190, Rebinding)
    iterate(model, opt, 10)
    return opt.stats().disk_written_bytes


@pytest.mark.parametrize("unit", ["parameter", "everything"])
def test_state_that_a_step_replaces_is_not_taken_for_the_programs_memory(run_forked, unit):
    assert run_forked(rebind, unit=unit) == 0


def test_a_wrapper_that_is_dropped_in_the_middle_of_a_pass_frees_its_swap_file(swap_folder):
    with FaultyEngine() as engine:
        engine.advance = lambda: None  # What is prefetched stays in the queue.
        model = mlp()
        opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), ON_DISK, model)
        for _ in range(2):
            mlp_loss(model, 0).backward()
            opt.step()
        mlp_loss(model, 0).backward()
        assert swap_descriptors(swap_folder)
        del model, opt
        for _ in range(200):
            gc.collect()
            engine.history.clear()
            if not swap_descriptors(swap_folder):
                break
            time.sleep(0.05)
        assert not swap_descriptors(swap_folder)
