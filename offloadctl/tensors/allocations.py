"""Tells how much RAM each operator is about to make resident, whichever it is.

That takes a dispatch mode, which is slow and changes how some products round. It suits an engine's set-up,
which only copies, casts and fills. For passes there is `operator_hook`.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from offloadctl.tensors.aliases import storage_of
from offloadctl.tensors.predicates import is_in_plain_memory


def _in_ram(values: object) -> list[Tensor]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return [tensor for tensor in tensors if tensor.is_cpu and is_in_plain_memory(tensor)]


def _storages(values: Iterable[object]) -> set[UntypedStorage]:
    return {storage_of(each) for each in tree_leaves(values) if isinstance(each, Tensor)}


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _result_bytes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    devices = (each.device for each in tree_leaves(args) if isinstance(each, Tensor))
    device = kwargs.get("device") or next(devices, None)
    if operator.namespace != "aten" or device is None or device.type != "cpu":
        return 0
    with suppress(RuntimeError):  # Its result depends on the values.
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        elsewhere = {"device": torch.device("meta"), "pin_memory": None}
        result = operator(*args, **kwargs | {key: elsewhere[key] for key in elsewhere.keys() & kwargs})
        return sum(storage.nbytes() for storage in _storages([result]) - _storages([args, kwargs]))
    return 0


class Allocations(TorchDispatchMode):
    def __init__(self, listener: Callable[[int], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener
        self._unwritten: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        """The bytes of `torch.empty` take no RAM until they are written, and some never are."""

    def _first_written_bytes(self, targets: list[Tensor]) -> int:
        total_bytes = 0
        for target in targets:
            if nbytes := min(target.nbytes, self._unwritten.get(storage_of(target), 0)):
                self._unwritten[storage_of(target)] -= nbytes
                total_bytes += nbytes
        return total_bytes

    def __torch_dispatch__(self, operator: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if "empty" in name.split("_"):
            result = operator(*args, **kwargs)
            self._unwritten.update({storage_of(each): each.nbytes for each in _in_ram(result)})
            return result
        if name.endswith("_"):
            targets = _in_ram(args[:1])
            # Gloo gathers into a buffer of its own.
            own_bytes = sum(target.nbytes for target in targets) * ("allgather" in name)
            nbytes = self._first_written_bytes(targets) + own_bytes
        else:
            nbytes = 0 if operator.is_view else _result_bytes(operator, args, kwargs)
        if nbytes:
            self._listener(nbytes)
        return operator(*args, **kwargs)
