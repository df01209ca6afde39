"""Tells how much RAM an operator is about to take, for the operators of losses and of engines.

No module is called inside a loss. A dispatch mode would see every operator, but under one torch decomposes
some differently, which changes their rounding.

Note [A key of one thread]
    The kernels stand under a dispatch key that a thread switches on for itself while it listens, so no other
    call comes near them. It has to lie below `torch.func`, whose numbers cannot be shown to Python, and only
    `Fake` does. Newer torches use that themselves. There they stand under a key that every call has, and are
    removed when a wrapper ends.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors import aliases, operators
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.predicates import is_in_plain_memory
from offloadctl.units import MiB

_torch: Any = torch._C

LEAST_BYTES = MiB
"""Smaller results are told of only as they add up to this, as in the loop of a GRU."""
PRODUCTS = "mm", "addmm", "bmm", "convolution", "mkldnn_rnn_layer"
"""Their libraries take buffers of their own."""
Listener = Callable[[str, int], None]
"""Takes the operator's name, and the least that it will allocate."""
_Rule = Callable[[Tensor, tuple[Any, ...], int], int]
"""Takes the largest operand, all arguments and the size of an element of the result, and returns bytes."""


def _as_the_largest(largest: Tensor, _args: tuple[Any, ...], itemsize: int) -> int:
    return largest.numel() * itemsize


