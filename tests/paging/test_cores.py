"""While weights or gradients are paged, torch's idle threads leave their cores to the disk."""

import os
import time

import pytest
import torch

from offloadctl import AdaptiveOffload
from tests.children import MiB, cap_data, run_child
from tests.native.system import status_field, thread_ids
from tests.training import ADAPTIVE, ON_DISK, Twins, mlp, mlp_loss

OPERATORS = 200
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="torch has no workers on one CPU")


@pytest.fixture(autouse=True)
def default_waiting(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


def sleeps_per_operator(workers):
    def sleeps():
        return sum(int(status_field("voluntary_ctxt_switches", f"self/task/{tid}")) for tid in workers)

    values, before = torch.ones(len(workers) + 1, 1 << 16), sleeps()
    for _ in range(OPERATORS):
        values.neg_()
        sum(range(5000))  # Far shorter than a worker spins, and longer than it takes to fall asleep.
    return (sleeps() - before) / OPERATORS / len(workers)


def comes_true(condition):
    deadline = time.monotonic() + 10
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


def start_workers():
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    others = thread_ids()
    torch.ones(torch.get_num_threads(), 1 << 16).neg_()
    return others, thread_ids() - others


def page_and_stop():
    (others, workers), model = start_workers(), mlp()
    opt = AdaptiveOffload(torch.optim.SGD(model.parameters()), ADAPTIVE, model)
    seen = []
    for policy in (ON_DISK, ADAPTIVE, ON_DISK):
        opt.set_policy(policy)
        for _ in range(6):
            mlp_loss(model, 0).backward()
            opt.step()
        sleeps = policy is ON_DISK
        seen.append(comes_true(lambda sleeps=sleeps: (sleeps_per_operator(workers) > 0.5) == sleeps))
    opt.close()
    return [*seen, comes_true(lambda: sleeps_per_operator(workers) < 0.5), thread_ids() == others | workers]


def test_workers_sleep_only_while_the_model_is_paged():
    assert run_child(page_and_stop) == [True] * 5


def page_without_room_for_another_stack():
    start_workers()
    cap_data(400 * MiB)
    twins = Twins(policy=ON_DISK, pages=True)
    for _ in range(3):
        twins.step()
        time.sleep(0.1)  # The monitor gets its turn.
    twins.assert_identical()
    return twins.opt.stats().offload_fraction


def test_no_thread_is_started_that_an_rlimit_could_refuse(monkeypatch):
    monkeypatch.setenv("OMP_STACKSIZE", "512M")
    assert run_child(page_without_room_for_another_stack) > 0.9
