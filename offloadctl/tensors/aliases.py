"""Torch's private handles on storages, and on the tensors that share them."""

import ctypes
import functools
import mmap
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad

from offloadctl.tensors import reducers

_torch: Any = torch._C

# See Note [Two keys] in guard.py. Torch reserves both for out-of-tree use, and views inherit them.
GUARD_KEY = "DeferredInit"
BACKSTOP_KEY = "CustomRNGKeyId"


def _key_set(*names: str) -> Any:
    return functools.reduce(
        operator.or_, (_torch.DispatchKeySet(_torch._dispatch_key_parse(n)) for n in names)
    )


_GUARD_KEY = _torch._dispatch_key_parse(GUARD_KEY)
_UPPER_KEYS, _GUARD_KEYS = _key_set(GUARD_KEY), _key_set(GUARD_KEY, BACKSTOP_KEY)
_WRAPPING_KEYS = _key_set("Python", "FuncTorchDynamicLayerBackMode", "Functionalize").raw_repr()


class _KeyCarrier(Tensor):
    """Only a wrapper subclass can be born with an extra dispatch key."""

    __torch_function__ = _torch._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def unguarded() -> Any:
    """A context in which operators on this thread skip the guard."""
    return without_keys(_GUARD_KEYS)


def is_backstop(keys: Any) -> bool:
    return not keys.has(_GUARD_KEY)


def keys_to_skip(keys: Any) -> Any:
    """For the rest of an operator that the guard has seen. The backstop stays on if others' code may run."""
    has_others = keys.raw_repr() & _WRAPPING_KEYS or _torch._autograd._top_saved_tensors_default_hooks(True)
    return _UPPER_KEYS if has_others and not is_backstop(keys) else _GUARD_KEYS


def is_plain_call(keys: Any) -> bool:
    """Whether the operator would reach its kernel as it is, with no mode, transform or tracer between."""
    is_transformed = _torch._are_functorch_transforms_active() or forward_ad._current_level >= 0
    is_watched = is_backstop(keys) or keys.raw_repr() & _WRAPPING_KEYS or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return not (is_transformed or is_watched or is_autocasting())


def without_keys(keys: Any) -> Any:
    return _torch._ExcludeDispatchKeyGuard(keys)


def is_autocasting() -> bool:
    return bool(_torch._is_any_autocast_enabled())


def is_in_backward() -> bool:
    return bool(_torch._current_graph_task_id() != -1)


def tangents(tensors: Iterable[Tensor]) -> list[Tensor | None]:
    """What forward-mode differentiation computes with beside the tensors."""
    if forward_ad._current_level < 0:
        return []
    with unguarded():
        return [forward_ad.unpack_dual(tensor).tangent for tensor in tensors]


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep offloadctl's own operators from autograd and from the caller's inference or dispatch mode."""
    # Not torch's Python wrappers, which take several times as long. The first guard restores grad mode too.
    with _torch._InferenceMode(False), _torch._DisableTorchDispatch(), _torch._DisableFuncTorch():
        _torch._set_grad_enabled(False)
        yield


def has_guard_key(tensor: Tensor) -> bool:
    return bool(_torch._dispatch_keys(tensor).has(_GUARD_KEY))


has_storage: Callable[[Tensor], bool] = _torch._has_storage
storage_id: Callable[[Tensor], int] = _torch._storage_id


def storage_of(tensor: Tensor) -> UntypedStorage:
    """The storage as it stands, which the guard would otherwise fill first."""
    return _torch.TensorBase.untyped_storage(tensor)  # type: ignore[no-any-return]


def address_of(tensor: Tensor) -> int:
    """Of a resident tensor. The guard would take it for a loan."""
    return _torch.TensorBase.data_ptr(tensor)  # type: ignore[no-any-return]


def _references(tensor: Tensor) -> int:
    storage = storage_of(tensor)
    return int(_torch._storage_Use_Count(storage._cdata)) + sys.getrefcount(storage)


_REFERENCES_OF_A_SOLE_TENSOR = _references(torch.empty(1, device="cpu"))


def other_users(tensors: Sequence[Tensor]) -> int:
    """How many references to their common storage are not these tensors'."""
    return _references(tensors[0]) - _REFERENCES_OF_A_SOLE_TENSOR - len(tensors) + 1


def are_sole_users(tensors: Sequence[Tensor], holders: int) -> bool:
    """Whether nothing but these tensors, in Python or in C++, reaches their common storage.

    `holders` is how many C++ references to each are accounted for, such as a parameter's to its gradient.
    """
    # DLPack holds the tensor itself and keeps its address. So does a compiled graph that has saved it.
    # Each known view of a base is one more holder, and harmless.
    views = Counter([id(tensor._base) for tensor in tensors]) if len(tensors) > 1 else {}
    for tensor in tensors:
        unknown = _torch.TensorBase._use_count(tensor) - 1 - holders - views.get(id(tensor), 0)
        if unknown > 1:
            unknown -= reducers.references_to(tensor)
        if unknown > 1 or (unknown == 1 and not _has_accumulator(tensor)):
            return False
    return not other_users(tensors)


