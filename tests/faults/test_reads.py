"""A bad read is repeated, and then refused."""

import os

import pytest

from offloadctl import StorageError
from tests.faults.runs import ENDS_IN_THE_STEP, UNITS, Run, Undivided, swap_descriptors
from tests.faults.simulation import asks_for_a_checkpoint
from tests.training import assert_identical

units = pytest.mark.parametrize("make", [*UNITS.values(), Undivided], ids=[*UNITS, "undivided"])


@units
@pytest.mark.parametrize("fault", ["read error", "flip in transit", "no descriptors"])
def test_a_transient_bad_read_costs_nothing(fault, make, engine):
    run = Run(make).step()
    engine.inject(fault, times=2)
    run.step(2).assert_identical()
    assert engine.fired[fault] == 2


@pytest.mark.parametrize("fault", ["read error", "flip in transit"])
def test_a_weight_that_is_checked_as_it_is_copied_is_read_again_too(fault, engine):
    run = Run(pages=True).step()
    run.opt.flush()
    engine.inject(fault, times=2)
    assert_identical(run.model[0].weight, run.plain_model[0].weight)
    run.step().assert_identical()
    assert engine.fired[fault] == 2


@pytest.mark.parametrize("fault", ["flip on disk", "lost write"])
def test_a_gradient_that_is_spoilt_on_its_way_out_is_refused(fault, engine):
    run = Run(pages=True).step()
    run.opt.flush()
    engine.inject(fault)
    run.backward().opt.flush()
    engine.heal()
    with pytest.raises(StorageError, match="its checksum differs"):
        run.model[-1].weight.grad.sum()


@units
@pytest.mark.parametrize("fault", ["flip on disk", "lost write", "misdirected write"])
def test_spoilt_bytes_are_refused_until_a_checkpoint_is_loaded(fault, make, engine):
    run = Run(make, ENDS_IN_THE_STEP).step()
    engine.inject(fault)
    run.step().opt.flush()
    engine.heal()
    with pytest.raises(StorageError, match=r"failed 3 reads: its checksum differs.*load a checkpoint"):
        run.backward().opt.step()
    run.assert_refused()
    run.load().step(2).assert_identical()


@pytest.mark.parametrize("pages", [False, True])
def test_a_save_that_meets_a_bad_read_keeps_the_last_checkpoint_which_repairs_the_run(pages, swap_folder):
    run, checkpoint = Run(pages=pages).step(), swap_folder.with_name("checkpoint")
    run.opt.save(checkpoint)
    os.truncate(*swap_descriptors(swap_folder), 0)
    for message in ("failed 3 reads", "load a checkpoint first"):
        with pytest.raises(StorageError, match=message):
            run.opt.save(checkpoint)
    run.opt.load(checkpoint)
    run.step(2).assert_identical()


def test_a_bad_read_by_user_code_damages_the_optimizer_too(engine):
    run = Run().step()
    engine.inject("read error")
    with pytest.raises(StorageError, match="Input/output error"):
        run.opt.state[run.model[0].weight]["exp_avg"].sum()
    engine.heal()
    run.assert_refused()
    run.load().step().assert_identical()


def test_a_read_that_lacks_descriptors_has_lost_nothing(engine):
    run = Run().step()
    run.opt.flush()
    engine.inject("no descriptors")
    run.backward()
    with pytest.raises(StorageError, match="Too many open files") as raised:
        run.opt.step()
    assert not asks_for_a_checkpoint(raised.value)
    engine.heal()
    run.finish_step().assert_identical()


def test_a_truncated_file(swap_folder):
    run = Run().step()
    run.opt.flush()
    os.truncate(*swap_descriptors(swap_folder), 4096)
    with pytest.raises(StorageError, match="failed 3 reads"):
        run.backward().opt.step()
    run.assert_refused()
    run.load().step(2).assert_identical()


def test_a_held_state_dict_is_no_checkpoint(engine):
    """It shares the optimizer's tensors, which a step that stopped halfway has left stale."""
    run = Run().step()
    held = run.opt.state_dict()
    run.backward().fail_halfway(engine)
    run.opt.load_state_dict(held)
    with pytest.raises(StorageError, match="Load a checkpoint"):
        run.opt.step()
