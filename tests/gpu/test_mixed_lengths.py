"""Batches of mixed lengths on a 24 GiB card, under the rules of torch's caching allocator.

In the first test every size is a 256th of the real one: widths and lengths are a 16th each.
"""

import gc
import random
from dataclasses import replace
from statistics import mean

import pytest
import torch

from offloadctl import AdaptiveOffload
from offloadctl.analysis.decoder import Decoder, Shape, Style
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.transfer.mover import bytes_on
from offloadctl.units import GiB
from tests import simulated_gpu
from tests.long import long
from tests.simulated_gpu import hollow_host, rates

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)]
SHRINK = 16
CAPACITY_BYTES = 24 * 2**30 // SHRINK**2
SHORTEST, LONGEST = 1000, 4096


def llama_3_8b(gpu, layers):
    shape = Shape(4096 // SHRINK, layers, 8, 14336 // SHRINK, 128256 // SHRINK)
    with torch.device("meta"):
        model = Decoder(shape, Style(key_heads=2, checkpointing=True))
    return model.bfloat16().to_empty(device=gpu)


def backward(model, length):
    model(torch.zeros(1, length // SHRINK + 1, dtype=torch.long, device=model.head.weight.device)).backward()


def room_beside_the_longest_batch(gpu, layers, names_model, passes):
    """From an unwrapped run on a larger card, as if no byte were ever lost to a fragment."""
    model = llama_3_8b(gpu, layers)
    for _ in range(names_model + passes - 1):
        backward(model, LONGEST)
    torch.simgpu.reset_peak_memory_stats()
    placed_bytes = torch.simgpu.memory_allocated() * names_model
    backward(model, LONGEST)
    peak_bytes = torch.simgpu.max_memory_allocated() - placed_bytes
    return CAPACITY_BYTES - DEFAULT_RESERVE.of(CAPACITY_BYTES) - peak_bytes


@pytest.mark.parametrize(
    ("layers", "names_model", "passes", "steps"),
    [
        pytest.param(4, False, 1, 16, id="state"),
        pytest.param(4, False, 2, 12, id="accumulated"),
        pytest.param(4, False, 1, 200, id="state for long", marks=long),
        pytest.param(4, False, 2, 200, id="accumulated for long", marks=long),
        pytest.param(32, True, 1, 200, id="all of 8B for long", marks=long),
    ],
)
def test_nothing_fails_and_what_could_stay_does(gpu, layers, names_model, passes, steps, monkeypatch):
    simulated_gpu.use_segments(SHRINK**2)
    simulated_gpu.make_hollow()
    room_bytes = room_beside_the_longest_batch(gpu, layers, names_model, passes)
    model = llama_3_8b(gpu, layers)
    gc.collect()
    simulated_gpu.set_capacity(CAPACITY_BYTES)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    opt = AdaptiveOffload(optimizer, {"master_weights": True}, model if names_model else None)
    resident, emptied_in, empty_cache = [], set(), torch.simgpu.empty_cache
    monkeypatch.setattr(torch.simgpu, "empty_cache", lambda: (emptied_in.add(len(resident)), empty_cache()))
    # The hardest start: state has filled the room of the shortest batches when the longest comes.
    draw = random.Random(0).randint
    for length in [SHORTEST, SHORTEST, LONGEST, *[None] * (steps - 3)]:
        for _ in range(passes):
            backward(model, length or draw(SHORTEST, LONGEST))
        opt.step()
        opt.zero_grad()
        resident.append(bytes_on(list(opt._session.store.storages))[gpu])  # Not what only visits.
    settled = resident[8:]
    print(f"{mean(settled) / room_bytes:.1%} stays, and the cache is emptied in {len(emptied_in)} steps")
    assert mean(settled) >= 0.85 * room_bytes
    assert len(emptied_in) <= 4 + steps // 20


def test_a_batch_that_has_fitted_fits_beside_the_fragments_of_a_deferred_step(gpu):
    gc.collect()
    with hollow_host.running(hollow_host.Machine(replace(rates.H100, python_factor=0), 16 * GiB)):
        with torch.device("meta"):
            model = Decoder(Shape(2048, 12, 16, 8192, 128_000), Style(key_heads=8, checkpointing=True))
        model.bfloat16().to_empty(device=gpu)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        opt, deferred = AdaptiveOffload(optimizer, {"master_weights": True}, model), []
        try:
            for length in [726, 141, 700, 841, 802, 267, 546, 758, 841, 507]:
                model(torch.zeros(4, length + 1, dtype=torch.long, device=gpu)).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                opt.step()
                opt.zero_grad()
                deferred.append(opt._session.store.unfinished.has_work)
            assert any(deferred)
            assert opt.stats().steps == len(deferred)
        finally:
            opt.close(discard=True)
