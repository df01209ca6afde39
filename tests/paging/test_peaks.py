"""What adds to the peak only in some iterations must stay within the reserve."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl.tensors.aliases import storage_of
from tests.children import MiB, run_child, status_bytes
from tests.faults.faulty_engine import FaultyEngine
from tests.training import ON_DISK

RESERVE = 24 * MiB


def tied_model():
    """Its largest weight is twice the reserve."""
    torch.set_num_threads(1)
    layers = [nn.Linear(1024, 1024, bias=False) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(12288, 1024), *layers, nn.Linear(1024, 1, bias=False))
    model[-1].weight = model[0].weight
    return model


def iterate(model, opt, between_passes=lambda: None):
    opt.zero_grad()
    for _ in range(2):
        loss = model(torch.arange(4)).square().mean()
        between_passes()
        loss.backward()
    opt.step()


def limit_just_above_the_peak(model, opt):
    for _ in range(2):
        iterate(model, opt)
    limit = status_bytes("VmHWM") + RESERVE + 8 * MiB
    opt.set_policy({"cpu": {"limit": limit, "reserve": RESERVE}})
    return limit


@pytest.mark.parametrize(("reserve", "travels_unseen"), [(8 * MiB, False), (32 * MiB, True)])
def test_only_what_half_the_reserve_holds_is_read_ahead_and_written_behind(reserve, travels_unseen):
    model = nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(8, 8), (8, 8), (8, 2**18)]))
    large, seen = model[-1].weight, {}

    def has_memory(tensor):
        return storage_of(tensor).nbytes() > 0

    with FaultyEngine() as engine:
        engine.advance = lambda: None  # Nothing lands until it is waited for.
        opt = AdaptiveOffload(
            torch.optim.SGD(model.parameters()), ON_DISK | {"cpu": {"reserve": reserve}}, model
        )
        model[-1].register_forward_pre_hook(lambda *_: seen.update(weight=has_memory(large)))
        model[0].weight.register_hook(lambda _: seen.update(gradient=has_memory(large.grad)))
        for _ in range(3):
            opt.zero_grad()
            model(torch.ones(8)).sum().backward()
            opt.step()
        opt.close()
    assert seen == {"weight": travels_unseen, "gradient": travels_unseen}


def test_tensors_in_the_background_fit_the_reserve_together():
    model, in_flight = nn.Sequential(*(nn.Linear(700, 700, bias=False) for _ in range(16))), []
    with FaultyEngine() as engine:
        engine.advance = lambda: None
        policy = ON_DISK | {"cpu": {"reserve": 4 * MiB}}  # Each half holds a layer and a little.
        opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), policy, model)
        scheduler = opt._session.store.scheduler
        for layer in model:
            layer.weight.register_hook(lambda _: in_flight.append(sum(s.nbytes for s in scheduler._queue)))
        for _ in range(3):
            opt.zero_grad()
            model(torch.ones(700)).sum().backward()
            opt.step()
        opt.close()
    assert 0 < max(in_flight) <= 4 * MiB


def leave_holes_before_the_peak():
    model, kept = tied_model(), []

    def fragment_the_heap():
        if not kept:
            pieces = [torch.ones(MiB // 64) for _ in range(1536)]
            kept.extend(pieces[::64])

    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), None, model)
    limit = limit_just_above_the_peak(model, opt)
    for _ in range(2):
        iterate(model, opt)
    iterate(model, opt, fragment_the_heap)
    return limit, status_bytes("VmHWM")


def test_holes_in_the_heap_are_given_back_before_they_cross_the_limit():
    limit, peak = run_child(leave_holes_before_the_peak)
    assert peak < limit
