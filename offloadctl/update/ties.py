"""Finds the parameters of a step that share memory, in their weights, gradients or state.

Slices are stepped out of order and on copies, which is right only for memory that is stepped once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from offloadctl.tensors.aliases import address_of, are_apart, extent_of, has_storage, storage_id
from offloadctl.tensors.predicates import is_in_plain_memory
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import local, sharded_among
from offloadctl.update.inner import Group
from offloadctl.update.inventory import Inventory
from offloadctl.update.units import is_torchs, unit_of

Stepping = Sequence[tuple[Group, Tensor]]


class _Span(NamedTuple):
    start: int
    stop: int
    position: int
    """Of its parameter in the step."""
    is_gradient: bool


def _tensors_of(params: Sequence[Tensor], states: Mapping[Tensor, Any]) -> list[Tensor]:
    """Their gradients, then their weights, then their state, however deep it lies."""
    values: list[Any] = [param.grad for param in params]
    values += (*params, *map(states.get, params))
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
    return list(map(local, tensors)) if sharded_among(tensors) else tensors


def _span(tensor: Tensor, position: int, is_gradient: bool) -> tuple[Hashable, _Span]:
    """Also the memory that it is a span of. Two storages can have the same addresses."""
    elements = extent_of(tensor.shape, tensor.stride())
    memory: Hashable
    if (storage := managed_storage(tensor)) and storage.blocks and not storage.is_in_use:
        memory, start = storage_id(tensor), int(tensor.storage_offset()) * tensor.element_size()
    else:
        memory, start = tensor.device, address_of(tensor)
    return memory, _Span(start, start + elements * tensor.element_size(), position, is_gradient)


def _overlaps(stepping: Stepping, states: Mapping[Tensor, Any]) -> Iterator[list[_Span]]:
    spans = defaultdict(list)
    for position, (_, param) in enumerate(stepping):
        for index, tensor in enumerate(_tensors_of([param], states)):
            if has_storage(tensor) and is_in_plain_memory(tensor) and tensor.numel():
                memory, span = _span(tensor, position, is_gradient=index == 0)
                spans[memory].append(span)
    for each in spans.values():
        runs: list[list[_Span]] = []
        stop = -1
        for span in sorted(each):
            if span.start >= stop:
                runs.append([])
            runs[-1].append(span)
            stop = max(stop, span.stop)
        yield from (run for run in runs if len(run) > 1)


def ties_of(inventory: Inventory, stepping: Stepping, kwargs: dict[str, Any]) -> dict[int, int]:
    """By the id of each tied parameter, the position of the first one in its web of ties."""
    optimizer = inventory.optimizer
    # Others' whole parameters keep their order and tensors, so they may share tables, as 8-bit ones do.
    states = {} if not is_torchs(optimizer) and unit_of(optimizer) == "parameter" else optimizer.state
    ties = find_ties(stepping, states, partial(inventory.writes_gradient, kwargs=kwargs))
    if ties and any(inventory.profile(*pair, kwargs).draws_random_numbers for pair in stepping):
        # Bringing tied parameters together would change the order of the draws.
        first, last = min(ties.values()), max(at for at, (_, p) in enumerate(stepping) if id(p) in ties)
        return {id(param): first for _, param in stepping[first : last + 1]}
    return ties


def find_ties(
    stepping: Stepping, states: Mapping[Tensor, Any], writes_gradient: Callable[[Group, Tensor], bool]
) -> dict[int, int]:
    if are_apart(_tensors_of([param for _, param in stepping], states)):
        return {}
    earlier: dict[int, int] = {}

    def first(position: int) -> int:
        while earlier.setdefault(position, position) != position:
            position = earlier[position]
        return position

    for run in _overlaps(stepping, states):
        if any(not span.is_gradient or writes_gradient(*stepping[span.position]) for span in run):
            firsts = {first(span.position) for span in run}
            earlier |= dict.fromkeys(firsts, min(firsts))
    return {id(stepping[position][1]): first(position) for position in list(earlier)}
