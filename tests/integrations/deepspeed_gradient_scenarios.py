"""What each rank runs for test_deepspeed_gradients.py."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import safe_get_full_grad, safe_set_full_grad
from torch import nn
from torch.utils.checkpoint import checkpoint

from offloadctl.control import engine_set_up
from offloadctl.integrations.deepspeed import initialize, taken_over
from offloadctl.update.units import unit_of
from tests import simulated_gpu
from tests.children import MiB, status_bytes
from tests.integrations import deepspeed_accelerator
from tests.integrations.deepspeed_scenarios import (
    IN_RAM,
    close,
    digests,
    iterate,
    make_adamw,
    make_config,
    make_model,
    rank,
    snapshot,
    weights,
)
from tests.limits import engine_job
from tests.training import ADAPTIVE, HALF_ON_DISK, ON_DISK

WIDTH, DEPTH = 614, 3
"""Large enough that a rank's flat gradient is written in several runs."""
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 26, "hysteresis": 1}}
VARIANTS = {
    "plain": {},
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16", "top": FP16},
    "no clipping": {"top": {"gradient_clipping": 0}},
    "no buckets": {"contiguous_gradients": False},
    "overlapped": {"overlap_comm": True, "reduce_bucket_size": 10**6},
    "no reduce-scatter": {"reduce_scatter": False, "reduce_bucket_size": 10**7},
    "round robin": {"round_robin_gradients": True},
    "aligned": {"parameter_alignment": True},
    "fp32 accumulation": {"top": {"data_types": {"grad_accum_dtype": "fp32"}}},
}


class Sometimes(nn.Sequential):
    """Its last layer sits out the first pass of one step, the last of the next, and then both."""

    passes = 0

    def forward(self, hidden):
        self.passes += 1
        for layer in list(self)[: -2 if self.passes in (1, 4, 5, 6) else None]:
            hidden = layer(hidden)
        return hidden


def _config(stage, precision="bf16", top=None, **zero):
    return make_config(stage, precision, **{"sub_group_size": 10**9} | zero) | (top or {})


def _train(start, config, policies):
    model = Sometimes(*make_model(width=WIDTH, depth=DEPTH))
    # Its odd size makes ZeRO pad.
    model[2].register_parameter("unused", nn.Parameter(torch.ones(3, 7)))
    engine = start(model=model, optimizer=make_adamw(model), config=config)[0]
    seen, disk_bytes, stock_step = [], [], engine.optimizer.step

    # DeepSpeed's own helpers lose their way once its parameters are reordered or padded.
    is_rearranged = {"round_robin_gradients", "parameter_alignment"} & config["zero_optimization"].keys()
    finds_gradients = not (is_rearranged or isinstance(engine.optimizer, BF16_Optimizer))

    def step():
        if engine.global_steps == 1 and finds_gradients:
            safe_set_full_grad(model[0].weight, safe_get_full_grad(model[0].weight) * 2)
            seen.append(digests([safe_get_full_grad(model[2].weight)]))
        stock_step()

    engine.optimizer.step = step
    for policy in policies:
        if start is not deepspeed.initialize:
            engine.basic_optimizer.set_policy(policy)
        iterate(engine)
        seen.append((float(engine.get_global_grad_norm() or 0), engine.skipped_steps))
        if start is not deepspeed.initialize:
            disk_bytes.append(engine.basic_optimizer.stats().bytes["nvme"])
    outcome = snapshot(engine) | {"seen": seen, "skipped": engine.skipped_steps}
    close(engine)
    return outcome, disk_bytes


