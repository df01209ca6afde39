"""Which tensors offloadctl can move."""

from typing import TypeGuard

import torch
from torch import Tensor

# Their bytes lie in their storage, and their kernels ask for them in ways that the guard sees.
_QUANTISED_WEIGHTS = {"bitsandbytes.nn.modules.Params4bit"}


def plain_class(cls: type[Tensor]) -> type[Tensor]:
    """The class that a tensor had before it was guarded."""
    return getattr(cls, "_plain", cls)


def is_in_plain_memory(tensor: Tensor) -> bool:
    """Whether its storage holds its values as they are. It may be of a simple subclass."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (
            tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        )
    )


def is_dense_and_real(tensor: Tensor) -> bool:
    """Whether it has more than a scalar's bytes, in plain memory."""
    return is_in_plain_memory(tensor) and tensor.dim() > 0 and tensor.numel() > 0


def can_be_guarded(cls: type[Tensor]) -> bool:
    """Other classes do with their memory what they like."""
    cls = plain_class(cls)
    return cls in (Tensor, torch.nn.Parameter) or f"{cls.__module__}.{cls.__name__}" in _QUANTISED_WEIGHTS


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a tensor of one of torch's own two classes, guarded or not."""
    return isinstance(value, Tensor) and plain_class(type(value)) in (Tensor, torch.nn.Parameter)


def is_manageable(value: object) -> bool:
    """Whether the value is a tensor that can be guarded, with bytes worth moving."""
    return isinstance(value, Tensor) and can_be_guarded(type(value)) and is_dense_and_real(value)
