"""How much a device has to do for an operator."""

from typing import Any, NamedTuple

import torch

from offloadctl.tensors.operators import tensors_in

aten = torch.ops.aten
_LEFT_FACTOR = {aten.mm: 0, aten.bmm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.baddbmm: 1}
# The place of the queries and of `is_causal` among the arguments, and the products of matrices.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 4, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 7, 5),
}


class Work(NamedTuple):
    operations: float = 0.0
    """Floating-point ones, in products of matrices."""
    factor_bytes: float = 0.0
    """What those read and write."""
    touched_bytes: float = 0.0
    """What all other operators read and write."""

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(*(own + times * more for own, more in zip(self, other, strict=True)))


def work_of(operator: Any, args: Any, result: Any, stretch: float) -> Work:
    """`stretch` is how much longer the real sequences are than those that attention sees here."""
    name = operator.overloadpacket
    if name in _LEFT_FACTOR:
        left, right = args[_LEFT_FACTOR[name] :][:2]
        return Work(2 * left.numel() * right.shape[-1], left.nbytes + right.nbytes + result.nbytes)
    if name in _ATTENTION:
        at, causal_at, products = _ATTENTION[name]
        share = 0.5 if len(args) > causal_at and args[causal_at] else 1
        return Work(2 * products * args[at].numel() * args[at + 1].shape[-2] * share * stretch)
    if name is aten.convolution:
        return Work(2 * result.numel() * args[1].shape[1:].numel())
    if name is aten.convolution_backward:
        return Work(4 * args[0].numel() * args[2].shape[1:].numel())
    if operator.is_view or name in (aten._unsafe_view, aten.empty, aten.empty_like):
        return Work()
    # An expanded tensor is larger than its memory.
    sizes = (min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors_in((*args, result)))
    return Work(touched_bytes=sum(sizes))
