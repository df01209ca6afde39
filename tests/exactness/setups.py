"""The models, optimizers and policies that a random program chooses from."""

from collections import OrderedDict
from functools import partial

import torch
from torch import nn

WIDTH = 203
# Each pair has one shape, so its members can share memory. These weights span two and a half extents.
PAIRS = {"weights": ("left.weight", "right.weight"), "biases": ("left.bias", "right.bias")}
FROZEN = "head.weight"
NAMES = (*PAIRS["weights"], *PAIRS["biases"], "stem.weight", FROZEN)


def small_model(is_tied):
    torch.manual_seed(0)
    model = nn.Sequential(
        OrderedDict(
            stem=nn.Linear(7, WIDTH, bias=False),
            left=nn.Linear(WIDTH, WIDTH),
            squash=nn.Tanh(),
            right=nn.Linear(WIDTH, WIDTH),
            squash_again=nn.Tanh(),
            head=nn.Linear(WIDTH, 83, bias=False),
        )
    )
    model.get_parameter(FROZEN).requires_grad_(False)
    if is_tied:
        model.right.weight = model.left.weight
    return model


class Unknown(torch.optim.Optimizer):
    """Its parameters depend on each other, so a step in parts would show."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            scale = 1 + sum(param.grad.abs().max() for param in params)
            for param in params:
                state = self.state[param]
                if not state:
                    state["average"] = torch.zeros_like(param)
                param.sub_(state["average"].lerp_(param.grad / scale, 0.5), alpha=group["lr"])
        return loss


_adamw = partial(torch.optim.AdamW, lr=1e-2)
_sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
OPTIMIZERS = {
    "AdamW": partial(_adamw, foreach=False),
    "AdamW foreach": partial(_adamw, foreach=True),
    "AdamW fused": partial(_adamw, fused=True),
    "SGD": partial(_sgd, weight_decay=0.1, foreach=False),
    "SGD nesterov foreach": partial(_sgd, nesterov=True, foreach=True),
    "SGD nesterov fused": partial(_sgd, nesterov=True, fused=True),
    "Adafactor": partial(torch.optim.Adafactor, foreach=False),
    "Adafactor foreach": partial(torch.optim.Adafactor, foreach=True),
    "Unknown": Unknown,
}

# By name: the placement for a model on the CPU, and for one on a GPU.
PLACEMENTS = {
    "disk": ({"nvme": 1.0}, {"nvme": 1.0}),
    "every tier": ({"cpu": 0.5, "nvme": 0.5}, {"gpu": 0.3, "cpu": 0.3, "nvme": 0.4}),
    "mostly below": ({"cpu": 0.2, "nvme": 0.8}, {"cpu": 1.0}),
    "mostly home": ({"cpu": 0.8, "nvme": 0.2}, {"gpu": 0.7, "cpu": 0.3}),
    "adaptive": ("adaptive", "adaptive"),
}
ON_THE_CPU = "adaptive, and updated on the CPU"
OFFLOADS = (
    "all",
    "auto",
    "parameters",
    "gradients",
    "optimizer",
    "optimizer gradients",
    "gradients parameters",
    "activations",
    "activations optimizer gradients parameters",
)


def policy(placement, offload, device, has_model):
    if placement == ON_THE_CPU:
        return {"update_on": "cpu"}
    on_cpu, on_gpu = PLACEMENTS[placement]
    kinds = offload.split() if " " in offload else offload
    return {
        "placement": on_cpu if device.type == "cpu" else on_gpu,
        "offload": kinds if has_model else "auto",
    }