def _of_a_join(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    return sum(tensor.numel() for tensor in args[0]) * itemsize


def _of_a_reduction(largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    """FSDP2 joins the gradients in one buffer, and reduces them into another."""
    return 2 * _of_a_join(largest, args, itemsize)


def _of_a_product(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    return math.prod(args[-2].shape[:-1]) * math.prod(args[-1].shape[-1:]) * itemsize


def _as_given(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    return int(math.prod(next(each for each in args if not isinstance(each, Tensor)))) * itemsize


def _of_a_lookup(_largest: Tensor, args: tuple[Any, ...], _itemsize: int) -> int:
    return int(args[1].numel() * args[0].size(-1) * args[0].itemsize)


def _of_a_resampling(largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    return int(math.prod((*largest.shape[:2], *args[1]))) * itemsize


def _of_a_table(_largest: Tensor, args: tuple[Any, ...], _itemsize: int) -> int:
    return int(args[2] * args[0].size(-1) * args[0].itemsize)


def _of_a_scatter(_largest: Tensor, args: tuple[Any, ...], _itemsize: int) -> int:
    """The CPU adds 16-bit values up in a copy of 32."""
    is_narrow = args[0].dtype in (torch.bfloat16, torch.float16)
    return int(args[0].numel()) * torch.float32.itemsize * is_narrow


def _in_blocks(elements: int, channels: int, is_padded: bool) -> int:
    """oneDNN's own layout has whole blocks of 16 channels."""
    return elements // max(channels, 1) * (channels + -channels % 16 * is_padded)


def _of_a_convolution(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    """oneDNN works in a layout of its own, so it copies the weight, the input and then the result."""
    images, weight, _, strides, _, _, is_transposed, _, groups = args
    stride, channels = math.prod(strides), weight.size(1) * groups if is_transposed else weight.size(0)
    elements = images.numel() // max(images.size(1), 1) * channels
    elements = elements * stride if is_transposed else elements // stride
    if images.is_contiguous():
        blocked = 2 * elements if is_transposed else _in_blocks(elements, channels, True)
        elements = blocked + max(elements, images.numel())
    return int(elements + weight.numel()) * itemsize


def _of_a_convolutions_gradients(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    """The gradients, and copies of them and of the output's in oneDNN's layout."""
    output, images, weight, _, strides, _, _, is_transposed, *_, (has_gradient, _, _) = args
    is_padded = images.is_contiguous() and not is_transposed
    outputs, inputs = (_in_blocks(each.numel(), each.size(1), is_padded) for each in (output, images))
    if has_gradient:
        outputs = inputs + (max(inputs, outputs) if math.prod(strides) > 1 else outputs)
    return int(outputs + images.numel() + 2 * weight.numel()) * itemsize


def _of_a_recurrent_layer(_largest: Tensor, args: tuple[Any, ...], itemsize: int) -> int:
    """oneDNN copies the weights. For backward, it keeps the four gates and the states of every position."""
    _, outputs, weights = _lstm_elements(args)
    return (outputs * (11 if torch.is_grad_enabled() else 2) + weights) * itemsize


def _of_a_recurrent_layers_gradients(_largest: Tensor, args: tuple[Any, ...], _itemsize: int) -> int:
    """They are always in fp32, and those of the three states are as wide as the wider of input and output."""
    inputs, outputs, weights = _lstm_elements(args)
    return (inputs + 5 * outputs + 3 * max(inputs, outputs) + 3 * weights) * torch.float32.itemsize


def _lstm_elements(args: tuple[Any, ...]) -> tuple[int, int, int]:
    """Of one layer's input, its output, and its two weights."""
    sequence, of_input, of_state = args[:3]
    outputs = math.prod(sequence.shape[:-1]) * of_state.size(1)
    return sequence.numel(), outputs, of_input.numel() + of_state.numel()


def _of_a_bags_table(_largest: Tensor, args: tuple[Any, ...], _itemsize: int) -> int:
    return int(args[5] * args[0].size(-1) * args[0].itemsize)


_RULES: dict[_Rule, str] = {
    _as_the_largest: """
        _to_copy clone add.Tensor sub.Tensor mul.Tensor div.Tensor mul.Scalar div.Scalar pow.Tensor_Scalar
        neg exp log tanh tanh_backward sigmoid sigmoid_backward logsumexp mse_loss mse_loss_backward
        _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        nll_loss_backward nll_loss2d_backward split_with_sizes_copy.out
        relu threshold_backward native_batch_norm native_batch_norm_backward
        gelu gelu_backward silu silu_backward native_layer_norm native_layer_norm_backward bernoulli_.float
        native_group_norm native_group_norm_backward zeros_like abs sign sqrt rsqrt
    """,
    _of_a_join: "cat",
    _of_a_reduction: "_chunk_cat.out",
    _of_a_product: "mm addmm bmm",
    _as_given: "zeros new_zeros slice_backward select_backward",
    _of_a_lookup: "embedding",
    _of_a_resampling: "upsample_nearest2d upsample_bilinear2d",
    _of_a_table: "embedding_dense_backward",
    _of_a_bags_table: "_embedding_bag_dense_backward",
    _of_a_convolution: "convolution",
    _of_a_convolutions_gradients: "convolution_backward",
    _of_a_recurrent_layer: "mkldnn_rnn_layer",
    _of_a_recurrent_layers_gradients: "mkldnn_rnn_layer_backward",
    _of_a_scatter: "scatter_add_",
}
_HAS_OWN_KEY = not _torch._dispatch_has_backend_fallback(_torch._dispatch_key_parse("Fake"))
"""See Note [A key of one thread]."""
_KEY_NAME = "Fake" if _HAS_OWN_KEY else "BackendSelect"
_KEY = _torch._dispatch_key_parse(_KEY_NAME)
_BELOW = _torch._dispatch_keyset_full_after(_KEY)
_SELECTING_A_BACKEND = torch.ops.aten._to_copy.default, torch.ops.aten.zeros.default
_NO_OPERAND = torch.empty(0, dtype=torch.float32, device="cpu")

_libraries: list[Any] = []
_removed_kernels: list[object] = []
"""Another thread may still be inside one."""
_listeners: dict[Listener, int] = {}
"""Each with its thread."""
_untold_bytes = 0
os.register_at_fork(after_in_child=_listeners.clear)


def _result_bytes(rule: _Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    tensors = list(operators.tensors_in(args)) or [_NO_OPERAND]
    is_in_ram = all(tensor.is_cpu and is_in_plain_memory(tensor) for tensor in tensors)
    if not is_in_ram or (kwargs.get("device") or tensors[0].device).type != "cpu":
        return 0
    largest = max(tensors, key=Tensor.numel)
    # Integers may become narrower floats.
    dtype = kwargs.get("dtype") or (torch.float16 if largest.dtype == torch.int64 else largest.dtype)
    return rule(largest, args, getattr(kwargs.get("out"), "dtype", dtype).itemsize)


def _key_of(operator: Any) -> str:
    """Torch's own kernels of these have the key that every call has."""
    return "CPU" if operator in _SELECTING_A_BACKEND and not _HAS_OWN_KEY else _KEY_NAME


def _go_on(operator: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """To the kernel that the call would have reached. Only one that is named can be given a number."""
    if _key_of(operator) == "CPU":
        key = _torch.DispatchKey.CompositeExplicitAutograd
    elif operators.has_a_number_for_a_tensor(operator, args):
        below = (keys & _BELOW).remove(_torch.DispatchKey.PythonDispatcher).highestPriorityTypeId()
        key = torch._ops.resolve_key(operator, below)
    else:
        return operator.redispatch(keys & _BELOW, *args, **kwargs)
    return operator._op_dk(key, *args, **kwargs)


def _own_listeners() -> list[Listener]:
    return [listener for listener, thread in list(_listeners.items()) if thread == threading.get_ident()]


def _bytes_to_tell(nbytes: int) -> int:
    global _untold_bytes
    if nbytes >= LEAST_BYTES:
        return nbytes
    is_due, _untold_bytes = divmod(_untold_bytes + nbytes, LEAST_BYTES)
    return is_due * LEAST_BYTES


@untraced
def _kernel(operator: Any, rule: _Rule, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.DisableTorchFunction():
        if not (listeners := _own_listeners()):
            _switch(False)  # Another thread has removed the last, or the end of a block has put the key back.
        elif nbytes := _bytes_to_tell(_result_bytes(rule, args, kwargs)):
            for listener in listeners:
                listener(operator.overloadpacket.__name__, nbytes)
        return _go_on(operator, keys, args, kwargs)


def _operators() -> Iterator[tuple[str, Any, _Rule]]:
    for rule, names in _RULES.items():
        yield from ((name, operators.by_name(f"aten::{name}"), rule) for name in names.split())


def _install() -> None:
    _libraries.append(library := _torch._dispatch_library("IMPL", "aten", ""))
    for name, operator, rule in _operators():
        library.impl(name, _key_of(operator), functools.partial(_kernel, operator, rule), True)
    if _HAS_OWN_KEY:
        _libraries.append(others := torch.library.Library("_", "IMPL"))
        others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)


def _switch(is_on: bool) -> None:
    if _HAS_OWN_KEY:
        _torch._dispatch_tls_set_dispatch_key_included(_KEY, is_on)


def hidden() -> Any:
    """A context without the kernels. Compiled code would be compiled again as the key comes and goes."""
    return aliases.without_keys(_torch.DispatchKeySet(_KEY)) if _HAS_OWN_KEY else nullcontext()


def add(listener: Listener) -> None:
    """For the operators of this thread."""
    _listeners[listener] = threading.get_ident()
    if not _libraries:
        _install()
    _switch(True)


def remove(listener: Listener) -> None:
    if _listeners.pop(listener, None) and not _own_listeners():
        _switch(False)


def uninstall_if_idle() -> None:
    """Not at every step, since the dispatcher takes no lock against other threads' calls."""
    if _libraries and not (_HAS_OWN_KEY or _listeners):
        _removed_kernels.extend(torch.library.get_kernel(op, _key_of(op)) for _, op, _ in _operators())
        _libraries.pop().reset()
