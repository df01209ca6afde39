"""What the ranks of test_colossalai.py do."""

from tests.integrations.colossalai_accelerator import ACCELERATOR  # isort: skip

import contextlib
import ctypes
import gc
import importlib
import io
import os
import runpy
import sys
import types
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin
from colossalai.kernel.kernel_loader import CPUAdamLoader
from colossalai.nn.optimizer import HybridAdam
from colossalai.zero.gemini.chunk import Chunk
from torch import distributed, nn
from transformers import GPT2LMHeadModel  # noqa: F401  The example's, imported once for all ranks.

from offloadctl import AdaptiveOffload, CapacityError, CheckpointError, OffloadError, PolicyError, _native
from offloadctl.integrations.colossalai import OffloadGeminiPlugin, shards
from offloadctl.tensors import guard
from offloadctl.update.inventory import is_paged
from tests import simulated_gpu
from tests.children import MiB, status_bytes
from tests.integrations import gpu_ranks
from tests.integrations.colossalai_jobs import (
    SMALL_CHUNKS,
    Job,
    MixedAdamW,
    Net,
    batch,
    groups,
    join,
    offloaded,
    stock,
)
from tests.limits import engine_job
from tests.limits.processes import limit_above_warm, peak_bytes
from tests.training import (
    ACTIVATIONS_TOO,
    ADAPTIVE,
    HALF_ON_DISK,
    ON_DISK,
    assert_identical,
    move_small_activations_too,
)

_M_MMAP_THRESHOLD = -3
STATE_ON_DISK = ON_DISK | {"offload": ["optimizer"]}
TOUR = [ADAPTIVE, ON_DISK, HALF_ON_DISK, STATE_ON_DISK, ADAPTIVE, ON_DISK]
# It overflows at first, and again whenever it has grown.
LOSS_SCALING = dict(precision="fp16", initial_scale=2.0**14, hysteresis=1, growth_interval=2)
VARIANTS = {
    "bf16": dict(max_norm=0.5, micro_batches=2),
    "fp16": dict(max_norm=0.5, **LOSS_SCALING),
    "fp16-accumulating": dict(max_norm=0.5, micro_batches=2, **LOSS_SCALING | {"initial_scale": 2.0**12}),
    "prefetch": dict(max_prefetch=2),
    "zero-2": dict(shard_param_frac=0.0, max_norm=0.5),
    "keep-gathered": dict(min_chunk_size_m=32, max_norm=0.5, micro_batches=2),
    "replicated": dict(extra_dp_size=2),
}

# Work that every rank would otherwise repeat.
importlib.import_module("rich.logging")
guard._install()
gc.freeze()


def assert_same_weights(job, reference):
    weights = job.weights()
    assert_identical(weights, reference.weights())
    assert all(value.isfinite().all() for value in weights.values())
    assert not torch.equal(weights["norm.weight"], torch.ones(65))


def train_reference(job, steps):
    for _ in range(steps):
        # Stock Gemini keeps adding to gradients that have overflowed.
        job.train().model.chunk_manager.accumulating_grads = False
    return job


def tour(job, rank):
    """Each rank is at another stop. Returns the bytes on disk after each step."""
    on_disk = []
    for policy in TOUR[rank:] + TOUR[:rank]:
        job.optimizer.set_policy(policy)
        on_disk.append(job.train().optimizer.stats().bytes["nvme"])
    return on_disk


def tours_the_tiers(variant):
    rank, options = join(), VARIANTS[variant]
    job, reference = offloaded(**options), train_reference(stock(**options), len(TOUR))
    on_disk = tour(job, rank)
    assert_same_weights(job, reference)
    steps = {int(state["step"]) for state in job.optimizer.optim.state.values()}
    elements = sum(piece.numel() for piece in job.optimizer.parameters)
    return types.SimpleNamespace(
        on_disk=on_disk, steps=steps, elements=elements, norm=job.optimizer.get_grad_norm()
    )


