import errno
import os
from pathlib import Path

import pytest
import typer

from offloadctl.analysis.files import write_whole
from offloadctl.analysis.pictures import picture
from offloadctl.cli import output, policy
from offloadctl.cli.main import app
from offloadctl.errors import CapacityError, OffloadError, StorageError
from tests.test_layers import libraries_loaded_by


def subcommands(group, path=()):
    yield path
    for name, each in getattr(group, "commands", {}).items():
        yield from subcommands(each, (*path, name))


def test_help_and_policy_start_without_torch_or_matplotlib(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}')
    lines = [[*path, "--help"] for path in subcommands(typer.main.get_command(app))]
    assert ["policy", "check", "--help"] in lines
    lines += [["policy", "schema"], ["policy", "check", "configs/adaptive.yaml"]]
    lines += [["policy", "from-deepspeed", str(tmp_path / "ds.json")]]
    run = f"assert not any(app(line, standalone_mode=False) for line in {lines})"
    loaded = libraries_loaded_by(f"from offloadctl.cli.main import app; {run}")
    assert "typer" in loaded
    assert not loaded & {"torch", "matplotlib", "transformers"}


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (StorageError("[bold]one\n  two"), 2, "[bold]one two"),
        (CapacityError("too large"), 1, "too large"),
        (PermissionError(errno.EACCES, "Permission denied", "a\x1bb"), 2, r"a\x1bb: Permission denied"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line(command, monkeypatch, error, code, line):
    def fail():
        raise error

    monkeypatch.setattr(policy, "policy_schema", fail)
    outcome = command("policy", "schema")
    assert (outcome.code, outcome.error_line) == (code, f"offloadctl: {line}")


def test_a_closed_pipe_ends_quietly(start_command):
    reading, writing = os.pipe()
    os.close(reading)
    child = start_command("policy", "schema", stdout=writing)
    os.close(writing)
    assert child.stderr.read() == ""


def test_a_size_without_a_unit_is_refused(command):
    outcome = command("report", "log", "--tail", "14")
    assert outcome.code == 2
    assert "14GiB" in outcome.err


def test_json_is_strict(capsys):
    output.print_json({"path": Path("/a"), "ratio": float("inf")}, indent=None)
    assert capsys.readouterr().out == '{"path": "/a", "ratio": null}\n'


def test_an_interrupted_picture_leaves_the_old_one(tmp_path):
    (tmp_path / "t.png").write_text("old")
    with pytest.raises(KeyboardInterrupt), picture(tmp_path / "t.png"):
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def half_written(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", half_written)
    with pytest.raises(OffloadError, match="out: No space left"):
        write_whole(tmp_path / "out", b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through_and_a_private_file_stays_private(tmp_path):
    (tmp_path / "link").symlink_to(target := tmp_path / "target")
    target.touch(0o600)
    write_whole(tmp_path / "link", b"new")
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_ctrl_c_while_the_command_is_still_loading(start_command, tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    child = start_command("--help", cwd=tmp_path)
    assert (child.communicate(timeout=120), child.returncode) == (("", "offloadctl: interrupted\n"), 130)


def test_a_utf_16_policy_is_shown_in_an_ascii_locale(start_command, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "policy.yaml").write_text("log: /caf\xe9.jsonl", encoding="utf-16")
    child = start_command("policy", "check", "policy.yaml", cwd=tmp_path)
    assert "/caf\\xe9.jsonl" in child.communicate(timeout=120)[0]
    assert child.returncode == 0
