import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing

import pytest
import torch

from offloadctl import AdaptiveOffload
from offloadctl.analysis.decoder import Decoder, Shape
from offloadctl.analysis.history import History
from offloadctl.analysis.log_file import LogFile, Record
from offloadctl.cli import report as report_command
from offloadctl.sensors import REFRESH_SECONDS
from offloadctl.units import MiB, format_bytes
from tests import simulated_gpu
from tests.cli.conftest import ROOT
from tests.cli.logs import STARTED, append, move, svg_text
from tests.training import Twins, mlp


def test_the_example_is_reported_as_it_ran(command, log):
    line = [sys.executable, ROOT / "examples/pressure.py", "--width", "768", "--steps", "18", "--log", log]
    printed = subprocess.check_output(
        line, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True, timeout=600
    )
    percents = [int(percent) for percent in re.findall(r"\((\d+)%\)", printed)]
    summary = command("report", log, "--json").json
    assert summary["steps"] == len(percents)
    assert summary["most_offload_fraction"] >= max(percents) / 100 - 0.01 > 0.3
    assert {(each["source"], each["target"], each["reason"]) for each in summary["moves"]} == {
        ("cpu", "nvme", "short of room under cpu.limit"),
        ("nvme", "cpu", "room returned under cpu.limit"),
    }
    net_bytes = sum(each["bytes"] * (1 if each["target"] == "nvme" else -1) for each in summary["moves"])
    assert net_bytes == summary["ranks"][0]["bytes"]["nvme"]
    state_bytes = sum(summary["ranks"][0]["bytes"].values())
    quiet_bytes = json.loads(log.read_text().splitlines()[0])["limits"]["cpu"]["used_bytes"] - state_bytes
    assert summary["most_other_bytes"]["cpu"] > quiet_bytes + state_bytes / 2
    assert all(seconds > 0 for seconds in summary["seconds_per_step"].values())
    logged_seconds = sum(summary["seconds_per_step"].values()) * summary["steps"]
    assert logged_seconds == pytest.approx(summary["ended"] - summary["started"], rel=0.2)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)
def test_a_neighbour_on_the_gpu_is_the_reason_for_a_move(command, log, gpu, tmp_path):
    twins = Twins(policy={"log": log, "gpu": {"reserve": "1MiB"}}, model=mlp(gpu)).step(2)
    limit = twins.opt.stats().limits[str(gpu)]
    twins.opt.set_policy({"log": log, "gpu": {"reserve": limit.limit_bytes - 64 * MiB}})
    twins.step()
    simulated_gpu.set_neighbour_bytes(64 * MiB)
    time.sleep(REFRESH_SECONDS)
    twins.step(3)
    outcome = command("report", log, "--plot", tmp_path / "t.svg")
    moved = format_bytes(twins.opt.stats().bytes["cpu"])
    assert re.search(rf"{moved} +GPU to RAM +short of room under GPU memory \(simgpu:0\)", outcome.out)
    assert "GPU headroom under GPU memory (simgpu:0)" in svg_text(tmp_path / "t.svg")


def test_the_tables_add_up_the_ranks(command, log, record):
    for step in range(1, 11):
        for rank in (0, 1, 3):
            moves = [move(10 * MiB)] * (step in (3, 4, 9))
            append(
                log,
                record(step, rank=rank, nvme=rank * 10 * MiB, free=(200 + step - rank) * MiB, moves=moves),
            )
    outcome = command("report", log)
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.code == 0
    assert rows[0].startswith("Run 1 of 1: 10 steps on 3 ranks in 10.0 s")
    for start in (
        "3 10 70 MiB 30 MiB 30% 30%",
        "RAM 198 MiB 100 MiB",
        "3-4 0-1, 3 60 MiB RAM to NVMe short of room under cpu.limit (in the step)",
        "9 0-1, 3 30 MiB RAM to NVMe",
        "waiting for the disk 100 ms 10%",
        "forward, backward and the rest 690 ms 69%",
    ):
        assert any(row.startswith(start) for row in rows), start
    assert command("report", log, "--rank", 1, "--json").json["moved_bytes"] == 30 * MiB
    assert command("report", log, "--rank", 2).error_line.endswith("only these ranks: 0-1, 3")


def test_offloaded_activations_are_shown_as_a_real_run_logged_them(command, log, swap_folder, tmp_path):
    model = Decoder(Shape(width=64, layers=2, heads=1, feed_forward=128, vocabulary=64))
    policy = {"log": log, "placement": {"nvme": "100%"}, "offload": ["activations"]}
    offloaded = []
    with AdaptiveOffload(
        torch.optim.SGD(model.parameters()), policy | {"nvme": {"path": swap_folder}}, model=model
    ) as opt:
        for batch in (2, 8, 2):
            model(torch.randint(64, (batch, 65))).backward()
            opt.step()
            offloaded.append(opt.stats().activation_bytes["nvme"])
    assert 0 < offloaded[-1] < max(offloaded)
    assert command("report", log, "--json").json["most_activation_bytes"] == {
        "cpu": 0,
        "nvme": max(offloaded),
    }
    outcome = command("report", log, "--plot", tmp_path / "t.svg")
    assert re.search(rf"0 +{format_bytes(offloaded[-1])} +{format_bytes(max(offloaded))}", outcome.out)
    assert "Offloaded activations" in svg_text(tmp_path / "t.svg")


