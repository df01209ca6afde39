"""A batch size that has worked keeps working without `opt.run`, and pressure that has ended is forgotten."""

from functools import partial

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload
from tests.gpu.job import Job, weight_bytes
from tests.training import assert_identical

FUSED = partial(torch.optim.AdamW, fused=True)
# In weights. Gradients, state and the reserve fit beside them, and logits fit only in place of some state.
CAPACITY, LOGITS = 4.9, 2.4


class JobWithLogits(Job):
    """The head is narrow, so that a large batch is one allocation and little else."""

    def __init__(self, machine, is_wrapped, names_model=False):
        super().__init__(machine)
        vocabulary = 128 * self.width
        self.model.append(nn.Linear(self.width, 1, device=self.device))
        self.model.append(nn.Linear(1, vocabulary, bias=False, device=self.device))
        self.large_rows = int(LOGITS * self.weight_bytes / (4 * vocabulary))
        self.opt = FUSED(self.model.parameters())
        if is_wrapped:
            self.opt = AdaptiveOffload(self.opt, None, self.model if names_model else None)

    def backward(self, rows):
        self.model(torch.randn(rows, self.width, device=self.device)).mean().backward()


@pytest.mark.parametrize("names_model", [False, True], ids=["state", "model"])
@pytest.mark.parametrize("large_at_first", [1, 2])
def test_a_large_batch_that_has_worked_still_does_after_many_small_ones(machine, large_at_first, names_model):
    def start(job):
        return job.step(job.large_rows, count=large_at_first).step(1, count=40)

    plain = start(JobWithLogits(machine, is_wrapped=False))
    expected = plain.step(plain.large_rows).result()
    machine.limit_to(CAPACITY * weight_bytes(machine))
    job = start(JobWithLogits(machine, is_wrapped=True, names_model=names_model))
    job.step(job.large_rows)
    assert_identical(job.result(), expected)


def test_without_the_wrapper_only_small_batches_fit_beside_the_state(machine):
    machine.limit_to(CAPACITY * weight_bytes(machine))
    plain = JobWithLogits(machine, is_wrapped=False).step(1, count=2)
    with pytest.raises(torch.OutOfMemoryError):
        plain.step(plain.large_rows)


@pytest.mark.parametrize("holder", ["ballast between steps", "ballast from a pass", "a neighbour"])
def test_state_comes_back_when_memory_that_was_held_for_steps_is_freed(machine, holder):
    expected = Job(machine, make=FUSED).step(count=30).result()
    machine.limit_to(CAPACITY * weight_bytes(machine))
    job, held = Job(machine, None, make=FUSED).step(count=3), []

    def take(*_):
        held.append(torch.empty(int(0.8 * job.weight_bytes), dtype=torch.uint8, device=job.device))

    if holder == "ballast from a pass":
        with job.model[0].register_forward_hook(take):
            job.step()
    else:
        job.step().opt.zero_grad()
        machine.neighbour_leaves(job.weight_bytes // 8) if holder == "a neighbour" else take()
    job.step(count=6)
    held.clear()
    if holder == "a neighbour":
        machine.neighbour_leaves(None)
    job.step(count=20)
    assert job.fractions[2] == job.fractions[-1] == 0
    assert job.fractions[9] > 0.1
    assert_identical(job.result(), expected)
