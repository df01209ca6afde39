"""What each rank runs for test_deepspeed.py, under the real DeepSpeed."""

import argparse
import base64
import contextlib
import ctypes
import faulthandler
import gc
import hashlib
import io
import json
import logging
import os
import runpy
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

from offloadctl import AdaptiveOffload, CheckpointError, OffloadError, _native
from offloadctl.analysis.decoder import Decoder, Shape, Style
from offloadctl.integrations.deepspeed import initialize
from tests import simulated_gpu
from tests.children import MiB, status_bytes
from tests.integrations import deepspeed_accelerator
from tests.integrations.quick_deepspeed import deepspeed
from tests.training import ACTIVATIONS_TOO, ADAPTIVE, HALF_ON_DISK, ON_DISK, bits, move_small_activations_too

# DeepSpeed asks for CPU instructions that only make it faster.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
deepspeed.utils.logger.setLevel(logging.ERROR)
logging.getLogger("offloadctl").setLevel(logging.ERROR)
# A rank that runs out of time shows where it was.
faulthandler.register(signal.SIGALRM, chain=True)

_M_MMAP_THRESHOLD = -3
WIDTH = 301
IN_RAM = {"placement": {"cpu": 1.0}}
NO_HEADROOM = {"cpu": {"limit": "4GiB", "reserve": "4000MiB"}}
# By rank. The two disagree at every step but the last, at which the checkpoint is taken.
BEFORE_SAVING = [(NO_HEADROOM, IN_RAM), (HALF_ON_DISK, ADAPTIVE), (ADAPTIVE, HALF_ON_DISK), (ON_DISK,) * 2]
AFTER_SAVING = [(ON_DISK, HALF_ON_DISK)]
TORCH_ADAMW = {"type": "AdamW", "params": {"lr": 0.003, "torch_adam": True}}


def rank():
    return int(os.environ["RANK"])


def make_model(seed=0, width=WIDTH, depth=3, activation=nn.Tanh):
    torch.manual_seed(seed)
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), activation()))
    return nn.Sequential(*layers).to(deepspeed.get_accelerator().current_device_name())


def make_adamw(model):
    groups = [
        {"params": [param for param in model.parameters() if param.ndim == 2]},
        {"params": [param for param in model.parameters() if param.ndim == 1], "lr": 0.02, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=0.003, betas=(0.8, 0.95), eps=1e-6, weight_decay=0.1)


def make_config(stage, precision="bf16", **zero):
    buckets = {"reduce_bucket_size": 10**5, "stage3_prefetch_bucket_size": 10**5}
    sizes = {"sub_group_size": WIDTH**2, "stage3_param_persistence_threshold": WIDTH}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.01,
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": stage, **buckets, **sizes, **zero},
    }