def trains_with_moving_gradients(cases):
    """By stage and variant: the outcomes of DeepSpeed alone and under offloadctl, and the bytes on disk."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    unmoved = ON_DISK | {"offload": ["optimizer"]}
    policies = [ON_DISK, ON_DISK, (HALF_ON_DISK, unmoved)[rank()], ADAPTIVE, ON_DISK, ON_DISK]
    results = {}
    for stage, variant in cases:
        config = _config(stage, **VARIANTS[variant])
        stock = _train(deepspeed.initialize, config, policies)[0]
        results[stage, variant] = stock, *_train(partial(initialize, policy=ON_DISK), config, policies)
    return results


class _Recomputed(nn.Sequential):
    def forward(self, hidden):
        for layer in self:
            hidden = checkpoint(layer, hidden.requires_grad_(), use_reentrant=True)
        return hidden


class _Experts(MoE):
    def forward(self, hidden):
        return super().forward(hidden)[0]


def _odd_model(oddity):
    """The model, and the parameter groups."""
    model, outside = make_model(width=64), []
    if oddity == "recomputed":
        model = _Recomputed(*model)
    elif oddity == "tied and frozen":
        model[4].weight = model[0].weight
        model[2].requires_grad_(False)
    elif oddity == "empty":
        model[2].register_parameter("empty", nn.Parameter(torch.ones(0, 3)))
    elif oddity == "experts":
        model[2] = _Experts(64, model[2], num_experts=2, ep_size=2, min_capacity=2, use_rts=False)
    elif oddity == "outside":
        outside = [nn.Parameter(torch.ones(64, 64))]
        model.register_forward_hook(lambda _, __, hidden: hidden @ outside[0])
    trained = [param for param in model.parameters() if param.requires_grad]
    group = {"params": trained + outside, "name": "all"}
    return model, split_params_into_different_moe_groups_for_optimizer(group)


def trains_odd_models(cases, folder):
    """By case: the outcomes of DeepSpeed alone and as under the prefix, with a save and a load midway."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    def train(stage, oddity, context, saves):
        config = make_config(stage, "fp32" if oddity == "outside" else "bf16", reduce_bucket_size=5000)
        if oddity == "kept in fp32":
            config["data_types"] = {"keep_in_fp32_modules": ["2"]}
        with context:
            with deepspeed.zero.Init(config_dict_or_path=config, enabled=oddity == "kept in fp32"):
                model, groups = _odd_model(oddity)
            if oddity == "kept in fp32":
                model[2].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
                model[2].register_forward_hook(lambda _, __, hidden: hidden.bfloat16())
            engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]
        iterate(engine)
        engine.save_checkpoint(saves)
        iterate(engine)
        engine.load_checkpoint(saves)
        iterate(engine)
        inner = getattr(engine.basic_optimizer, "optimizer", engine.basic_optimizer)
        outcome = weights(engine), float(engine.get_global_grad_norm() or 0), unit_of(inner)
        close(engine)
        return outcome

    return {
        case: [
            train(*case, context, folder / f"{case}-{way}")
            for way, context in enumerate((nullcontext(), taken_over(ON_DISK)))
        ]
        for case in cases
    }


def gpu_peak(stage, way, limit_bytes=None):
    """Over three steps: the device's peak in bytes, the outcome, and the races seen."""
    deepspeed_accelerator.install()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = make_model(width=512, depth=32).bfloat16()
    buckets = {"reduce_bucket_size": 2**19, "stage3_max_reuse_distance": 0}
    config = _config(stage, overlap_comm=True, **buckets)
    start = deepspeed.initialize
    if way == "offload_optimizer":
        # With torch's AdamW, which needs no compiler and takes no more of the device than DeepSpeed's.
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
        config["zero_force_ds_cpu_optimizer"] = False
    elif way != "stock":
        start = partial(
            initialize, policy={"gpu": {"limit": f"{limit_bytes}B"}} | (IN_RAM if way == "fixed" else {})
        )
    engine = start(model=model, optimizer=make_adamw(model), config=config)[0]
    torch.simgpu.reset_peak_memory_stats()
    for _ in range(3):
        iterate(engine)
    peak_bytes = torch.simgpu.max_memory_allocated()
    if way in ("adaptive", "fixed"):
        engine.basic_optimizer.set_policy(None)  # Reading the masters fetches them whole.
    return peak_bytes, snapshot(engine), simulated_gpu.violations()


def trains_under_a_ram_limit(stage, precision="fp32", is_unedited=False, **job):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    def start(model, policy):
        config = make_config(stage, precision, sub_group_size=10**6) | {"gradient_accumulation_steps": 1}
        arguments = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "config": config}
        with taken_over(policy) if is_unedited else nullcontext():
            engine = (deepspeed.initialize if is_unedited else partial(initialize, policy=policy))(
                **arguments
            )[0]
        return lambda tokens: (engine.backward(engine(tokens)), engine.step())

    return engine_job.train(start, **job)


def weights_after_a_set_up(stage, is_near_a_limit):
    """Returns their bits after one step, and whether the set-up's operators were checked."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model, checks = make_model(), []
    limit = status_bytes("VmRSS") + 1000 * MiB
    policy = {"cpu": {"limit": limit, "reserve": 999 * MiB if is_near_a_limit else MiB}}
    with patch.object(engine_set_up, "code_bytes", lambda gauge: checks.append(gauge) or 0):
        config = make_config(stage)
        engine = initialize(model=model, optimizer=make_adamw(model), config=config, policy=policy)[0]
    iterate(engine)
    return weights(engine), bool(checks)
