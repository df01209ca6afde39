"""Python values as JSON and back, exactly and without pickle. Tensors are replaced by their names."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint.manifest import DTYPES
from offloadctl.errors import CheckpointError, OffloadError
from offloadctl.tensors.composites import is_composite, members, put_together, taken_apart
from offloadctl.tensors.predicates import plain_class
from offloadctl.tensors.shards import is_sharded, local
from offloadctl.update.units import full_name

NameTensor = Callable[[Tensor, str, Tensor], str]
"""Gets a dense tensor, where it lies, and the value that it is or is part of. Returns its name."""

Classes = Mapping[str, type]
"""By name, those whose objects are stored attribute by attribute."""

_NO_CLASSES: Classes = MappingProxyType({})
_DEEPEST = 32
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_NUMPY_SCALARS = {"bool", "bool_", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def tensors_within(value: object) -> Iterator[Tensor]:
    waiting, seen = [value], set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if is_composite(value):
            waiting += members(value)
        elif isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict | list | tuple | deque):
            waiting += value.values() if isinstance(value, dict) else value


def is_plain(value: object) -> bool:
    """Whether it is a dense tensor that consists of its bytes alone."""
    return (
        isinstance(value, Tensor)
        and _is_ordinary(value)
        and value.layout == torch.strided
        and not (value.is_conj() or value.is_neg())
    )


def _is_ordinary(tensor: Tensor) -> bool:
    # A subclass that leaves operators alone, such as a marked Parameter, holds nothing but its bytes.
    cls = plain_class(type(tensor))
    is_wrapper = cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not (is_wrapper or is_lazy or tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _encode_tensor(tensor: Tensor, where: str, name: NameTensor) -> dict[str, Any]:
    if is_sharded(tensor) and is_plain(local(tensor)):
        return {"tensor": name(local(tensor), where, tensor)}
    if not _is_ordinary(tensor) or tensor.layout not in (torch.strided, torch.sparse_coo):
        raise CheckpointError(
            f"{where} cannot be stored: it is a {type(tensor).__name__} ({tensor.dtype}, {tensor.layout}, on "
            f"{tensor.device}), and a checkpoint takes only dense and sparse COO tensors that hold data."
        )
    if not tensor.is_sparse:
        return {
            "tensor": name(tensor if is_plain(tensor) else tensor.resolve_conj().resolve_neg(), where, tensor)
        }
    # Coalescing would change the order in which later steps add.
    indices = name(tensor._indices(), f"{where}.indices", tensor)
    values = name(tensor._values(), f"{where}.values", tensor)
    return {"sparse": [indices, values, list(tensor.shape), tensor.is_coalesced()]}


def encode(value: Any, where: str, name: NameTensor, classes: Classes = _NO_CLASSES, depth: int = 0) -> Any:
    def inner(item: Any, at: str) -> Any:
        return encode(item, at, name, classes, depth + 1)

    def each(items: Any) -> list[Any]:
        return [inner(item, f"{where}.{at}") for at, item in enumerate(items)]

    cls = type(value)
    if depth > _DEEPEST:
        raise CheckpointError(f"{where:.200} cannot be stored: it contains itself, or is nested too deeply.")
    if value is None or cls in (bool, str) or (cls is float and math.isfinite(value)):
        return value
    if cls is int:
        return value if value.bit_length() < 64 else {"int": hex(value)}
    if classes and classes.get(full_name(cls)) is cls:
        return {"object": [full_name(cls), *(inner(part, where) for part in taken_apart(value))]}
    if isinstance(value, Tensor):
        return _encode_tensor(value, where, name)
    if cls is list:
        return each(value)
    if cls in (dict, defaultdict, OrderedDict):
        entries = [inner(item, f"{where}.{key}") for key, item in value.items()]
        pairs = [list(pair) for pair in zip(each(value), entries, strict=True)]
        return {"OrderedDict" if cls is OrderedDict else "dict": pairs}
    if cls in _COLLECTIONS.values():
        return {cls.__name__: each(value)}
    if cls is deque:
        return {"deque": [each(value), value.maxlen]}
    if cls in (float, complex, torch.device, torch.dtype):
        return {cls.__name__: str(value).removeprefix("torch.")}
    if cls is bytes:
        return {"bytes": value.hex()}
    if cls.__module__ == "numpy" and cls.__name__ in _NUMPY_SCALARS:
        return {"numpy": [cls.__name__, encode(value.item(), where, name)]}
    raise CheckpointError(
        f"{where} cannot be stored: it is a {cls.__name__}, and a checkpoint uses no pickle. Replace it with "
        "numbers, text, tensors or plain containers, for example in a state_dict hook; or, if it is an "
        "optimizer's and consists of such attributes, pass its class to torch.serialization.add_safe_globals."
    )


def _sparse(indices: Tensor, values: Tensor, shape: list[int], is_coalesced: bool) -> Tensor:
    if values.is_meta:
        if indices.dtype != torch.int64 or indices.shape != (len(shape) - values.dim() + 1, len(values)):
            raise ValueError("the parts of a sparse tensor do not match")
        return torch.empty(shape, dtype=values.dtype, device="meta")
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, check_invariants=True)


def _decode(value: Any, tensor: Callable[[str], Tensor], classes: Classes, depth: int) -> Any:
    def inner(item: Any) -> Any:
        return _decode(item, tensor, classes, depth + 1)

    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    if not isinstance(value, dict):
        return list(map(inner, value)) if isinstance(value, list) else value
    match list(value.items()):
        case [("tensor", str(name))]:
            return tensor(name)
        case [("sparse", [str(indices), str(values), list(shape), bool(is_coalesced)])]:
            return _sparse(tensor(indices), tensor(values), shape, is_coalesced)
        case [(("dict" | "OrderedDict") as tag, list(pairs))]:
            return (dict if tag == "dict" else OrderedDict)((inner(k), inner(v)) for k, v in pairs)
        case [(tag, list(items))] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](list(map(inner, items)))
        case [("object", [str(name), attributes, rest])]:
            if name not in classes:
                raise CheckpointError(
                    f"It holds a {name:.200}. Import that class, and if you trust it, pass it to "
                    "torch.serialization.add_safe_globals."
                )
            return put_together(classes[name], inner(attributes), inner(rest))
        case [("deque", [list(items), maxlen])]:
            return deque(map(inner, items), maxlen)
        case [("numpy", [str(kind), number])] if kind in _NUMPY_SCALARS:
            return getattr(import_module("numpy"), kind)(inner(number))
        case [(tag, str(text))] if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](text)
    raise ValueError(f"{list(value)!r:.100} is not a known kind of value")


_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "device": torch.device,
    "dtype": DTYPES.__getitem__,
}


def decode(value: Any, tensor: Callable[[str], Tensor], classes: Classes = _NO_CLASSES) -> Any:
    """With tensors on the meta device, this only checks the value."""
    try:
        return _decode(value, tensor, classes, 0)
    except OffloadError:
        raise
    except Exception as error:  # A tensor subclass checks its parts in its own way.
        raise CheckpointError(f"Its manifest has an invalid value ({error!r:.200}).") from error
