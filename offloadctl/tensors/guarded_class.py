"""The subclass of a guarded tensor, for the methods that reach memory without an operator."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import reduce_tensor

from offloadctl.tensors import aliases, callers
from offloadctl.tensors.predicates import can_be_guarded, plain_class
from offloadctl.tensors.registry import managed_storage, resident

_EXPORT = "_offloadctl_export"
_ARRAY = "_offloadctl_array"
_HOME = "_offloadctl_home"
copy_listeners: list[Callable[[Tensor], None]] = []
"""Told of each deep copy of a guarded parameter."""


def mark_for_export(tensor: Tensor) -> None:
    """While it is offloaded, savers get the storage and address of a copy.

    They ask every weight for them, to find tied ones and to write them, and all would not fit at once.
    """
    if aliases.has_guard_key(tensor):
        tensor.__dict__.setdefault(_EXPORT)


def is_for_export(value: object) -> bool:
    return _EXPORT in getattr(value, "__dict__", ())


def _on_snapshot(tensor: Tensor) -> Tensor:
    managed = managed_storage(tensor)
    if managed and managed.waiting_edits:
        with resident([tensor]):
            managed.will_change()  # So that they reach the blocks, which is what a snapshot reads.
    storage = managed.store.snapshot(managed) if managed else aliases.storage_of(tensor)
    if storage.device != tensor.device:
        setattr(storage, _HOME, str(tensor.device))
    return aliases.plain_alias(tensor, storage)


def copy_if_evicted(tensor: Tensor) -> Tensor | None:
    """A copy for the CPU to read, which takes no RAM that the policy lacks."""
    managed = managed_storage(tensor) if aliases.has_guard_key(tensor) else None
    if managed is None or not managed.blocks:
        return None
    copy = _on_snapshot(tensor)
    # A fetched storage that could not leave is its own snapshot.
    return None if managed_storage(copy) is managed else copy


def saved_device(storage: UntypedStorage) -> str | None:
    return getattr(storage, _HOME, None)


def _as_plain(guarded: Tensor, data: Tensor) -> Tensor:
    """`data` as the kind of object that the guarded tensor would be without its guard."""
    plain = Tensor._make_subclass(plain_class(type(guarded)), data, guarded.requires_grad)
    plain.__dict__.update(
        {name: value for name, value in guarded.__dict__.items() if name not in (_EXPORT, _ARRAY)}
    )
    return plain


def _resident_alias(tensor: Tensor) -> Tensor:
    return _as_plain(tensor, aliases.plain_alias(tensor, aliases.storage_of(tensor)))


def _in_place(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: Tensor, *args: Any) -> Any:
        with resident((self, *args)):
            if managed := managed_storage(self):
                managed.will_change()
            return method(self, *args)

    return guarded


def export_memory(export: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `export` on a tensor that holds this one's memory in place for as long as the result needs it."""
    if not (is_guarded(tensor) and (managed := managed_storage(tensor))):
        return export(tensor, *args, **kwargs)
    with resident([tensor]):
        alias = aliases.plain_alias(tensor, managed.export())
    return export(alias.requires_grad_(tensor.requires_grad), *args, **kwargs)


def _lending_or_exporting(method: Callable[..., Any], with_alias: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: Tensor) -> Any:
        # The compiler asks for the storage of every tensor that it meets.
        if callers.is_compiler():
            callers.require_no_use_by_compiler()
            return aliases.storage_of(self)
        if (managed := managed_storage(self)) is None:
            return method(self)
        if managed.blocks and is_for_export(self) and callers.is_saver():
            self.__dict__[_EXPORT] = _on_snapshot(self)
            return method(self.__dict__[_EXPORT])
        with resident([self]):
            if with_alias:
                managed.lose_track()
            managed.lend_address(callers.loan_for(managed.kind))
            return method(self)

    return guarded


def alias_as(cls: type[Tensor], source: Tensor, make: Callable[[type[Tensor]], Tensor]) -> Tensor:
    """An alias of the class `cls`, which torch can `make` only if the guard has not given it another."""
    cls, managed = plain_class(cls), managed_storage(source)
    if can_be_guarded(cls):
        with aliases.unguarded():
            return set_guard_class(make(cls))
    with resident([source]), aliases.unguarded():
        if managed:
            managed.lose_track()
        aliases.remove_guard_key(alias := make(cls))
        return alias


def _on_an_empty_tensor(name: str) -> Callable[..., Tensor]:
    """For a method that would look for a device among the dispatch keys."""
    return lambda self, *args, **kwargs: getattr(Tensor.new_empty(self, 0), name)(*args, **kwargs)