def test_a_log_from_before_activations_moved_shows_none(command, log, record, tmp_path):
    fields = json.loads(record(1))
    del fields["activation_bytes"]
    log.write_text(json.dumps(fields))
    assert command("report", log, "--json").json["most_activation_bytes"] == {"cpu": 0, "nvme": 0}
    assert "activations" not in command("report", log, "--plot", tmp_path / "t.svg").out
    assert "Offloaded activations" not in svg_text(tmp_path / "t.svg")


def test_ranks_that_move_for_their_own_gpus_share_a_row(command, log, record):
    for rank in range(8):
        reason = f"short of room under GPU memory (cuda:{rank})"
        append(log, record(1, rank=rank, moves=[move(MiB, reason, "gpu", "cpu")]))
    (merged,) = command("report", log, "--json").json["moves"]
    assert (merged["reason"], merged["bytes"]) == ("short of room under GPU memory", 8 * MiB)


def test_several_calls_in_an_iteration_are_one_step(command, log, record):
    for step in (1, 2):
        for call, seconds in enumerate((0.1, 0.3, 0.4)):
            append(log, record(step, time=STARTED + step + call / 3, step_phases={"computing": seconds}))
    summary = command("report", log, "--json").json
    assert (len(summary["ranks"]), summary["steps"]) == (1, 2)
    assert summary["seconds_per_step"]["computing"] == pytest.approx(0.4)


def test_runs_appended_to_one_file_are_told_apart(command, log, record):
    """The first was killed in the middle of a line, and the second has the same process ids."""
    append(log, record(1), record(2), record(3)[:90])
    append(log, *(record(step, rank=rank, started=STARTED + 60) for step in range(1, 6) for rank in (0, 1)))
    outcome = command("report", log, "--json")
    assert [(run["steps"], run["ranks"]) for run in outcome.json["runs"]] == [(2, [0]), (5, [0, 1])]
    assert (outcome.json["run"], outcome.json["steps"]) == (2, 5)
    assert outcome.err == f"{log}: skipped 1 damaged line\n"
    assert command("report", log, "--run", 1, "--json").json["steps"] == 2
    assert command("report", log, "--run", 3).error_line.endswith("the log has 2 runs")


def test_the_logs_of_several_nodes_and_the_parts_of_a_rotated_one_make_one_run(command, tmp_path, record):
    old, new, other = (tmp_path / name for name in ("log.1", "log", "other"))
    append(old, record(1), record(2, moves=[move(MiB)]))
    append(new, record(2, moves=[move(MiB)]), record(3))
    append(other, record(1, rank=1, host="other"))
    os.utime(old, (0, 0))
    summary = command("report", new, other, old, "--json").json
    assert ([rank["steps"] for rank in summary["ranks"]], summary["moved_bytes"]) == ([3, 1], MiB)


def test_a_record_with_only_the_fields_of_stats_is_enough(command, log, record, tmp_path):
    def bare(line):
        fields = json.loads(line)
        for name in ("rank", "host", "started", "moves", "step_phases", "between_steps"):
            del fields[name]
        del fields["limits"]["cpu"]["least_free_bytes"]
        return json.dumps(fields).encode() + b"\n"

    append(log, *map(bare, [record(1), record(2), record(1, started=STARTED + 60)]))
    summary = command("report", log, "--json", "--plot", tmp_path / "t.pdf").json
    assert [run["steps"] for run in summary["runs"]] == [2, 1]
    assert (tmp_path / "t.pdf").read_bytes().startswith(b"%PDF")


def test_a_half_written_last_line_is_skipped(command, log, record):
    append(log, record(1), record(2)[:-9])
    outcome = command("report", log, "--json")
    assert (outcome.code, outcome.json["steps"]) == (0, 1)
    assert outcome.err == f"{log}: skipped the half-written last line\n"


def test_a_log_that_an_editor_saved_reads_the_same(command, log, record):
    append(log, b"\xef\xbb\xbf", record(1)[:-1], b"\r\n\r\n", record(2)[:-1])
    summary = command("report", log, "--json").json
    assert (summary["steps"], summary["skipped_lines"]) == (2, 0)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b'{"event": "st', "has only a half-written record"),
        (b"cpu: {limit: 4GiB}\n", "is not an offloadctl log"),
        (b'{"event": "step", "loss": 1.5}\n', "is not an offloadctl log"),
        (b"\x1f\x8b\x08", "is not an offloadctl log"),
    ],
)
def test_a_file_without_a_record_is_one_line(command, log, content, complaint):
    if content is not None:
        log.write_bytes(content)
    outcome = command("report", log, "--plot", log.with_name("t.png"))
    assert outcome.code == 2
    assert complaint in outcome.error_line
    assert set(log.parent.iterdir()) <= {log}


