"""Unedited DeepSpeed programs, in a process that may have called `enable`."""

import io
import json
import pickletools
import zipfile
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.ops.op_builder.builder import OpBuilder
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, Trainer  # noqa: F401

import offloadctl
from offloadctl import AdaptiveOffload
from offloadctl.integrations.deepspeed import initialize, taken_over
from offloadctl.update.inventory import is_paged
from tests import simulated_gpu
from tests.children import MiB
from tests.integrations import deepspeed_accelerator, deepspeed_script, stock_script
from tests.integrations.deepspeed_scenarios import (
    TORCH_ADAMW,
    Hungry,
    growth_during,
    iterate,
    make_adamw,
    make_config,
    make_model,
    resident_bytes,
    weights,
)
from tests.training import ON_DISK

AUTO = dict.fromkeys(
    (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ),
    "auto",
)
AUTO_SIZES = dict.fromkeys(
    ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto"
)
BLOCKS = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
}
SWAPPED_WIDTH = 731
"""Half of such a matrix is just large enough for a swap file."""
CPU = {"device": "cpu", "pin_memory": True}


def trainer_config(stage, has_blocks=False, **zero):
    zero = {"stage": stage, **AUTO_SIZES, **zero}
    return json.loads(
        json.dumps(
            AUTO | {"bf16": {"enabled": "auto"}, "zero_optimization": zero} | (BLOCKS if has_blocks else {})
        )
    )


@contextmanager
def _watched():
    """Yields a list that gets offloadctl's lines. Building any of DeepSpeed's ops is an error."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    lines = []
    with (
        patch.object(OpBuilder, "load", side_effect=AssertionError("an op was loaded")),
        redirect_stderr(io.StringIO()) as said,
    ):
        yield lines
    lines += [line for line in said.getvalue().splitlines() if line.startswith("offloadctl: wrapped")]


def _modules_named_in(folder):
    names = set()
    for file in Path(folder).rglob("*_states.pt"):
        with zipfile.ZipFile(file) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        names |= {
            value.split(".")[0].split()[0]
            for code, value, _ in pickletools.genops(pickled)
            if code.name == "GLOBAL"
        }
    return names


def create_model(folder, **sizes):
    stock_script.create(folder, **sizes)


def _train(model, output, config, resume=None, **changes):
    trainer = stock_script.build(model, output, deepspeed=config, **{"bf16": True} | changes)
    outcome = stock_script.finish(trainer, resume)[0]
    opt = trainer.model_wrapped.basic_optimizer
    is_wrapped = isinstance(opt, AdaptiveOffload)
    return {
        "results": outcome,
        "optimizer": type(opt.optimizer if is_wrapped else opt).__name__,
        "bytes": opt.stats().bytes if is_wrapped else None,
        "moved": opt.stats().moved_bytes if is_wrapped else None,
    }


def trainer_runs(model, folder, cases, policy=None, resumes=None):
    """For each stage, with or without blocks: a run, and one from the middle of that in `resumes`."""
    if policy is not None:
        offloadctl.enable(policy)
    outcomes = {}
    with _watched() as outcomes["said"]:
        for case in cases:
            name = "-".join(map(str, case))
            resume = resumes and resumes / name
            outcomes[case] = _train(model, folder / name, trainer_config(*case), resume)
    return outcomes | {"modules": _modules_named_in(folder)}


def offload_blocks(model, folder):
    """Trainer with no policy, unless one is named, and the same without the blocks."""
    offloadctl.enable()
    nvme = {"device": "nvme", "nvme_path": str(folder / "swap")}
    named = trainer_config(3, True, offload_optimizer=CPU, offload_param=CPU)
    del named["optimizer"]["params"]["torch_adam"]
    configs = {
        "no blocks": trainer_config(3),
        "cpu": trainer_config(
            3, offload_optimizer=CPU | {"nvme_path": str(folder / "unused")}, offload_param=CPU
        ),
        "nvme": trainer_config(3, offload_optimizer=CPU | {"ratio": 0.3}, offload_param=nvme),
        "named": named,
    }
    with _watched():
        outcomes = {
            name: _train(model, folder / name, config, max_steps=2) for name, config in configs.items()
        }
        offloadctl.enable(ON_DISK)
        config = trainer_config(3, offload_optimizer=nvme, offload_param={"device": "none"})
        return outcomes | {"on disk": _train(model, folder / "on disk", config, max_steps=2)}


def with_own_offloading(model, folder, stage, has_blocks, is_prefixed, resumes=None):
    """DeepSpeed alone compiles its CPU Adam for this config."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if is_prefixed:
        offloadctl.enable(ON_DISK)
    config = trainer_config(stage, has_blocks, offload_optimizer={"device": "cpu"})
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if has_blocks:
        del config["optimizer"]["params"]["torch_adam"]
    return _train(model, folder, config, resumes, bf16=False)


