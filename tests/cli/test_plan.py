"""The command: its answers, its policy file, and how bad input ends."""

import json
import shlex
import signal
from pathlib import Path

import pytest

from offloadctl import load_policy
from offloadctl.analysis import models
from offloadctl.analysis.plan import estimate
from offloadctl.units import GiB
from tests.long import long

ROOT = Path(__file__).parent.parent.parent
LLAMA = json.loads((ROOT / "examples/models/llama-2-7b.json").read_text())
NODE = ("--gpu", "24GiB", "--ram", "64GiB", "--disk", "1TB")


@pytest.fixture(autouse=True)
def _traces_are_shared(monkeypatch, cache={}, make=estimate.Estimator):  # noqa: B006
    """Many tests plan one model for different machines."""
    monkeypatch.setattr(
        estimate, "Estimator", lambda m: cache.setdefault(m.name, make(m)) if m.count else make(m)
    )


def said(plan):
    return " ".join(plan["verdict"])


def plan_7b(command, *options):
    return command("plan", "7B", "--precision", "bf16", *NODE, *options, "--json")


def held(plan, label, outcome="with_offloadctl"):
    phases = plan[outcome]["phases"]["between steps"]
    return sum(contents.get(label, 0) for contents in phases.values())


def documented_commands(page):
    for block in (ROOT / "docs" / page).read_text().split("```console\n")[1:]:
        line, *printed = block.split("```")[0].replace("\\\n", "").splitlines()
        yield pytest.param(shlex.split(line)[2:], printed, id=f"{page}:{Path(line.split()[3]).stem}")


@pytest.mark.parametrize(
    ("arguments", "printed"), [*documented_commands("plan.md"), *documented_commands("cases.md")]
)
def test_the_docs_show_what_the_command_prints(command, monkeypatch, arguments, printed):
    monkeypatch.chdir(ROOT)
    outcome = command(*arguments)
    shown = [line.split() for line in printed if line.strip() not in ("", "...")]
    lines = [line.split() for line in outcome.out.splitlines()]
    assert len(shown) >= 3
    assert [line for line in shown if line not in lines] == []
    assert outcome.code == ("With offloadctl: does not fit" in outcome.out)


def test_state_leaves_first_and_parameters_last(command):
    plans = [plan_7b(command, "--gpu", size).json for size in ("180GiB", "80GiB", "24GiB", "16GiB")]
    moved = [plan["offload"]["total_bytes"] for plan in plans]
    assert moved[0] == 0 < moved[1] < moved[2] < moved[3]
    assert [plan["offload"]["pages"] for plan in plans] == [
        [],
        [],
        ["gradients"],
        ["gradients", "parameters"],
    ]
    for plan in plans:
        assert plan["basis"] == "estimate"
        assert plan["parameters"] == pytest.approx(7e9, rel=1e-3)
        assert held(plan, "optimizer state") == 8 * plan["parameters"]
        assert held(plan, "fp32 masters") == 4 * plan["parameters"]
    # No more leaves than has to: the GPU is full up to its reserve, but for the allocator's fragments.
    assert 71 * GiB < plans[1]["with_offloadctl"]["peak_bytes"]["gpu"] <= 72 * GiB


@pytest.mark.parametrize(
    ("engine", "parameter_bytes", "state_bytes"),
    [
        ((), 2, 8),
        (("--zero", 1), 2, 1),
        (("--zero", 2), 2, 1),
        (("--zero", 3), 0.25, 1),
        (("--gemini",), 0.25, 1),
    ],
)
def test_each_engine_shards_what_it_should(command, engine, parameter_bytes, state_bytes):
    plan = plan_7b(command, "--ranks", 8, "--nodes", 2, *engine).json
    gpu = plan["without_offloadctl"]["phases"]["between steps"]["gpu"]
    assert gpu["parameters"] / plan["parameters"] == pytest.approx(parameter_bytes)
    assert gpu["optimizer state"] / plan["parameters"] == pytest.approx(state_bytes)


def test_parameters_move_only_under_engines_that_shard_them(command):
    small = ("--ranks", 2, "--gpu", "10GiB", "--ram", "256GiB")
    replicated, sharded = (plan_7b(command, *small, "--zero", stage) for stage in (2, 3))
    assert (replicated.code, replicated.json["policy"]) == (1, None)
    assert "cannot leave the GPU" in said(replicated.json)
    assert "--zero 3" in said(replicated.json)
    assert sharded.code == 0
    assert "parameters" in sharded.json["offload"]["pages"]


def test_zero_3_moves_fp32_parameters_a_sub_group_at_a_time(command):
    plan = plan_7b(command, "--zero", 3, "--precision", "fp32", "--gpu", "24GiB", "--ram", "256GiB").json
    assert (plan["fits"], "parameters" in plan["offload"]["pages"]) == (True, True)
    assert plan["with_offloadctl"]["phases"]["steady state"]["gpu"]["staging"] > 4e9


