"""Lets `GradScaler` unscale the gradients of fp16 parameters that have masters.

In fp16, unscaling would flush to zero the very gradients that the scale is there to save, so the scaler
refuses. They are widened to fp32 first. The scaler, clipping and the update then see what they would see
of hand-kept masters.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from offloadctl.runtime.arithmetic import Arithmetic
from offloadctl.tensors.shards import is_sharded


@functools.cache
def teach_grad_scaler() -> None:
    """Have `unscale_`, which `step` calls too, run within the wrapper's `_unscaling()`."""
    unscale: Callable[[GradScaler, Optimizer], None] = GradScaler.unscale_

    @functools.wraps(unscale)
    def unscale_(self: GradScaler, optimizer: Optimizer) -> None:
        wrapper: object = optimizer
        # A framework may have put its own wrapper around ours.
        while isinstance(wrapper, Optimizer) and not hasattr(wrapper, "_unscaling"):
            wrapper = getattr(wrapper, "optimizer", None)
        with getattr(wrapper, "_unscaling", nullcontext)() if self.is_enabled() else nullcontext():
            unscale(self, optimizer)

    GradScaler.unscale_ = unscale_  # type: ignore[method-assign]


def needs_widening(param: Tensor, arithmetic: Arithmetic) -> bool:
    return param.grad is not None and param.grad.dtype == torch.float16 and arithmetic.has_master(param)


def widen_gradient(param: Tensor) -> None:
    """Replace it with an fp32 copy. The original may be a view of DDP's bucket, and is left as it is."""
    assert param.grad is not None
    values = param.grad.detach().float()
    if is_sharded(param):
        # A DTensor's `data` cannot be replaced.
        param.grad_dtype = None
        param.grad = values
        return
    # Torch checks the dtype only on assignment. Changing `grad_dtype` would change what backward makes.
    grad = torch.empty_like(param.grad) if values.is_sparse else param.new_empty(()).expand(param.shape)
    param.grad = grad
    grad.data = values
    if param.requires_grad:
        hook = param.register_hook(functools.partial(_narrow, weakref.ref(grad)))  # type: ignore[no-untyped-call]
        weakref.finalize(grad, hook.remove).atexit = False


def _narrow(reference: weakref.ref[Tensor], _incoming: Tensor) -> None:
    """Before backward adds to a gradient that was zeroed and not dropped. DDP takes no other dtype."""
    if (grad := reference()) is not None and grad.dtype != torch.float16:
        grad.data = grad.detach().half()
