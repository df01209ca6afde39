"""What a CUDA graph has the address of stays in place, and what is offloaded cannot be captured."""

import gc
from functools import partial

import pytest
import torch

from offloadctl import AdaptiveOffload, OffloadError
from offloadctl.tensors.aliases import storage_of
from tests.gpu.job import Job, weight_bytes
from tests.training import ADAPTIVE, ON_DISK, Twins, assert_identical, mlp

FUSED = partial(torch.optim.AdamW, fused=True)


def warmed_up(gpu, policy):
    make = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    return Twins(make, policy, mlp(gpu), pages=True).step(2)


def captured(gpu, function):
    module = torch.get_device_module(gpu)
    graph = module.CUDAGraph()
    with module.graph(graph):
        function()
    if gpu.type == "cuda":  # The simulated device runs the kernels as it captures them.
        graph.replay()
    return graph


def addresses(tensors):
    return [storage_of(tensor).nbytes() and storage_of(tensor).data_ptr() for tensor in tensors]


def failed_allocations(machine):
    return machine.module.memory_stats_as_nested_dict(machine.device)["num_ooms"]


def momenta(opt):
    return [state["momentum_buffer"] for state in opt.state.values()]


def test_a_captured_step_holds_its_tensors_while_the_graph_lives(gpu):
    twins = warmed_up(gpu, ADAPTIVE)
    params = list(twins.model.parameters())
    tensors = [*params, *(param.grad for param in params), *momenta(twins.opt)]
    graph, before = captured(gpu, twins.opt.step), addresses(tensors)
    twins.opt.set_policy(ON_DISK)
    for opt in (twins.plain, twins.plain, twins.opt):
        opt.step()
    assert addresses(tensors) == before
    assert twins.opt.stats().held_in_place_bytes == sum(tensor.nbytes for tensor in tensors)
    del graph
    gc.collect()
    assert twins.step().opt.stats().offload_fraction == 1
    twins.assert_identical()


@pytest.mark.parametrize("is_wrapped_first", [True, False], ids=["after wrapping", "before wrapping"])
def test_a_captured_pass_holds_the_weights_and_lets_state_leave(is_wrapped_first, gpu):
    model, inputs = mlp(gpu), torch.ones(2, 33, device=gpu)
    wrap = partial(AdaptiveOffload, torch.optim.AdamW(model.parameters()), model=model)
    opt = wrap(ADAPTIVE) if is_wrapped_first else None
    with torch.no_grad():
        model(inputs)
        graph = captured(gpu, lambda: model(inputs))
    before, opt = addresses(model.parameters()), opt or wrap(ON_DISK)
    opt.set_policy(ON_DISK)
    for _ in range(2):
        model(inputs).sum().backward()
        opt.step()
    assert graph
    assert addresses(model.parameters()) == before
    assert not any(addresses(state["exp_avg"] for state in opt.state.values()))


@pytest.mark.filterwarnings("ignore:.*CUDA Graph is empty")
@pytest.mark.parametrize("work", [lambda twins: twins.opt.step(), lambda twins: twins.model[2].weight.sum()])
def test_what_is_offloaded_cannot_be_captured(work, gpu):
    twins = warmed_up(gpu, ON_DISK)
    with pytest.raises(OffloadError, match="cannot be captured in a CUDA graph"):
        captured(gpu, lambda: work(twins))
    assert_identical(momenta(twins.opt), momenta(twins.plain))
    twins.step().assert_identical()


def test_state_stays_out_of_a_graphs_pool_until_the_graph_goes(machine):
    expected = Job(machine, make=FUSED).step(count=14).result()
    machine.limit_to(5.5 * weight_bytes(machine))
    job = Job(machine, {"placement": {"cpu": 1.0}}, make=FUSED).step()
    graph = captured(job.device, lambda: job.model[0].weight.new_ones(job.weight_bytes // 3))
    failures = failed_allocations(machine)
    job.opt.set_policy(ADAPTIVE)
    job.step(count=2)
    assert 0.2 < job.fractions[-1] < 1
    assert failed_allocations(machine) == failures
    del graph
    gc.collect()
    machine.module.empty_cache()
    assert job.step(count=11).fractions[-1] == 0
    assert_identical(job.result(), expected)
