"""`opt.run` survives an allocation that no hook could foresee."""

import random
from functools import partial

import pytest
import torch

from offloadctl import CapacityError
from tests.children import run_child
from tests.gpu.job import Job, weight_bytes
from tests.training import assert_identical

FUSED = partial(torch.optim.AdamW, fused=True)


def surprise(job, share, where):
    """A pass that wants this many times the weights' size, all at once."""

    def allocate(*_):
        torch.empty(int(share * job.weight_bytes), dtype=torch.uint8, device=job.device)

    middle = job.model[10]
    with (
        middle.register_forward_hook(allocate)
        if where == "forward"
        else middle.weight.register_hook(allocate)
    ):
        return job.backward(random.randint(3, 9))


def call(job, function, *args):
    return job.opt.run(function, *args) if hasattr(job.opt, "run") else function(*args)


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("clearing", ["before", "inside", "zeros before", "zeros inside"])
@pytest.mark.parametrize("names_model", [False, True])
def test_the_result_is_an_undisturbed_runs(machine, where, clearing, names_model):
    def train(policy):
        random.seed(0)
        job, losses = Job(machine, policy, make=FUSED, noisy=True, names_model=names_model).step(count=2), []

        def forward_and_backward():
            if "inside" in clearing:
                job.opt.zero_grad(set_to_none="zeros" not in clearing)
            return surprise(job, 1.9, where)

        for _ in range(3):
            if "before" in clearing:
                job.opt.zero_grad(set_to_none="zeros" not in clearing)
            losses.append(call(job, forward_and_backward))
            job.finish_step()
            if policy is None and len(losses) == 1:
                retries = job.opt.stats().retries
        # It has learnt the peak.
        assert policy == "plain" or job.opt.stats().retries == retries > 0
        return losses, job.result()

    expected = train("plain")
    machine.limit_to(4.7 * weight_bytes(machine))
    assert_identical(train(None), expected)


@pytest.fixture
def job(machine):
    machine.limit_to(4.7 * weight_bytes(machine))
    return Job(machine, None, make=FUSED).step(count=2)


def test_earlier_micro_batches_are_kept(machine):
    def train(policy):
        random.seed(0)
        job = Job(machine, policy, make=FUSED).step(count=2)
        call(job, surprise, job, 1.9, "forward")
        job.finish_step()
        return job.result()

    expected = train("plain")
    machine.limit_to(4.7 * weight_bytes(machine))
    assert_identical(train(None), expected)


def test_half_accumulated_gradients_are_refused(job):
    with pytest.raises(CapacityError, match="begun to add to the gradients"):
        job.opt.run(surprise, job, 1.9, "backward")


def test_a_pass_that_has_stepped_is_refused(job):
    with pytest.raises(CapacityError, match="had stepped"):
        job.opt.run(lambda: (job.opt.step(), surprise(job, 1.9, "forward")))


def test_what_never_fits_is_explained_and_training_goes_on(job):
    job.opt.zero_grad()
    with pytest.raises(
        CapacityError, match=r"out of memory on .* parameters .* Activations are the main cause"
    ) as caught:
        job.opt.run(job.backward, job.rows_for(5 * job.weight_bytes))
    assert isinstance(caught.value, torch.OutOfMemoryError)
    del caught
    assert job.step().fractions[-1] > 0.9


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "CUDA driver error: out of memory",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "Triton Error [CUDA]: out of memory",
        "cuStreamCreate failed with CUDA_ERROR_OUT_OF_MEMORY (2)",
    ],
)
def test_a_library_that_allocates_beside_torch_gets_the_cache_and_then_room(machine, message):
    machine.limit_to(5.5 * weight_bytes(machine))
    job = Job(machine, None, make=FUSED).step(count=2)

    def library_takes(share):
        unreserved_bytes = machine.base_bytes + 5.5 * job.weight_bytes - machine.module.memory_reserved()
        if unreserved_bytes < share * job.weight_bytes:
            raise RuntimeError(message)

    job.opt.zero_grad()
    job.opt.run(library_takes, 2)
    assert (job.opt.stats().retries, job.opt.stats().offload_fraction) == (1, 0)
    job.opt.run(library_takes, 3)
    assert job.opt.stats().offload_fraction > 0
    with pytest.raises(CapacityError, match=f"out of memory on {job.device}"):
        job.opt.run(library_takes, 5)


@pytest.mark.parametrize("message", ["mine", "CUDA error: an illegal memory access was encountered"])
def test_other_errors_pass_through(job, message):
    with pytest.raises(RuntimeError, match=message):
        job.opt.run(lambda: (_ for _ in ()).throw(RuntimeError(message)))
    assert job.opt.stats().retries == 0


def rank_that_fails(rank, rendezvous, outcomes):
    from offloadctl import AdaptiveOffload

    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    opt = AdaptiveOffload(torch.optim.AdamW([torch.ones(9, requires_grad=True)]))
    try:
        opt.run(
            lambda: (torch.distributed.all_reduce(torch.ones(1)), torch.empty(1 << 60, dtype=torch.uint8))
        )
    except CapacityError as error:
        outcomes.put(str(error))


def two_ranks(rendezvous):
    outcomes = torch.multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(rank_that_fails, (rendezvous, outcomes), 2, start_method="fork")
    return [outcomes.get() for _ in range(2) if not outcomes.empty()]


def test_a_pass_with_a_collective_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    outcomes = run_child(two_ranks, rendezvous=tmp_path / "rendezvous")
    assert ["waiting on its collectives" in outcome for outcome in outcomes] == [True, True]


def test_gradients_that_the_pass_has_edited_are_refused(job):
    with pytest.raises(CapacityError, match="changed the gradients"):
        job.opt.run(lambda: (job.model[0].bias.grad.mul_(2), surprise(job, 1.9, "forward")))


def test_quantised_weights_are_not_copied_and_a_pass_that_edits_them_is_refused(job):
    packed = torch.zeros(job.weight_bytes // 8, dtype=torch.int32, device=job.device)
    job.model[0].register_buffer("packed", packed)
    allocated = torch.get_device_module(job.device).memory_allocated
    assert -allocated() + job.opt.run(allocated) < packed.nbytes
    job.opt.zero_grad()
    with pytest.raises(CapacityError, match="changed a buffer"):
        job.opt.run(lambda: (packed.add_(1), surprise(job, 1.9, "forward")))


def test_another_optimizers_layer_is_rewound_too_even_past_its_hooks(job):
    other = torch.nn.BatchNorm1d(3)

    def forward_and_backward():
        other.forward(torch.arange(6.0).view(2, 3)).sum().backward()
        surprise(job, 1.9, "forward")

    job.opt.zero_grad()
    job.opt.run(forward_and_backward)
    assert job.opt.stats().retries > 0
    assert (other.num_batches_tracked, other.bias.grad.tolist()) == (1, [2, 2, 2])
