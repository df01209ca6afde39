"""One GPU for the trained model and for another: a generator, or a reference model."""

import time

import pytest
import torch

from offloadctl import AdaptiveOffload, CapacityError
from offloadctl.policy.placement import PLACED
from offloadctl.tiers.tiers import HOST
from tests import simulated_gpu
from tests.children import MiB, status_bytes
from tests.gpu.job import Job, weight_bytes
from tests.limits.processes import ballast
from tests.training import assert_identical


def with_a_generator(job, cache_bytes):
    for _ in range(3):
        job.step()
        if is_wrapped := isinstance(job.opt, AdaptiveOffload):
            module = torch.get_device_module(job.device)
            held, before = job.opt.stats().bytes["gpu"], module.mem_get_info(job.device)[0]
            job.opt.sleep()
            assert module.mem_get_info(job.device)[0] - before >= 0.9 * held
        cache = torch.empty(cache_bytes, dtype=torch.uint8, device=job.device)
        with torch.no_grad():
            job.model(torch.ones(job.width, device=job.device))
        del cache
        if is_wrapped:
            job.opt.wake()
    return job


def test_a_generator_gets_the_memory_and_training_gets_it_back(machine):
    weights = weight_bytes(machine)
    expected = with_a_generator(Job(machine), 5 * weights).result()
    machine.limit_to(8 * weights)
    with pytest.raises(torch.OutOfMemoryError):
        with_a_generator(Job(machine), 5 * weights)
    machine.clear()
    job = with_a_generator(Job(machine, {}, names_model=True), 5 * weights)
    assert job.fractions == [0, 0, 0]
    assert job.opt.stats().disk_written_bytes == 0
    assert_identical(job.result(), expected)


@pytest.mark.simulated_gpu
def test_ram_is_pinned_once_for_many_sleeps_and_given_up_when_it_is_short(machine):
    job = Job(machine, {}, names_model=True).step()
    ledger, pinned = job.opt._session.store.ledger, []
    for _ in range(3):
        before = simulated_gpu.counters().registrations
        job.opt.sleep()
        pinned.append(simulated_gpu.counters().registrations - before)
        job.step()
    assert pinned[2] <= pinned[0] // 3  # Gradients are new each time.
    assert ledger.held_bytes(HOST, PLACED) == 3 * job.weight_bytes
    job.opt.set_policy({"cpu": {"limit": status_bytes("VmRSS") + 200 * MiB, "reserve": "100MiB"}})
    assert ledger.held_bytes(HOST, PLACED) == 0
    job.opt.sleep()
    job.opt.wake()
    assert ledger.held_bytes(HOST, PLACED) > 0
    taken, deadline = ballast(110 * MiB), time.monotonic() + 60
    while ledger.held_bytes(HOST, PLACED) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert ledger.held_bytes(HOST, PLACED) == 0
    del taken
    assert_identical(job.result(), Job(machine).step(count=4).result())


def distil(machine, policy="plain", manages=False):
    """The teacher is four times the student's size."""
    teacher, job = Job(machine, layers=64).model, Job(machine)
    if policy != "plain":
        job.opt = AdaptiveOffload(job.opt, policy, job.model, manage=[teacher] * manages)
    for _ in range(3):
        job.opt.zero_grad()
        inputs = torch.randn(4, job.width, device=job.device)
        with torch.no_grad():
            wanted = teacher(inputs)
        (job.model(inputs) - wanted).square().mean().backward()
        job.opt.step()
    return job.result()


def test_a_teacher_that_fills_the_gpu_is_named_and_can_be_managed(machine):
    weights = weight_bytes(machine)
    expected = distil(machine)
    machine.limit_to(5.2 * weights)
    with pytest.raises(torch.OutOfMemoryError):
        distil(machine)
    machine.clear()
    assert_identical(distil(machine, {}, manages=True), expected)
    machine.clear()
    with pytest.raises(CapacityError, match=r"other model \(Sequential.*opt\.manage\(model\)"):
        distil(machine, {"gpu": {"limit": machine.base_bytes + 3 * weights}})
