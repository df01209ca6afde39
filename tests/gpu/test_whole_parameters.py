"""The state of parameters that cannot be sliced: one's leaves the GPU while the next one's arrives."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, register_optimizer
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.transfer.mover import Mover
from offloadctl.units import GiB
from tests.gpu.job import Job
from tests.simulated_gpu import clock, hollow_host, rates
from tests.simulated_gpu.clock import Lane, Log
from tests.training import assert_identical

IN_RAM, ON_DISK = {"placement": {"cpu": 1.0}}, {"placement": {"nvme": 1.0}}


class WholeAdamW(torch.optim.AdamW):
    pass


register_optimizer(WholeAdamW, "parameter")


@pytest.fixture
def exchanges(monkeypatch):
    """For each that was begun, the storages that were to leave."""
    begun, exchange = [], Mover.exchange

    def noted(mover, arriving, leaving):
        begun.extend([list(leaving)] if leaving else [])
        exchange(mover, arriving, leaving)

    monkeypatch.setattr(Mover, "exchange", noted)
    return begun


@pytest.mark.parametrize("policy", [IN_RAM, ON_DISK], ids=["RAM", "disk"])
def test_the_bits_are_the_same(machine, policy, exchanges):
    expected = Job(machine).step(count=4).result()
    job = Job(machine, policy, make=WholeAdamW).step(count=4)
    assert exchanges
    assert job.fractions == [1] * 4
    assert_identical(job.result(), expected)


def test_they_take_turns_if_the_allocator_has_no_room_for_both(machine, exchanges, monkeypatch):
    expected = Job(machine).step(count=4).result()
    allocate, refusals = ManagedStorage.allocate, []

    def only_after_the_others_have_left(storage, *args):
        if exchanges and any(other.state is State.RESIDENT for other in exchanges[-1]):
            refusals.append(exchanges.pop())
            exchanges.clear()
            raise torch.OutOfMemoryError
        allocate(storage, *args)

    monkeypatch.setattr(ManagedStorage, "allocate", only_after_the_others_have_left)
    job = Job(machine, IN_RAM, make=WholeAdamW).step(count=4)
    assert refusals
    assert job.fractions == [1] * 4
    assert_identical(job.result(), expected)


@pytest.mark.simulated_gpu
def test_the_link_works_both_ways_at_once():
    with hollow_host.running(hollow_host.Machine(replace(rates.H100, python_factor=0), 20 * GiB)):
        weights = nn.ParameterList(torch.empty(8192, 4096, device="simgpu") for _ in range(16))
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        opt = AdaptiveOffload(WholeAdamW(weights, fused=True), IN_RAM)
        for _ in range(3):
            began = clock.now()
            opt.step()
        log = Log.read().between(began, clock.now())
        opt.close(discard=True)
    one_way_seconds = log.on(Lane.UPLOAD).seconds()
    assert one_way_seconds > 0
    assert log.on(Lane.UPLOAD, Lane.DOWNLOAD).seconds() < 1.2 * one_way_seconds
