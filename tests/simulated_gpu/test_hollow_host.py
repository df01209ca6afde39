"""offloadctl on the hollow machine, through the benchmark that uses it."""

import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

from offloadctl.analysis.decoder import Shape
from tests.simulated_gpu.clock import Lane

pytestmark = pytest.mark.simulated_gpu

SHAPE = Shape(width=2048, layers=2, heads=16, feed_forward=8192, vocabulary=8192)
PARAMETERS = 2048 * (2 * (3 * 2048 + 3 * 8192 + 2) + 2 * 8192 + 1)


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("simulated_8b")


@pytest.fixture
def job(benchmark):
    machine = replace(benchmark.H100, rates=replace(benchmark.H100.rates, python_factor=0))
    return benchmark.Job(machine, None, batch=1, sequence=256, shape=SHAPE)


@pytest.mark.parametrize("tier", ["cpu", "nvme"])
def test_offloaded_state_keeps_the_lanes_busy_for_its_bytes(benchmark, job, tier):
    run = benchmark.measure(replace(job, policy={"placement": {tier: 1.0}}), warm_ups=2, iterations=2)
    state_bytes, rates = 12 * PARAMETERS, job.machine.rates
    assert run.placed_bytes[tier] == state_bytes
    for lane in (Lane.UPLOAD, Lane.DOWNLOAD):
        assert run.busy_seconds(lane) == pytest.approx(state_bytes / rates.upload, rel=0.1)
    disk_seconds = state_bytes / rates.disk_read + state_bytes / rates.disk_write if tier == "nvme" else 0
    assert run.busy_seconds(Lane.DISK) == pytest.approx(disk_seconds, rel=0.1)
    assert run.seconds >= 0.95 * max(map(run.busy_seconds, Lane))


def test_the_native_kernel_takes_30_bytes_a_parameter(benchmark, job):
    run = benchmark.measure(replace(job, policy={"update_on": "cpu"}), warm_ups=2, iterations=1)
    seconds = run.log.by_name()["adam_update"].seconds()
    assert seconds == pytest.approx(30 * PARAMETERS / job.machine.rates.host_memory, rel=0.1)


def test_the_benchmark_labels_its_table_and_shows_a_timeline(benchmark, job, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(benchmark.GPUS, "h100", replace(job, batch=32))
    options = "--gpus h100 --tokens 8k --modes default --warm-ups 2 --iterations 1 --timeline --traces"
    benchmark.main([*options.split(), str(tmp_path), "--policy", "placement: {cpu: 1.0}"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("SIMULATED")
    plain, (seconds, added) = float(lines[1].split()[4]), map(float, lines[2].split()[1:3])
    assert added == pytest.approx(seconds - plain, abs=0.02)
    strips = {name.strip(): strip for name, strip, _ in (line.split("|") for line in lines if "|" in line)}
    assert strips["upload"].strip()
    assert "#" in strips["kernels"]
    events = json.loads((tmp_path / "h100-8k-default.json").read_text())
    assert {"forward", "aten::mm", "pinned"} <= {event["name"] for event in events}


def test_paging_hides_under_the_passes_and_the_host_never_waits(benchmark, job):
    """The host is so far ahead that it sees no copy end, and many more are due than it has slots."""
    shape = Shape(width=1024, layers=8, heads=8, feed_forward=4096, vocabulary=1024)
    job = replace(job, shape=shape, batch=256, micro_batches=2, names_model=True)
    run = benchmark.measure(replace(job, policy={"placement": {"cpu": 1.0}}), warm_ups=2, iterations=1)
    assert not run.waits().intervals
    step_bytes = 16 * 1024 * (8 * (3 * 1024 + 3 * 4096) + 2 * 1024)
    assert run.link_alone_seconds() < 1.15 * step_bytes / job.machine.rates.upload
