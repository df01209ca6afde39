"""Tells how much RAM an operator is about to take, for the operators that losses are made of.

No module is called inside a loss. A dispatch mode would see every operator, but under one torch decomposes
some differently, which changes their rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors import operators
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.predicates import is_in_plain_memory
from offloadctl.units import MiB

_torch: Any = torch._C
_TO_COPY = torch.ops.aten._to_copy.default

LEAST_BYTES = MiB
"""Smaller results are not told of."""
Listener = Callable[[str, int], None]
"""Takes the operator's name, and the least that it will allocate."""
_Rule = Callable[[Tensor, tuple[Any, ...], int], int]
"""Takes the largest operand, all arguments and the size of an element of the result, and returns bytes."""


def _as_the_largest(largest: Tensor, _args: tuple[Any, ...], itemsize: int) -> int:
    return largest.numel() * itemsize


def _of_a_product(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    return math.prod(args[-2].shape[:-1]) * math.prod(args[-1].shape[-1:]) * itemsize


def _as_given(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    return int(math.prod(args[1])) * itemsize


def _of_a_scatter(_largest: Tensor, args: tuple[Any, ...], _itemsize: int) -> int:
    """The CPU adds 16-bit values up in a copy of 32."""
    is_narrow = args[0].dtype in (torch.bfloat16, torch.float16)
    return int(args[0].numel()) * torch.float32.itemsize * is_narrow


_RULES: dict[_Rule, str] = {
    _as_the_largest: """
        _to_copy clone add.Tensor sub.Tensor mul.Tensor div.Tensor mul.Scalar div.Scalar pow.Tensor_Scalar
        neg exp log tanh tanh_backward sigmoid sigmoid_backward logsumexp mse_loss mse_loss_backward
        _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        nll_loss_backward nll_loss2d_backward
    """,
    _of_a_product: "mm addmm bmm",
    _as_given: "new_zeros slice_backward select_backward",
    _of_a_scatter: "scatter_add_",
}
# Every call has this key, below all modes and transforms. Only `_to_copy` has a use for it.
_KEY = "BackendSelect"
_BELOW = _torch._dispatch_keyset_full_after(_torch._dispatch_key_parse(_KEY))

_listeners: dict[Listener, None] = {}


def _result_bytes(rule: _Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    tensors = list(operators.tensors_in(args))
    is_in_ram = all(tensor.is_cpu and is_in_plain_memory(tensor) for tensor in tensors)
    if not (tensors and is_in_ram) or (kwargs.get("device") or tensors[0].device).type != "cpu":
        return 0
    largest = max(tensors, key=Tensor.numel)
    return rule(largest, args, (kwargs.get("dtype") or largest.dtype).itemsize)


def _go_on(operator: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """To the kernel that the call would have reached. Only one that is named can be given a number."""
    if operator is _TO_COPY:
        key = _torch.DispatchKey.CompositeExplicitAutograd
    elif operators.has_a_number_for_a_tensor(operator, args):
        backend = (keys & _BELOW).remove(_torch.DispatchKey.PythonDispatcher).highestPriorityTypeId()
        key = torch._ops.resolve_key(operator, backend)
    else:
        return operator.redispatch(keys & _BELOW, *args, **kwargs)
    return operator._op_dk(key, *args, **kwargs)


@untraced
def _kernel(operator: Any, rule: _Rule, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.DisableTorchFunction():
        if _listeners and (nbytes := _result_bytes(rule, args, kwargs)) >= LEAST_BYTES:
            for listener in list(_listeners):
                listener(operator.overloadpacket.__name__, nbytes)
        return _go_on(operator, keys, args, kwargs)


@functools.cache
def _install() -> object:
    """For good: another thread may be inside a kernel at any time."""
    library = _torch._dispatch_library("IMPL", "aten", "")
    for rule, names in _RULES.items():
        for name in names.split():
            operator = operators.by_name(f"aten::{name}")
            key = "CPU" if operator is _TO_COPY else _KEY
            library.impl(name, key, functools.partial(_kernel, operator, rule), True)
    return library


def add(listener: Listener) -> None:
    _install()
    _listeners[listener] = None


def remove(listener: Listener) -> None:
    _listeners.pop(listener, None)
