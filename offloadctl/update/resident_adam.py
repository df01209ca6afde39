"""The native kernel on whole tensors: when everything is in RAM already, and for what cannot be sliced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offloadctl.tensors.predicates import is_in_plain_memory
from offloadctl.tensors.shards import local
from offloadctl.update import native_adam
from offloadctl.update.config import MASTER
from offloadctl.update.inner import Group, State
from offloadctl.update.inventory import Inventory
from offloadctl.update.native_adam import MOMENTS
from offloadctl.update.ties import Stepping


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


def _as_plain(tensor: Any) -> Any:
    return tensor if _is_plain(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def step_whole(group: Group, tensors: Sequence[tuple[Tensor, State]]) -> list[State]:
    """Step fp32 leaves on the CPU one after the other, whatever their layout. Returns their states."""
    for leaf, state in tensors:
        if not state:
            state |= native_adam.new_counter() | {
                k: torch.zeros_like(leaf) for k in MOMENTS[: 2 + group["amsgrad"]]
            }
        originals: list[Any] = [local(tensor) for tensor in (leaf, *map(state.get, MOMENTS))]
        weight, *moments = copies = list(map(_as_plain, originals))
        by_key: State = dict(zip(MOMENTS, moments, strict=True))
        native_adam.update(group, [native_adam.slice_of(weight, _as_plain(local(leaf.grad)), by_key, state)])
        for original, copy in zip(originals, copies, strict=True):
            if copy is not original:
                original.copy_(copy)
        native_adam.count_step([leaf], [state])
    return [state for _, state in tensors]


def resident_step(inventory: Inventory, stepping: Stepping) -> Callable[[], None] | None:
    """For parameters that an earlier step gave to the kernel. None if a tensor no longer suits it."""
    states, config = [inventory.optimizer.state.get(param, {}) for _, param in stepping], inventory.config
    batches: dict[tuple[int, float], tuple[Group, list[native_adam.Slice]]] = {}
    for (group, param), state in zip(stepping, states, strict=True):
        is_whole = "step" in state and (MASTER in state) == config.has_master(param)
        if not (is_whole and all(map(_is_plain, (param, param.grad, *map(state.get, (MASTER, *MOMENTS)))))):
            return None
        native_adam.require_suited(group, state)
        _, slices = batches.setdefault((id(group), config.divisor(param)), (group, []))
        slices.append(native_adam.slice_of(param, param.grad, state, state))

    def step() -> None:
        for (_, divisor), (group, slices) in batches.items():
            native_adam.update(group, slices, divisor)
        native_adam.count_step([param for _, param in stepping], states)

    return step