def make_engine(way, stage, precision, seed=0):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, config = make_model(seed), make_config(stage, precision)
    optimizer = make_adamw(model)
    if way == "initialize":
        policy = ON_DISK if seed or rank() == 0 else None
        return initialize(model=model, optimizer=optimizer, config=config, policy=policy)[0]
    if way != "stock":
        optimizer = AdaptiveOffload(optimizer, ON_DISK, model=model if way == "client with model" else None)
        config["zero_allow_untested_optimizer"] = True
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def iterate(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        seeded = torch.Generator().manual_seed(2 * (engine.global_steps * 10 + _) + rank())
        inputs = torch.randn(2, engine.module[0].in_features, generator=seeded).to(engine.device)
        engine.backward((engine(inputs.to(engine.get_data_types()[0])).float() - inputs).square().mean())
        engine.step()


def train(engine, policies):
    """One step for each pair of policies. Returns the bytes in each tier after each."""
    opt, tiers = engine.basic_optimizer, []
    for pair in policies:
        if isinstance(opt, AdaptiveOffload):
            opt.set_policy(pair[rank()])
        iterate(engine)
        if isinstance(opt, AdaptiveOffload):
            tiers.append(opt.stats().bytes)
    return tiers


def close(engine):
    """Its monitor thread would go on through every later case."""
    if isinstance(engine.basic_optimizer, AdaptiveOffload):
        engine.basic_optimizer.close()


def digests(tensors):
    return [hashlib.sha256(bits(tensor).numpy()).hexdigest() for tensor in tensors]


def weights(engine):
    params = list(engine.module.parameters())
    with deepspeed.zero.GatheredParameters(params):
        return digests(param.detach().clone() for param in params)


def masters(engine):
    return digests(map(safe_get_full_fp32_param, engine.module.parameters()))


def snapshot(engine):
    states = [digests(state.values()) for state in engine.basic_optimizer.state.values()]
    return {"weights": weights(engine), "masters": masters(engine), "this rank's state": states}


def train_and_save(cases, folder):
    results = {}
    for case in cases:
        engine = make_engine(*case)
        result = results[case] = {"initial": weights(engine), "tiers": train(engine, BEFORE_SAVING)}
        engine.save_checkpoint(Path(folder, str(case)))
        result["saved masters"] = masters(engine)
        train(engine, AFTER_SAVING)
        result |= {"trained": snapshot(engine), "norm": float(engine.get_global_grad_norm())}
        if rank() == 0:
            whole = get_fp32_state_dict_from_zero_checkpoint(f"{folder}/{case}")
            result["consolidated"] = digests(whole[name] for name, _ in engine.module.named_parameters())
        close(engine)
    return results


def resume(cases, folder):
    results = {}
    for case in cases:
        engine = make_engine(*case, seed=1)
        engine.load_checkpoint(Path(folder, str(case)))
        tiers = engine.basic_optimizer.stats().bytes
        # As when the next save takes the same tag. Nothing may still lie in the files.
        torch.distributed.barrier()
        for file in Path(folder, str(case)).glob("*/*.pt"):
            os.truncate(file, 0)
        train(engine, AFTER_SAVING)
        results[case] = {"tiers": tiers, "trained": snapshot(engine)}
        close(engine)
    return results


def resident_bytes():
    gc.collect()
    _native.trim_heap()
    return status_bytes("VmRSS")


def growth_during(function):
    """The result, and how far the resident size rose meanwhile."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    return function(), status_bytes("VmHWM") - before


def measure(policy, folder=None, stage=3, width=1024, depth=20):
    """In bytes for each parameter of this rank's share. Without a policy, it is DeepSpeed alone."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    # Holes in malloc's heap would add a few bytes a parameter to a peak, by chance.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MiB // 2)
    model = make_model(width=width, depth=depth).bfloat16()
    share = sum(param.numel() for param in model.parameters()) / torch.distributed.get_world_size()
    config = make_config(stage, sub_group_size=2**20) | {"gradient_accumulation_steps": 1}
    start = deepspeed.initialize if policy is None else partial(initialize, policy=policy)
    optimizer, result = make_adamw(model), {}
    (engine, *_), result["set-up"] = growth_during(lambda: start(None, model, optimizer, config=config))
    iterate(engine)
    iterate(engine)
    result["between steps"] = resident_bytes()
    if folder:
        _, result["save"] = growth_during(lambda: engine.save_checkpoint(folder))
        _, result["load"] = growth_during(lambda: engine.load_checkpoint(folder))
    return {name: nbytes / share for name, nbytes in result.items()}


def _outcome(start, **arguments):
    model = make_model()
    model[0].weight.requires_grad_(False)
    arguments = {name: value(model) if callable(value) else value for name, value in arguments.items()}
    engine, optimizer, _, scheduler = start(model=model, **arguments)
    assert (optimizer, scheduler) == (engine.optimizer, engine.lr_scheduler)
    initial = weights(engine)
    for _ in range(2):
        iterate(engine)
    tiers = engine.basic_optimizer.stats().bytes if start is initialize else None
    outcome = {"initial": initial, "weights": weights(engine), "lr": engine.get_lr()}
    close(engine)
    return outcome, tiers


def other_set_ups(folder):
    """For each, the outcome under DeepSpeed alone, and that with the tiers under offloadctl."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    warm_up = {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 0.01}}
    named = {"optimizer": TORCH_ADAMW, "scheduler": warm_up}
    decay = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    set_ups = {
        "callables": dict(
            config=make_config(2),
            optimizer=lambda _: partial(torch.optim.SGD, lr=9, momentum=0.9),
            lr_scheduler=lambda _: decay,
        ),
        "Adagrad": dict(
            config=make_config(3), optimizer=lambda model: torch.optim.Adagrad(model.parameters(), lr=0.01)
        ),
        "stage 0": dict(config=make_config(0, "fp32") | named),
        "stage 0 in bf16": dict(config=make_config(0) | named),
        "fp32 accumulation": dict(
            config=make_config(1) | named | {"data_types": {"grad_accum_dtype": "fp32"}}
        ),
        "fp16": dict(
            config=make_config(3, "fp16") | named | {"fp16": {"enabled": True, "initial_scale_power": 8}}
        ),
    }
    results = {}
    for name, arguments in set_ups.items():
        arguments["config"]["zero_allow_untested_optimizer"] = True
        stock = _outcome(deepspeed.initialize, **arguments)[0]
        results[name] = stock, *_outcome(initialize, **arguments, policy=ON_DISK)

    stock = _outcome(deepspeed.initialize, config=make_config(3) | named)[0]
    block = {"device": "nvme", "nvme_path": f"{folder}/named", "pin_memory": True}
    text = json.dumps(make_config(3, offload_optimizer=block, offload_param=block) | named)
    file = Path(folder, f"{rank()}.json")
    file.write_text(text)
    args = argparse.Namespace(deepspeed_config=str(file), local_rank=-1)
    results["file"] = stock, *_outcome(initialize, args=args)
    assert vars(args) == {"deepspeed_config": str(file), "local_rank": rank()}
    results["base64"] = stock, *_outcome(initialize, config=base64.urlsafe_b64encode(text.encode()).decode())
    apart = make_config(3, offload_optimizer=block | {"ratio": 0.5}, offload_param={"device": "cpu"})
    results["half, and parameters left to DeepSpeed"] = stock, *_outcome(initialize, config=apart | named)
    return results


def load_weights_alone(folder):
    """With a model from zero.Init. Loading without the state rebuilds masters from the partitions."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config, results = make_config(3) | {"optimizer": TORCH_ADAMW}, []
    for start in (deepspeed.initialize, partial(initialize, policy=ON_DISK)):
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = make_model()
        engine = start(model=model, config=config)[0]
        iterate(engine)
        engine.save_checkpoint(folder)
        iterate(engine)
        engine.load_checkpoint(folder, load_module_only=True)
        with deepspeed.zero.GatheredParameters(model[0].weight, modifier_rank=0), torch.no_grad():
            model[0].weight.mul_(2)
        engine.optimizer.refresh_fp32_params()
        iterate(engine)
        results.append(snapshot(engine))
    return results


def resumes_with_a_disk_each(folder):
    """Each rank plays a node. Returns the step that the one good load ends at."""
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = make_config(2) | {"optimizer": TORCH_ADAMW, "checkpoint": {"use_node_local_storage": True}}
    engine = initialize(model=make_model(), config=config, policy=ON_DISK)[0]
    node = Path(folder, f"node-{rank()}")
    for name in ("first", "second", "again"):
        if name != "again":
            iterate(engine)
        engine.save_checkpoint(node / name, "last")
    iterate(engine)
    for names in (("first", "second"), ("second", "again"), ("first", "absent")):
        with pytest.raises(CheckpointError, match="different saves"):
            engine.load_checkpoint(node / names[rank()], "last")
    # DeepSpeed writes `latest` on the first node alone, and would have the other start from nothing.
    with pytest.raises(CheckpointError, match="different saves"):
        engine.load_checkpoint(node / "first")
    shutil.copytree(node / "first", node / "torn")
    with (
        patch.object(engine, "_save_zero_checkpoint", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        engine.save_checkpoint(node / "torn", "last")
    with pytest.raises(CheckpointError, match="was interrupted"):
        engine.load_checkpoint(node / "torn", "last")
    assert engine.global_steps == 3
    # ZeRO wants to see the other ranks' files too.
    for theirs in Path(folder).glob(f"node-{1 - rank()}/second/last/*_rank_{1 - rank()}_*optim_states.pt"):
        shutil.copy(theirs, node / "second/last")
    engine.load_checkpoint(node / "second", "last")
    return engine.global_steps


class _Noting(nn.Tanh):
    """Keeps what it is given from a checkpoint."""

    _version = 7

    def get_extra_state(self):
        return torch.arange(5000.0)

    def _load_from_state_dict(self, state_dict, prefix, metadata, *_):
        self.loaded = state_dict[f"{prefix}_extra_state"], metadata.get("version")

    def set_extra_state(self, state):
        raise NotImplementedError


def keeps_what_it_loads(folder):
    """A layer's own entry with its version, and the caller's, after the files have been cut short."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, config = make_model(activation=_Noting), make_config(2) | {"optimizer": TORCH_ADAMW}
    engine = initialize(model=model, config=config, policy=ON_DISK)[0]
    engine.save_checkpoint(folder, client_state={"mine": argparse.Namespace(values=torch.arange(5000.0))})
    client_state = engine.load_checkpoint(folder)[1]
    for file in Path(folder).glob("*/*.pt"):
        os.truncate(file, 0)
    return model[1].loaded[0].tolist(), model[1].loaded[1], client_state["mine"].values.tolist()


def saves_a_wrapped_adagrad(folder):
    """It is born with state, for parameters that ZeRO replaces. Returns the bytes on disk."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, config = make_model(), make_config(2) | {"zero_allow_untested_optimizer": True}
    optimizer = AdaptiveOffload(torch.optim.Adagrad(model.parameters()), ON_DISK)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    iterate(engine)
    engine.save_checkpoint(folder)
    return optimizer.stats().bytes["nvme"]


def loads_universal_weights(folder):
    """The weights that were saved, and those of another engine after it has loaded them alone."""
    saver = make_engine("initialize", 3, "bf16")
    iterate(saver)
    saver.save_checkpoint(folder, "step")
    sys.argv = ["", "--input_folder", f"{folder}/step", "--output_folder", f"{folder}/step_universal"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    config = make_config(3) | {"optimizer": TORCH_ADAMW, "checkpoint": {"load_universal": True}}
    engine = initialize(model=make_model(seed=1), config=config, policy=ON_DISK)[0]
    engine.load_checkpoint(folder, load_optimizer_states=False)
    return weights(saver), weights(engine)


def refusals():
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = make_config(3) | {"optimizer": TORCH_ADAMW}

    def start(**arguments):
        return initialize(model=make_model(), **{"config": config} | arguments)[0]

    def with_a_moved_seam():
        with patch.dict(vars(stage3)):
            del stage3.defragment
            start()

    muon = {"optimizer": {"type": "Muon", "params": {"torch_adam": True}}}
    attempts = {
        "seam": with_a_moved_seam,
        "no optimizer": lambda: start(config=make_config(3)),
        "two configs": lambda: start(args=argparse.Namespace(deepspeed_config="ds.json")),
        "Muon": lambda: start(config=make_config(3, reduce_scatter=False) | muon),
        "no room": lambda: start(policy=ON_DISK | {"nvme": {"limit": "100KiB"}}),
    }
    messages = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except OffloadError as error:
            messages[name] = str(error)
    # DeepSpeed must be left as it was.
    iterate(deepspeed.initialize(model=make_model(), config=config)[0])
    return messages


def tours_from_a_gpu(stage, precision, **policy):
    """The outcomes without offloadctl and with it, the tiers in use on the way, and the races seen."""
    deepspeed_accelerator.install()
    stops = [ON_DISK, {"placement": {"gpu": 0.2, "cpu": 0.4, "nvme": 0.4}}, IN_RAM, ADAPTIVE, ADAPTIVE]
    pairs = [(stop | policy,) * 2 for stop in stops]
    stock, ours = (make_engine(way, stage, precision) for way in ("stock", "initialize"))
    train(stock, pairs)
    used = [{tier for tier, nbytes in tiers.items() if nbytes} for tiers in train(ours, pairs)]
    return snapshot(stock), snapshot(ours), used, simulated_gpu.violations()


def offloads_states(stage):
    """The outcomes, the GPU's bytes after each call, the share of them that the driver got, and the races."""
    deepspeed_accelerator.install()
    stock, ours = (make_engine(way, stage, "bf16") for way in ("stock", "initialize"))
    for engine in (stock, ours):
        train(engine, [(ADAPTIVE,) * 2])
    opt, allocated = ours.basic_optimizer, torch.simgpu.memory_allocated()
    on_gpu = [opt.stats().bytes["gpu"]]
    for include in ([OffloadStateTypeEnum.optim_states, OffloadStateTypeEnum.hp_params], None):
        ours.offload_states(include=include)
        on_gpu.append(opt.stats().bytes["gpu"])
    share = (allocated - torch.simgpu.memory_allocated()) / on_gpu[0]
    ours.reload_states()
    on_gpu.append(opt.stats().bytes["gpu"])
    for engine in (stock, ours):
        iterate(engine)
    return snapshot(stock), snapshot(ours), on_gpu, share, simulated_gpu.violations()


class Hungry(nn.Tanh):
    """Keeps a large activation for backward."""

    def forward(self, hidden):
        output = super().forward(hidden)
        ballast = [torch.empty(2 * MiB, dtype=torch.uint8, device=hidden.device)]
        output.register_hook(lambda _: ballast.clear())
        return output


def starts_on_a_full_gpu(stage):
    """The masters fit at set-up, but not beside the activations of the first pass. Returns the tiers."""
    deepspeed_accelerator.install()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    simulated_gpu.set_capacity(48 * MiB)
    model = make_model(width=512, depth=12, activation=Hungry).bfloat16()
    config = make_config(stage) | {"optimizer": TORCH_ADAMW, "gradient_accumulation_steps": 1}
    engine = initialize(model=model, config=config, policy={"gpu": {"reserve": "6MiB"}})[0]
    at_first = engine.basic_optimizer.stats().bytes
    iterate(engine)
    return at_first, engine.basic_optimizer.stats().bytes


def run_example(options):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    sys.argv = ["", "--deepspeed_config", "examples/deepspeed_zero.json", *options]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path("examples/deepspeed_zero.py", run_name="__main__")
    return [line for line in output.getvalue().splitlines() if line.startswith("step")]


def fused_adam(stage):
    """What a config that names AdamW gets."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = make_config(stage) | {"optimizer": {"type": "AdamW", "params": {"lr": 0.003}}}
    stock = _outcome(deepspeed.initialize, config=config)[0]
    return stock, *_outcome(initialize, config=config, policy=ON_DISK)


def moves_activations():
    """By stage, the bytes of them on disk."""
    move_small_activations_too()
    on_disk = {}
    for stage in (1, 2, 3):
        engines = [make_engine(way, stage, "bf16") for way in ("stock", "initialize")]
        for engine in engines:
            train(engine, [(ACTIVATIONS_TOO,) * 2] * 2)
        assert weights(engines[0]) == weights(engines[1])
        on_disk[stage] = engines[1].basic_optimizer.stats().activation_bytes["nvme"]
        close(engines[1])
    return on_disk


def trains_a_batch_whose_activations_exceed_the_gpu():
    """Eager attention under ZeRO-3, with activations of nearly twice the device, as in a reported failure."""
    deepspeed_accelerator.install()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    config = make_config(3) | {"optimizer": TORCH_ADAMW, "gradient_accumulation_steps": 1}

    def losses(start):
        torch.manual_seed(0)
        model = Decoder(Shape(64, 16, 4, 176, 500), Style(is_eager=True)).to(device)
        engine, seen = start(model=model, config=config)[0], []
        for _ in range(2):
            engine.backward(loss := engine(torch.randint(500, (4, 129)).to(device)))
            engine.step()
            seen.append(loss.item())
        return seen, engine.basic_optimizer

    expected, _ = losses(deepspeed.initialize)
    gc.collect()
    simulated_gpu.set_capacity(torch.simgpu.max_memory_allocated(device) * 80 // 155)
    with pytest.raises(torch.OutOfMemoryError):
        losses(deepspeed.initialize)
    gc.collect()
    seen, opt = losses(initialize)
    return seen == expected, opt.stats().activation_bytes["cpu"], simulated_gpu.violations()
