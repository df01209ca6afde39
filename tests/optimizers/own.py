"""An optimizer with each kind of state that is no plain tensor. A stored checkpoint names these classes."""

import torch
from torch import Tensor


class Coarse(Tensor):
    """Eighths of a scale, in one byte each."""

    @staticmethod
    def __new__(cls, codes, scale):
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, _context, _shape, _strides):
        return Coarse(**parts)

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


class Columns:
    def __init__(self, gradient):
        self.every_other, self.uses = gradient.clone()[..., ::2], 0


class Quantising(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.5})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in group["params"]:
                state, scale = self.state[param], param.grad.abs().max().view(1) / 8
                if not state:
                    state["last"] = Coarse(torch.zeros_like(param, dtype=torch.int8), torch.zeros_like(scale))
                    state["first"] = Columns(param.grad)
                last, first = state["last"], state["first"]
                param.sub_(param.grad + last.codes * last.scale, alpha=group["lr"])
                param[..., ::2] += first.every_other * first.uses / 64
                last.codes.copy_(param.grad / scale)
                last.scale.copy_(scale)
                first.uses += 1
        return loss
