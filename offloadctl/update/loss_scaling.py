"""Lets `GradScaler` unscale the gradients of fp16 parameters that have masters.

In fp16, unscaling would flush to zero the very gradients that the scale is there to save, so the scaler
refuses. They are widened to fp32 first. The scaler, clipping and the update then see what they would see
of hand-kept masters.
"""

import functools
import weakref

import torch
from torch import Tensor

from offloadctl.tensors.shards import is_sharded
from offloadctl.update.config import UpdateConfig


def needs_widening(param: Tensor, config: UpdateConfig) -> bool:
    return param.grad is not None and param.grad.dtype == torch.float16 and config.has_master(param)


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
        hook = param.register_hook(functools.partial(_narrow, weakref.ref(grad)))
        weakref.finalize(grad, hook.remove).atexit = False


def _narrow(reference: weakref.ref[Tensor], _incoming: Tensor) -> None:
    """Before backward adds to a gradient that was zeroed and not dropped. DDP takes no other dtype."""
    if (grad := reference()) is not None and grad.dtype != torch.float16:
        grad.data = grad.detach().half()
