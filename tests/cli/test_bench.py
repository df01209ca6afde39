"""`bench` with its modes trained in this process, where every figure but a peak means what it says."""

import json
import os
import signal
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from rich.console import Console

from offloadctl import AdaptiveOffload
from offloadctl.analysis.bench import comparison, training
from offloadctl.analysis.bench.fresh_process import Failure, in_fresh_process
from offloadctl.analysis.bench.results import PARTS, Run
from offloadctl.analysis.decoder import Decoder, Shape
from offloadctl.errors import OffloadError
from offloadctl.units import MiB
from tests import simulated_gpu

TINY = ["--model=builtin:1M", "--sequence=4", "--steps=1"]


@pytest.fixture
def bench(command, monkeypatch):
    """`instead` maps a mode's name to a function of its training, whose result stands for the process's."""
    wrappers = []

    class Recorded(AdaptiveOffload):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            wrappers.append(self)

    def here(function):
        if torch.accelerator.is_available():
            torch.get_device_module(torch.accelerator.current_accelerator()).reset_peak_memory_stats()
        try:
            return function()
        except OffloadError as error:
            return Failure.of(error)
        finally:
            while wrappers:
                wrappers.pop().close(discard=True)

    def run(*arguments, **instead):
        def runner(function, on_tick=None):
            name = getattr(function.args[1], "name", None)
            return instead.get(name, lambda train: train())(partial(here, function))

        monkeypatch.setattr(comparison, "in_fresh_process", runner)
        return command("bench", *TINY, "--device=cpu", *arguments)

    monkeypatch.setattr(training, "AdaptiveOffload", Recorded)
    # The command's own changes to the environment are meant for a process that ends.
    with mock.patch.dict(os.environ):
        yield run


def by_mode(outcome):
    return {row["mode"]: row for row in outcome.json["rows"]}


def test_each_mode_puts_the_bytes_where_it_says(bench, device, swap_folder):
    outcome = bench("--json", "--device", device)
    rows, weight_bytes = by_mode(outcome), 4 * outcome.json["setup"]["parameters"]
    assert outcome.code == 0
    assert list(rows) == ["none", "cpu", "nvme", "nvme-all", "adaptive"]
    assert [row["losses_match"] for row in rows.values()] == [None, True, True, True, True]

    def in_weights(mode, memory):
        parts = rows[mode]["runs"][0]["parts"][memory]
        return [round(parts[kind] / weight_bytes) for kind in ("parameters", "gradients", "optimizer")]

    home = "cpu" if device.type == "cpu" else "gpu"
    assert in_weights("none", home) == in_weights("adaptive", home) == [1, 1, 2]
    assert in_weights("cpu", "cpu") == ([1, 1, 2] if home == "cpu" else [0, 0, 2])
    assert in_weights("nvme", home) == [1, 1, 0]
    assert in_weights("nvme-all", home) == in_weights("nvme-all", "cpu") == [0, 0, 0]
    assert rows["nvme-all"]["runs"][0]["parts"]["cpu"]["staging"] < weight_bytes
    for figure in ("disk_bytes", "written_bytes_per_step"):
        assert [round(row[figure] / weight_bytes) for row in rows.values()] == [0, 0, 2, 4, 0]
    assert any("same placement" in note for note in outcome.json["notes"]) == (home == "cpu")
    if home == "gpu":
        assert rows["none"]["peak_gpu_bytes"] - rows["nvme"]["peak_gpu_bytes"] > 1.5 * weight_bytes
    assert not swap_folder.exists()


@pytest.mark.parametrize(
    ("precision", "optimizer", "state_bytes"),
    [
        ("autocast", "sgd-momentum", 4),
        ("bf16", "adamw-fused", 12),
        ("fp16", "sgd", 4),
        ("pure-bf16", "adamw", 4),
        ("fp32", "adafactor", 0),
    ],
)
def test_precision_and_optimizer_set_the_state(bench, precision, optimizer, state_bytes):
    outcome = bench("--json", "--modes=none,nvme", "--precision", precision, "--optimizer", optimizer)
    row = by_mode(outcome)["nvme"]
    assert row["losses_match"]
    assert round(row["disk_bytes"] / outcome.json["setup"]["parameters"]) == state_bytes


def test_a_mode_whose_steps_go_wrong_is_found_out(bench, monkeypatch):
    monkeypatch.setattr(AdaptiveOffload, "step", lambda self: None)
    outcome = bench("--modes=none,cpu")
    assert outcome.code == 1
    assert "DIFFER" in outcome.out
    assert bench("--modes=none,cpu", "--any-kernels").code == 0


def test_every_way_to_run_out_of_memory_is_a_row(bench, monkeypatch):
    def killed(_):
        return in_fresh_process(partial(signal.raise_signal, signal.SIGKILL))

    def refused_by_malloc(train):
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "forward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
            return train()

    outcome = bench(
        "--modes=none,cpu,nvme,adaptive", "--cpu-limit=20MiB", "--json", none=killed, cpu=refused_by_malloc
    )
    rows = by_mode(outcome)
    assert [row["status"] for row in rows.values()] == [
        "out of memory",
        "out of memory",
        "ok",
        "out of memory",
    ]
    assert "SIGKILL" in rows["none"]["reason"]
    assert "allocate" in rows["cpu"]["reason"]
    assert "cpu.limit" in rows["adaptive"]["reason"]
    assert (outcome.code, outcome.json["recommendation"]["mode"]) == (1, None)


