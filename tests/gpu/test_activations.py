"""Activations that a GPU has no room for go to RAM, and then to the disk."""

from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from offloadctl import AdaptiveOffload
from tests.gpu.job import Job, weight_bytes
from tests.training import assert_identical


def test_a_gpu_sends_state_away_first_and_keeps_the_model(machine):
    def run(policy):
        job = Job(machine, policy, names_model=True)
        job.step(count=2).step(job.rows_for(12 * job.weight_bytes), count=3)
        return job.opt.stats() if policy != "plain" else None, job.result()

    _, expected = run("plain")
    machine.limit_to(8 * weight_bytes(machine))
    with pytest.raises(torch.OutOfMemoryError):
        run("plain")
    machine.limit_to(8 * weight_bytes(machine))
    stats, result = run(None)
    assert_identical(result, expected)
    assert stats.bytes["gpu"] == pytest.approx(2 * weight_bytes(machine), rel=0.05)
    assert 4 * weight_bytes(machine) < stats.activation_bytes["cpu"] < 12 * weight_bytes(machine)
    assert stats.activation_bytes["nvme"] == 0


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_layers_inputs_move(machine, is_reentrant):
    def run(policy):
        job = Job(machine, policy, names_model=True, layers=32)
        rows = job.rows_for(3 * job.weight_bytes)
        for _ in range(2):
            hidden = torch.randn(rows, job.width, device=job.device, requires_grad=True)
            for index in range(0, len(job.model), 2):
                hidden = checkpoint(job.model[index : index + 2], hidden, use_reentrant=is_reentrant)
            hidden.square().mean().backward()
            job.finish_step()
            job.opt.zero_grad()
        return job.opt.stats() if policy != "plain" else None, job.result()

    _, expected = run("plain")
    machine.limit_to(5 * weight_bytes(machine, layers=32))
    stats, result = run(None)
    assert_identical(result, expected)
    assert stats.activation_bytes["cpu"] > 2 * weight_bytes(machine, layers=32)


def test_what_ram_has_no_room_for_goes_on_to_the_disk(machine):
    machine.limit_to(8 * weight_bytes(machine))
    job = Job(machine, {"cpu": {"reserve": "99.99%"}}, names_model=True)
    job.step(job.rows_for(12 * job.weight_bytes), count=2)
    assert job.opt.stats().activation_bytes["nvme"] > 4 * job.weight_bytes


def is_paging(job):
    return bool(job.opt._session.controller.plan.paging)


def test_run_has_activations_make_room_for_an_allocation_that_failed(machine):
    def train(policy):
        job, retries = Job(machine, policy, names_model=True), []

        def with_a_workspace():
            outputs = job.model(
                torch.randn(job.rows_for(12 * job.weight_bytes), job.width, device=job.device)
            )
            torch.empty(5 * job.weight_bytes, dtype=torch.uint8, device=job.device)
            outputs.square().mean().backward()

        for _ in range(3):
            with_a_workspace() if policy else job.opt.run(with_a_workspace)
            job.finish_step()
            job.opt.zero_grad()
            if not policy:
                retries.append(job.opt.stats().retries)
                assert retries[-1] == retries[0] > 0
                assert not is_paging(job)
        return job.result()

    expected = train("plain")
    machine.limit_to(12 * weight_bytes(machine))
    assert_identical(train(None), expected)


def test_neither_of_two_wrappers_pages_its_weights_for_activations(machine):
    def train(policy):
        jobs = [Job(machine, policy, names_model=True) for _ in range(2)]
        for job in jobs * 3:
            job.step(job.rows_for(12 * job.weight_bytes)).opt.zero_grad()
        assert policy or all(job.opt.stats().bytes["gpu"] >= job.weight_bytes for job in jobs)
        return [job.result() for job in jobs]

    expected = train("plain")
    machine.limit_to(12 * weight_bytes(machine))
    assert_identical(train(None), expected)


def test_gradients_get_the_room_that_the_logits_had(machine):
    layer_bytes, vocabulary = weight_bytes(machine, layers=32), 8 * machine.width
    machine.limit_to(6 * layer_bytes)
    job = Job(machine, layers=32)
    job.model.append(torch.nn.Linear(job.width, vocabulary, device=job.device))
    job.opt = AdaptiveOffload(torch.optim.SGD(job.model.parameters()), None, job.model)
    labels = torch.zeros(int(0.8 * layer_bytes / (4 * vocabulary)), dtype=torch.long, device=job.device)
    cross_entropy(job.model(torch.randn(len(labels), job.width, device=job.device)), labels).backward()
    assert not is_paging(job)
    job.opt.step()
    assert job.opt.stats().activation_bytes["cpu"] > layer_bytes


def test_two_gpus_take_turns_with_the_same_blocks(gpu):
    if torch.get_device_module(gpu).device_count() < 2:
        pytest.skip("needs two GPUs")

    def run(policy):
        torch.manual_seed(0)
        layers = (torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6))) for _ in range(2))
        towers = torch.nn.ModuleList(
            tower.to(torch.device(gpu.type, index)) for index, tower in enumerate(layers)
        )
        opt = torch.optim.SGD(towers.parameters())
        opt = AdaptiveOffload(opt, policy, towers) if policy else opt
        for tower in [*towers] * 2:
            tower(torch.randn(2048, 256).to(tower[0].weight.device)).square().mean().backward()
        opt.step()
        return opt, [param.cpu() for param in towers.parameters()]

    opt, result = run({"placement": {"cpu": 1.0}, "offload": ["activations"]})
    assert opt.stats().activation_bytes["cpu"] > 0
    assert_identical(result, run(None)[1])


def test_they_leave_in_a_closure_that_keeps_its_graph(machine):
    def run(policy):
        make = partial(torch.optim.LBFGS, max_iter=1, history_size=1)
        job = Job(machine, policy, make=make, names_model=True)
        inputs = torch.randn(job.rows_for(24 * job.weight_bytes), job.width, device=job.device)

        def closure():
            job.opt.zero_grad()
            loss = job.model(inputs).square().mean()
            torch.autograd.grad(loss, job.model[0].bias, retain_graph=True)
            loss.backward()
            return loss

        job.opt.step(closure)
        return job.opt.stats() if policy != "plain" else None, [p.cpu() for p in job.model.parameters()]

    _, expected = run("plain")
    machine.limit_to(18 * weight_bytes(machine))
    stats, result = run(None)
    assert_identical(result, expected)
    assert stats.activation_bytes["cpu"] > 6 * weight_bytes(machine)