def swaps_as_with_nvme(folder, is_prefixed, resumes=None):
    """Two steps and a save, or else a load. Returns the weights then, and after one more step."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if is_prefixed:
        offloadctl.enable(ON_DISK)
    block = {"device": "nvme", "nvme_path": str(folder / "swap")}
    config = make_config(3, offload_optimizer=block, sub_group_size=SWAPPED_WIDTH**2 // 2)
    config |= {"optimizer": {"type": "AdamW"}, "aio": {"block_size": 2**16, "intra_op_parallelism": 2}}
    model = make_model(seed=bool(resumes), width=SWAPPED_WIDTH, depth=2)
    engine = deepspeed.initialize(model=model, config=config)[0]
    if resumes:
        engine.load_checkpoint(resumes)
    else:
        iterate(engine)
        iterate(engine)
        engine.save_checkpoint(folder, "saved")
    before = weights(engine)
    iterate(engine)
    return before, weights(engine)


def trains_twice(model, folder, is_prefixed):
    """The second engine finds the partitions where the first has put them."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if is_prefixed:
        offloadctl.enable(ON_DISK)
    trainer = stock_script.build(model, folder, deepspeed=trainer_config(3), bf16=True)
    trainer.train()
    first = trainer.model_wrapped
    config = make_config(3) | {"optimizer": TORCH_ADAMW, "gradient_accumulation_steps": 1}
    first.destroy()
    engine = deepspeed.initialize(model=trainer.model, config=config)[0]
    engine.backward(engine(**{key: row[None] for key, row in trainer.train_dataset[0].items()}).loss)
    engine.step()
    return stock_script.digest(trainer.model), is_prefixed and sum(
        engine.basic_optimizer.stats().bytes.values()
    )


def first_step_case(model, folder, is_prefixed, extra_bytes):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if is_prefixed:
        offloadctl.enable()
    return deepspeed_script.train(model, folder, extra_bytes)


def fits_where_offload_optimizer_does(stage, capacity=None):
    """The most of the device that was taken. With a capacity, it is under the prefix, with no policy."""
    deepspeed_accelerator.install()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = make_model(width=512, depth=32, activation=Hungry).bfloat16()
    if capacity:
        simulated_gpu.set_capacity(capacity)
        offloadctl.enable()
    config = make_config(stage, overlap_comm=True, sub_group_size=10**9, offload_optimizer={"device": "cpu"})
    config["zero_force_ds_cpu_optimizer"] = False
    engine = deepspeed.initialize(model=model, optimizer=make_adamw(model), config=config)[0]
    for _ in range(3):
        iterate(engine)
    return torch.simgpu.max_memory_reserved(), engine.global_steps, simulated_gpu.violations()


