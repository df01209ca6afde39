"""Accounts for the references that `DistributedDataParallel`'s reducer has to the weights.

They would pass for unknown users, and hold every weight in place. But the reducer keeps no address: it only
asks a weight for its shape and its gradient.

Note [The reducer's third reference]
    Its first backward pass lists each weight as its gradient comes. The next forward pass reorders the
    buckets and drops that list, and the backward pass after that makes another, which stays. One reference
    too many here would hide a user that keeps an address, so in doubt this one is not counted.
"""

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# One in its list of parameters, and one in a bucket.
_FIRST_REFERENCES = 2


@dataclass
class _Reducer:
    positions: dict[int, int]
    """Of each weight in its list, by id."""
    is_settled: bool
    """Whether its third references are there to stay."""


_reducers: weakref.WeakKeyDictionary[Any, _Reducer] = weakref.WeakKeyDictionary()


def _may_be_reduced(weight: Tensor) -> bool:
    # Python has a reference too, and so has the node that accumulates its gradient.
    return weight.requires_grad and torch._C.TensorBase._use_count(weight) >= _FIRST_REFERENCES + 2  # type: ignore[attr-defined]


def _reducer_of(ddp: Any) -> _Reducer:
    weights = filter(_may_be_reduced, ddp._module_parameters)
    return _Reducer({id(weight): at for at, weight in enumerate(weights)}, ddp._has_rebuilt_buckets)


def find_reducers(weights: Iterable[Tensor]) -> None:
    """Look for the DDP of these weights among all objects, since the wrapper is seldom given it."""
    if any(_may_be_reduced(weight) and not references_to(weight) for weight in weights):
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and "reducer" in vars(found):
                _reducers[found] = _reducers.get(found) or _reducer_of(found)


def note_step(weights: Iterable[Tensor]) -> None:
    """A step of these weights shows that their backward pass is over."""
    unsettled = [r for ddp, r in list(_reducers.items()) if ddp._has_rebuilt_buckets and not r.is_settled]
    ids = set(map(id, weights)) if unsettled else set()
    for reducer in unsettled:
        reducer.is_settled = not ids.isdisjoint(reducer.positions)


def _has_third_reference(ddp: Any, reducer: _Reducer, position: int) -> bool:
    """See Note [The reducer's third reference]."""
    if ddp._has_rebuilt_buckets:
        return reducer.is_settled
    will_reorder = ddp.static_graph or not ddp.find_unused_parameters
    # The time at which its gradient came, or zero.
    return will_reorder and any(ddp.reducer.get_backward_stats()[position : position + 1])


def references_to(weight: Tensor) -> int:
    return sum(
        _FIRST_REFERENCES + _has_third_reference(ddp, reducer, reducer.positions[id(weight)])
        for ddp, reducer in list(_reducers.items())
        if id(weight) in reducer.positions
    )