def test_ram_holds_transfer_buffers_only_for_the_disk_or_an_update(command):
    def has_buffers(*options):
        plan = plan_7b(command, "--gpu", "40GiB", "--disk", "1TB", *options).json
        assert plan["offload"]["bytes"]["cpu"]
        return "staging" in plan["with_offloadctl"]["phases"]["between steps"]["cpu"]

    assert not has_buffers("--ram", "256GiB")
    assert has_buffers("--ram", "256GiB", "--update-on", "cpu")
    assert has_buffers("--ram", "32GiB")


def test_zeros_gradients_and_their_fp32_copy_leave_when_state_is_not_enough(command):
    plan = plan_7b(command, "--ranks", 2, "--gpu", "20GiB", "--ram", "256GiB", "--zero", 2).json
    assert (plan["fits"], plan["offload"]["pages"]) == (True, ["gradients"])
    assert plan["offload"]["bytes"]["cpu"]["fp32 gradients"] == 2 * plan["parameters"]


def test_activations_leave_after_state_and_before_gradients_to_ram_and_then_disk(command):
    def plan(*options):
        return plan_7b(command, "--batch", 8, *options).json

    roomy, tight, tighter = (plan("--ram", "512GiB", "--gpu", size) for size in ("100GiB", "60GiB", "40GiB"))
    moved = [each["offload"]["activation_bytes"] for each in (roomy, tight, tighter)]
    assert moved[0] == 0 < moved[1] < moved[2]
    assert ("offload" in roomy["policy"], tight["policy"]["offload"]) == (False, "all")
    assert (tighter["offload"]["pages"], tighter["offload"]["share_of_state"] > 0.95) == ([], True)
    assert tight["offload"]["bytes"]["nvme"] == {}
    assert tight["with_offloadctl"]["peak_bytes"]["gpu"] == pytest.approx(54 * GiB, rel=0.03)
    assert "model=" in said(tight)
    link_bytes = tight["offload"]["total_bytes"] + moved[1]
    assert tight["traffic"]["transfer_seconds"] == pytest.approx(link_bytes / (20 * GiB))

    spilled = plan("--ram", "100GiB", "--gpu", "40GiB", "--accumulate", 3)
    in_ram, on_disk = (spilled["offload"]["bytes"][tier]["activations"] for tier in ("cpu", "nvme"))
    assert spilled["with_offloadctl"]["peak_bytes"]["cpu"] == 90 * GiB
    assert spilled["traffic"]["disk_written_bytes"] == 3 * on_disk
    assert spilled["traffic"]["to_gpu_bytes"] == spilled["offload"]["total_bytes"] + 2 * (in_ram + on_disk)
    refused = plan("--ram", "90GiB", "--gpu", "40GiB", "--disk", 0)
    assert (refused["fits"], "more RAM" in said(refused)) == (False, True)


@pytest.mark.parametrize(
    ("job", "name", "nbytes", "remedy"),
    [
        ("--batch=64", "the logits", 64 * 1024 * 32_000 * 4, "in chunks"),
        pytest.param(
            "--sequence=16384 --attention=eager",
            "attention's scores",
            64 * 16384**2 * 4,
            "--attention sdpa",
            marks=long,
        ),
    ],
)
def test_what_one_operator_works_on_is_named_when_it_does_not_fit(command, job, name, nbytes, remedy):
    outcome = plan_7b(command, *job.split(), "--disk", "100TB")
    assert (outcome.code, outcome.json["largest_activation"]) == (1, {"nbytes": nbytes, "name": name})
    assert name in said(outcome.json)
    assert remedy in said(outcome.json)


@pytest.mark.parametrize(
    ("optimizer", "state_bytes"), [("sgd", 0), ("sgd-momentum", 4), ("adagrad", 4), ("adafactor", 0.002)]
)
def test_state_is_the_optimizers_own(command, optimizer, state_bytes):
    plan = plan_7b(command, "--optimizer", optimizer).json
    assert held(plan, "optimizer state") / plan["parameters"] == pytest.approx(state_bytes, abs=0.001)


def test_transfers_and_wear_follow_the_placement(command):
    rates = ("--link-rate", "10GB", "--disk-rate", "2GB", "--compute-seconds", 5)
    plan = plan_7b(command, "--zero", 3, "--ranks", 2, "--gpu", "40GiB", "--ram", "16GiB", *rates).json
    traffic, on_disk = plan["traffic"], plan["with_offloadctl"]["peak_bytes"]["nvme"]
    assert traffic["to_gpu_bytes"] == traffic["from_gpu_bytes"] == plan["offload"]["total_bytes"]
    assert traffic["disk_read_bytes"] == traffic["disk_written_bytes"] == on_disk > 0
    assert traffic["transfer_seconds"] == pytest.approx(2 * on_disk / 2e9)
    assert traffic["disk_written_bytes_per_day"] == pytest.approx(
        on_disk * 86_400 / traffic["iteration_seconds"]
    )
    assert on_disk / 1e9 <= traffic["iteration_seconds"] <= 5 + on_disk / 1e9


