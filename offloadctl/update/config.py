"""The precision and device of the update, where `master_weights` or `update_on` set them apart.

The optimizer then steps a proxy for the parameter, and the result is copied back.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from offloadctl.tensors.shards import local
from offloadctl.tiers.tiers import HOST

MASTER = "master_weight"
"""The key of the fp32 master in a parameter's state."""
_ORIGINAL = "_offloadctl_original"


@dataclass(frozen=True)
class UpdateConfig:
    master_weights: bool
    on_cpu: bool
    gradient_divisor: float = 1.0
    """Of the present step. It applies to parameters with masters, whose gradients are divided in fp32."""

    def has_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in (torch.float16, torch.bfloat16)

    def dtype(self, param: Tensor) -> torch.dtype:
        return torch.float32 if self.has_master(param) else param.dtype

    def stepped_bytes(self, param: Tensor) -> int:
        return local(param).numel() * self.dtype(param).itemsize

    def device(self, param: Tensor) -> torch.device:
        return HOST if self.on_cpu else param.device

    def divisor(self, param: Tensor) -> float:
        return self.gradient_divisor if self.has_master(param) else 1.0

    def needs_proxy(self, param: Tensor) -> bool:
        return self.has_master(param) or self.device(param) != param.device


def refresh_master(master: Tensor, weight: Tensor) -> None:
    """Take over each element of the weight that is no longer the rounded master: the user changed it."""
    master, weight = local(master), local(weight)
    rounded, actual = master.to(weight.dtype).view(torch.int16), weight.view(torch.int16)
    # Asking a GPU whether anything changed would stall it for longer than the selection takes.
    if not (master.is_cpu and torch.equal(rounded, actual)):
        master.copy_(torch.where(rounded == actual, master, weight))


def give_gradient(leaf: Tensor, grad: Tensor | None, divisor: float) -> None:
    # A gradient that was widened for a scaler needs no cast, and is not ours to divide.
    leaf.grad = None if grad is None else grad.to(leaf.device, leaf.dtype, copy=divisor != 1)
    if divisor != 1 and leaf.grad is not None:
        leaf.grad.div_(divisor)


def proxy(values: Tensor, grad: Tensor | None, divisor: float = 1.0) -> Tensor:
    """A leaf on the same memory as `values`, with the gradient in its own precision."""
    leaf = values.detach().requires_grad_()
    give_gradient(leaf, grad, divisor)
    return leaf


def standing_for(param: Tensor, leaf: Tensor) -> Tensor:
    """`leaf`, marked so that it gets the options that an optimizer keeps for `param` alone."""
    vars(leaf)[_ORIGINAL] = param
    return leaf


def original(leaf: Tensor) -> Tensor:
    return getattr(leaf, _ORIGINAL, leaf)
