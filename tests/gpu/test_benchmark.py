"""The GPU benchmark's own code. No time that it measures is checked, only those that it simulates."""

import importlib
import math
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from offloadctl.analysis.decoder import Decoder
from offloadctl.units import format_bytes
from tests.long import long

TINY = ["--width=64", "--layers=2", "--heads=2", "--feed-forward=512", "--vocabulary=600"]
TINY += ["--batch=1", "--sequence=8", "--steps=2", "--probe-mib=1"]

on_the_simulated_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param("simgpu:0", marks=pytest.mark.simulated_gpu)], indirect=True
)


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu_step")


@pytest.fixture
def run(benchmark_module, gpu, capsys):
    """In this process, which alone has the simulated device. `tamper` may change a mode's result."""

    def run(*options, tamper=lambda _title, result: result, predicts=False):
        runs = {}

        def runner(function, _timeout_seconds):
            result = function()
            if isinstance(result, benchmark_module.Run):
                title = function.args[0].title
                result = runs[title] = tamper(title, result)
            return result

        options = options if predicts else (*options, "--no-prediction")
        status = benchmark_module.main([f"--device={gpu}", *TINY, *options], runner)
        lines = capsys.readouterr().out.splitlines()
        return status, runs, lambda start: [line for line in lines if line.startswith(start)][-1]

    return run


@on_the_simulated_gpu
def test_each_mode_trains_with_its_state_where_it_says(run):
    status, runs, line = run("--modes", "half", "ram", "nvme", "cpu")
    assert status == 0
    plain = runs["no offload"]
    state_bytes = 8 * plain.parameters
    assert runs["half in RAM"].placed_bytes["cpu"] == pytest.approx(state_bytes / 2, rel=0.1)
    assert runs["all in RAM"].placed_bytes["cpu"] == runs["update_on: cpu"].placed_bytes["cpu"] == state_bytes
    assert runs["all on NVMe"].placed_bytes["nvme"] == state_bytes
    assert runs["all in RAM"].peak_bytes < runs["half in RAM"].peak_bytes
    for title in ("half in RAM", "all in RAM", "all on NVMe"):
        assert runs[title].losses == plain.losses
        assert line(title).endswith("equal")
    assert (len(plain.step_seconds), len(plain.losses)) == (2, 4)
    assert f"{format_bytes(state_bytes)} each way" in line("A step in RAM")
    assert "Simulated GPU" in line("PCIe")


@on_the_simulated_gpu
@pytest.mark.parametrize("error", [1e-6, math.nan])
def test_a_different_loss_shows_and_fails(run, error):
    def tamper(title, result):
        last = result.losses[-1] + (error if title == "all in RAM" else 0)
        return replace(result, losses=[*result.losses[:-1], last])

    status, _, line = run("--modes", "ram", tamper=tamper)
    assert status == 1
    assert "DIFFER" in line("all in RAM")


@on_the_simulated_gpu
@pytest.mark.parametrize("failing", ["no offload", "half in RAM"])
def test_a_failed_mode_is_a_row_and_the_others_go_on(run, benchmark_module, failing):
    def tamper(title, result):
        return benchmark_module.Failure("no luck") if title == failing else result

    status, _, line = run("--modes", "half", "ram", tamper=tamper)
    assert status == 1
    assert line(failing).endswith("FAILED: no luck")
    assert "FAILED" not in line("all in RAM")


@on_the_simulated_gpu
def test_without_time_one_step_is_still_measured(run):
    _, runs, _ = run("--modes", "ram", "--seconds=0")
    assert [len(result.step_seconds) for result in runs.values()] == [1, 1]


@on_the_simulated_gpu
def test_a_prediction_stands_beside_each_measurement(run):
    status, _, line = run("--modes", "ram", "nvme", "cpu", predicts=True)
    assert (status, line("At these rates").split()[-2:]) == (0, ["step", "simulated"])
    for title in ("no offload", "all in RAM", "all on NVMe", "update_on: cpu"):
        _, iteration, _, step = map(float, line(title).removeprefix(title).split()[::2])
        assert iteration > 0
        assert iteration >= step


@on_the_simulated_gpu
def test_the_prediction_follows_the_measured_link(benchmark_module, gpu):
    module = benchmark_module
    workload = module.Workload(gpu, module.Shape(256, 1, 4, 1024, 1024), batch=1, sequence=8, steps=2)
    pcie, kernels = module.PcieRates("", 2e3, 2e3, both=1e3), module.KernelRates(*[1e15] * 4, 1, 1 << 32)
    run = module.predict({"ram": module.MODES["ram"]}, workload, pcie, kernels, None)["ram"]
    assert 0.9 < sum(run.iteration_seconds) / 2 / (8 * run.parameters / pcie.both) < 2


@on_the_simulated_gpu
def test_a_peer_that_fails_is_shown_and_fails_nothing(run, benchmark_module, monkeypatch):
    real = benchmark_module.train
    failure = benchmark_module.Failure("no compiler")
    monkeypatch.setattr(
        benchmark_module, "train", lambda mode, *rest: failure if mode.peer else real(mode, *rest)
    )
    status, _, line = run("--modes", "zero")
    assert status == 0
    assert line("ZeRO-Offload").endswith("FAILED: no compiler")


@on_the_simulated_gpu
@pytest.mark.parametrize("is_installed", [False, True])
def test_zero_offload_takes_part_where_it_is_installed(benchmark_module, gpu, monkeypatch, is_installed):
    monkeypatch.setattr(benchmark_module, "find_spec", lambda _name: is_installed)
    assert ("zero" in benchmark_module.parse([f"--device={gpu}"]).modes) == is_installed


def losses_under_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    import gpu_step

    from tests.integrations import deepspeed_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed_accelerator.install()
    workload = gpu_step.Workload(torch.device("simgpu:0"), gpu_step.Shape(64, 2, 2, 512, 600), 1, 8, 3)
    return [gpu_step.train(gpu_step.MODES[name], workload, math.inf).losses for name in ("none", "zero")]


@long
@pytest.mark.simulated_gpu
def test_zero_offload_trains_the_same_model(benchmark_module):
    plain, zero = benchmark_module.in_fresh_process(losses_under_deepspeed)
    assert zero == pytest.approx(plain, abs=1e-3)


def test_the_default_model_has_about_a_billion_parameters(benchmark_module):
    with torch.device("meta"):
        model = Decoder(benchmark_module.Shape())
    assert sum(param.numel() for param in model.parameters()) == pytest.approx(1e9, rel=0.1)


def test_a_fresh_process_answers_or_says_why_not(benchmark_module):
    call, failure = benchmark_module.in_fresh_process, benchmark_module.Failure
    assert call(os.getppid, 120) == os.getpid()
    assert call(partial(int, "x"), 120).reason.startswith("ValueError: invalid literal")
    assert call(partial(os._exit, 7), 120) == failure("its process ended with status 7")
    assert call(signal.pause, 0) == failure("stopped after 0 s")