def test_a_huge_file_of_another_kind_is_refused_unread(log):
    with log.open("wb") as file:
        file.truncate(1 << 34)
    with closing(LogFile(log)) as file, pytest.raises(Exception, match="not an offloadctl log"):
        list(file.records())
    assert file.read_bytes <= MiB


@pytest.mark.parametrize(("name", "complaint"), [("no/t.png", "there is no folder"), ("t.bmp", ".png, .svg")])
def test_a_bad_picture_name_is_refused_before_reading(command, log, name, complaint):
    assert complaint in command("report", log, "--plot", log.parent / name).error_line


def test_the_picture_and_tables_keep_text_as_it_is(command, log, record, tmp_path):
    reason = r"[red]$\frac{$ [/x]"
    append(log, record(1), record(2, nvme=MiB, moves=[move(MiB, reason + "\x1b[2J")]))
    outcome = command("report", log, "--plot", tmp_path / "t.svg")
    assert reason + r"\x1b[2J" in outcome.out
    assert {reason + r"\x1b[2J", "step 2", "1 MiB RAM to NVMe", "Offload fraction"} <= set(
        svg_text(tmp_path / "t.svg")
    )


def test_tail_reads_only_the_end(command, log, record):
    lines = [record(step, moves=[move(MiB)]) for step in range(10, 30)]
    append(log, *lines)
    for extra_bytes in (0, 50):
        summary = command("report", log, "--tail", f"{3 * len(lines[0]) + extra_bytes}B", "--json").json
        assert (summary["moved_bytes"], summary["skipped_lines"]) == (3 * MiB, 0)
    assert "raise --tail" in command("report", log, "--tail", "100B").error_line


def test_a_long_log_keeps_its_spikes_and_totals_in_bounded_memory(record):
    history, steps = History(), 6000
    usual = Record.model_validate_json(record(1))
    moving = Record.model_validate_json(record(1, moves=[move(MiB)]))
    spike = Record.model_validate_json(record(1, nvme=90 * MiB, free=MiB, moves=[move(90 * MiB)]))
    tracemalloc.start()
    for step in range(1, steps + 1):
        like = spike if step == 1001 else usual if step % 4 else moving
        history.add(like.model_copy(update={"steps": step, "time": STARTED + step}))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * MiB
    (run,) = history.runs()
    tight = {step: sample for step, sample in run.timeline().items() if sample.offload_fraction}
    assert [(step, s.bytes["nvme"], s.headroom["cpu"].free_bytes) for step, s in tight.items()] == [
        (993, 90 * MiB, MiB)
    ]
    assert run.total().seconds["computing"] == pytest.approx(0.2 * steps)
    episodes, forgotten = run.episodes()
    assert len(episodes) + forgotten == steps // 4
    assert max(episode.bytes for episode in episodes) == 91 * MiB
    assert episodes[-1].last_step == steps


def test_following_survives_what_happens_to_a_log(log, record):
    with closing(LogFile(log)) as file:

        def news():
            return [each.steps for each in file.new_records()]

        assert news() == []
        append(log, record(1), record(2)[:50])
        assert news() == [1]
        append(log, record(2)[50:])
        assert news() == [2]
        log.write_bytes(record(3) + record(4) + record(5))
        assert news() == [3, 4, 5]
        log.write_bytes(b"")
        assert news() == []
        append(log, record(6))
        rotated = log.rename(log.with_suffix(".1"))
        assert news() == [6]
        log.touch()
        assert news() == []
        append(rotated, record(7))
        append(log, record(8))
        assert news() == [7, 8]
        assert file.damaged_lines == 0


def test_following_prints_each_change_of_the_latest_run(command, log, record, monkeypatch):
    writes = [[record(1), record(1, rank=1)], [], [record(2, rank=1)], [record(1, started=STARTED + 60)]]

    def between_polls(_):
        if not writes:
            raise KeyboardInterrupt
        append(log, *writes.pop(0))

    monkeypatch.setattr(report_command, "sleep", between_polls)
    outcome = command("report", log, "--follow", "--json")
    states = [[rank["steps"] for rank in json.loads(line)["ranks"]] for line in outcome.out.splitlines()]
    assert states == [[1, 1], [1, 2], [1]]
    assert outcome.err.splitlines() == [f"Waiting for a record in {log}", "offloadctl: interrupted"]


def test_following_refuses_what_can_never_be_a_log(command, log):
    assert "not a regular file" in command("report", log.parent, "--follow").error_line
    log.write_text("cpu: auto\n")
    assert "not an offloadctl log" in command("report", log, "--follow").error_line


def test_following_in_a_terminal_until_ctrl_c(start_command, log, record, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    child, screen = start_command("report", log, "-f", stdout=theirs), b""
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123

        def until(text):
            nonlocal screen
            while text not in screen:
                screen += terminal.read(4096)

        until(b"Waiting for")
        append(log, record(1, nvme=37 * MiB), record(1, rank=1, nvme=41 * MiB))
        until(b"37%")
        until(b"41%")
        child.send_signal(signal.SIGINT)
        until(b"\x1b[?25h")  # The cursor is back.
        assert (child.wait(timeout=120), child.stderr.read()) == (130, "offloadctl: interrupted\n")