def loads_within_a_limit(model, folder, extra_bytes=None):
    """Of `from_pretrained` under ZeRO-3: the rise of the resident size, the share on disk, and a run."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    offloadctl.enable(
        extra_bytes and {"cpu": {"limit": f"{resident_bytes() + extra_bytes}B", "reserve": "16MiB"}}
    )
    config = trainer_config(3, offload_param={"device": "nvme", "nvme_path": str(folder / "swap")})
    config["zero_optimization"]["stage3_max_reuse_distance"] = 0
    changes = dict(bf16=True, max_steps=1, gradient_accumulation_steps=1, save_strategy="no", warmup_steps=0)
    with _watched():
        trainer, rise = growth_during(lambda: stock_script.build(model, folder, deepspeed=config, **changes))
        on_disk = sum(p.ds_tensor.nbytes for p in trainer.model.parameters() if is_paged(p.ds_tensor))
        offloadctl.enable({})
        return rise, on_disk, stock_script.finish(trainer)[0]


def direct_callers():
    """By case: what the engine's optimizer is, and the outcome of two steps."""
    config = make_config(2)
    offloading = make_config(2, offload_optimizer=CPU)
    outcomes = {}

    def run(name, make_optimizer, config=config, start=None):
        model = make_model()
        engine = (start or deepspeed.initialize)(model=model, optimizer=make_optimizer(model), config=config)[
            0
        ]
        opt = engine.basic_optimizer
        if opt is not None:
            iterate(engine)
            iterate(engine)
        is_wrapped = isinstance(opt, AdaptiveOffload)
        outcomes[name] = {
            "optimizer": type(opt.optimizer if is_wrapped else opt).__name__,
            "on disk": opt.stats().bytes["nvme"] if is_wrapped else None,
            "weights": weights(engine),
        }

    def wrapped(model):
        return AdaptiveOffload(make_adamw(model), {"placement": {"cpu": 0.5, "nvme": 0.5}})

    with _watched() as outcomes["said"]:
        with taken_over(ON_DISK):
            run("in a block", make_adamw, offloading)
        run("after the block", make_adamw)
        offloadctl.enable(ON_DISK)
        run("prefix", make_adamw)
        with taken_over({"placement": "adaptive"}):
            run("block under the prefix", make_adamw)
        run("ours", make_adamw, start=initialize)
        run("wrapped", wrapped, config | {"zero_allow_untested_optimizer": True})
        run("wrapped, with a block", wrapped, offloading)
        run("wrapped, with offload_param", wrapped, make_config(3, offload_param=CPU))
        run("no optimizer", lambda _: None, make_config(3))
    return outcomes


def _on_a_small_gpu(limit_bytes, precision="bf16", **offloading):
    """Returns the config. Without a limit there is no prefix, and no offloading."""
    deepspeed_accelerator.install()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    if limit_bytes:
        offloadctl.enable({"gpu": {"limit": f"{limit_bytes}B", "reserve": "4MiB"}})
    zero = {"overlap_comm": True, "stage3_max_reuse_distance": 0} | (offloading if limit_bytes else {})
    return make_config(3, precision, **zero)


def _made_by_zero_init(config, seed=0, **options):
    with deepspeed.zero.Init(
        config_dict_or_path=config, dtype=None if config["bf16"]["enabled"] else torch.float32
    ):
        return make_model(seed, width=512, depth=24, **options)


def _on_the_gpu(outcome, model):
    away = sum(is_paged(param.ds_tensor) for param in model.parameters())
    return outcome, torch.simgpu.max_memory_allocated(), away, simulated_gpu.violations()


def _outputs(engine):
    with torch.no_grad():
        return engine(torch.ones(512, dtype=engine.get_data_types()[0], device=engine.device)).tolist()


def trains_beside_a_reference_model(limit_bytes):
    config = _on_a_small_gpu(limit_bytes, offload_param=CPU)
    reference = deepspeed.initialize(model=_made_by_zero_init(config, seed=1), config=config)[0]
    engine = deepspeed.initialize(
        model=_made_by_zero_init(config), config=config | {"optimizer": TORCH_ADAMW}
    )[0]
    outputs = []
    for _ in range(2):
        outputs.append(_outputs(reference))
        iterate(engine)
    return _on_the_gpu([*outputs, _outputs(engine)], reference.module)


class _Keeping(torch.nn.Tanh):
    """As a layer that fills a cache of keys and values."""

    def forward(self, hidden):
        self.cache = torch.empty(MiB // 3, dtype=torch.uint8, device=hidden.device)
        return super().forward(hidden)


def only_infers(limit_bytes):
    """The partitions fit when they are made, but not beside the first pass."""
    config = _on_a_small_gpu(limit_bytes, offload_param=CPU)
    engine = deepspeed.initialize(model=_made_by_zero_init(config, activation=_Keeping), config=config)[0]
    return _on_the_gpu([_outputs(engine), _outputs(engine)], engine.module)


def _trains_in_fp32(config):
    engine = deepspeed.initialize(
        model=_made_by_zero_init(config), config=config | {"optimizer": TORCH_ADAMW}
    )[0]
    iterate(engine)
    iterate(engine)
    return _on_the_gpu(_outputs(engine), engine.module)


def trains_in_fp32_with_small_sub_groups(limit_bytes):
    return _trains_in_fp32(_on_a_small_gpu(limit_bytes, "fp32"))


def trains_in_fp32_with_one_sub_group(limit_bytes):
    config = _on_a_small_gpu(limit_bytes, "fp32", offload_param=CPU)
    config["zero_optimization"]["sub_group_size"] = 10**9
    return _trains_in_fp32(config)
