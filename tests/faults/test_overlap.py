"""Writes that outlast a step, and reads that come before it."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from offloadctl import CapacityError, StorageError
from offloadctl.tensors.aliases import has_no_tensor
from offloadctl.tiers.tiers import HOST
from tests.faults.faulty_engine import FaultyEngine
from tests.faults.runs import ENDS_IN_THE_STEP, swap_descriptors
from tests.training import ADAPTIVE, ON_DISK, Twins, mlp, mlp_loss


def backward(twins):
    twins.steps += 1
    for model, opt in twins.runs:
        opt.zero_grad()
        mlp_loss(model, twins.steps).backward()


def finish_step(twins):
    for _, opt in twins.runs:
        opt.step()


def test_reading_starts_in_backward_and_reads_nothing_twice():
    twins = Twins(policy=ENDS_IN_THE_STEP).step(3)  # The third is the first with packs.
    tiers, before = twins.opt._session.store.tiers, twins.opt.stats()
    assert tiers.overlap.late_writes
    backward(twins)
    between = twins.opt.stats()
    assert not tiers.overlap.late_writes
    assert between.disk_read_bytes > before.disk_read_bytes
    assert between.staging_bytes == before.staging_bytes <= tiers.geometry.ring_bytes(HOST)
    finish_step(twins)
    assert twins.opt.stats().disk_read_bytes - before.disk_read_bytes == before.bytes["nvme"]
    twins.assert_identical()


def test_without_a_backward_pass_reading_starts_before_the_step_is_planned(monkeypatch):
    twins = Twins(policy=ENDS_IN_THE_STEP).step(3)
    controller, before, read_bytes = twins.opt._session.controller, twins.opt.stats(), []
    plan_holds, disk = controller.plan_holds, twins.opt._session.store.tiers.disk
    monkeypatch.setattr(
        controller, "plan_holds", lambda *a: read_bytes.append(disk.bytes_read) or plan_holds(*a)
    )
    finish_step(twins)
    assert read_bytes[0] > before.disk_read_bytes
    assert twins.opt.stats().disk_read_bytes - before.disk_read_bytes == before.bytes["nvme"]
    twins.assert_identical()


def test_state_that_is_edited_after_it_was_read_ahead_is_read_again():
    twins = Twins(policy=ENDS_IN_THE_STEP).step(2)
    backward(twins)
    for _, opt in twins.runs:
        for state in opt.state.values():
            state["exp_avg"].mul_(3)
    finish_step(twins)
    twins.assert_identical()


@pytest.mark.parametrize("engine_name", ["auto", "aiofiles"])
@pytest.mark.parametrize("change", ["engine", "folder", "placement", "load", "spill"])
@pytest.mark.parametrize("is_reading", [False, True], ids=["writing", "reading"])
def test_changes_while_transfers_are_in_flight(is_reading, change, engine_name, swap_folder):
    twins = Twins(policy=ON_DISK | {"nvme": {"engine": engine_name}}).step(2)
    if is_reading:
        backward(twins)
    store = twins.opt._session.store
    assert store.tiers.overlap.slots or store.unfinished.has_work
    if change == "load":
        twins.opt.load_state_dict(copy.deepcopy(twins.plain.state_dict()))
    elif change == "spill":
        with ThreadPoolExecutor() as monitor:
            monitor.submit(twins.opt._session.controller.spill).result()
    else:
        policies = {
            "engine": ON_DISK | {"nvme": {"engine": "threads"}},
            "folder": ON_DISK | {"nvme": {"path": swap_folder.with_name("other")}},
            "placement": ADAPTIVE,
        }
        twins.opt.set_policy(policies[change])
    finish_step(twins)
    twins.step().assert_identical()
    twins.opt.close(discard=True)
    assert swap_descriptors(swap_folder.parent) == []


def test_late_writes_keep_no_gradient_alive(device):
    twins = Twins(policy=ENDS_IN_THE_STEP, model=mlp(device)).step(2)
    storage = twins.model[4].weight.grad.untyped_storage()
    twins.opt.zero_grad()
    assert twins.opt._session.store.tiers.overlap.late_writes
    assert has_no_tensor(storage)


def test_a_write_that_fails_after_the_step_keeps_its_data_and_is_met_at_the_next_call(caplog):
    with FaultyEngine() as engine:
        twins = Twins(policy=ENDS_IN_THE_STEP).step(2)
        twins.opt.flush()
        # Nothing reaches the disk until it is waited for.
        engine.advance = lambda: None
        twins.step()
        engine.inject("write error")
        backward(twins)
        assert any(level == logging.WARNING and "failed" in text for _, level, text in caplog.record_tuples)
        assert twins.opt.stats().bytes["cpu"] > 0
        with pytest.raises((CapacityError, StorageError), match="nvme"):
            twins.opt.step()
        engine.heal()
        twins.opt.set_policy(ADAPTIVE)
        finish_step(twins)
        twins.assert_identical()
