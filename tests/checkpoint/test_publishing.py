"""A save replaces the last checkpoint atomically, and touches nothing that it did not write."""

import errno
import fcntl
import itertools
import os
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from offloadctl import AdaptiveOffload, CheckpointError
from offloadctl.checkpoint.publishing import JOURNAL
from tests.checkpoint.folders import MANIFEST, shards_of, strays_in
from tests.native.system import cached_page_count, set_limit, thread_ids
from tests.training import ADAPTIVE, ON_DISK, Twins


def marked(mark, size=1001, policy=None):
    """Its state and its group both hold the mark, so that a mixture of two saves would show."""
    param = nn.Parameter(torch.zeros(size))
    param.grad = torch.full_like(param, mark)
    opt = AdaptiveOffload(optim.SGD([{"params": [param], "mark": mark}], momentum=0.5), policy)
    opt.step()
    return opt


def mark_in(folder, size=1001, policy=None):
    with marked(-1, size, policy) as opt:
        opt.load(folder)
        (state,), mark = opt.state.values(), opt.param_groups[0]["mark"]
        assert state["momentum_buffer"].eq(mark).all()
    return mark


def test_only_its_own_files_are_replaced(folder, tmp_path):
    marked(1).save(tmp_path)
    marked(2).save(folder)
    shutil.copy(*shards_of(folder), folder / "backup.safetensors")
    shutil.copy(*shards_of(tmp_path), folder)
    for name in ("model.safetensors", "manifest.json", "offloadctl-0123456789abcdef.draft"):
        (folder / name).write_text("notes")
    others = strays_in(folder)
    marked(3).save(folder)
    assert strays_in(folder) == others
    assert len(others) == 5
    assert mark_in(folder) == 3


@pytest.mark.parametrize("name", [MANIFEST, JOURNAL])
def test_a_foreign_file_of_the_same_name_is_kept(name, folder):
    folder.mkdir()
    (folder / name).write_text('{"id": "0123456789abcdef"}')
    with pytest.raises(CheckpointError, match=f"{name} that offloadctl did not write"):
        marked(1).save(folder)
    assert [path.read_text() for path in folder.iterdir()] == ['{"id": "0123456789abcdef"}']


def test_a_damaged_checkpoint_can_be_saved_over(folder):
    marked(1).save(folder)
    os.truncate(folder / MANIFEST, 200)
    marked(2).save(folder)
    assert (mark_in(folder), strays_in(folder)) == (2, set())


def test_a_full_disk_leaves_the_old_checkpoint_and_a_usable_optimizer(folder):
    twins = Twins(policy=ADAPTIVE).step()
    twins.opt.save(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    set_limit(resource.RLIMIT_FSIZE, 100_000)
    try:
        with pytest.raises(CheckpointError, match="File too large"):
            twins.step().opt.save(folder)
    finally:
        set_limit(resource.RLIMIT_FSIZE, limit)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    twins.step().assert_identical()


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_whichever_sync_fails_one_whole_checkpoint_remains(error, folder, monkeypatch):
    fsync, marks = os.fsync, []
    for failing in range(7):
        marked(1).save(folder)
        assert not strays_in(folder)
        calls = itertools.count()

        def fail_once(fd, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error
            fsync(fd)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_once)
            try:
                marked(2).save(folder)
                assert mark_in(folder) == 2
            except (CheckpointError, KeyboardInterrupt):
                marks.append(mark_in(folder))
    assert marks == sorted(marks)
    assert set(marks) == {1, 2}


def test_everything_is_durable_before_it_counts(folder, monkeypatch):
    marked(1).save(folder)
    events, fsync, replace, unlink = [], os.fsync, Path.replace, Path.unlink

    def note(action, path):
        events.extend([f"{action} {path.suffix or 'folder'}"] * path.exists())

    monkeypatch.setattr(
        os, "fsync", lambda fd: (note("sync", Path(f"/proc/self/fd/{fd}").resolve()), fsync(fd))
    )
    monkeypatch.setattr(Path, "replace", lambda path, to: (note("rename", path), replace(path, to)))
    monkeypatch.setattr(Path, "unlink", lambda path, **how: (note("remove", path), unlink(path, **how)))
    marked(2).save(folder)
    assert [event for event, _ in itertools.groupby(events)] == [
        *("sync .saving", "sync .safetensors", "sync .draft", "sync folder", "rename .draft"),
        *("sync folder", "remove .safetensors", "remove .saving"),
    ]


def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("has_locks", [True, False])
def test_saves_and_loads_at_the_same_time(has_locks, folder, monkeypatch):
    def keep_saving(opt):
        for _ in range(8):
            opt.save(folder)

    marked(1).save(folder)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(keep_saving, marked(mark)) for mark in (1, 2, 3)]
        while not all(save.done() for save in saves):
            assert mark_in(folder) in (1, 2, 3)
    assert [save.result() for save in saves] == [None] * 3
    assert mark_in(folder) in (1, 2, 3)
    assert not (has_locks and strays_in(folder))


@pytest.mark.parametrize(
    ("engine", "is_direct"), [("auto", True), ("threads", True), ("aiofiles", True), ("auto", False)]
)
def test_no_page_cache_thread_or_descriptor_is_left(engine, is_direct, folder, monkeypatch):
    def without_direct_io(fd, command, flags=0, real=fcntl.fcntl):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, command, flags)

    def assert_nothing_is_left():
        with shards_of(folder)[0].open("r+b") as file:
            assert cached_page_count(file.fileno()) == 0
        # The monitor holds a file for a moment when it reads a sensor.
        assert any(
            len(list(Path("/proc/self/fd").iterdir())) <= descriptors or time.sleep(0.01) for _ in range(1000)
        )
        # The kernel lists a thread for a moment after it was joined.
        assert any(len(thread_ids()) <= threads or time.sleep(0.01) for _ in range(1000))

    if not is_direct:
        monkeypatch.setattr(fcntl, "fcntl", without_direct_io)
    # Larger than all buffers together.
    size, policy = 5_000_001, {"nvme": {"engine": engine}}
    opt = marked(1, size, policy)
    descriptors, threads = len(list(Path("/proc/self/fd").iterdir())), len(thread_ids())
    opt.save(folder)
    assert_nothing_is_left()
    assert mark_in(folder, size, policy | ON_DISK) == 1
    assert_nothing_is_left()
