"""How the memory of storages that have left gets back to the system, or to a GPU's driver."""

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from offloadctl.tensors.recycling import DroppedMemory
from tests import simulated_gpu
from tests.children import MiB

WEIGHT_BYTES = 10 * MiB


def test_pinned_pages_are_left_to_their_allocator(gpu):
    """It hands them out again, and the GPU would not follow them to new ones."""
    pinned, dropped = torch.ones(MiB).pin_memory(), DroppedMemory()
    assert not dropped.keep(pinned.untyped_storage())
    dropped.clear()
    assert pinned.eq(1).all()


def test_a_lazy_clone_keeps_the_pages_that_it_shared():
    model = nn.ParameterList([torch.ones(MiB)])
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), model=model)
    clone = torch._lazy_clone(model[0].detach())
    assert opt.sleep() == 4 * MiB
    assert clone.eq(1).all()
    assert model[0].eq(1).all()


@pytest.fixture
def woken(gpu):
    """Eight weights, after a first sleep. Its reserve lets four of them share a segment."""
    simulated_gpu.use_segments()
    simulated_gpu.set_capacity(1024 * MiB)
    model = nn.ParameterList(torch.full((WEIGHT_BYTES // 4,), float(n), device=gpu) for n in range(8))
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), {"gpu": {"reserve": "320MiB"}}, model)
    opt.sleep()
    opt.wake()
    yield opt
    assert all(param.eq(n).all() for n, param in enumerate(model))


@pytest.mark.simulated_gpu
def test_weights_come_back_into_few_segments(woken, gpu):
    sizes = [segment["total_size"] for segment in torch.get_device_module(gpu).memory_snapshot()]
    assert [size for size in sizes if size >= WEIGHT_BYTES] == [4 * WEIGHT_BYTES] * 2


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("free_mib", [1, 15, 45])
def test_the_driver_gets_what_was_asked_for_though_segments_are_shared(woken, gpu, free_mib):
    module = torch.get_device_module(gpu)
    before = module.mem_get_info(gpu)[0]
    woken.sleep(free=free_mib * MiB)
    assert module.mem_get_info(gpu)[0] - before >= free_mib * MiB


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("leaving_mib", [5, 25, 45])
def test_a_lower_limit_is_kept_though_segments_are_shared(woken, gpu, leaving_mib):
    module, limit_mib = torch.get_device_module(gpu), 90 - leaving_mib
    woken.set_policy({"gpu": {"limit": f"{limit_mib}MiB", "reserve": "10MiB"}})
    woken.step()
    assert module.memory_reserved(gpu) <= limit_mib * MiB
    assert woken.stats().bytes["gpu"] == pytest.approx(module.memory_allocated(gpu), abs=MiB)
    woken.set_policy({})  # Or closing would find no room for the weights.
