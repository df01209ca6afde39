"""A full or failing disk loses nothing."""

import errno
import os

import pytest

from offloadctl import CapacityError, StorageError
from offloadctl.tiers.disk import DiskTier
from tests.faults.runs import UNITS, Run, descriptor_count, swap_descriptors
from tests.faults.simulation import asks_for_a_checkpoint
from tests.training import ADAPTIVE, ON_DISK

units = pytest.mark.parametrize("make", UNITS.values(), ids=UNITS)


def on(*folders):
    return ON_DISK | {"nvme": {"path": list(folders)}}


@units
@pytest.mark.parametrize("skip", [0, 3])
@pytest.mark.parametrize("steps", [0, 2], ids=["first step", "move"])
def test_a_full_disk_leaves_the_step_ready_to_retry(make, steps, skip, engine, monkeypatch):
    run = Run(make, ADAPTIVE).step(steps).backward()
    run.opt.set_policy(ON_DISK)
    if skip:  # So that the disk fills up after some blocks, each has to ask for its own space.
        monkeypatch.setattr(DiskTier, "expect", lambda *_: None)
    engine.inject("disk full", skip=skip)
    with pytest.raises(
        CapacityError, match=r"nvme: no folder can take .*No space left.*nvme\.path"
    ) as raised:
        run.opt.step()
    assert not asks_for_a_checkpoint(raised.value)
    engine.heal()
    run.finish_step().step().assert_identical()


@units
def test_a_step_needs_no_new_space(make, engine):
    run = Run(make).step()
    engine.inject("disk full")
    assert run.step(2).opt.stats().offload_fraction == 1
    run.assert_identical()


@units
@pytest.mark.parametrize("fault", ["disk full", "write error"])
def test_another_folder_takes_over(fault, make, engine, folders):
    engine.inject(fault, folder=folders[0])
    run = Run(make, on(*folders)).step(3)
    assert run.opt.stats().offload_fraction == 1
    assert engine.fired[fault]
    assert [len(swap_descriptors(folder)) for folder in folders] == [0, 1]
    run.assert_identical()


@units
@pytest.mark.parametrize("fault", ["write error", "no descriptors"])
def test_a_write_that_fails_once_is_repeated_in_place(fault, make, engine, caplog):
    run = Run(make, ON_DISK)
    engine.inject(fault, times=1)
    assert (run.step(2).opt.stats().offload_fraction, engine.fired[fault]) == (1, 1)
    run.assert_identical()
    assert "failed" not in caplog.text


@units
def test_a_write_with_nowhere_to_go_ends_the_step_and_asks_for_a_checkpoint(make, engine):
    run = Run(make).step().backward()
    run.fail_halfway(engine)
    run.assert_refused()
    run.load().step(2).assert_identical()


@pytest.mark.parametrize("healthy_folders", [0, 1])
def test_a_disk_that_stays_broken_is_logged_once_and_holds_nothing(healthy_folders, engine, folders, caplog):
    run = Run(policy=on(*folders[: 1 + healthy_folders])).step()
    engine.inject("write error", folder=folders[0])
    run.step().backward()
    held = []
    for _ in range(20):
        if healthy_folders:
            run.finish_step().opt.flush()
        else:
            with pytest.raises(StorageError):
                run.opt.step()
        run.opt._session.store.tiers.disk.collect()
        with run.opt._session.store.lock:  # or the monitor may have a file open
            held.append((descriptor_count(), run.opt._session.store.tiers._slabs.mapped_bytes))
    descriptors, slab_bytes = zip(*held, strict=True)
    assert len(set(slab_bytes)) == 1
    # What earlier tests have left may open a file for a moment, or close one.
    assert min(descriptors[-5:]) <= min(descriptors[:5])
    assert caplog.text.count("A write to") == 1
    run.assert_identical()


def test_a_disk_that_fails_to_give_space_back_disturbs_nothing(engine):
    run = Run().step()
    engine.inject("release error")
    # Some stays, because an empty file is only closed.
    run.opt.set_policy({"placement": {"cpu": "80%", "nvme": "20%"}})
    run.step().assert_identical()
    assert engine.fired["release error"]


def test_a_folder_that_stops_answering_takes_no_more(monkeypatch):
    def stale(_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    run = Run().backward()
    with monkeypatch.context() as patch:
        patch.setattr(os, "statvfs", stale)
        with pytest.raises(CapacityError, match="nvme"):
            run.opt.step()
    run.finish_step().assert_identical()


def test_a_folder_that_cannot_be_created_is_named(folders):
    run = Run(policy=on(folders[0] / "swap")).backward()
    folders[0].touch()
    with pytest.raises(StorageError, match=r"first/swap: Not a directory"):
        run.opt.step()
    folders[0].unlink()
    run.finish_step().assert_identical()
