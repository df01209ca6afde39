"""Intercepts every operator on a guarded tensor, so that its storage is resident when it is used.

A dispatch key catches them whether Python or autograd's C++ calls them, and every view inherits it.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage

from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases, collectives, guarded_class, operators
from offloadctl.tensors.registry import managed_storage, managed_storages, resident

if TYPE_CHECKING:
    from offloadctl.tensors.storage import ManagedStorage

_aten = torch.ops.aten
_VIEWS_OF_EVERYTHING = (_aten.detach.default, _aten.alias.default)
_CUTS = (_aten.narrow.default, _aten.slice.Tensor)


class _ThisThread(threading.local):
    is_autocasting = False
    """Within an operator, where torch has switched autocast off to do its casts."""


_thread = _ThisThread()


def _run(operator: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_autocasting = aliases.is_autocasting()
    is_plain = operator.namespace == "aten" and not is_autocasting
    if is_plain or operators.has_a_number_for_a_tensor(operator, args):
        with aliases.unguarded():
            return operator(*args, **kwargs)
    # These reach tensors that are no arguments, or make copies worth seeing, so the guard stays on within.
    was_autocasting, _thread.is_autocasting = _thread.is_autocasting, _thread.is_autocasting or is_autocasting
    try:
        return operator.redispatch(aliases.below_guard(keys), *args, **kwargs)
    finally:
        _thread.is_autocasting = was_autocasting


def _call(operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = () if operator in _VIEWS_OF_EVERYTHING else (*args, *kwargs.values())
    tangents = aliases.tangents(operators.tensors_in(operands))
    with resident((operands, tangents)):
        for managed in managed_storages((operators.written(operator, args, kwargs), tangents)):
            managed.will_change()
        result = _run(operator, keys, args, kwargs)
        if operators.hides_an_alias(operator, result):
            storages = list(managed_storages(operands))
            if not (operator.namespace == "c10d" and collectives.hold_until_it_ends(result, storages)):
                for managed in storages:
                    managed.lose_track()
    return result


def _paged_bytes(values: Iterable[object]) -> int:
    return sum(managed.nbytes for managed in managed_storages(values) if managed.blocks)


def _intercept(keys: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if operator is _aten._has_compatible_shallow_copy_type.default:
        return _before_data_assignment(*args)
    if operators.is_per_tensor(operator) and (first := next(managed_storages(args), None)):
        call = functools.partial(_call, operator, keys, **kwargs)
        return operators.in_parts(call, args, _paged_bytes, first.keeper.batch_bytes)
    if operator is _aten.copy_.default:
        _before_copy(*args[:2])
        if _copies_in_passing(*args[:2]):
            return args[0]
    result = _cut_in_place(operator, *args, **kwargs) if operator in _CUTS else None
    if result is None:
        result = _call(operator, keys, *args, **kwargs)
    if operator is _aten._to_copy.default and (managed := managed_storage(args[0])):
        if _thread.is_autocasting:
            managed.keeper.adopt_copy(result, args[0], managed)
        elif result.is_cpu and not args[0].is_cpu:
            result = managed.keeper.place_host_copy(result, managed)
    for tensor in operators.tensors_in((result,)):
        if aliases.has_guard_key(tensor):
            guarded_class.wear(tensor)
            if args and guarded_class.is_for_export(args[0]):
                guarded_class.mark_for_export(tensor)
    return result


def _intercept_by_name(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _intercept(keys, operators.by_name(name), *args, **kwargs)


def _before_copy(target: Tensor, source: object) -> None:
    managed = managed_storage(target)
    if managed and target.nbytes == managed.nbytes and target.shape == getattr(source, "shape", None):
        managed.keeper.revive(managed)


def _large_and_evicted(tensor: Tensor) -> "ManagedStorage | None":
    managed = managed_storage(tensor)
    return (
        managed if managed and managed.evicted and managed.nbytes > 4 * managed.keeper.batch_bytes else None
    )


def _copies_in_passing(target: Tensor, source: object) -> bool:
    """As when an engine loads a master that is as large as its model, or rounds it into the weights."""
    if not isinstance(source, Tensor):
        return False
    into, out_of = _large_and_evicted(target), _large_and_evicted(source)
    if not (into or out_of) or not _is_a_plain_copy(target, source):
        return False
    if into and into.kind == Kind.OPTIMIZER and not (out_of and out_of.nbytes > into.nbytes):
        return into.keeper.copy_in(target, source)
    return out_of is not None and out_of.keeper.copy_out(target, source)


def _is_a_plain_copy(target: Tensor, source: Tensor) -> bool:
    return (
        all(
            guarded_class.plain_class(type(tensor)) in (Tensor, torch.nn.Parameter)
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


def _cut_in_place(operator: Any, flat: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """ZeRO cuts a view for each parameter out of its flat state. That reads no byte, so it fetches none."""
    managed = _large_and_evicted(flat)
    is_plain = not (flat.requires_grad or flat.is_conj() or flat.is_neg() or aliases.tangents([flat]))
    if not (managed and managed.kind == Kind.OPTIMIZER and flat.dim() == 1 and is_plain):
        return None
    with aliases.unobserved():
        like = torch.empty(managed.nbytes, dtype=flat.dtype, device="meta")
        like = operator(like.as_strided(flat.shape, flat.stride(), flat.storage_offset()), *args, **kwargs)
    view = flat.detach()
    attach(view, managed.storage, like)
    return view


def _before_data_assignment(receiver: Tensor, donor: Tensor) -> bool:
    """`receiver.data = donor` passes the key on, and torch would take it for a different backend."""
    if receiver.layout != donor.layout or receiver.is_meta != donor.is_meta:
        return False
    if aliases.has_guard_key(donor):
        guarded_class.wear(receiver)
    return True


@functools.cache
def _install() -> dict[str, torch.library.Library]:
    """Registrations last as long as their libraries, which the cache keeps."""
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("_", "aten", "c10d")}
    libraries["_"].fallback(_intercept, aliases.GUARD_KEY, with_keyset=True)
    # Torch cannot reach a Python fallback under a dispatch mode or beside a subclass such as DTensor.
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = name.partition("::")
        if namespace in libraries:
            kernel: Callable[..., Any] = functools.partial(_intercept_by_name, name)
            if namespace == "aten" and short_name in operators.PASS_THROUGH:
                kernel = torch.library.fallthrough_kernel
            libraries[namespace].m.impl(name, aliases.GUARD_KEY, kernel, True)  # type: ignore[union-attr]
    guarded_class.teach_torch()
    return libraries


def attach(tensor: Tensor, storage: UntypedStorage, like: Tensor | None = None) -> None:
    """Guard the tensor and seat it on `storage`, laid out as `like` if that is given."""
    _install()
    aliases.add_guard_key(tensor, storage, like)
    guarded_class.wear(tensor)


def detach(tensor: Tensor) -> None:
    if aliases.has_guard_key(tensor):
        aliases.remove_guard_key(tensor)
    guarded_class.take_off(tensor)