def test_a_crash_is_a_problem_and_not_a_lack_of_memory(bench):
    outcome = bench("--modes=none,cpu", cpu=lambda _: in_fresh_process(partial(sys.exit, 7)))
    assert outcome.code == 1
    assert "cpu failed: its process ended with status 7" in outcome.out


@pytest.mark.parametrize("gpu", [pytest.param("simgpu:0", marks=pytest.mark.simulated_gpu)], indirect=True)
def test_on_a_gpu_too_small_for_the_state_an_offloading_mode_is_recommended(bench, gpu, tmp_path):
    simulated_gpu.set_capacity(14 * MiB)
    outcome = bench("--device", gpu, "--modes=none,cpu", "--plot", tmp_path / "gpu.svg")
    assert outcome.code == 0
    assert "none ran out of memory" in outcome.out
    assert "Use cpu" in outcome.out
    assert "<!-- Peak GPU memory -->" in (tmp_path / "gpu.svg").read_text()


@pytest.mark.parametrize("gpu", [pytest.param("simgpu:0", marks=pytest.mark.simulated_gpu)], indirect=True)
def test_only_adaptive_fits_a_batch_whose_activations_overflow_the_gpu(bench, gpu):
    job = ("--device", gpu, "--batch=16", "--sequence=64", "--model=builtin:1M")
    plain = by_mode(bench(*job, "--json", "--modes=none"))["none"]
    limit = f"--gpu-limit={plain['peak_gpu_bytes'] * 4 // 5 // MiB}MiB"
    refused = bench(*job, limit, "--json", "--modes=none,nvme").json["recommendation"]
    assert "adaptive, which moves activations" in refused["text"]
    outcome = bench(*job, limit, "--json", "--modes=none,adaptive")
    rows = by_mode(outcome)
    assert (outcome.json["recommendation"]["mode"], rows["adaptive"]["losses_match"]) == ("adaptive", True)
    assert rows["none"]["activation_bytes"] == 0 < rows["adaptive"]["activation_bytes"]
    assert any("of activations" in note for note in outcome.json["notes"])
    assert "Activations that left in a step" in bench(*job, limit, "--modes=adaptive").out


def test_a_sweep_trains_under_falling_limits(bench, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "SWEEP_POINTS", 2)
    outcome = bench("--device", gpu, "--modes=nvme", "--sweep", "--json", "--plot", tmp_path / "sweep.svg")
    swept = [row for row in outcome.json["rows"] if row["is_sweep"]]
    limits = [row["gpu_limit_bytes"] for row in swept]
    assert len(limits) == 2
    peaks = {mode: row["peak_gpu_bytes"] for mode, row in by_mode(outcome).items()}
    assert peaks["none"] + MiB > limits[0] > limits[1] > peaks["nvme"]
    assert all(row["losses_match"] and row["peak_gpu_bytes"] <= row["gpu_limit_bytes"] for row in swept)
    assert "Memory saved against time lost" in (tmp_path / "sweep.svg").read_text()


def measured(peak_mib, *seconds):
    """Stands for a machine on which a mode takes this much."""
    parts = {"cpu": dict.fromkeys(PARTS, 0) | {"parameters": peak_mib * MiB}}
    return lambda _: Run(peak_mib * MiB, None, parts, 0, 0, 0, 0, 0, {}, None, list(seconds), [1.0])


@pytest.mark.parametrize(
    ("limit", "adaptive_seconds", "mode", "words"),
    [
        ("101GiB", (1,), "adaptive", "fits in 100 GiB of RAM without offloading"),
        ("90GiB", (5, 6), "nvme", "needs 40 GiB (40%) less RAM, and a step takes 2.50 times as long"),
        ("90GiB", (2.9, 4), "adaptive", "Use adaptive 90 GiB"),
        ("55GiB", (5, 6), "adaptive", "Use adaptive 55 GiB"),
    ],
)
def test_the_recommendation_follows_the_figures(bench, limit, adaptive_seconds, mode, words):
    figures = dict(
        none=measured(100 << 10, 1),
        nvme=measured(60 << 10, 2, 3),
        adaptive=measured(50 << 10, *adaptive_seconds),
    )
    advice = bench("--json", "--modes", ",".join(figures), "--cpu-limit", limit, **figures).json[
        "recommendation"
    ]
    assert advice["mode"] == mode
    assert words in advice["text"]


