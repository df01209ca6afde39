"""Estimates against real tensors, the real controller and a real process."""

import importlib
import itertools
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from offloadctl import AdaptiveOffload
from offloadctl.analysis.decoder import Decoder, Shape
from offloadctl.analysis.models import Model
from offloadctl.analysis.plan import blueprint, breakdown, layers
from offloadctl.analysis.plan.job import Attention, Job, Lora
from offloadctl.analysis.plan.trace import Tracer
from offloadctl.analysis.recipe import Precision
from offloadctl.units import MiB
from tests.children import run_child, status_bytes
from tests.long import long

SIZES = dict(vocab_size=500, num_hidden_layers=6, num_attention_heads=4, hidden_size=64)
GPT2 = SIZES | dict(model_type="gpt2", n_positions=128, activation_function="gelu_new")
GPT2 |= dict(attn_pdrop=0.1, resid_pdrop=0.1)
LLAMA = SIZES | dict(model_type="llama", intermediate_size=160, num_key_value_heads=2, rms_norm_eps=1e-5)
BERT = SIZES | dict(model_type="bert", intermediate_size=256)
T5 = dict(model_type="t5", vocab_size=500, d_model=64, d_kv=16, d_ff=256, num_heads=4, num_layers=2)
T5 |= dict(decoder_start_token_id=0)
EXPERTS = LLAMA | dict(model_type="qwen3_moe", num_hidden_layers=9, mlp_only_layers=[0, 2, 4, 6])
EXPERTS |= dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48)
HYBRID = LLAMA | dict(model_type="qwen3_5_text", num_hidden_layers=8, head_dim=16)
HYBRID |= dict(
    linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4
)
MAMBA = dict(model_type="mamba", vocab_size=500, num_hidden_layers=2, hidden_size=64)
JOB = Job(batch=2, sequence=96)


def tracer(config, job, on_gpu=False):
    return Tracer(blueprint.build(Model("model", config=config), job), job.precision, on_gpu)


def traced_peak(config, job, on_gpu=False):
    return peak_of(tracer(config, job, on_gpu).trace(job.batch, job.sequence))


def peak_of(trace):
    return max(moment.total_bytes for moment in trace.moments)


def build(config, job):
    from offloadctl.integrations.architectures import Architecture

    dtype = torch.float32 if job.precision.weight_bytes == 4 else torch.bfloat16
    return Architecture(config, dtype, job.attention == Attention.EAGER, job.checkpointing)


def allocated_peak(model, job):
    """By torch's allocator, which the trace knows nothing of."""
    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autocast("cpu", enabled=job.precision == Precision.AUTOCAST):
            loss = model.train()(torch.zeros(job.batch, job.sequence + 1, dtype=torch.long))
        loss.backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("config", "job"),
    [
        (GPT2, JOB),
        (LLAMA, replace(JOB, checkpointing=True)),
        (LLAMA, replace(JOB, attention=Attention.EAGER, precision=Precision.AUTOCAST)),
    ],
)
def test_a_trace_of_three_layers_finds_the_real_peak_of_six(config, job):
    real = allocated_peak(build(config, job), job)
    assert traced_peak(config, job) == pytest.approx(real, rel=0.03)
    assert traced_peak(config | dict(model_type="unknown"), job) == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("config", [BERT, T5, EXPERTS, HYBRID], ids=lambda config: config["model_type"])
def test_other_families_are_traced_as_they_allocate(config):
    assert traced_peak(config, JOB) == pytest.approx(allocated_peak(build(config, JOB), JOB), rel=0.03)


def test_a_loop_over_the_tokens_is_traced_in_short_sequences_that_take_as_much():
    trace = tracer(MAMBA, JOB).trace(JOB.batch, JOB.sequence)
    assert "sequences of 24" in trace.approximations[0]
    assert peak_of(trace) == pytest.approx(allocated_peak(build(MAMBA, JOB), JOB), rel=0.1)


@pytest.mark.parametrize(
    "config", [EXPERTS, pytest.param(T5 | dict(num_layers=5), marks=long)], ids=["experts", "t5"]
)
def test_leaving_equal_layers_out_changes_neither_memory_nor_work(config):
    job = replace(JOB, checkpointing=True)
    some, whole = tracer(config, job), tracer(config, job)
    whole.leaves_layers_out = False
    short, full = (each.trace(job.batch, job.sequence) for each in (some, whole))
    assert some.leaves_layers_out
    assert peak_of(short) == pytest.approx(peak_of(full), rel=0.01)
    assert short.moments[-1] == full.moments[-1]
    assert (*short.forward, *short.backward) == pytest.approx((*full.forward, *full.backward), rel=0.01)


def test_the_first_of_slow_layers_stands_for_all(monkeypatch):
    whole = traced_peak(EXPERTS, JOB)
    monkeypatch.setattr(layers, "_OPERATORS_OF_A_SLOW_LAYER", 0)
    assert traced_peak(EXPERTS, JOB) == pytest.approx(whole, rel=0.02)


