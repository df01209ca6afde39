"""Calls the optimizer on a part of a step, so that the parts together do what one call would."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from offloadctl.tensors.eviction import without_guard
from offloadctl.tensors.shards import local
from offloadctl.update.inner import Group, State, own_step, replaced
from offloadctl.update.libraries import library_of
from offloadctl.update.state_tensors import leaves
from offloadctl.update.units import is_torchs


def _in_plain_memory(pairs: Iterable[tuple[Tensor, State | None]]) -> AbstractContextManager[None]:
    """Others' steps may be compiled, or take addresses, which would hold tensors until the next step."""
    tensors: list[Tensor] = []
    for param, state in pairs:
        if param.grad is not None:
            tensors += (local(param), local(param.grad), *(tensor for _, tensor in leaves(state)))
    return without_guard(tensors)


def step_undivided(optimizer: Optimizer, /, **kwargs: Any) -> Any:
    """With everything resident. A tensor can still be guarded, while the program holds views of it."""
    if is_torchs(optimizer):
        return own_step(optimizer, **kwargs)
    params = (param for group in optimizer.param_groups for param in group["params"])
    with _in_plain_memory((param, optimizer.state.get(param)) for param in params):
        return own_step(optimizer, **kwargs)


def step_part(
    optimizer: Optimizer, options: Group, tensors: Sequence[tuple[Tensor, State]], kwargs: dict[str, Any]
) -> tuple[Group, list[State]]:
    """Step the tensors as a group of their own. Returns that group and their states as they end up."""
    group = {**options, "params": [tensor for tensor, _ in tensors]}
    states: defaultdict[Tensor, State] = defaultdict(dict, tensors)
    if is_torchs(optimizer):
        with replaced(optimizer, param_groups=[group], state=states):
            own_step(optimizer, **kwargs)
    else:
        # A count in a tensor would otherwise advance with every part.
        copies = {key: value.clone() for key, value in options.items() if isinstance(value, Tensor)}
        group |= copies
        with _in_plain_memory(tensors), library_of(optimizer).for_part(optimizer, group, states):
            own_step(optimizer, **kwargs)
        group |= {key: options[key] for key, c in copies.items() if group.get(key) is c and not c._version}
    return group, [states[tensor] for tensor, _ in tensors]


def step_idle_groups(optimizer: Optimizer, stepped_ids: Container[int], kwargs: dict[str, Any]) -> None:
    """Those that were in no part. An optimizer that counts steps in its groups counts in these too."""
    for group in () if is_torchs(optimizer) else optimizer.param_groups:
        if id(group) not in stepped_ids:
            with library_of(optimizer).for_part(optimizer, group, optimizer.state):
                own_step(optimizer, **kwargs)