class _Guarded:
    __slots__ = ()

    untyped_storage = _lending_or_exporting(Tensor.untyped_storage, with_alias=True)
    data_ptr = const_data_ptr = _lending_or_exporting(Tensor.data_ptr, with_alias=False)
    apply_ = _in_place(Tensor.apply_)
    map_ = _in_place(Tensor.map_)
    map2_ = _in_place(Tensor.map2_)
    new = _on_an_empty_tensor("new")
    new_tensor = _on_an_empty_tensor("new_tensor")

    @property
    def data(self: Any) -> Tensor:
        return set_guard_class(torch._C.TensorBase.data.__get__(self))  # type: ignore[attr-defined]

    @data.setter
    def data(self: Any, donor: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, donor)  # type: ignore[attr-defined]
        if not aliases.has_guard_key(self):  # As after `model.to`. The compiler goes by the class.
            clear_guard_class(self)

    @property
    def __cuda_array_interface__(self: Any) -> Any:
        # Whoever reads it keeps this tensor alive, and nothing tells when they are done.
        interface = export_memory(lambda alias: (alias, alias.__cuda_array_interface__), self)
        self.__dict__[_ARRAY] = interface[0]
        return interface[1]

    def numpy(self: Any, *, force: bool = False) -> Any:
        return export_memory(Tensor.numpy, self.cpu() if force else self, force=force)

    def __dlpack__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return export_memory(Tensor.__dlpack__, self, *args, **kwargs)

    def as_subclass(self: Any, cls: type[Tensor]) -> Tensor:
        return alias_as(cls, self, lambda plain: Tensor.as_subclass(self, plain))

    def is_shared(self: Any) -> bool:
        managed = managed_storage(self)
        return managed.is_shared() if managed else aliases.storage_of(self).is_shared()

    def tolist(self: Any) -> Any:
        with resident([self]):
            return _resident_alias(self).tolist()

    def __repr__(self: Any, **kwargs: Any) -> str:
        with resident([self]):
            cls, self.__class__ = type(self), plain_class(type(self))
            try:
                return self.__repr__(**kwargs)  # type: ignore[no-any-return]
            finally:
                self.__class__ = cls

    def __format__(self: Any, spec: str) -> str:
        if self.dim() == 0 and plain_class(type(self)) is Tensor:
            return format(self.item(), spec)
        return object.__format__(self, spec)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        # `torch.save` keeps every tensor until it ends, so fetching them would need room for all.
        return _as_plain(self, _on_snapshot(self)).__reduce_ex__(protocol)

    def __get_tensor_shard__(self: Any, _index: object) -> Tensor:
        """`torch.distributed.checkpoint` saves from this, and loads into it. A DTensor asks its shard."""
        shard: Tensor = self.detach()
        shard.__class__ = _checkpoint_shard_class()
        mark_for_export(shard)
        return shard

    def __copy__(self: Any) -> Tensor:
        copy: Tensor = Tensor._make_subclass(type(self), self, self.requires_grad)
        copy.__dict__.update(self.__dict__)
        return copy

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            Tensor.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]  # It raises.
        if id(self) not in memo:
            # The alias is on this very storage, by which the memo knows what is tied.
            with resident([self]):
                alias = _resident_alias(self)
                if self.grad is not None:
                    alias.grad_dtype, alias.grad = None, self.grad
                memo[id(self)] = alias.__deepcopy__(memo)
            memo.pop(id(alias), None)
            for listener in copy_listeners if isinstance(self, nn.Parameter) else ():
                listener(memo[id(self)])
        return memo[id(self)]  # type: ignore[no-any-return]


def _reduce_for_another_process(tensor: Tensor) -> Any:
    """As for any tensor that goes to another process, its memory becomes shared, which holds it in place."""
    return reduce_tensor(_as_plain(tensor, aliases.plain_alias(tensor, tensor.untyped_storage())))


@functools.cache
def guard_class(plain: type[Tensor]) -> type[Tensor]:
    members = {**vars(_Guarded), "_plain": plain}
    if plain is Tensor:
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    # PEFT and accelerate know a quantised weight by the name of its class.
    name = f"Offloaded{plain.__name__}" if plain in (Tensor, nn.Parameter) else plain.__name__
    cls = type(name, (plain,), members)
    ForkingPickler.register(cls, _reduce_for_another_process)
    return cls


class _CheckpointShard:
    """The writer keeps each tensor that it has brought to the CPU until its file is complete."""

    __slots__ = ()

    def detach(self: Any) -> Any:
        return self

    def cpu(self: Any) -> Tensor:
        return self.to(device="cpu")  # type: ignore[no-any-return]

    def to(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        copy = copy_if_evicted(self) if kwargs.get("device") == "cpu" else None
        return Tensor.to(self if copy is None else copy, *args, **kwargs)


@functools.cache
def _checkpoint_shard_class() -> type[Tensor]:
    return type("OffloadedShard", (guard_class(Tensor),), dict(vars(_CheckpointShard)))


def is_guarded(value: object) -> bool:
    return hasattr(type(value), "_plain")


def set_guard_class(tensor: Tensor) -> Tensor:
    tensor.__class__ = guard_class(plain_class(type(tensor)))
    return tensor


def clear_guard_class(tensor: Tensor) -> None:
    tensor.__class__ = plain_class(type(tensor))