def test_adapters_keep_what_pefts_keep():
    import peft

    job = replace(JOB, precision=Precision.BF16, lora=Lora(8))
    module = build(LLAMA, job)
    peft.get_peft_model(module.model, peft.LoraConfig(r=8, target_modules="all-linear"))
    assert traced_peak(LLAMA, job) == pytest.approx(allocated_peak(module, job), rel=0.03)


def test_with_checkpointing_each_further_layer_adds_only_its_input_to_what_can_leave():
    job = replace(JOB, checkpointing=True)

    def saved_bytes(count):
        moments = tracer(LLAMA | dict(num_hidden_layers=count), job).trace(job.batch, job.sequence).moments
        assert min(moment.saved_bytes for moment in moments) == moments[-1].saved_bytes == 0
        return max(moment.saved_bytes for moment in moments)

    assert saved_bytes(9) - saved_bytes(3) == 6 * job.batch * job.sequence * LLAMA["hidden_size"] * 4


def test_on_a_gpu_attention_with_dropout_keeps_no_scores():
    config = GPT2 | dict(n_positions=4096)
    short, long = (traced_peak(config, replace(JOB, sequence=n), on_gpu=True) for n in (2048, 4096))
    assert long / short == pytest.approx(2, rel=0.05)


def train(parameters, policy, device="cpu", tokens=(1, 8), moves_the_model=False):
    shape = Shape.with_about(parameters)
    model = Decoder(shape).to(device)
    with AdaptiveOffload(
        torch.optim.AdamW(model.parameters()), policy, model if moves_the_model else None
    ) as opt:
        for _ in range(2):
            model(torch.randint(shape.vocabulary, tokens).to(device)).backward()
            opt.step()
            opt.zero_grad()
        return asdict(opt.stats()), status_bytes("VmHWM")


@long
def test_a_real_process_stays_within_the_policy_that_plan_wrote(command, tmp_path):
    path, limit = tmp_path / "policy.yaml", 800 * MiB
    plan = command(
        "plan", "30M", "--seq", 8, "--gpu", 0, "--ram", limit, "--write-policy", path, "--json"
    ).json
    assert not plan["without_offloadctl"]["fits"]
    stats, peak = run_child(train, parameters=30_000_000, policy=path)
    assert stats["bytes"]["nvme"] > 0
    assert peak <= limit
    assert plan["with_offloadctl"]["peak_bytes"]["cpu"] == pytest.approx(peak, rel=0.15)


@long
def test_a_real_process_offloads_the_activations_that_plan_foresaw(command, tmp_path):
    path, limit, job = tmp_path / "policy.yaml", 900 * MiB, ("10M", "--batch", 8, "--seq", 512)
    plan = command("plan", *job, "--gpu", 0, "--ram", limit, "--write-policy", path, "--json").json
    stats, peak = run_child(train, parameters=10_000_000, policy=path, tokens=(8, 513), moves_the_model=True)
    assert peak <= limit
    assert plan["with_offloadctl"]["peak_bytes"]["cpu"] == pytest.approx(peak, rel=0.15)
    assert plan["offload"]["activation_bytes"] == pytest.approx(stats["activation_bytes"]["nvme"], rel=0.3)


@pytest.mark.simulated_gpu
def test_the_controller_offloads_what_plan_foresaw(command, tmp_path, monkeypatch):
    monkeypatch.setattr(breakdown, "_CUDA_CONTEXT_BYTES", 0)  # The simulated device has no context.
    path, machine = tmp_path / "policy.yaml", ("--gpu", "80MiB", "--ram", "64GiB")
    plan = command("plan", "6M", "--seq", 8, *machine, "--write-policy", path, "--json").json
    placed = train(6_000_000, path, "simgpu:0")[0]["bytes"]
    assert placed["cpu"] == pytest.approx(plan["offload"]["total_bytes"], rel=0.15)
    assert placed["cpu"] > 0


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("policy", "passes"),
    [
        pytest.param({"placement": {"cpu": 1.0}, "offload": "all"}, 1, id="paged"),
        pytest.param({"placement": {"cpu": 1.0}, "offload": "optimizer"}, 1, id="ram", marks=long),
        pytest.param({"placement": {"nvme": 1.0}, "offload": "optimizer"}, 1, id="disk", marks=long),
        pytest.param({"placement": {"nvme": 1.0}, "offload": "all"}, 1, id="paged-to-disk", marks=long),
        pytest.param(
            {"placement": {"cpu": 1.0}, "offload": ["optimizer", "gradients"]}, 2, id="gradients", marks=long
        ),
        pytest.param({"update_on": "cpu"}, 1, id="update-on-cpu", marks=long),
    ],
)
def test_an_iteration_takes_as_long_as_on_the_virtual_clock(monkeypatch, policy, passes):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("plan_clock")
    job = replace(benchmark.ON_H100, names_model=True, micro_batches=passes)
    machine = replace(job.machine, rates=replace(job.machine.rates, python_factor=0))
    job = replace(job, machine=machine, policy=policy, shape=replace(job.shape, layers=4, vocabulary=8192))
    assert abs(benchmark.compare("small", job, warm_ups=3)) < benchmark.TOLERANCE