def test_a_sweeps_limit_above_the_users_is_not_recommended_though_its_peak_fits(bench):
    slowing = (measured(50 << 10, seconds) for seconds in range(2, 9))
    figures = {"none": measured(100 << 10, 1), "nvme-all": measured(50 << 10, 20)}
    options = ["--json", "--modes=none", "--sweep", "--cpu-limit=75GiB"]
    outcome = bench(*options, adaptive=lambda train: next(slowing)(train), **figures)
    assert outcome.json["recommendation"]["policy"]["cpu"]["limit"] == "70GiB"


def test_rounds_pool_their_steps_and_keep_the_highest_peak(bench):
    rounds = iter([measured(7, 1, 2), measured(9, 6), measured(8, 3, 4)])
    (row,) = bench("--json", "--modes=none", "--rounds=3", none=lambda train: next(rounds)(train)).json[
        "rows"
    ]
    assert (row["peak_rss_bytes"], row["step_seconds"]) == (9 * MiB, dict(median=3, least=1, most=6))


def test_the_printed_code_runs_whatever_the_folder_is_called(bench, swap_folder, monkeypatch):
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setenv("COLUMNS", "60")
    folder = swap_folder / "[red]$HOME's"
    folder.mkdir(parents=True)
    lines = bench("--modes=nvme", "--folder", folder).out.splitlines()
    names = dict(
        AdaptiveOffload=AdaptiveOffload, optimizer=torch.optim.SGD([torch.ones(1, requires_grad=True)])
    )
    exec("\n".join(line.strip() for line in lines[-2:]), names)
    assert names["opt"].policy.nvme.path == (folder,)


@pytest.mark.parametrize("count", [10**6, 60 * 10**6, 13 * 10**8, 70 * 10**9])
def test_a_builtin_model_has_about_the_size_asked_for(count):
    with torch.device("meta"):
        model = Decoder(Shape.with_about(count))
    assert sum(param.numel() for param in model.parameters()) == pytest.approx(count, rel=0.03)


@pytest.fixture
def hub_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, n_positions=16, vocab_size=512)
    verbosity = transformers.logging.get_verbosity()
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path, max_shard_size="200KB")
    yield tmp_path
    transformers.logging.set_verbosity(verbosity)


def test_a_hugging_face_folder_trains_with_its_weights_or_without(bench, hub_folder):
    arguments = "--model", hub_folder, "--modes=none,nvme-all"
    saved = by_mode(bench(*arguments, "--json"))["nvme-all"]
    assert "at most 16 tokens" in bench(*arguments, "--sequence=17").error_line
    max(hub_folder.glob("*.safetensors")).write_bytes(b"cut short")
    assert "cannot load the model" in bench(*arguments).error_line
    (hub_folder / "model.safetensors.index.json").unlink()
    assert "--random-weights" in bench(*arguments).error_line
    random = by_mode(bench(*arguments, "--json", "--random-weights"))["nvme-all"]
    for row in (saved, random):
        assert row["losses_match"]
        assert row["disk_bytes"] > 0
    assert saved["runs"][0]["losses"] != random["runs"][0]["losses"]


@pytest.mark.parametrize("gpu", [pytest.param("simgpu:0", marks=pytest.mark.simulated_gpu)], indirect=True)
def test_random_weights_are_the_same_however_they_reach_the_gpu(bench, gpu, hub_folder, monkeypatch):
    # From one seed, a real GPU draws other numbers than the host.
    seed_all = torch.simgpu.manual_seed_all
    monkeypatch.setattr(torch.simgpu, "manual_seed_all", lambda seed: seed_all(seed + 7))
    # Unlike a move to CUDA, one to the simulated device parts tied weights.
    config = hub_folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    for model in ("1M", config):
        outcome = bench(
            "--model", model, "--random-weights", "--device", gpu, "--modes=none,adaptive", "--json"
        )
        assert by_mode(outcome)["adaptive"]["losses_match"]


def test_a_models_own_code_is_not_run_unasked(bench, hub_folder):
    (hub_folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (hub_folder / "own.py").write_text(f"open({str(hub_folder / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in bench("--model", hub_folder).error_line
    assert not (hub_folder / "ran").exists()


def test_an_unknown_name_is_one_line(bench, hub_folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "no such model" in bench("--model=nobody/nothing").error_line


def test_without_transformers_the_extra_is_named(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in bench("--model=gpt2").error_line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--folder=missing"], "missing: no such folder"),
        (["io", "missing"], "missing: no such folder"),
        (["--model=./missing"], "./missing: no such file or folder"),
        (["--model=."], "no config.json"),
        (["--model=builtin:huge"], "such as 125M or 7B"),
        (["--modes=nvme,ssd"], "'ssd' is no mode"),
        (["--engine=fast"], "'fast' is no engine"),
        (["--device=cuda:99"], "cannot compute on cuda:99"),
        (["--gpu-limit=1GiB"], "computes on the CPU"),
        (["--cpu-limit=0"], "0 bytes"),
        (["--plot=missing/plot.png"], "missing"),
        (["io"], "go after io"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(bench, command, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    outcome = command("bench", *arguments) if arguments == ["io", "missing"] else bench(*arguments)
    assert outcome.code == 2
    assert words in outcome.error_line
    assert list(tmp_path.iterdir()) == []
