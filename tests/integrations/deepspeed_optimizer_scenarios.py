"""What each rank runs for test_deepspeed_optimizers.py."""

from contextlib import nullcontext
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.ops.adam.cpu_adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.utils import safe_get_full_fp32_param

import offloadctl
from tests.integrations.deepspeed_scenarios import close, iterate, make_config, make_model
from tests.training import ON_DISK

# DeepSpeed's constructors ask several programs for it, which takes a second each time.
_known_cpu = patch("cpuinfo.get_cpu_info", dict)
OPTIONS = {"lr": 0.1, "weight_decay": 0.2}
ADAM = OPTIONS | {"betas": (0.8, 0.9), "eps": 0.01}
NAMED = {
    "AdamW": ("AdamW", ADAM),
    "Adam": ("Adam", ADAM | {"adam_w_mode": False}),
    "uncorrected": ("AdamW", ADAM | {"bias_correction": False}),
    "Lion": ("Lion", OPTIONS | {"betas": (0.8, 0.9)}),
    "Adagrad": ("Adagrad", OPTIONS | {"eps": 0.01}),
}


def _start(is_prefixed):
    """Returns the config, and a context in which the prefix may load no op."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    _known_cpu.start()
    config = make_config(2, "fp32", offload_optimizer={"device": "cpu"})
    config |= {"gradient_clipping": 0, "gradient_accumulation_steps": 1}
    if not is_prefixed:
        return config, nullcontext()
    offloadctl.enable(ON_DISK)
    return config, patch.object(OpBuilder, "load", side_effect=AssertionError("an op was loaded"))


def named_in_the_config(is_prefixed, start, gradients):
    """By case: the optimizer's name, and the weights after a step with each of the gradients."""
    config, no_ops = _start(is_prefixed)
    outcomes = {}
    for case, (name, options) in NAMED.items():
        model = torch.nn.Linear(len(start), 1, bias=False)
        model.weight.data[0] = start
        with no_ops:
            named = {"optimizer": {"type": name, "params": options}}
            engine = deepspeed.initialize(model=model, config=config | named)[0]
            for gradient in gradients:
                engine.backward(engine(gradient).sum())
                engine.step()
        opt = engine.basic_optimizer
        outcomes[case] = type(opt.optimizer if is_prefixed else opt).__name__, model.weight.data[0].clone()
        close(engine)
    return outcomes


class _Counting(DeepSpeedCPUAdam):
    steps = 0

    def step(self):
        self.steps += 1
        super().step()


class _Renamed(DeepSpeedCPUAdam):
    pass


def made_by_the_program():
    """By class, each imported before the prefix: a master, the bytes on disk, the rates, its own count."""
    config, no_ops = _start(is_prefixed=True)
    outcomes = []
    for cls in (DeepSpeedCPUAdam, _Renamed, _Counting):
        with no_ops:
            model = make_model()
            optimizer = cls(model.parameters(), lr=1.0)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            engine, *_ = deepspeed.initialize(
                model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
            )
            iterate(engine)
            iterate(engine)
        on_disk = engine.basic_optimizer.stats().bytes["nvme"]
        master = safe_get_full_fp32_param(model[0].bias).clone()
        outcomes.append((master, on_disk, engine.get_lr(), getattr(optimizer, "steps", None)))
        close(engine)
    return outcomes


def outside_an_engine(is_prefixed):
    _start(is_prefixed)
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.randn(1001))
    optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam([param], adamw_mode=False, **ADAM)
    for _ in range(3):
        param.grad = torch.randn_like(param)
        optimizer.step()
    return param.tolist(), type(optimizer) is DeepSpeedCPUAdam
