"""Accounts for the references that `DistributedDataParallel`'s reducer has to the weights.

They would pass for unknown users, and hold every weight in place. But the reducer keeps no address: it only
asks a weight for its shape and its gradient.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# One in its list of parameters, and one in a bucket.
_FIRST_REFERENCES = 2
_reduced_ids: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]] = weakref.WeakKeyDictionary()


def _may_be_reduced(weight: Tensor) -> bool:
    # Python has a reference too, and so has the node that accumulates its gradient.
    return weight.requires_grad and torch._C.TensorBase._use_count(weight) >= _FIRST_REFERENCES + 2  # type: ignore[attr-defined]


def find_reducers(weights: Iterable[Tensor]) -> None:
    """Look for the DDP of these weights among all objects, since the wrapper is seldom given it."""
    if any(_may_be_reduced(weight) and not references_to(weight) for weight in weights):
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and "reducer" in vars(found):
                _reduced_ids[found] = set(map(id, filter(_may_be_reduced, found.parameters())))


def _has_reordered_buckets(ddp: Any) -> bool:
    """Whether it lists the weights a third time, as it does from its first backward pass on."""
    if ddp.find_unused_parameters and not ddp.static_graph:
        return False
    return bool(ddp._has_rebuilt_buckets or any(ddp.reducer.get_backward_stats()))


def references_to(weight: Tensor) -> int:
    owners = (ddp for ddp, ids in list(_reduced_ids.items()) if id(weight) in ids)
    return sum(_FIRST_REFERENCES + _has_reordered_buckets(ddp) for ddp in owners)
