"""Lets the guard see what a DTensor's operators do to its shard.

Torch switches off every dispatch key above Python's while a subclass handles an operator, so an evicted shard
would be read unguarded. DTensor's handler is C++, and its first act is to fetch a table from Python.
"""

import functools
import sys
from typing import Any

import torch

from offloadctl.tensors.aliases import GUARD_KEY

_TABLE = "_custom_op_handlers"
_torch: Any = torch._C
_KEY = _torch._dispatch_key_parse(GUARD_KEY)


def _table_with_the_guard_on(dispatcher: Any) -> Any:
    # Torch puts the keys back as they were when the operator returns.
    _torch._dispatch_tls_set_dispatch_key_excluded(_KEY, False)
    return vars(dispatcher)[_TABLE]


@functools.cache
def _teach(cls: type) -> None:
    setattr(
        cls, _TABLE, property(_table_with_the_guard_on, lambda self, new: vars(self).update({_TABLE: new}))
    )


def guard_shards() -> None:
    """Does nothing until the program has imported DTensor. Only guarded tensors see a change."""
    if cls := getattr(sys.modules.get("torch.distributed.tensor._dispatch"), "OpDispatcher", None):
        _teach(cls)
