"""The subclass that a guarded tensor wears, for the few methods that reach memory without an operator."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import reduce_tensor

from offloadctl.errors import OffloadError
from offloadctl.tensors import aliases
from offloadctl.tensors.dtensor_dispatch import guard_shards
from offloadctl.tensors.registry import managed_storage, resident

if TYPE_CHECKING:
    from offloadctl.tensors.storage import ManagedStorage

_EXPORT = "_offloadctl_export"
_HOME = "_offloadctl_home"
copy_listeners: list[Callable[[Tensor], None]] = []
"""Told of each deep copy of a guarded parameter."""


def mark_for_export(tensor: Tensor) -> None:
    """While it is offloaded, this tensor's storage and address are those of a copy.

    Savers ask every weight for them, to find tied ones and to write them, and all would not fit at once.
    """
    if aliases.has_guard_key(tensor):
        tensor.__dict__.setdefault(_EXPORT)


def is_for_export(value: object) -> bool:
    return _EXPORT in getattr(value, "__dict__", ())


def _on_snapshot(tensor: Tensor) -> Tensor:
    managed = managed_storage(tensor)
    storage = managed.keeper.snapshot(managed) if managed else aliases.storage_of(tensor)
    if storage.device != tensor.device:
        setattr(storage, _HOME, str(tensor.device))
    return aliases.plain_alias(tensor, storage)


def copy_if_evicted(tensor: Tensor) -> Tensor | None:
    """A copy for the CPU to read, which takes no RAM that the policy lacks."""
    managed = managed_storage(tensor) if aliases.has_guard_key(tensor) else None
    if managed is None or not managed.blocks:
        return None
    copy = _on_snapshot(tensor)
    # A visitor that could not leave is its own snapshot.
    return None if managed_storage(copy) is managed else copy


def _saved_device(storage: UntypedStorage) -> str | None:
    return getattr(storage, _HOME, None)


def _with_memory(
    method: Callable[..., Any], on_use: Callable[["ManagedStorage"], None]
) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        with resident((self, *args)), aliases.unguarded():
            if managed := managed_storage(self):
                on_use(managed)
            return method(self, *args, **kwargs)

    return guarded


def _lending(method: Callable[..., Any], with_alias: bool) -> Callable[..., Any]:
    return _with_memory(method, lambda managed: managed.lend_address(with_alias))


def _lending_or_exporting(method: Callable[..., Any], with_alias: bool) -> Callable[..., Any]:
    lend = _lending(method, with_alias)

    @functools.wraps(method)
    def guarded(self: Tensor) -> Any:
        # The compiler asks for the storage of every tensor that it meets.
        if aliases.is_being_compiled():
            raise OffloadError(
                "torch.compile cannot work on an offloaded tensor: its kernels would read the memory unseen. "
                "Leave it out of compiled code, or leave its kind out of the policy's `offload`."
            )
        managed = managed_storage(self)
        if not (managed and managed.blocks and is_for_export(self)):
            return lend(self)
        self.__dict__[_EXPORT] = _on_snapshot(self)
        return method(self.__dict__[_EXPORT])

    return guarded


def _as_plain(guarded: Tensor, data: Tensor) -> Tensor:
    """`data` as the kind of object that the guarded tensor would be without its guard."""
    plain = Tensor._make_subclass(plain_class(type(guarded)), data, guarded.requires_grad)
    plain.__dict__.update({name: value for name, value in guarded.__dict__.items() if name != _EXPORT})
    return plain


def _resident_alias(tensor: Tensor) -> Tensor:
    return _as_plain(tensor, aliases.plain_alias(tensor, aliases.storage_of(tensor)))


def _retyped(tensor: Tensor, cls: type[Tensor], requires_grad: bool) -> Tensor:
    alias = tensor.detach().requires_grad_(requires_grad)
    alias.__class__ = _guard_class(plain_class(cls))
    return alias


class _Guarded:
    __slots__ = ()
    __torch_function__ = torch._C._disabled_torch_function_impl

    untyped_storage = _lending_or_exporting(Tensor.untyped_storage, with_alias=True)
    data_ptr = _lending_or_exporting(Tensor.data_ptr, with_alias=False)
    numpy = _lending(Tensor.numpy, with_alias=True)
    as_subclass = _lending(Tensor.as_subclass, with_alias=True)
    __dlpack__ = _lending(Tensor.__dlpack__, with_alias=True)
    apply_ = _lending(Tensor.apply_, with_alias=False)
    map_ = _lending(Tensor.map_, with_alias=False)
    map2_ = _lending(Tensor.map2_, with_alias=False)
    tolist = _with_memory(Tensor.tolist, lambda _: None)
    __repr__ = _with_memory(lambda self, **_: repr(_resident_alias(self)), lambda _: None)

    @property
    def data(self: Any) -> Tensor:
        return wear(torch._C.TensorBase.data.__get__(self))  # type: ignore[attr-defined]

    @data.setter
    def data(self: Any, donor: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, donor)  # type: ignore[attr-defined]

    def const_data_ptr(self: Any) -> int:
        return self.data_ptr()  # type: ignore[no-any-return]

    def is_shared(self: Any) -> bool:
        return aliases.storage_of(self).is_shared()

    def new(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        # Torch would look for a device among the dispatch keys.
        return self.new_empty(0).new(*args, **kwargs)  # type: ignore[no-any-return]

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
        return _retyped(self, type(self), self.requires_grad)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        copy = _as_plain(self, self.detach().clone())
        for listener in copy_listeners if isinstance(copy, nn.Parameter) else ():
            listener(copy)
        return copy


@functools.cache
def _guard_class(plain: type[Tensor]) -> type[Tensor]:
    cls = type(f"Offloaded{plain.__name__}", (plain,), {**vars(_Guarded), "_plain": plain})
    if plain in (Tensor, nn.Parameter):
        aliases.allow_foreach(cls)
    # As for any tensor that goes to another process, its memory becomes shared, which holds it in place.
    ForkingPickler.register(cls, _lending(lambda self: reduce_tensor(_resident_alias(self)), with_alias=True))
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
    return type("OffloadedShard", (_guard_class(Tensor),), dict(vars(_CheckpointShard)))


def plain_class(cls: type[Tensor]) -> type[Tensor]:
    return getattr(cls, "_plain", cls)


def wear(tensor: Tensor) -> Tensor:
    guard_shards()
    tensor.__class__ = _guard_class(plain_class(type(tensor)))
    return tensor


def take_off(tensor: Tensor) -> None:
    tensor.__class__ = plain_class(type(tensor))


def teach_torch() -> None:
    """Mend the places where torch neither dispatches nor asks the tensor. Plain tensors see no change."""
    new_parameter = nn.Parameter.__new__

    def parameter(cls: type[Tensor], data: Tensor | None = None, requires_grad: bool = True) -> Any:
        # Torch wants exact types here.
        if data is not None and hasattr(type(data), "_plain"):
            return _retyped(data, cls, requires_grad)
        return new_parameter(cls, data, requires_grad)

    nn.Parameter.__new__ = staticmethod(parameter)  # type: ignore[method-assign,assignment]
    for module in (torch, torch.utils.dlpack):
        vars(module)["to_dlpack"] = _lending(vars(module)["to_dlpack"], with_alias=True)
    # Ahead of torch's own tagger, so that a copy in RAM is saved as being on its tensor's GPU.
    torch.serialization.register_package(9, _saved_device, lambda *_: None)  # type: ignore[arg-type]
