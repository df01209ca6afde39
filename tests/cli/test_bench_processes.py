"""`bench` with real child processes: its peaks against the kernel's accounts, and how it ends."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from offloadctl.analysis.bench.fresh_process import in_fresh_process
from tests.cli.conftest import ROOT

SMALL = ["--model=builtin:16M", "--sequence=4", "--optimizer=adamw-fused"]
# What `/usr/bin/time -v` prints, from a process too small for its own peak to be inherited.
TIME = """
import os, sys
pid = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(pid, 0)
print(usage.ru_maxrss * 1024, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def timed(*modes):
    line = [sys.executable, "-c", TIME, "-m", "offloadctl", "bench", *SMALL, "--steps=1", "--json"]
    ended = subprocess.run(
        [*line, "--modes", ",".join(modes)], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert ended.returncode == 0, ended.stderr
    return *json.loads(ended.stdout)["rows"], int(ended.stderr.split()[-1])


@pytest.fixture
def must_stay_empty(swap_folder, monkeypatch):
    swap_folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(swap_folder))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    yield swap_folder
    assert list(swap_folder.iterdir()) == []


def test_the_disk_saves_ram_and_the_highest_peak_is_the_kernels(must_stay_empty):
    plain, on_disk, highest_bytes = timed("none", "nvme")
    assert plain["peak_rss_bytes"] == pytest.approx(highest_bytes, rel=0.005)
    # The wrapper's code and buffers take about a quarter of so small a saving, and malloc varies by a tenth.
    assert plain["peak_rss_bytes"] - on_disk["peak_rss_bytes"] > 0.55 * on_disk["disk_bytes"] > 0.5 * 8 * 16e6
    assert on_disk["losses_match"]


@pytest.mark.skipif(not os.environ.get("OFFLOADCTL_LONG_TESTS"), reason="set OFFLOADCTL_LONG_TESTS=1")
def test_the_saving_agrees_with_the_kernels_account_of_the_same_runs():
    (plain, plain_bytes), (on_disk, on_disk_bytes) = timed("none"), timed("nvme")
    saved_bytes = plain["peak_rss_bytes"] - on_disk["peak_rss_bytes"]
    assert saved_bytes == pytest.approx(plain_bytes - on_disk_bytes, rel=0.05)


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ctrl_c_is_one_line_and_leaves_nothing(start_command, must_stay_empty):
    plot = must_stay_empty / "plot.png"
    command = start_command("bench", *SMALL, "--modes=nvme-all", "--steps=100000", "--plot", plot)
    assert command.stderr.readline() == "Training in mode nvme-all\n"
    children = psutil.Process(command.pid).children
    wait_for(lambda: any("libtorch" in part.path for child in children() for part in child.memory_maps()))
    family = children(recursive=True)
    os.killpg(command.pid, signal.SIGINT)
    assert command.communicate(timeout=600) == ("", "offloadctl: interrupted\n")
    assert command.returncode == 130
    wait_for(lambda: all(map(has_ended, family)))


def test_a_child_ends_with_a_parent_that_was_killed():
    code = (
        "import functools, sys; from offloadctl.analysis.bench.fresh_process import in_fresh_process;"
        "in_fresh_process(functools.partial(exec, sys.argv[1]))"
    )
    child_code = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
    with subprocess.Popen(
        [sys.executable, "-c", code, child_code], cwd=ROOT, stderr=subprocess.PIPE
    ) as parent:
        child = psutil.Process(int(parent.stderr.readline()))
        parent.kill()
    wait_for(partial(has_ended, child))


def test_a_childs_ticks_arrive_and_its_printing_stays_off_stdout(capfd):
    ticks = []
    code = "from offloadctl.analysis.bench.fresh_process import tick; tick(); print('noise'); tick()"
    assert in_fresh_process(partial(exec, code), on_tick=lambda: ticks.append(1)) is None
    assert len(ticks) == 2
    assert capfd.readouterr() == ("", "noise\n")
