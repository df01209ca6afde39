"""Has each part of a divided group take the kernels that torch would take for the whole group.

Multi-tensor kernels may round differently from the others. Torch uses them only if every parameter of the
group is on a GPU. It gives them up, operator by operator, if one tensor is sparse, has gaps, or is laid out
unlike its parameter. A tiny decoy with the same layouts makes it do so in every part.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors.aliases import is_dense, takes_foreach
from offloadctl.tensors.operators import are_laid_out_alike
from offloadctl.tensors.predicates import is_ordinary
from offloadctl.tensors.shards import is_sharded
from offloadctl.update.config import UpdateConfig
from offloadctl.update.inner import Group, State
from offloadctl.update.ties import Stepping


def _shrunk(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.dim() == 0:
        return value.detach().clone()
    shape, options = [min(size, 2) for size in value.shape], dict(dtype=value.dtype, device=value.device)
    if value.is_sparse:
        return torch.ones(shape, **options).to_sparse(value.sparse_dim())  # type: ignore[call-overload]
    strides, stride = [0] * len(shape), 1 if is_dense(value) else 2
    for dim in sorted(range(len(shape)), key=value.stride):
        strides[dim], stride = stride, stride * shape[dim]
    return torch.empty_strided(shape, strides, **options).fill_(1)  # type: ignore[arg-type]


def _decoy(weight: Tensor, grad: Tensor | None, state: State) -> tuple[Tensor, State]:
    leaf = _shrunk(weight).requires_grad_()
    leaf.grad = _shrunk(grad)
    return leaf, {key: _shrunk(value) for key, value in state.items()}


def _layout(value: object) -> Hashable:
    return isinstance(value, Tensor) and (value.dtype, value.device, value.is_sparse or value.stride())


class KernelChoice:
    """Of one step, from its tensors as they are before it."""

    def __init__(self, stepping: Stepping, states: Mapping[Tensor, State], config: UpdateConfig) -> None:
        self._without_foreach: set[int] = set()
        self._decoys: dict[int, dict[Hashable, tuple[Tensor, State]]] = {}
        on_gpus = []
        for group, param in stepping:
            is_on_host = config.on_cpu or param.is_cpu
            if is_on_host or not takes_foreach(param):
                self._without_foreach.add(id(group))
            if not (is_on_host or config.needs_proxy(param)) and is_ordinary(param):
                on_gpus.append((group, param))
        for group, param in on_gpus:
            state = states.get(param, {})
            alike = [t for t in state.values() if isinstance(t, Tensor) and t.shape == param.shape]
            if self.options(group).get("foreach", False) is not False and not are_laid_out_alike(
                [param, param.grad, *alike]
            ):
                leaf, small = decoy = _decoy(param, param.grad, state)
                layouts = tuple(map(_layout, (leaf, leaf.grad, *small.values())))
                self._decoys.setdefault(id(group), {})[layouts] = decoy

    def options(self, group: Group) -> Group:
        is_left_to_torch = group.get("foreach", False) is None and not group.get("fused")
        return group | ({"foreach": False} if is_left_to_torch and id(group) in self._without_foreach else {})

    def decoys(self, group: Group, tensors: Sequence[tuple[Tensor, State]]) -> list[tuple[Tensor, State]]:
        """To be stepped with these tensors, and then dropped."""
        if id(group) not in self._decoys or any(is_sharded(tensor) for tensor, _ in tensors):
            return []
        return [_decoy(leaf, leaf.grad, state) for leaf, state in self._decoys[id(group)].values()]
