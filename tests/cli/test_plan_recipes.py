"""Adapters, further models, other optimizers, and the user's own policy and ds_config."""

import json

import pytest
import torch

from offloadctl import load_policy
from offloadctl.analysis.decoder import Decoder, Shape
from offloadctl.units import GiB

LLAMA = dict(model_type="llama", vocab_size=500, num_hidden_layers=5, num_attention_heads=4)
LLAMA |= dict(hidden_size=128, intermediate_size=320)
NODE = ("--gpu=40GiB", "--ram=256GiB", "--disk=1TB", "--sequence=64", "--json")


@pytest.fixture(autouse=True)
def _no_advice(monkeypatch):
    monkeypatch.setattr("offloadctl.analysis.plan.advice.Adviser.advise", lambda _: [])


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """bitsandbytes would look for kernels on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def file(tmp_path):
    def write(contents, name="file.json"):
        (tmp_path / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
        return tmp_path / name

    return write


def held(plan, label, tier=None):
    tiers = plan["with_offloadctl"]["phases"]["between steps"]
    return sum(contents.get(label, 0) for name, contents in tiers.items() if tier in (None, name))


@pytest.mark.parametrize("targets", ["all-linear", "q_proj,v_proj"])
def test_adapters_are_as_many_as_pefts_and_only_they_have_state(command, file, targets):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA))
    config = peft.LoraConfig(r=4, target_modules=targets if targets == "all-linear" else targets.split(","))
    trained, total = peft.get_peft_model(model, config).get_nb_trainable_parameters()
    plan = command("plan", file(LLAMA), "--lora=4", "--lora-targets", targets, "--precision=bf16", *NODE).json
    assert (plan["trained_parameters"], plan["parameters"]) == (trained, total - trained)
    assert (held(plan, "optimizer state"), held(plan, "fp32 masters")) == (8 * trained, 0)
    assert held(plan, "frozen parameters") == 2 * (total - trained)


def test_a_4_bit_base_takes_what_bitsandbytes_takes(command, file):
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(torch.ones(128, 320), quant_type="nf4")
    saved_share = 1 - (packed.nbytes + state.absmax.nbytes) / (2 * 128 * 320)
    wide, narrow = (
        held(command("plan", file(LLAMA), kind, 4, "--precision=bf16", *NODE).json, "frozen parameters")
        for kind in ("--lora", "--qlora")
    )
    assert wide - narrow == saved_share * 2 * 5 * (4 * 128 * 128 + 3 * 128 * 320)


def test_frozen_weights_are_read_in_every_pass_and_never_written(command):
    plan = command("plan", "7B", "--lora=8", "--reference", *NODE, "--gpu=8GiB", "--ram=8GiB").json
    on_disk, traffic = plan["offload"]["bytes"]["nvme"], plan["traffic"]
    frozen = on_disk["frozen parameters"]
    assert traffic["disk_written_bytes"] <= 2 * (sum(on_disk.values()) - frozen)
    assert traffic["disk_read_bytes"] >= 3 * frozen > 20 * GiB
    # The third reading is the reference's, which is no copy.
    assert (held(plan, "reference model"), "adapters off" in plan["verdict"][1]) == (0, True)


def test_a_reference_that_has_to_move_is_to_be_managed(command):
    plan = command("plan", "1B", "--reference", *NODE, "--gpu=4GiB").json
    assert any("the reference model to opt.manage" in line for line in plan["verdict"])


def test_a_reference_and_an_averaged_model_are_copies_without_state(command):
    alone, copied = (command("plan", "1B", *NODE, *more).json for more in ([], ["--reference", "--averaged"]))
    assert held(copied, "reference model") == held(copied, "averaged model") == held(alone, "parameters")
    assert held(copied, "optimizer state") == held(alone, "optimizer state")
    assert copied["checkpoint_bytes"] == alone["checkpoint_bytes"]
    assert copied["traffic"]["compute_seconds"] > 1.1 * alone["traffic"]["compute_seconds"]


@pytest.mark.parametrize("name", ["adamw-8bit", "muon"])
def test_state_is_as_large_as_the_real_optimizers(command, name):
    import bitsandbytes

    model = Decoder(Shape.with_about(1_000_000))
    inner = [param for param in model.layers.parameters() if param.dim() == 2]
    rest = [param for param in model.parameters() if all(param is not other for other in inner)]
    optimizers = [torch.optim.Muon(inner), torch.optim.AdamW(rest)]
    if name == "adamw-8bit":
        optimizers = [bitsandbytes.optim.AdamW8bit(model.parameters())]
    model(torch.zeros(1, 4, dtype=torch.long)).backward()
    for optimizer in optimizers:
        optimizer.step()
    states = [state for optimizer in optimizers for state in optimizer.state.values()]
    tensors = {value for state in states for value in state.values() if isinstance(value, torch.Tensor)}
    plan = command("plan", "1M", "--optimizer", name, *NODE).json
    assert held(plan, "optimizer state") == pytest.approx(sum(t.nbytes for t in tensors), rel=0.002)


def test_an_update_on_the_cpu_keeps_state_off_the_gpu_and_its_link(command, file):
    plan = command("plan", "1B", "--precision=bf16", "--update-on=cpu", *NODE).json
    assert held(plan, "optimizer state", "cpu") + held(plan, "fp32 masters", "cpu") == 12 * plan["parameters"]
    assert plan["traffic"]["to_gpu_bytes"] == 2 * plan["parameters"]
    same = command("plan", "1B", "--policy", file(plan["policy"]), *NODE).json
    assert (same["job"], same["traffic"]) == (plan["job"], plan["traffic"])


def test_a_policys_shares_limits_and_kinds_are_kept(command, file):
    def plan(policy, *options):
        return command("plan", "3B", "--policy", file(policy), *NODE, *options)

    shared = plan("{placement: {cpu: 75%, nvme: 25%}, offload: optimizer}").json
    assert held(shared, "optimizer state", "nvme") == pytest.approx(2 * shared["parameters"], rel=0.05)
    assert held(shared, "optimizer state", "gpu") == 0
    assert load_policy(shared["policy"]).placement.nvme == 0.25

    limited = plan("{gpu: {limit: 50%, reserve: 4GiB}}").json
    assert limited["with_offloadctl"]["peak_bytes"]["gpu"] == pytest.approx(16 * GiB, rel=0.02)

    # The job would fit this GPU without offloadctl, but the question is about the policy.
    refused = plan("{gpu: {limit: 20GiB}, offload: optimizer}", "--gpu=80GiB")
    assert (refused.code, refused.json["without_offloadctl"]["fits"]) == (1, True)
    assert "The policy limits the GPU" in " ".join(refused.json["verdict"])
    assert plan("{gpu: {limit: 20GiB}, offload: optimizer}", "--adaptive").code == 0


def test_a_ds_config_gives_the_job_and_options_come_first(command, file):
    zero = dict(stage=3, offload_optimizer=dict(device="cpu", ratio=0.5), reduce_bucket_size=1e8)
    config = dict(train_batch_size=24, gradient_accumulation_steps=3, zero_optimization=zero)
    config |= dict(fp16=dict(enabled=True), bf16=dict(enabled="auto"), optimizer=dict(type="AdamW"))
    plan = command("plan", "1B", "--deepspeed", file(config), "--ranks=2", *NODE).json
    job = [plan["job"][key] for key in ("engine", "precision", "optimizer", "batch", "accumulate")]
    assert job == ["zero3", "fp16", "adamw-fused", 4, 3]
    assert plan["offload"]["share_of_state"] == pytest.approx(0.5, abs=0.01)
    assert held(plan, "engine buffers") == 2e8
    plan = command("plan", "1B", "--deepspeed", file(config), "--batch=2", "--adaptive", *NODE).json
    assert (plan["job"]["batch"], plan["offload"]["total_bytes"]) == (2, 0)


def test_accelerates_file_gives_the_ranks_and_nodes_too(command, file):
    def job(launch, *options):
        config = file(f"{launch}\ndeepspeed_config: {{zero_stage: 3}}", "accelerate.yaml")
        found = command("plan", "1M", "--deepspeed", config, *NODE, *options).json["job"]
        return found["ranks"], found["nodes"]

    assert job("num_processes: 16\nnum_machines: 2") == (16, 2)
    assert job("num_processes: 16\nnum_machines: 2", "--ranks=4") == (4, 2)
    assert job("num_processes: -1") == (1, 1)


def test_what_offload_blocks_keep_in_place_is_not_blamed_on_the_job(command, file):
    config = file(dict(zero_optimization=dict(stage=3, offload_optimizer=dict(device="cpu"))))
    options = ("plan", "1B", "--deepspeed", config, *NODE, "--batch=1024")
    verdict = " ".join(command(*options).json["verdict"])
    assert "`offloadctl run` drops them" in verdict
    assert "The cause is activations" in verdict
    assert "which the policy does not let move" in verdict
    assert "drops them" not in command(*options, "--adaptive").out


def test_names_and_rates_are_taken_as_people_write_them(command):
    written = command("plan", "1M", "--precision=BF16", "--optimizer=Adam", "--disk-rate=2GB/s", *NODE)
    assert (
        written.json
        == command("plan", "1M", "--precision=bf16", "--optimizer=adam", "--disk-rate=2GB", *NODE).json
    )


def test_options_fill_in_a_total_batch_and_one_that_is_not_met_is_in_the_verdict(command, file):
    config = dict(train_batch_size=64, train_micro_batch_size_per_gpu="auto")
    plan = command("plan", "1M", "--deepspeed", file(config), "--batch=2", "--ranks=2", *NODE).json
    assert (plan["job"]["accumulate"], plan["notes"]) == (16, [])
    assert "plus communication" in plan["verdict"][0]
    config |= dict(train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2)
    assert (
        "64, but 8 is planned" in command("plan", "1M", "--deepspeed", file(config), *NODE).json["notes"][0]
    )


def test_what_a_ds_config_leaves_open_or_is_not_planned_is_in_the_verdict(command, file):
    config = dict(
        zero_optimization=dict(stage=2), bf16=dict(enabled="auto"), tensor_parallel=dict(autotp_size=2)
    )
    verdict = " ".join(command("plan", "1M", "--deepspeed", file(config), *NODE).json["verdict"])
    assert "--precision" in verdict
    assert "tensor_parallel.autotp_size" in verdict


@pytest.mark.parametrize(
    ("options", "contents", "message"),
    [
        ("--deepspeed", dict(zero_optimization=dict(stage=7)), "zero_optimization.stage"),
        ("--deepspeed", dict(zero_optimization=dict(stage="auto")), "give --zero"),
        ("--deepspeed", dict(train_batch_size=[1]), "train_batch_size"),
        ("--deepspeed", dict(train_batch_size=1, optimizer=dict(type="Lamb")), "'Lamb'"),
        ("--gemini --deepspeed", dict(train_batch_size=1), "one of them"),
        ("--policy", "cpu: {limit: 14}", "cpu.limit"),
        ("--gpu=0 --policy", "placement: {gpu: 100%}", "needs a GPU"),
        ("--precision=pure-bf16 --policy", "master_weights: true", "has none"),
        ("--lora=4 --lora-targets=q_proj --policy", "{}", "no linear layer is called 'q_proj'"),
        ("--lora-targets=up --policy", "{}", "needs a rank"),
        ("--optimizer=muon --zero=2 --policy", "{}", "whole matrices"),
    ],
)
def test_bad_settings_end_with_one_line(command, file, options, contents, message):
    outcome = command("plan", "1M", *NODE, *options.split(), file(contents))
    assert (outcome.code, message in outcome.error_line) == (2, True), outcome.err
