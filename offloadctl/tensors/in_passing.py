"""The operators that a large evicted storage can take part in without being fetched."""

from typing import Any

import torch
from torch import Tensor

from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases
from offloadctl.tensors.guarded_class import is_for_export
from offloadctl.tensors.predicates import plain_class
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import ManagedStorage

_aten = torch.ops.aten
CUTS = {
    *(_aten.narrow.default, _aten.slice.Tensor, _aten.select.int, _aten.chunk.default),
    *(_aten.squeeze.dim, _aten.view.default),
}


def _large_and_evicted(tensor: Tensor) -> ManagedStorage | None:
    managed = managed_storage(tensor)
    if managed is None or not managed.evicted or managed.waiting_edits:
        return None
    return managed if managed.nbytes > 4 * managed.store.batch_bytes else None


def copy(target: Tensor, source: object) -> bool:
    """Whether it was done. Engines load masters as large as their model, and round them into the weights."""
    if not isinstance(source, Tensor):
        return False
    into, out_of = _large_and_evicted(target), _large_and_evicted(source)
    if not (into or out_of) or not _is_a_plain_copy(target, source):
        return False
    if into and into.kind == Kind.OPTIMIZER and not (out_of and out_of.nbytes > into.nbytes):
        return into.store.copy_in(target, source)
    return out_of is not None and out_of.store.copy_out(target, source)


def _is_a_plain_copy(target: Tensor, source: Tensor) -> bool:
    return (
        all(
            plain_class(type(tensor)) in (Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.is_contiguous()
            and not (tensor.is_meta or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            and not (tensor.requires_grad and torch.is_grad_enabled())
            for tensor in (target, source)
        )
        and target.shape == source.shape
        and not (target.is_inference() or aliases.tangents((target, source)))
        and managed_storage(target) is not managed_storage(source)
    )


def _may_be_viewed_in_place(tensor: Tensor) -> ManagedStorage | None:
    """ZeRO cuts a view for each parameter out of its flat state, and a saver one for each fused expert."""
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or aliases.tangents([tensor]):
        return None
    if is_for_export(tensor):
        return managed if (managed := managed_storage(tensor)) and managed.evicted else None
    managed = _large_and_evicted(tensor)
    return managed if managed and managed.kind == Kind.OPTIMIZER and tensor.dim() == 1 else None


def cut(operator: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The views, or None. Taking them reads no byte, so it fetches none."""
    if (managed := _may_be_viewed_in_place(tensor)) is None:
        return None

    def view_like(like: Tensor) -> Tensor:
        view = Tensor.detach(tensor)  # A checkpoint's shard would answer with itself.
        with managed.unsealed() as storage:
            aliases.add_guard_key(view, storage, like)
        return view

    with aliases.unobserved():
        whole = torch.empty(managed.nbytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
        likes = operator(
            whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs
        )
    return view_like(likes) if isinstance(likes, Tensor) else list(map(view_like, likes))
