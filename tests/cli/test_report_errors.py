import json

import pytest

from offloadctl.cli import report as report_command
from tests.cli.logs import STARTED, append, svg_text

MESSAGE = (
    "cpu: training needs at least 2 GiB, but cpu.limit allows 1 GiB. In use: parameters 600 MiB, "
    "activations, data and libraries 400 MiB. To fit: raise cpu.limit by at least 1.1 GiB."
)


@pytest.fixture
def error(record):
    def make(steps, message=MESSAGE, later=0.5, **changes):
        time = changes.get("started", STARTED) + steps + later
        fields = json.loads(record(steps, event="error", decision=message, time=time, **changes))
        del fields["between_steps"]
        return json.dumps(fields).encode() + b"\n"

    return make


def test_an_error_comes_before_the_tables(command, log, record, error):
    append(log, record(1), record(2), error(2))
    outcome = command("report", log)
    assert (outcome.code, outcome.out.splitlines()[2:4]) == (0, ["Error after step 2:", MESSAGE])
    summary = command("report", log, "--json").json
    expected = {"message": MESSAGE, "time": STARTED + 2.5, "steps": 2, "ranks": [0], "count": 1}
    assert (summary["errors"], summary["error_count"], summary["steps"]) == ([expected], 1, 2)
    assert summary["seconds_per_step"]["computing"] == pytest.approx(0.2)


def test_other_decisions_are_no_errors(command, log, record):
    append(log, record(1), record(1, event="pressure", decision="in forward", time=STARTED + 1.5))
    assert "Error" not in command("report", log).out
    assert command("report", log, "--json").json["errors"] == []


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "changes", [{}, {"limits": {}, "bytes": {}, "step_phases": {}}], ids=["full", "empty"]
)
def test_a_job_that_was_refused_at_wrapping(command, log, error, tmp_path, changes):
    append(log, error(0, **changes))
    outcome = command("report", log, "--plot", tmp_path / "t.svg")
    assert outcome.code == 0
    assert outcome.out.startswith("Run 1 of 1: 0 steps")
    assert f"Error before the first step:\n{MESSAGE}\n" in outcome.out
    assert f"Error before the first step: {MESSAGE}" in " ".join(svg_text(tmp_path / "t.svg"))
    assert [each["message"] for each in command("report", log, "--json").json["errors"]] == [MESSAGE]


def test_a_message_is_shown_as_text(command, log, error, tmp_path):
    message = r"[red]$\frac{$ [/x] :smile:"
    append(log, error(0, message + "\x1b[2J"))
    assert message + r"\x1b[2J" in command("report", log, "--plot", tmp_path / "t.svg").out
    assert message + r"\x1b[2J" in " ".join(svg_text(tmp_path / "t.svg"))
    assert command("report", log, "--json").json["errors"][0]["message"] == message + "\x1b[2J"


def test_ranks_with_the_same_message_share_it(command, log, error):
    append(log, error(3, rank=0), error(3, rank=1), error(3, "another", later=0.6, rank=2))
    out = command("report", log).out
    assert f"Error, 2 times, the last after step 3 on ranks 0-1:\n{MESSAGE}\n" in out
    assert "Error after step 3 on rank 2:\nanother\n" in out
    assert MESSAGE not in command("report", log, "--rank", 2).out


def test_of_many_errors_the_latest_are_kept_and_all_are_counted(command, log, error):
    append(log, *(error(step, f"number {step}.") for step in range(100)))
    summary, out = command("report", log, "--json").json, command("report", log).out
    assert [each["steps"] for each in summary["errors"]] == list(range(84, 100))
    assert summary["error_count"] == 100
    assert "95 earlier errors" in out
    assert [step for step in range(100) if f"number {step}." in out] == list(range(95, 100))


def test_an_error_belongs_to_its_own_run(command, log, record, error):
    append(log, error(0), record(1, started=STARTED + 60))
    summary = command("report", log, "--json").json
    assert (summary["errors"], [run["error_count"] for run in summary["runs"]]) == ([], [1, 0])
    assert MESSAGE in command("report", log, "--run", 1).out


def test_following_shows_an_error(command, log, record, error, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(report_command, "sleep", interrupt)
    append(log, record(1), error(1))
    assert MESSAGE in " ".join(command("report", log, "--follow").out.split())
    assert command("report", log, "--follow", "--json").json["errors"][0]["message"] == MESSAGE
