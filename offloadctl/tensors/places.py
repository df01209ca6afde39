"""Where a rank's shard lies in its global tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self

import torch
from torch import Tensor

from offloadctl.tensors.shards import is_sharded, local, shaped_like


@dataclass(frozen=True)
class Box:
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Self:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def spans(self) -> list[tuple[int, int]]:
        return [(start, start + size) for start, size in zip(self.offset, self.shape, strict=True)]

    def overlap(self, other: "Box") -> "Box":
        spans = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(self.spans, other.spans, strict=True)]
        return Box(tuple(start for start, _ in spans), tuple(max(stop - start, 0) for start, stop in spans))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        return tuple(slice(a - at, b - at) for (a, b), at in zip(self.spans, outer.offset, strict=True))


def sharded_dims(tensor: Any) -> list[int | None] | None:
    return [getattr(each, "dim", None) for each in tensor.placements] if is_sharded(tensor) else None


def ranks_sharing(tensor: Any) -> list[int]:
    return tensor.device_mesh.mesh.flatten().tolist() if is_sharded(tensor) else []


def _box(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Box:
    utils = import_module("torch.distributed.tensor._utils")
    sizes, offset = utils.compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)
    return Box.whole(sizes) if 0 in sizes else Box(tuple(offset), tuple(sizes))


def box_of(tensor: Any) -> Box | None:
    """None for a DTensor whose shard is no box of its values, such as a partial sum."""
    if not is_sharded(tensor):
        return Box.whole(tensor.shape)
    if any(each.is_partial() for each in tensor.placements):
        return None
    box = _box(tensor.shape, tensor.device_mesh, tensor.placements)
    return box if box.shape == local(tensor).shape and len(box.shape) == tensor.dim() else None


@dataclass(frozen=True)
class Spread:
    """How a state tensor is divided over the mesh of its parameter."""

    param: Any
    shape: torch.Size
    placements: tuple[Any, ...]

    @classmethod
    def beside(cls, param: Any, shape: Sequence[int], dims: Sequence[int | None]) -> Self:
        """`dims` are as `sharded_dims` gives them."""
        library = import_module("torch.distributed.tensor")
        placements = [
            own
            if dim == getattr(own, "dim", None)
            else library.Replicate()
            if dim is None
            else library.Shard(dim)
            for own, dim in zip(param.placements, dims, strict=True)
        ]
        return cls(param, torch.Size(shape), tuple(placements))

    @property
    def box(self) -> Box:
        return _box(self.shape, self.param.device_mesh, self.placements)

    def around(self, shard: Tensor) -> Tensor:
        if (self.shape, self.placements) == (self.param.shape, self.param.placements):
            return shaped_like(self.param, shard)
        specs = import_module("torch.distributed.tensor._dtensor_spec")
        meta = specs.TensorMeta(self.shape, torch.empty(self.shape, device="meta").stride(), shard.dtype)
        spec = specs.DTensorSpec(self.param.device_mesh, self.placements, tensor_meta=meta)
        return type(self.param)(shard, spec, requires_grad=False)  # type: ignore[no-any-return]
