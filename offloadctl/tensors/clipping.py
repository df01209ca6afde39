"""The operators of gradient clipping, which an offloaded gradient can take part in without being fetched.

A norm is answered from `Norms`, and a change joins the storage's `Edits`. Whatever is unusual about a call,
or about one of its tensors, sends that the ordinary way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors import aliases, cuda_graphs, operators
from offloadctl.tensors.edits import Edit
from offloadctl.tensors.norms import Norm, threads_for
from offloadctl.tensors.predicates import is_ordinary
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import ManagedStorage

_aten = torch.ops.aten
_NORMS: dict[Any, Callable[..., Any]] = {
    _aten._foreach_norm.Scalar: torch._foreach_norm,
    _aten.linalg_vector_norm.default: torch.linalg.vector_norm,
}
# Each rounds an element once or not at all, so it gives the same bits on slices.
_EDITS: dict[Any, Callable[..., Any]] = {
    _aten._foreach_mul_.Tensor: torch._foreach_mul_,
    _aten._foreach_mul_.Scalar: torch._foreach_mul_,
    _aten._foreach_clamp_min_.Scalar: torch._foreach_clamp_min_,
    _aten._foreach_clamp_max_.Scalar: torch._foreach_clamp_max_,
    _aten.mul_.Tensor: Tensor.mul_,
    _aten.clamp_.default: Tensor.clamp_,
}
OPERATORS = _NORMS.keys() | _EDITS.keys()
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Every reader makes them anew, so a gradient that keeps getting more is better written back.
_MOST_EDITS = 4


def _gradient(tensor: Tensor) -> ManagedStorage | None:
    """Its storage, if that is a model's gradient and the tensor is plainly all of it."""
    managed = managed_storage(tensor)
    if managed is None or managed.norms is None or not _is_plain(tensor) or tensor.dtype not in _DTYPES:
        return None
    return managed if tensor.nbytes == managed.nbytes and aliases.is_dense(tensor) else None


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_inference() or tensor.is_neg() or tensor.is_nested
    return is_ordinary(tensor) and tensor.layout == torch.strided and not is_special


def _is_out_of_reach(managed: ManagedStorage) -> bool:
    """Whether it is offloaded, and nobody can read or write it past the guard."""
    return bool(managed.blocks) and managed.guarded and not (managed.is_in_use or managed.is_held)


def _is_number(value: object) -> bool:
    return value is None or isinstance(value, int | float)


def _is_operand(value: object, device: torch.device) -> bool:
    if not isinstance(value, Tensor):
        # Which zero wins a comparison depends on the kernel's loop.
        return _is_number(value) and value != 0
    is_scalar = _is_plain(value) and value.dim() == 0 and (value.is_cpu or value.device == device)
    return is_scalar and managed_storage(value) is None


def call(operator: Any, keys: Any, args: tuple[Any, ...], ordinary: Callable[..., Any]) -> Any:
    """`ordinary` calls the operator on the arguments that it is given, and fetches them."""
    first, *rest = args
    takes_lists = isinstance(first, list | tuple)
    tensors = list(first) if takes_lists else [first]
    gradients = list(map(_gradient, tensors))
    if not (any(gradients) and aliases.is_plain_call(keys)) or cuda_graphs.is_capturing([tensors[0].device]):
        return ordinary(*args)
    if takes_lists and not operators.are_regular([(tensor,) for tensor in tensors]):
        return ordinary(*args)

    def fetching(some: list[Tensor]) -> Any:
        return ordinary(some, *rest) if takes_lists else [ordinary(*some, *rest)]

    if operator in _NORMS and all(map(_is_number, rest)):
        results = _norms(_NORMS[operator], takes_lists, tuple(rest), tensors, gradients, fetching)
        return results if takes_lists else results[0]
    if operator in _EDITS and all(_is_operand(value, tensors[0].device) for value in rest):
        if others := _postpone(_EDITS[operator], takes_lists, rest, tensors, gradients):
            fetching(others)
        return None if takes_lists else first
    return ordinary(*args)


def _norms(
    function: Callable[..., Any],
    takes_lists: bool,
    args: tuple[object, ...],
    tensors: Sequence[Tensor],
    gradients: Sequence[ManagedStorage | None],
    fetching: Callable[[list[Tensor]], Sequence[Tensor]],
) -> list[Tensor]:
    known: dict[int, Tensor] = {}
    asked = []
    for index, (tensor, managed) in enumerate(zip(tensors, gradients, strict=True)):
        if managed and managed.norms:
            layout = tensor.dtype, tensor.shape, tensor.stride()
            norm = Norm(function, takes_lists, args, *layout, threads_for(tensor))
            asked.append((managed.norms, norm))
            with managed.store.between_steps():
                if _is_out_of_reach(managed) and (value := managed.norms.answer(norm)) is not None:
                    known[index] = value
    unknown = [tensor for index, tensor in enumerate(tensors) if index not in known]
    computed = iter(fetching(unknown) if unknown else ())
    # Only now, or a call that torch refuses would be repeated in the next backward pass.
    for norms, norm in asked:
        norms.note(norm)
    return [known[index] if index in known else next(computed) for index in range(len(tensors))]


def _postpone(
    function: Callable[..., Any],
    takes_lists: bool,
    operands: Sequence[Any],
    tensors: Sequence[Tensor],
    gradients: Sequence[ManagedStorage | None],
) -> list[Tensor]:
    """Returns the tensors that cannot wait."""
    edits: dict[torch.dtype, Edit] = {}
    for tensor, managed in zip(tensors, gradients, strict=True):
        if managed and managed.blocks and tensor.dtype not in edits:
            with aliases.unobserved():
                edit = edits[tensor.dtype] = Edit(function, takes_lists, tensor.dtype, operands)
                # What torch refuses, it has to refuse now.
                edit.bound_to(torch.empty(1, dtype=tensor.dtype, device=tensor.device))()
    others = []
    for tensor, managed in zip(tensors, gradients, strict=True):
        if managed and tensor.dtype in edits:
            with managed.store.between_steps():
                if _is_out_of_reach(managed) and len(managed.waiting_edits) < _MOST_EDITS:
                    managed.add_edit(edits[tensor.dtype])
                    torch.autograd.graph.increment_version(tensor)
                    continue
        others.append(tensor)
    return others
