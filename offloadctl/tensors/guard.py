"""Intercepts every operator on a guarded tensor, so that its storage is resident when it is used.

A dispatch key catches them whether Python or autograd's C++ calls them, and every view inherits it.

Note [Two keys]
    The guard's key lies above autograd and autocast, so it sees an operator once, before it is decomposed.
    But it is off while that operator runs, and torch switches it off for a dispatch mode or a subclass. Their
    code, a saved-tensor hook and a `torch.func` wrapper may all bring other tensors along. So a guarded
    tensor has a second key, the backstop, which lies below all of those and leads to the same code.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offloadctl.tensors import (
    aliases,
    clipping,
    collectives,
    guarded_class,
    in_passing,
    operators,
    patches,
    saver_copies,
)
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.registry import managed_storage, managed_storages, resident, unsealed

_aten = torch.ops.aten
_VIEWS_OF_EVERYTHING = (_aten.detach.default, _aten.alias.default)


class _ThisThread(threading.local):
    is_autocasting = False
    """Within an operator, where torch has switched autocast off to do its casts."""


_thread = _ThisThread()


def _run(operator: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_autocasting, skipped = aliases.is_autocasting(), aliases.keys_to_skip(keys)
    if operators.has_a_number_for_a_tensor(operator, args):
        with aliases.without_keys(skipped):
            return operators.for_numbers(operator)(*args, **kwargs)
    if operator.namespace == "aten" and not is_autocasting:
        with aliases.without_keys(skipped):
            return operator.redispatch(keys - skipped, *args, **kwargs)
    # These reach tensors that are no arguments, or make copies worth seeing, so the guard stays on within.
    was_autocasting, _thread.is_autocasting = _thread.is_autocasting, _thread.is_autocasting or is_autocasting
    try:
        return operator.redispatch(keys - skipped, *args, **kwargs)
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
        # Under the lease, or another thread could change the weight first.
        is_autocasts = operator is _aten._to_copy.default and _thread.is_autocasting
        if is_autocasts and not aliases.is_backstop(keys) and (weight := managed_storage(args[0])):
            weight.store.adopt_copy(result, args[0], weight)
    return result


def _paged_bytes(values: Iterable[object]) -> int:
    return sum(managed.nbytes for managed in managed_storages(values) if managed.blocks)


@untraced
def _intercept(keys: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if operator is _aten._has_compatible_shallow_copy_type.default:
        return _before_data_assignment(*args)
    if operator in clipping.OPERATORS and not kwargs:
        return clipping.call(operator, keys, args, functools.partial(_on_the_bytes, keys, operator))
    return _on_the_bytes(keys, operator, *args, **kwargs)


def _on_the_bytes(keys: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if operators.is_per_tensor(operator) and (first := next(managed_storages(args), None)):
        call = functools.partial(_call, operator, keys, **kwargs)
        return operators.in_parts(call, args, _paged_bytes, first.store.batch_bytes)
    if operator is _aten.copy_.default:
        _before_copy(*args[:2])
        if in_passing.copy(*args[:2]):
            return args[0]
    if (snapshot := saver_copies.download(operator, args, kwargs)) is not None:
        return snapshot
    result = in_passing.cut(operator, *args, **kwargs) if operator in in_passing.CUTS else None
    if result is None:
        result = _call(operator, keys, *args, **kwargs)
        saver_copies.place(operator, args, kwargs, result)
    is_download = operator is _aten._to_copy.default and result.is_cpu and not args[0].is_cpu
    if is_download and (managed := managed_storage(args[0])) and not managed_storage(result):
        result = managed.store.place_host_copy(result, managed)
    for tensor in operators.tensors_in((result,)):
        if aliases.has_guard_key(tensor):
            guarded_class.set_guard_class(tensor)
            if args and guarded_class.is_for_export(args[0]):
                guarded_class.mark_for_export(tensor)
    return result


@untraced
def _intercept_by_name(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _intercept(keys, operators.by_name(name), *args, **kwargs)


def _before_copy(target: Tensor, source: object) -> None:
    managed = managed_storage(target)
    if managed and target.nbytes == managed.nbytes and target.shape == getattr(source, "shape", None):
        managed.store.prepare_overwrite(managed)


def _before_data_assignment(receiver: Tensor, donor: Tensor) -> bool:
    """`receiver.data = donor` passes the key on, and torch would take it for a different backend."""
    if receiver.layout != donor.layout or receiver.is_meta != donor.is_meta:
        return False
    if managed := managed_storage(receiver):
        managed.touch()
    if aliases.has_guard_key(donor):
        guarded_class.set_guard_class(receiver)
    return True


class _Kernels:
    """The guard's kernel for each operator, which lasts as long as its library here.

    The fallback is not enough: torch cannot reach it under a dispatch mode or beside a subclass.
    """

    def __init__(self) -> None:
        # Not `torch.library.Library`, which unregisters at exit, before handlers that may use our tensors.
        self._fallbacks: Any = torch._C._dispatch_library("IMPL", "_", "")
        self._libraries: dict[str, Any] = {}
        for key in (aliases.GUARD_KEY, aliases.BACKSTOP_KEY):
            self._fallbacks.fallback(key, _intercept, True)

    def add_all(self, prefix: str = "") -> None:
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith(prefix):
                self.add(name)

    def add(self, name: str) -> None:
        if name in self._libraries:
            return
        namespace, _, short_name = name.partition("::")
        library: Any = torch._C._dispatch_library("IMPL", namespace, "")
        self._libraries[name] = library
        kernel: Callable[..., Any] = functools.partial(_intercept_by_name, name)
        if namespace == "aten" and short_name in operators.PASS_THROUGH:
            kernel = torch.library.fallthrough_kernel
        library.impl(name, aliases.GUARD_KEY, kernel, True)
        # Torch takes the backstop's key for a backend, whose kernel would make such an operator ambiguous.
        if not operators.only_decomposes(name):
            library.impl(name, aliases.BACKSTOP_KEY, kernel, True)

    def remove(self, name: str) -> None:
        if library := self._libraries.pop(name, None):
            library.reset()


@functools.cache
def prepare() -> _Kernels:
    """The slow part of installing the guard, which the first eviction has neither time nor memory for.

    Only guarded tensors reach these kernels, and nobody defines torch's own operators anew.
    """
    kernels = _Kernels()
    kernels.add_all("aten::")
    return kernels


@functools.cache
def _install() -> None:
    kernels = prepare()
    kernels.add_all()
    patches.patch_for_guarded_tensors(kernels)


def attach(tensor: Tensor, storage: UntypedStorage, like: Tensor | None = None) -> None:
    """Guard the tensor and seat it on `storage`, laid out as `like` if that is given."""
    _install()
    with unsealed(storage):
        aliases.add_guard_key(tensor, storage, like)
    guarded_class.set_guard_class(tensor)


def detach(tensor: Tensor) -> None:
    if aliases.has_guard_key(tensor):
        aliases.remove_guard_key(tensor)
    guarded_class.clear_guard_class(tensor)