def test_a_job_that_does_not_fit_exits_with_1_and_writes_no_policy(command, tmp_path):
    outcome = plan_7b(command, "--disk", 0, "--write-policy", tmp_path / "policy.yaml")
    assert (outcome.code, outcome.json["fits"]) == (1, False)
    assert "more disk" in said(outcome.json)
    assert list(tmp_path.iterdir()) == []


def test_the_policy_loads_and_has_the_machines_limits(command, tmp_path, swap_folder):
    path, folder = tmp_path / "policy.yaml", swap_folder / "$a b"
    assert plan_7b(command, "--zero", 3, "--ranks", 2, "--folder", folder, "--write-policy", path).code == 0
    policy = load_policy(path)
    assert (policy.gpu.limit.size, policy.cpu.node_limit.size) == (24 * GiB, 64 * GiB)
    assert (policy.nvme.node_limit.size, policy.nvme.path) == (10**12, (folder,))
    assert not policy.master_weights
    assert not swap_folder.exists()


def test_a_file_is_replaced_only_when_told_and_only_whole(command, tmp_path, monkeypatch):
    path = tmp_path / "policy.yaml"
    path.write_text("mine")
    assert "--force" in plan_7b(command, "--write-policy", path).error_line
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: signal.raise_signal(signal.SIGINT))
        outcome = plan_7b(command, "--write-policy", path, "--force")
    assert (outcome.code, outcome.error_line) == (130, "offloadctl: interrupted")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    assert plan_7b(command, "--write-policy", path, "--force").code == 0
    assert load_policy(path).master_weights


def test_a_folder_saved_on_windows_needs_no_transformers(command, tmp_path, monkeypatch):
    text = json.dumps(LLAMA, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\r\n\r\n")
    monkeypatch.setattr(models, "find_spec", lambda name: None)
    plan = command("plan", tmp_path, *NODE, "--json").json
    assert (plan["parameters"], "not installed" in plan["traced"]) == (6_738_415_616, True)
    assert "pip install transformers" in command("plan", "some/name").error_line


def test_a_model_with_few_positions_is_planned_at_its_longest(command, tmp_path):
    config = dict(model_type="bert", num_hidden_layers=1, max_position_embeddings=512)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert command("plan", tmp_path, *NODE, "--json").json["job"]["sequence"] == 512
    assert command("plan", tmp_path, "--sequence=513").error_line.endswith("at most --sequence 512")


def test_a_models_own_code_is_never_run(command, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | code | {"model_type": "own"}))
    assert "a plain decoder" in command("plan", tmp_path, *NODE, "--json").json["traced"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "llama", ', "is not valid JSON"),
        ("[]", "a JSON object"),
        ("{}", "hidden_size"),
        (json.dumps(LLAMA | {"hidden_size": "wide"}), "cannot build this model"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}), "1 to 1024 layers"),
        ('{"model_type": "patchtst"}', "takes past_values"),
    ],
)
def test_a_broken_config_ends_with_one_line(command, tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    outcome = command("plan", tmp_path, "--write-policy", tmp_path / "policy.yaml")
    assert (outcome.code, message in outcome.error_line) == (2, True), outcome.err
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./missing/folder", "no such file or folder"),
        (".", "has no config.json"),
        ("nobody/nothing", "no such model"),
        ("7", "such as 125M or 7B"),
        ("1,5B", "ambiguous"),
        ("7B --ranks 3 --nodes 2", "a multiple of 2"),
        ("7B --gemini", "16 bits"),
        ("7B --gemini --zero 3", "one of them"),
        ("7B --ram 0", "0 bytes"),
        ("7B --folder missing", "missing: no such folder"),
        ("7B --disk-rate 0", "above 0"),
        ("7B --write-policy missing/policy.yaml", "there is no folder"),
        ("7B --write-policy . --force", "it is a folder"),
    ],
)
def test_bad_input_ends_with_one_line(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    outcome = command("plan", *arguments.split())
    assert (outcome.code, message in outcome.error_line) == (2, True), outcome.err
    assert list(tmp_path.iterdir()) == []


def test_a_paged_job_reserves_what_its_first_pass_takes_at_once(command):
    def policy(gpu):
        return command("plan", "400M", "--batch", 4, "--checkpointing", *NODE, "--gpu", gpu, "--json").json[
            "policy"
        ]

    logits_bytes = 4 * 1024 * 32_000 * 4
    assert load_policy(policy("4GiB")).gpu.reserve.size >= 2 * logits_bytes
    assert load_policy(policy("8GiB")).gpu.reserve is None


def test_a_chunked_loss_reserves_nothing_for_the_whole_logits(command):
    job = ("400M", "--batch=16", "--checkpointing", "--chunked-loss", *NODE, "--gpu=4GiB", "--json")
    plan = command("plan", *job).json
    assert plan["offload"]["pages"]
    assert load_policy(plan["policy"]).gpu.reserve.size < plan["with_offloadctl"]["peak_bytes"]["gpu"]
