"""Ctrl-C lets a save or a load end. A second leaves a good checkpoint, and a whole or refusing optimizer."""

import copy
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from offloadctl import StorageError
from tests.checkpoint.folders import strays_in
from tests.faults.test_interrupts import POINTS, at_line, ctrl_c, ctrl_c_twice
from tests.training import HALF_ON_DISK, Twins, assert_identical, bits


def contents(model, opt):
    return copy.deepcopy([dict(model.state_dict()), dict(sorted(opt.state_dict()["state"].items()))])


def which(model, opt, **candidates):
    """The name of the candidate that the run equals in full."""
    actual = contents(model, opt)
    first_weight = bits(actual[0]["0.weight"])
    name = next(name for name, each in candidates.items() if bits(each[0]["0.weight"]).equal(first_weight))
    assert_identical(actual, candidates[name])
    return name


def interruptions(prepare, call, interrupt=ctrl_c_twice, points=POINTS // 2):
    """Yields after each. They are spread over the call's lines, with one near each end."""
    prepare()
    with at_line(0, ctrl_c) as count:
        call()
    for share in (0.05, *(point / points for point in range(1, points)), 0.97):
        prepare()
        # The number of lines varies a little, so the last points may be missed.
        with suppress(KeyboardInterrupt), at_line(1 + int(share * count[0]), interrupt) as lines:
            call()
            assert lines[0] <= share * count[0], "the interrupt was swallowed"
        yield


@pytest.fixture
def runs(folder):
    """Two runs a step apart. The older has saved."""
    old, new = (Twins(policy=HALF_ON_DISK, pages=True).step(count) for count in (1, 2))
    old.opt.save(folder)
    return old, new, {"old": contents(*old.runs[0]), "new": contents(*new.runs[0])}


def test_one_interrupt_waits_for_the_end(runs, folder):
    old, new, candidates = runs
    for _ in interruptions(partial(old.opt.save, folder), partial(new.opt.save, folder), ctrl_c, 1):
        new.opt.load(folder)
        assert which(new.model, new.opt, **candidates) == "new"
    new.opt.save(folder)
    old.opt.save(older := folder.with_name("older"))
    for _ in interruptions(partial(old.opt.load, older), partial(old.opt.load, folder), ctrl_c, 1):
        assert which(old.model, old.opt, **candidates) == "new"


def test_during_a_save(runs, folder):
    old, new, candidates = runs
    reader, found = Twins(pages=True), Counter()
    for _ in interruptions(partial(old.opt.save, folder), partial(new.opt.save, folder)):
        reader.opt.load(folder)
        found[which(reader.model, reader.opt, **candidates)] += 1
        assert which(new.model, new.opt, **candidates) == "new"
    assert found["old"] >= POINTS // 4
    new.step().assert_identical()
    new.opt.save(folder)
    assert not strays_in(folder)


def test_during_a_load(runs, folder):
    old, new, candidates = runs
    new.opt.save(newer := folder.with_name("newer"))
    found = Counter()
    for _ in interruptions(partial(old.opt.load, newer), partial(old.opt.load, folder)):
        try:
            found[which(old.model, old.opt, **candidates)] += 1
        except StorageError:
            found["refused"] += 1
            for call in (old.opt.step, partial(old.opt.save, folder)):
                with pytest.raises(StorageError, match="load a checkpoint"):
                    call()
    assert found["new"]
    assert found["refused"]
    old.opt.load(folder)
    old.step().assert_identical()
