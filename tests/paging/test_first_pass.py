"""The first iteration that a model is paged in, whose peak has not been measured."""

import torch
from torch import nn

from offloadctl import AdaptiveOffload, _native
from offloadctl.update.inventory import is_paged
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


def without_heap_holes():
    """They move the peak at random, by more than these small margins."""
    _native.set_malloc_thresholds(MiB, 2 * MiB)


def step_just_short_of_room_for_the_gradients():
    without_heap_holes()
    torch.set_num_threads(1)
    layers = [nn.Linear(1024, 1024, bias=False) for _ in range(24)]
    model = nn.Sequential(nn.Embedding(12288, 1024), *layers)
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), None, model)
    placed = []
    for step in range(7):
        opt.zero_grad()
        model(torch.arange(4)).sum().backward()
        if step == 2:
            opt.set_policy({"cpu": {"limit": status_bytes("VmRSS") + 90 * MiB, "reserve": 100 * MiB}})
        opt.step()
        placed.append(any(map(is_paged, model.parameters())))
    return placed, opt.stats().offload_fraction


def test_weights_stay_where_it_is_enough_that_some_gradients_leave():
    weights_were_paged, fraction = run_child(step_just_short_of_room_for_the_gradients)
    assert not any(weights_were_paged)
    assert 0 < fraction <= 0.5


def grow_until_the_weights_leave_too():
    without_heap_holes()
    torch.set_num_threads(1)
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()
    limit = status_bytes("VmRSS") + 600 * MiB
    layers = [nn.Linear(1024, 1024, bias=False) for _ in range(24)]
    model = nn.Sequential(nn.Embedding(12288, 1024), *layers, nn.Linear(1024, 1, bias=False))
    model[-1].weight = model[0].weight
    policy = {"cpu": {"limit": limit, "reserve": RESERVE}}
    opt, other_data, stages = AdaptiveOffload(torch.optim.SGD(model.parameters()), policy, model), [], []
    while stages.count("weights") < 2:
        opt.zero_grad()
        model(torch.arange(4)).square().mean().backward()
        opt.step()
        has_left = "gradients" if opt.stats().offload_fraction else "nothing"
        stages.append("weights" if any(map(is_paged, model.parameters())) else has_left)
        if len(stages) >= 3:
            slack = limit - status_bytes("VmHWM") - RESERVE - 10 * MiB
            other_data.append(torch.ones(max(slack * (len(stages) == 3), 10 * MiB) // 4))
    return limit, status_bytes("VmHWM"), stages


def test_room_is_kept_for_visiting_weights_where_only_gradients_have_left_so_far():
    limit, peak, stages = run_child(grow_until_the_weights_leave_too)
    assert "gradients" in stages
    assert peak < limit
