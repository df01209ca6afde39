"""Takes tensors that share a storage apart into its bytes and their views, wherever those bytes are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offloadctl.tensors import aliases, guard
from offloadctl.tensors.registry import managed_storage

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def meta_view(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    end = offset + aliases.extent_of(shape, strides)
    return torch.empty(end, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def view_on(tensor: Tensor, like: Tensor) -> Tensor:
    """On the tensor's storage, with the dtype and layout of `like`. It fetches nothing."""
    storage = aliases.storage_of(tensor)
    if not aliases.has_guard_key(tensor):
        return aliases.plain_alias(like, storage)
    view = torch.empty(0, dtype=like.dtype, device=tensor.device)
    guard.attach(view, storage, like)
    return view


def whole_storage(sharers: Sequence[Tensor]) -> Tensor:
    """As one flat tensor: of their dtype, or of integers if they have several."""
    managed = managed_storage(sharers[0])
    nbytes = managed.nbytes if managed and managed.evicted else aliases.storage_of(sharers[0]).nbytes()
    dtypes = [*own] if len(own := {tensor.dtype for tensor in sharers}) == 1 else []
    # The widest, since extents end between elements.
    dtype = next(dtype for dtype in (*dtypes, *_INTEGERS) if nbytes % dtype.itemsize == 0)
    return view_on(sharers[0], torch.empty(nbytes // dtype.itemsize, dtype=dtype, device="meta"))
