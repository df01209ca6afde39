"""A DTensor's bytes are those of its local shard, which is an ordinary tensor."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")
_NEVER_SHARDED = (Tensor, nn.Parameter)


def _dtensor() -> Any:
    # Importing it takes a second, and there can be no DTensor until somebody has.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_sharded(value: object) -> bool:
    return type(value) not in _NEVER_SHARDED and isinstance(value, _dtensor())


def sharded_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    has_any = any(issubclass(kind, _dtensor()) for kind in set(map(type, tensors)))
    return list(filter(is_sharded, tensors)) if has_any else []


def local(value: T) -> T:
    """The shard itself, where `to_local` would make a view. Anything but a DTensor is its own shard."""
    is_own = type(value) in _NEVER_SHARDED or not is_sharded(value)
    return value if is_own else value._local_tensor  # type: ignore[attr-defined]


def shaped_like(param: Any, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is spread as `param` is. It touches no byte."""
    if not is_sharded(param):
        return shard
    meta = param._spec.tensor_meta._replace(dtype=shard.dtype)
    spec = dataclasses.replace(param._spec, tensor_meta=meta)
    return type(param)(shard, spec, requires_grad=False)  # type: ignore[no-any-return]


def is_spread_like(tensor: Any, param: Any) -> bool:
    """Whether their shards line up, so that element-wise work on them needs no other rank."""
    if not (is_sharded(tensor) and is_sharded(param)):
        return is_sharded(tensor) == is_sharded(param)
    return bool(tensor.placements == param.placements and tensor.device_mesh == param.device_mesh)
