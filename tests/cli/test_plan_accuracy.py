"""Estimates against real tensors, the real controller and a real process."""

import itertools
from dataclasses import asdict, replace

import pytest
import torch

from offloadctl import AdaptiveOffload
from offloadctl.analysis.decoder import Decoder, Shape, outline
from offloadctl.analysis.plan import breakdown
from offloadctl.analysis.plan.blueprint import decoder_for
from offloadctl.analysis.plan.job import Attention, Job
from offloadctl.analysis.plan.trace import trace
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
JOB = Job(batch=2, sequence=96)


def build(config, job):
    from offloadctl.integrations.hub import LanguageModel

    return LanguageModel(config, job.attention.value, job.checkpointing)


def traced_peak(make, job, on_gpu=False):
    with torch.device("meta"):
        model = make()
    return max(sum(moment) - moment.heap_bytes for moment in trace(model, job, on_gpu).moments)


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
    assert traced_peak(lambda: build(config, job), job) == pytest.approx(real, rel=0.03)
    assert traced_peak(lambda: decoder_for(job, *outline(config)), job) == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("config", [BERT, T5], ids=["bert", "t5"])
def test_encoders_are_traced_too(config):
    real = allocated_peak(build(config, JOB), JOB)
    assert traced_peak(lambda: build(config, JOB), JOB) == pytest.approx(real, rel=0.03)


def test_with_checkpointing_each_further_layer_adds_only_its_input_to_what_can_leave():
    job = replace(JOB, checkpointing=True)

    def saved_bytes(layers):
        with torch.device("meta"):
            model = build(LLAMA | dict(num_hidden_layers=layers), job)
        moments = trace(model, job, on_gpu=False).moments
        assert min(moment.saved_bytes for moment in moments) == moments[-1].saved_bytes == 0
        return max(moment.saved_bytes for moment in moments)

    assert saved_bytes(9) - saved_bytes(3) == 6 * job.batch * job.sequence * LLAMA["hidden_size"] * 4


def test_on_a_gpu_attention_with_dropout_keeps_no_scores():
    shape, style = outline(GPT2 | dict(n_positions=4096))
    short, long = (
        traced_peak(lambda: Decoder(shape, style), replace(JOB, sequence=n), on_gpu=True)
        for n in (2048, 4096)
    )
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
