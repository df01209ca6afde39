"""The native kernel on whole tensors, for an `update_on: cpu` step in which everything is in RAM already."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from offloadctl.runtime import native_adam
from offloadctl.runtime.arithmetic import MASTER
from offloadctl.runtime.inner import Group
from offloadctl.runtime.inventory import Inventory

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def is_for_kernel(inventory: Inventory, group: Group, param: Tensor) -> bool:
    arithmetic = inventory.arithmetic
    return arithmetic.on_cpu and native_adam.takes(
        inventory.optimizer, group, param, arithmetic.has_master(param)
    )


def _is_plain(tensor: Tensor | None) -> bool:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter)
    return tensor is None or (
        is_ordinary and tensor.is_cpu and not tensor.is_sparse and tensor.is_contiguous()
    )


def resident_step(inventory: Inventory) -> Callable[[], None] | None:
    """Once a streamed step has given every parameter to the kernel. None if a tensor is not as it needs."""
    states, batches, counters = inventory.optimizer.state, [], []
    for group in inventory.optimizer.param_groups:
        by_divisor = defaultdict(list)
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            state = states.get(param, {})
            tensors = (param, grad, state.get(MASTER), *map(state.get, _MOMENTS))
            is_whole = "step" in state and (MASTER in state) == inventory.arithmetic.has_master(param)
            if not (is_whole and all(map(_is_plain, tensors))):
                return None
            piece = native_adam.Slice._make((*tensors, state["step"].item() + 1, False, False))
            by_divisor[inventory.arithmetic.divisor(param)].append(piece)
            counters.append(state["step"])
        batches += [(group, slices, divisor) for divisor, slices in by_divisor.items()]

    def step() -> None:
        for group, slices, divisor in batches:
            native_adam.update(group, slices, divisor)
            torch.autograd.graph.increment_version([piece.weight for piece in slices])
        if counters:
            torch._foreach_add_(counters, 1)

    return step