def matches_plain_torch():
    """With no Gemini in the reference."""
    join()
    job, model = offloaded(ON_DISK).train(3), Net().bfloat16()
    trained = groups(model)
    masters = {param: param.detach().float() for group in trained for param in group["params"]}
    adamw = torch.optim.AdamW([g | {"params": [masters[p] for p in g["params"]]} for g in trained], lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(adamw, 0.9)
    for step in range(3):
        by_rank = [torch.autograd.grad(model(batch(step, 0, rank)), list(masters)) for rank in (0, 1)]
        for master, first, second in zip(masters.values(), *by_rank, strict=True):
            master.grad = ((first + second) / 2).float()
        adamw.step()
        scheduler.step()
        for param, master in masters.items():
            param.data.copy_(master)
    assert_identical(job.weights(), {name: value.float() for name, value in model.state_dict().items()})


def tours_from_a_gpu():
    gpu_ranks.install()
    join()
    ACCELERATOR.use(gpu_ranks.DEVICE)
    options = dict(max_norm=0.5, micro_batches=2, max_prefetch=1)
    three_tiers = {"placement": {"gpu": 0.2, "cpu": 0.4, "nvme": 0.4}}
    job, reference, placed = offloaded(ON_DISK, **options), offloaded(**options), []
    for policy in (three_tiers, {"placement": {"cpu": 1.0}}, ADAPTIVE):
        job.optimizer.set_policy(policy)
        placed.append({tier for tier, nbytes in job.train().optimizer.stats().bytes.items() if nbytes})
    assert_identical(job.optimizer.optim.state_dict(), reference.train(3).optimizer.optim.state_dict())
    assert _evaluate(job) == _evaluate(reference)
    assert simulated_gpu.violations() == []
    return placed


def keeps_pieces_on_the_compute_stream():
    join()
    streams = []

    def watched(method):
        return lambda *args: (streams.append(ACCELERATOR.current_stream()), method(*args))[1]

    shards.WeightShard.to = watched(shards.WeightShard.to)
    shards.GradientShard.to = watched(shards.GradientShard.to)
    shards.GradientShard.take = watched(shards.GradientShard.take)
    offloaded(ON_DISK, max_prefetch=2, micro_batches=2).train(2)
    assert set(streams) == {ACCELERATOR.compute_stream}


def hybrid_adam(params, **options):
    # Its kernel is never called, and would take minutes to compile.
    with mock.patch.object(CPUAdamLoader, "load"):
        return HybridAdam(params, **options)


def takes_other_optimizers(name, folder):
    join()
    warnings.filterwarnings("error", message=".*lr_scheduler.*")

    def coupled(params, **options):
        return MixedAdamW([group | {"decoupled_weight_decay": False} for group in params], **options)

    make, make_reference = {
        "adam": (torch.optim.Adam, coupled),
        "hybrid": (hybrid_adam, partial(MixedAdamW, fused=True)),
        "hybrid-coupled": (partial(hybrid_adam, adamw_mode=False), partial(coupled, fused=True)),
    }[name]
    job = offloaded(HALF_ON_DISK, make, max_norm=0.5).train()
    job.save(folder)
    # The scheduler has to stay in effect.
    job.resume(folder, 1).train(2)
    assert_same_weights(job, stock(make_reference, max_norm=0.5).train(3))


def _evaluate(job):
    with torch.no_grad():
        return job.model(batch(99, 0, 0)).item()


def evaluates_and_loads_weights(variant):
    """A loaded model replaces the masters, also while a forward pass has left chunks gathered."""
    join()
    runs = offloaded(ON_DISK, **VARIANTS[variant]), offloaded(**VARIANTS[variant])
    initial, initial_loss = runs[0].weights(), _evaluate(runs[0])
    for job in runs:
        job.train(2)
        assert _evaluate(job) != initial_loss
        job.train()
    runs[0].model(batch(0, 0, 0))
    for job in runs:
        job.model.load_state_dict(initial, strict=False)
        assert _evaluate(job) == initial_loss
        for group in job.optimizer.param_groups:
            group["lr"] = 0.0
        assert_identical(job.train().weights(), initial)
    runs[0].optimizer.close()
    assert _evaluate(runs[0]) == initial_loss


def trains_part_of_a_model(folder):
    """One rank has nothing to step."""
    join()

    def of_the_norm(make):
        return lambda params, lr: make(params[1]["params"][-2:], lr=lr)

    job = offloaded(ON_DISK, of_the_norm(torch.optim.AdamW)).train(2)
    job.save(folder)
    job.resume(folder, 2).train()
    assert_same_weights(job, stock(of_the_norm(MixedAdamW)).train(3))
    return len(job.optimizer.parameters)


def saves(folder, variant):
    join()
    job = offloaded(HALF_ON_DISK, **VARIANTS[variant]).train(5)
    job.save(folder, shard=True)
    whole = job.optimizer.state_dict(only_rank_0=False)
    job.train(4)
    return whole, job.weights()


def resumes(folder, variant):
    policy = [ON_DISK, ADAPTIVE][join()]
    job = offloaded(policy, **VARIANTS[variant]).resume(folder, 5)
    return job.train(4).weights()


def _assert_holds(job, whole):
    held = job.optimizer.state_dict(only_rank_0=False)
    assert_identical(held["state"], whole["state"])
    assert (held["param_groups"], held["loss_scale"]) == (whole["param_groups"], whole["loss_scale"])


def loads_elsewhere(folder, variant, whole):
    """`whole` is the state that Gemini gathered from the ranks that saved."""
    join()
    job = offloaded(ON_DISK, **VARIANTS[variant]).resume(folder, 5)
    _assert_holds(job, whole)
    job.train().optimizer.load_state_dict(whole)
    _assert_holds(job, whole)
    other = offloaded(make_optimizer=lambda params, lr: torch.optim.AdamW(params[:1], lr))
    with pytest.raises(CheckpointError, match="another model, other parameter groups"):
        other.resume(folder, 5)


def loads_a_stock_checkpoint(folder):
    """Those have no masters, so the run goes on as it would under stock Gemini."""
    join()
    saver = stock().train(2)
    for state in saver.optimizer.optim.state.values():
        state["step"] = int(state["step"])  # As ColossalAI's optimizers count. Gemini cannot save torch's.
    for shard in (False, True):
        Path(own := f"{folder}/{shard}").mkdir(exist_ok=True)
        saver.save(own, shard=shard)
        job, reference = offloaded(ON_DISK).resume(own, 2), stock().resume(own, 2)
        assert job.optimizer.stats().bytes["nvme"] >= 8 * sum(map(torch.numel, job.optimizer.parameters))
        for state in reference.optimizer.optim.state.values():
            state["step"] = torch.tensor(float(state["step"]))
        reference.optimizer.optim.defaults["fused"] = None
        assert_same_weights(job.train(2), reference.train(2))


def one_rank_cannot_save(folder):
    rank = join()
    job = offloaded(ON_DISK).train()
    Path(folder, "rank-1-of-2").touch()
    with pytest.raises(CheckpointError, match=["Rank 1 failed", "Cannot save"][rank]):
        job.booster.save_optimizer(job.optimizer, folder)
    with pytest.raises(CheckpointError, match="There is no checkpoint"):
        job.booster.load_optimizer(job.optimizer, f"{folder}/absent")
    assert_same_weights(job.train(), stock().train(2))


def resumes_with_a_disk_each(folder):
    rank, job = join(), offloaded(ON_DISK)
    first, latest = (Path(folder, f"node-{rank}", name) for name in ("first", "latest"))
    for path in (first, latest):
        job.train().booster.save_optimizer(job.optimizer, path)
    for other, cause in ((first, "another after step"), (first / "absent", "There is no checkpoint")):
        with pytest.raises(CheckpointError, match=cause):
            job.booster.load_optimizer(job.optimizer, other if rank else latest)
    job.booster.save_optimizer(job.optimizer, first)
    assert len(list(first.glob("*/*.json"))) == 1
    job.booster.load_optimizer(job.optimizer, first)
    assert_same_weights(job.train(), stock().train(3))


def refuses():
    join()
    for name, value in dict(placement_policy="auto", offload_optim_frac=0.5, master_weights=False).items():
        with pytest.raises(PolicyError, match=name):
            OffloadGeminiPlugin(**{name: value})
    with pytest.raises(PolicyError, match="master_weights"):
        OffloadGeminiPlugin({"master_weights": False})

    model = Net()
    stepped, wrapped = (
        torch.optim.AdamW(model.parameters(), lr=0),
        AdaptiveOffload(hybrid_adam(groups(model))),
    )
    model(batch(0, 0, 0)).backward()
    stepped.step()
    for plugin, optimizer, message in [
        (GeminiPlugin, wrapped, "OffloadGeminiPlugin"),
        (OffloadGeminiPlugin, wrapped, "wraps the optimizer itself"),
        (OffloadGeminiPlugin, stepped, "already has state"),
        (OffloadGeminiPlugin, torch.optim.Adafactor(model.parameters()), "Adafactor is not known"),
        (OffloadGeminiPlugin, hybrid_adam(model.parameters(), bias_correction=False), "bias_correction"),
    ]:
        with pytest.raises(OffloadError, match=message):
            Booster(plugin=plugin()).boost(model, optimizer)
        assert all(type(param) is nn.Parameter for param in model.parameters())

    for job, message in [(offloaded(), "already has a boosted"), (stock(), "another plugin")]:
        with pytest.raises(OffloadError, match=message):
            Booster(plugin=OffloadGeminiPlugin()).boost(job.model, torch.optim.AdamW(job.model.parameters()))


def meets_another_version():
    package = sys.modules["offloadctl.integrations.colossalai"]
    Chunk.shard_move = Chunk.release_chunk
    with pytest.raises(OffloadError, match=r"shard_move no longer uses .* tested with 0\.5\.0"):
        importlib.reload(package)
    del Chunk.init_grad_chunk
    with pytest.raises(OffloadError, match="init_grad_chunk cannot be found"):
        importlib.reload(package)
    sys.modules["colossalai"] = None
    with pytest.raises(ImportError, match="pip install --no-deps"):
        importlib.reload(package)


def low_level_zero(stage, precision, shard, folder, **more):
    rank = join()

    def job_of(make):
        options = dict(stage=stage, precision=precision, max_norm=0.5, initial_scale=256)
        return Job(LowLevelZeroPlugin(**options | more), make, micro_batches=2)

    def wrapped(params, lr):
        return AdaptiveOffload(torch.optim.AdamW(params, lr=lr), ON_DISK)

    job, reference = job_of(wrapped), job_of(torch.optim.AdamW)
    for policy in [ON_DISK, ADAPTIVE, HALF_ON_DISK][rank:] + [ON_DISK] * rank:
        job.given.set_policy(policy)
        job.train()
    assert job.given.stats().bytes["nvme"] > 0
    assert_same_weights(job, reference.train(3))
    resumed = []
    for saver, make in [(job, wrapped), (reference, torch.optim.AdamW)]:
        saver.save(folder, shard=shard)
        resumed.append(job_of(make).resume(folder, 3).train(2))
        distributed.barrier()
    assert_same_weights(*resumed)
    masters = [master for group in resumed[0].given.param_groups for master in group["params"]]
    has_masters = more.get("master_weights", True)
    assert [is_paged(master) for master in masters] == [has_masters] * len(masters)
    # The masters that the engine has read last may still be fetched.
    master_bytes, placed = sum(master.nbytes for master in masters), resumed[0].given.stats().bytes
    assert sum(placed.values()) == (2 + has_masters) * master_bytes
    assert placed["nvme"] >= 2 * master_bytes
    expected = [master for group in resumed[1].given.param_groups for master in group["params"]]
    resumed[0].given.close()
    assert all(map(torch.equal, masters, expected))


class Wide(nn.Module):
    """Nearly all of its memory is parameters and their state."""

    WIDTH = 1024

    def __init__(self, layers):
        super().__init__()
        self.weights = nn.ParameterList(
            torch.full((self.WIDTH, self.WIDTH), 1 / self.WIDTH, dtype=torch.bfloat16) for _ in range(layers)
        )

    def forward(self, tokens):
        hidden = tokens.new_ones(self.WIDTH, dtype=torch.bfloat16)
        for weight in self.weights:
            hidden = torch.mul(weight, hidden).sum(1)
        return hidden.float().mean()


def _wide_job(make, *args, layers, **options):
    """With the resident bytes before it, once a tiny job has loaded the code that it runs."""
    make(*args, **options).train()
    _native.trim_heap()
    before = status_bytes("VmRSS")
    return make(*args, model=Wide(layers), min_chunk_size_m=2, hidden_dim=1024, **options), before


def low_level_zero_resident():
    """Returns the bytes that stay resident between steps without and with the wrapper, and the masters'."""
    join()

    def resident_bytes(make, model):
        gc.collect()
        _native.trim_heap()
        before = status_bytes("VmRSS")
        job = Job(LowLevelZeroPlugin(stage=2, precision="bf16"), make, model=model()).train(2)
        _native.trim_heap()
        return status_bytes("VmRSS") - before, job

    def wrapped(params, lr):
        return AdaptiveOffload(torch.optim.AdamW(params, lr=lr), ON_DISK)

    kept = [resident_bytes(wrapped, Net)]
    kept += [resident_bytes(make, partial(Wide, 16)) for make in (torch.optim.AdamW, wrapped)]
    return kept[1][0], kept[2][0], 4 * 16 * Wide.WIDTH**2 // distributed.get_world_size()


def _fused(make):
    return lambda params, lr: make(params, lr=1e-6, fused=True)


def measures_memory(policy, layers, folder=None):
    join()
    if policy is None:
        options = dict(offload_optim_frac=1.0, offload_param_frac=1.0)
        job, before = _wide_job(stock, _fused(MixedAdamW), layers=layers, **options)
    else:
        job, before = _wide_job(offloaded, policy, _fused(torch.optim.AdamW), layers=layers)
    resident = []
    for _ in range(2):
        job.train()
        if policy is None:
            _native.trim_heap()  # In Gemini's favour.
        resident.append(status_bytes("VmRSS") - before)
    bytes_a_parameter = max(resident) / (layers * Wide.WIDTH**2 / distributed.get_world_size())
    return bytes_a_parameter, folder and _saves_without_gathering(job, folder)


def _rise_of_resident_bytes(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def _saves_without_gathering(job, folder):
    piece = job.optimizer.parameters[-1]
    saved = {key: value.clone() for key, value in job.optimizer.optim.state[piece].items()}
    gathers = [name for name in dir(distributed) if "gather" in name or "broadcast" in name]
    with mock.patch.multiple(distributed, **dict.fromkeys(gathers, mock.Mock(side_effect=MemoryError))):
        with pytest.raises(MemoryError):
            job.optimizer.state_dict()
        saving = _rise_of_resident_bytes(lambda: job.booster.save_optimizer(job.optimizer, folder))
        job.optimizer.optim.state[piece]["exp_avg"].fill_(7)
        loading = _rise_of_resident_bytes(lambda: job.booster.load_optimizer(job.optimizer, folder))
    assert_identical(dict(job.optimizer.optim.state[piece]), saved)
    state_bytes = 12 * sum(piece.numel() for piece in job.optimizer.parameters)
    return types.SimpleNamespace(saving=saving, loading=loading, state_bytes=state_bytes)


def follows_headroom():
    """Under a limit that only rank 0 has, and then without."""
    rank = join()
    # Gathered chunks would be on the GPU. In malloc's heap, their holes would count as activations.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MiB // 2)
    job, before = _wide_job(offloaded, None, _fused(torch.optim.AdamW), layers=16)
    placed = [job.train().optimizer.stats().bytes]
    limit = {"cpu": {"limit": before + 46 * MiB, "reserve": "8MiB"}}
    job.optimizer.set_policy(limit if rank == 0 else None)
    placed.append(job.train(2).optimizer.stats().bytes)
    job.optimizer.set_policy(None)
    placed.append(job.train(2).optimizer.stats().bytes)
    return placed


def runs_the_example(arguments):
    sys.argv = ["colossalai_gemini.py", *map(os.fspath, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path("examples/colossalai_gemini.py", run_name="__main__")
    return [line for line in output.getvalue().splitlines() if line.startswith("step")]


def moves_activations():
    join()
    move_small_activations_too()
    job = offloaded(ACTIVATIONS_TOO).train(3)
    assert_same_weights(job, train_reference(stock(), 3))
    return job.optimizer.stats().activation_bytes["nvme"]


def trains_under_a_ram_limit(**job):
    join()

    def start(model, policy):
        run = offloaded(policy, model=model)
        return lambda tokens: (run.booster.backward(run.model(tokens), run.optimizer), run.optimizer.step())

    return engine_job.train(start, **job)


def boosts_under_a_ram_limit(room_bytes):
    """Returns the refusal, and what was left under the limit at the peak."""
    join()
    offloaded(model=engine_job.TiedModel(8, 64))  # The engine's code is loaded by its first use.
    model = engine_job.TiedModel().bfloat16()
    _native.trim_heap()
    limit = limit_above_warm(room_bytes)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    plugin = OffloadGeminiPlugin({"cpu": {"limit": limit}}, precision="bf16", **SMALL_CHUNKS)
    with pytest.raises(CapacityError) as refusal:
        Booster(plugin=plugin).boost(model, torch.optim.AdamW(model.parameters()))
    return str(refusal.value), limit - peak_bytes()
