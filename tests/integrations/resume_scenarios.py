"""Ranks that hold no DTensors save and load, each on a node with a disk of its own."""

import time

import pytest
import torch
from torch import distributed, nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from offloadctl.checkpoint import roll_call
from tests.integrations.torch_runs import join
from tests.training import ON_DISK


class _Node:
    """Its momentum is the sum of its gradients, which are 1 unless told otherwise."""

    def __init__(self, root):
        self.rank = join()[0]
        self.folder = root / f"node-{self.rank}"
        self.param = nn.Parameter(torch.zeros(100))
        self.opt = AdaptiveOffload(optim.SGD([self.param], momentum=1), ON_DISK)

    def step(self, gradient=1):
        self.param.grad = torch.full_like(self.param, gradient)
        self.opt.step()
        distributed.barrier()
        return self

    @property
    def momentum(self):
        return self.opt.state[self.param]["momentum_buffer"].unique().item()

    def loaded(self, place="."):
        """The momentum, or the error of a load that has changed nothing."""
        before = self.momentum
        try:
            self.opt.load(self.folder / place)
        except CheckpointError as error:
            assert self.momentum == before
            return str(error)
        return self.momentum

    def save(self, fails_on=None):
        if self.rank != fails_on:
            self.opt.save(self.folder)
            return
        with self.opt.register_state_dict_pre_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            self.opt.save(self.folder)


def save_on_nodes(folder, saves, gradient=1, resumes=False):
    """A step and a save for each entry, which names a rank that fails to save, or none."""
    node = _Node(folder)
    if resumes:
        node.opt.load(node.folder)
    for fails_on in saves:
        node.step(gradient).save(fails_on)


def load_on_nodes(folder, place=".", late=None):
    node = _Node(folder).step(-1)
    if late is not None:
        roll_call.PATIENCE_SECONDS = 0.2
    if node.rank == late:
        distributed.barrier()
    outcome = node.loaded(place)
    if late is not None and node.rank != late:
        distributed.barrier()
    if late is not None:
        distributed.barrier()
    return outcome


def rank_0_saves_on_its_node(folder):
    node = _Node(folder)
    for _ in range(3):
        if node.step().rank == 0:
            node.save()


def load_alone_and_then_together(folder):
    node, outcomes = _Node(folder).step(-1), []
    roll_call.PATIENCE_SECONDS = 0.2
    if node.rank == 0:
        outcomes.append(node.loaded())
    distributed.barrier()
    roll_call.PATIENCE_SECONDS = 60
    time.sleep(0.3 * (node.rank == 0))
    return [*outcomes, node.loaded()]


def load_right_after_saving(folder):
    node = _Node(folder)
    node.step().save()
    node.step()
    time.sleep(0.5 * node.rank)
    node.save()
    return node.loaded()


def save_again_at_one_step(folder, retrying):
    """Rank 1 fails to save a changed state, and the ranks in `retrying` try again."""
    node = _Node(folder).step()
    node.save()
    node.opt.state[node.param]["momentum_buffer"].fill_(9)
    distributed.barrier()
    node.save(fails_on=1)
    distributed.barrier()
    if node.rank in retrying:
        node.save()
    return node.loaded()


def run_ahead_at_one_step(folder):
    node = _Node(folder).step()
    node.save()
    distributed.barrier()
    for momentum in (7, 8, 9) if node.rank == 0 else ():
        node.opt.state[node.param]["momentum_buffer"].fill_(momentum)
        node.save()
    return node.loaded()


def save_after_rank_0_has_ended(folder):
    """Into one folder, and rank 0 does not save."""
    node = _Node(folder).step(5)
    if node.rank == 1:
        with pytest.raises(RuntimeError):
            distributed.barrier()
        node.opt.save(folder)
