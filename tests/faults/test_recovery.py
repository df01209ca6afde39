"""Faults that reach beyond one move: after a step, in a pass, while loading and closing."""

import copy
import os

import pytest

from offloadctl import CapacityError, StorageError
from offloadctl.tiers.tiers import HOST
from tests.faults.runs import UNITS, Run, Undivided, swap_descriptors
from tests.faults.simulation import asks_for_a_checkpoint
from tests.training import ADAPTIVE, ON_DISK

disk_faults = pytest.mark.parametrize("fault", ["disk full", "write error"])


@disk_faults
@pytest.mark.parametrize("steps", [0, 1])
def test_an_undivided_optimizer_keeps_its_state_in_memory(steps, fault, engine, caplog):
    run = Run(Undivided).step(steps)
    engine.inject(fault)
    assert run.step(3).opt.stats().bytes["nvme"] == 0
    assert caplog.text.count("stays in memory") == 1
    engine.heal()
    assert run.step().opt.stats().offload_fraction == 1
    run.assert_identical()


@disk_faults
def test_adaptive_placement_does_without_the_disk_while_the_reserve_lasts(fault, engine, machine):
    run = Run(policy=ADAPTIVE).step()
    machine.fit(run.opt, run.model)
    machine.leave_room(HOST, 0)
    engine.inject(fault)
    assert run.step(2).opt.stats().bytes["nvme"] == 0
    engine.heal()
    assert run.step().opt.stats().bytes["nvme"] > 0
    run.assert_identical()


@pytest.mark.parametrize("make", UNITS.values(), ids=UNITS)
def test_ram_keeps_what_a_step_cannot_write(make, engine):
    run = Run(make).step()
    engine.inject("write error")
    run.step().opt.flush()
    assert run.opt.stats().bytes["nvme"] == 0
    with pytest.raises(StorageError, match=r"Input/output error.*nvme\.path") as raised:
        run.backward().opt.step()
    assert not asks_for_a_checkpoint(raised.value)
    engine.heal()
    assert run.finish_step().opt.stats().offload_fraction == 1
    run.assert_identical()


def test_a_full_disk_lets_backward_finish(engine):
    run = Run(pages=True)
    engine.inject("disk full")
    run.backward()
    with pytest.raises(CapacityError):
        run.opt.step()
    engine.heal()
    run.finish_step().assert_identical()


def test_an_edit_that_no_disk_takes_does_not_block_a_new_policy(engine):
    run = Run(pages=True).step()
    for model, _ in run.runs:
        model[0].weight.detach().mul_(2)
    engine.inject("write error")
    with run.without_spare_ram():
        with pytest.raises(StorageError):
            run.opt.set_policy(ADAPTIVE)
        run.opt.set_policy(ADAPTIVE)
    run.step().assert_identical()


@pytest.mark.parametrize("policy", [ON_DISK, ADAPTIVE], ids=["in place", "moving"])
@pytest.mark.parametrize("weights_first", [False, True])
def test_one_load_repairs_weights_gradients_and_state(weights_first, policy, swap_folder):
    run = Run(pages=True).step(2)
    run.opt.flush()  # A write that is still in flight would undo the damage.
    os.truncate(*swap_descriptors(swap_folder), 0)
    with pytest.raises(StorageError, match="load a checkpoint"):
        run.loss(run.model, 0)
    run.assert_refused()
    run.opt.set_policy(policy)
    for target, source in [(run.opt, run.plain), (run.model, run.plain_model)][:: -1 if weights_first else 1]:
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    run.opt.zero_grad(set_to_none=False)
    run.step(2).assert_identical()


@pytest.mark.parametrize("policy", [ON_DISK, ADAPTIVE], ids=["in place", "moving"])
def test_stale_weights_are_refused_if_only_the_optimizer_is_loaded(policy, engine):
    run = Run(pages=True).step().backward()
    run.opt.set_policy(ON_DISK)
    run.fail_halfway(engine)
    run.opt.set_policy(policy)
    run.opt.load_state_dict(copy.deepcopy(run.plain.state_dict()))
    with pytest.raises(StorageError, match="Load a checkpoint"):
        run.loss(run.model, 0)
    run.load().step(2).assert_identical()


def test_closing_finishes_and_unreadable_weights_go_on_raising(swap_folder):
    run = Run(pages=True).step()
    run.opt.flush()  # A write that is still in flight would undo the damage.
    os.truncate(*swap_descriptors(swap_folder), 0)
    run.opt.close()
    assert run.opt.stats().engine is None
    with pytest.raises(StorageError, match="failed 3 reads"):
        run.model[0].weight.sum()
