"""Refuses torch's fused SGD where it is broken: for 16-bit parameters on the CPU, in some releases."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.sgd import sgd

from offloadctl.errors import OffloadError
from offloadctl.tensors.aliases import has_process_group
from offloadctl.tiers.tiers import HOST
from offloadctl.update.config import UpdateConfig
from offloadctl.update.inner import Group

# Several of the widest vectors. The broken kernel is right for what is left over after them.
_PROBE_ELEMENTS = 256


@cache
def is_broken(dtype: torch.dtype) -> bool:
    """Tries the kernel, without the momentum buffer that a broken one reads beyond."""
    weight, grad = (torch.ones(_PROBE_ELEMENTS, dtype=dtype, device=HOST) for _ in range(2))
    sgd(
        [weight], [grad], [None], fused=True, lr=1, momentum=0, dampening=0, weight_decay=0,
        nesterov=False, maximize=False,
    )  # fmt: skip
    return bool(weight.any())


def refuse_at_step(optimizer: Optimizer, config: UpdateConfig) -> None:
    # A closure may yet make the gradient.
    _refuse(optimizer, optimizer.param_groups, config, lambda p: p.requires_grad or p.grad is not None)


def refuse_in_advance(optimizer: Optimizer, groups: Iterable[Group], config: UpdateConfig) -> None:
    _refuse(optimizer, groups, config, lambda param: param.requires_grad and not _may_yet_change())


def _may_yet_change() -> bool:
    """A trainer may move the model to a GPU after wrapping, and an engine may put masters in its place."""
    is_distributed = has_process_group()
    return is_distributed or torch.cuda.device_count() > 0


def _refuse(
    optimizer: Optimizer,
    groups: Iterable[Group],
    config: UpdateConfig,
    is_stepped: Callable[[Tensor], bool],
) -> None:
    if not isinstance(optimizer, SGD):
        return
    for param in (param for group in groups if group.get("fused") for param in group["params"]):
        dtype = config.dtype(param)
        is_suspect = dtype in (torch.float16, torch.bfloat16) and config.device(param) == HOST
        if is_suspect and is_stepped(param) and is_broken(dtype):
            raise OffloadError(
                f"In torch {torch.__version__}, SGD(fused=True) is broken for {dtype} on the CPU: it leaves "
                "most weights unchanged, wrapped or not. Leave out fused=True, set master_weights: true, or "
                "upgrade torch."
            )
