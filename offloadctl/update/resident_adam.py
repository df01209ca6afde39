"""The native kernel on whole tensors: when everything is in RAM already, and for what cannot be sliced."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor, nn

from offloadctl.tensors.shards import local
from offloadctl.tensors.storage import is_in_plain_memory
from offloadctl.update import native_adam
from offloadctl.update.config import MASTER
from offloadctl.update.inner import Group, State
from offloadctl.update.inventory import Inventory
from offloadctl.update.native_adam import MOMENTS


def is_for_kernel(inventory: Inventory, group: Group, param: Tensor) -> bool:
    """It depends on nothing that placement or loading can change, or the rounding would too."""
    config = inventory.config
    return (
        config.on_cpu
        and all(is_in_plain_memory(local(tensor)) for tensor in (param, param.grad) if tensor is not None)
        and native_adam.takes(inventory.optimizer, group, param, config.has_master(param))
    )


def _is_plain(tensor: Tensor | None) -> bool:
    is_ordinary = type(tensor) in (Tensor, nn.Parameter)
    return tensor is None or (
        is_ordinary and tensor.is_cpu and not tensor.is_sparse and tensor.is_contiguous()
    )


def _as_plain(tensor: Tensor | None) -> Tensor | None:
    return (
        tensor if tensor is None or _is_plain(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    )


def step_whole(group: Group, tensors: Sequence[tuple[Tensor, State]]) -> list[State]:
    """Step fp32 leaves on the CPU one after the other, whatever their layout. Returns their states."""
    for leaf, state in tensors:
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32)
            state |= {key: torch.zeros_like(leaf) for key in MOMENTS[: 2 + group["amsgrad"]]}
        originals = [local(tensor) for tensor in (leaf, *map(state.get, MOMENTS))]
        weight, *moments = copies = list(map(_as_plain, originals))
        piece = (weight, _as_plain(local(leaf.grad)), None, *moments, float(state["step"]) + 1, False, False)
        native_adam.update(group, [native_adam.Slice._make(piece)])
        for original, copy in zip(originals, copies, strict=True):
            if original is not None and copy is not None and copy is not original:
                original.copy_(copy)
        state["step"] += 1
        torch.autograd.graph.increment_version(leaf)
    return [state for _, state in tensors]


def resident_step(inventory: Inventory, only: Container[int] | None = None) -> Callable[[], None] | None:
    """Once a streamed step has given the parameters to the kernel. None if a tensor is not as it needs.

    `only` has the ids of those to step, if not all.
    """
    states, batches, counters = inventory.optimizer.state, [], []
    for group in inventory.optimizer.param_groups:
        by_divisor = defaultdict(list)
        for param in group["params"]:
            if (grad := param.grad) is None or (only is not None and id(param) not in only):
                continue
            state = states.get(param, {})
            tensors = (param, grad, state.get(MASTER), *map(state.get, MOMENTS))
            is_whole = "step" in state and (MASTER in state) == inventory.config.has_master(param)
            if not (is_whole and all(map(_is_plain, tensors))):
                return None
            native_adam.require_suited(group, state)
            piece = native_adam.Slice._make((*tensors, state["step"].item() + 1, False, False))
            by_divisor[inventory.config.divisor(param)].append(piece)
            counters.append(state["step"])
        batches += [(group, slices, divisor) for divisor, slices in by_divisor.items()]
    # A shared counter advances between the parameters that it counts for.
    if len(set(map(Tensor.data_ptr, counters))) < len(counters):
        return None

    def step() -> None:
        for group, slices, divisor in batches:
            native_adam.update(group, slices, divisor)
            torch.autograd.graph.increment_version([piece.weight for piece in slices])
        if counters:
            torch._foreach_add_(counters, 1)

    return step
