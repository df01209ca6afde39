import os
import signal

import pytest

from offloadctl.checkpoint.drafts import replacing


def save(target, content):
    with replacing(target) as file:
        file.write(content)


def age(folder):
    for path in folder.iterdir():
        os.utime(path, (0, 0))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_killed_save_keeps_the_old_file_and_a_later_one_removes_its_draft_alone(tmp_path):
    folder = tmp_path / "new" / "folder"
    save(folder / "last.ckpt", b"old")
    (folder / ".offloadctl-notes.draft").write_bytes(b"mine")
    if not (pid := os.fork()):
        with replacing(folder / "last.ckpt") as file:
            os.write(file.fileno(), b"half")
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    save(folder / "other.ckpt", b"soon")
    assert sorted(contents(folder).values()) == [b"half", b"mine", b"old", b"soon"]
    age(folder)
    save(folder / "other.ckpt", b"new")
    assert contents(folder) == {"last.ckpt": b"old", "other.ckpt": b"new", ".offloadctl-notes.draft": b"mine"}


def test_a_running_save_keeps_its_draft(tmp_path):
    folder = tmp_path / "folder"
    with replacing(folder / "slow") as file:
        os.write(file.fileno(), b"slow")
        age(folder)
        save(folder / "quick", b"quick")
    assert contents(folder) == {"slow": b"slow", "quick": b"quick"}


def test_a_failed_save_changes_nothing(tmp_path):
    folder = tmp_path / "folder"
    save(folder / "last", b"old")
    with pytest.raises(TypeError):
        save(folder / "last", "not bytes")
    assert contents(folder) == {"last": b"old"}