def _has_accumulator(tensor: Tensor) -> bool:
    """Whether a graph has the node that accumulates this leaf's gradient, which holds the leaf harmlessly."""
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference():
        return False
    before = _torch.TensorBase._use_count(tensor)
    with unobserved(), unguarded():
        edge = torch.autograd.graph.get_gradient_edge(tensor)  # It makes the node if there is none.
    return bool(edge and _torch.TensorBase._use_count(tensor) == before)


def is_borrowed(storage: UntypedStorage) -> bool:
    """Whether its memory is another library's, as after `from_numpy`, `frombuffer` or `from_dlpack`."""
    if storage.resizable():
        return False
    with unobserved():
        try:
            torch._lazy_clone(byte_view(storage))  # Torch refuses that for memory that it did not allocate.
        except RuntimeError:
            return True
    storage.data_ptr()  # This ends copy-on-write, with no copy.
    return False


def are_apart(tensors: Iterable[Tensor]) -> bool:
    """A quick test that each has memory of its own. It fails if in doubt."""
    storages = list(map(_torch.TensorBase.untyped_storage, filter(_torch._has_storage, tensors)))
    return len(set(map(id, storages))) == len(storages) and all(map(_torch.StorageBase.resizable, storages))


def has_no_tensor(storage: UntypedStorage) -> bool:
    return bool(_torch._storage_Use_Count(storage._cdata) == 1)


def _shaped(empty: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def plain_alias(like: Tensor, storage: UntypedStorage) -> Tensor:
    """An ordinary tensor laid out as `like`, on a storage that holds all its bytes."""
    alias = _shaped(torch.empty(0, dtype=like.dtype, device=storage.device), storage, like)
    _torch._set_conj(alias, like.is_conj())
    _torch._set_neg(alias, like.is_neg())
    return alias


def byte_view(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def touch_pages(tensor: Tensor) -> None:
    """No reading shows the RAM of `torch.empty` until it is written. No value changes."""
    with unobserved():
        byte_view(storage_of(tensor))[:: mmap.PAGESIZE].bitwise_or_(0)


def _carrier(like: Tensor, storage: UntypedStorage) -> Tensor:
    carrier = Tensor._make_wrapper_subclass(
        _KeyCarrier, (0,), dtype=like.dtype, device=storage.device, _extra_dispatch_keys=_GUARD_KEYS
    )
    if storage.nbytes():
        return _shaped(carrier, storage, like)
    # `set_` would grow an empty storage to fit; `_reshape_alias` checks no bounds.
    carrier.set_(storage, like.storage_offset(), (0,), (1,))
    return torch.ops.aten._reshape_alias(carrier, like.shape, like.stride())  # type: ignore[no-any-return]


def _assign(tensor: Tensor, donor: Tensor) -> None:
    # Takes over the donor's storage, layout and dispatch keys. Identity, version and autograd stay.
    # Only the guard's kernel lets the keys differ on every device, and it may be off just now.
    with _torch._SetExcludeDispatchKeyGuard(_GUARD_KEY, False):
        _torch.TensorBase.data.__set__(tensor, donor)


def add_guard_key(tensor: Tensor, storage: UntypedStorage, like: Tensor | None = None) -> None:
    """Send the tensor's operators to the guard, and seat it on `storage`, which may be empty."""
    with torch.inference_mode(tensor.is_inference()), _torch._DisableTorchDispatch():
        with unguarded():
            donor = _carrier(tensor if like is None else like, storage)
        _assign(tensor, donor)


def remove_guard_key(tensor: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        _assign(tensor, plain_alias(tensor, storage_of(tensor)))


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in whatever order of dimensions."""
    if tensor.is_contiguous():
        return True
    with unguarded():
        return bool(torch.ops.aten.is_non_overlapping_and_dense(tensor))


def extent_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, those two included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def memory_order(tensor: Tensor) -> Tensor:
    """A flat, unguarded alias of a dense and resident tensor."""
    flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return flat.set_(storage_of(tensor), tensor.storage_offset(), (tensor.numel(),), (1,))


def takes_foreach(tensor: Tensor) -> bool:
    return type(tensor) in sys.modules["torch.optim.optimizer"]._foreach_supported_types


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def collectives_started() -> int | None:
    """How many collectives this rank has begun, or None when it has no peers."""
    distributed: Any = torch.distributed
    if not (has_process_group() and distributed.get_world_size() > 1):
        return None
    return sum(group._get_sequence_number_for_group() for group in distributed.distributed_c10d._world.pg_map)


def as_buffer(data: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, for as long as it lives. NumPy would pin its storage for good."""
    return memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr())).cast("B")
