"""Runs operators without the data of weights and activations.

Models branch on positions, masks and routing, and make lists of them. So a small tensor that depends on no
weight is computed as usual. Any other has only a shape, as one of torch's fake tensors.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.nn import functional

from offloadctl.tensors.operators import tensors_in
from offloadctl.units import MiB

aten = torch.ops.aten
_CPU = torch.device("cpu")
_LARGEST_REAL_BYTES = 8 * MiB


def _is_real(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor)


def _is_small(result: object) -> bool:
    return all(tensor.nbytes <= _LARGEST_REAL_BYTES for tensor in tensors_in((result,)))


def _outline(value: Any) -> tuple[Any, ...]:
    """All of an argument that the shape of a result can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)


class Dataless:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def take_over(self, model: nn.Module) -> None:
        """Moves a model from the meta device to the CPU. `to_empty` would part tied weights."""
        fakes: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for tensors in (module._parameters, module._buffers, vars(module)):
                for name, tensor in tensors.items():
                    if isinstance(tensor, Tensor):
                        if tensor not in fakes:
                            fakes[tensor] = self._empty(tensor.shape, tensor.dtype)
                            if isinstance(tensor, nn.Parameter):
                                fakes[tensor] = nn.Parameter(fakes[tensor], tensor.requires_grad)
                        tensors[name] = fakes[tensor]  # type: ignore[assignment]

    def _empty(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return self._fake(torch.empty(shape, dtype=dtype, device="meta"))

    def _fake(self, meta: Tensor) -> Tensor:
        return FakeTensor(self._mode, meta, _CPU)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()))
        has_data = all(map(_is_real, operands)) and torch.Tag.nondeterministic_seeded not in operator.tags
        if operator._schema.is_mutable and isinstance(written := kwargs.get("out", args[0]), Tensor):
            if _is_real(written):
                return operator(*args, **kwargs) if has_data else written
        elif operator.is_view or operator is aten._unsafe_view.default:
            return operator(*args, **kwargs) if has_data else self._view(operator, args, kwargs)
        if has_data:
            with suppress(DataDependentOutputException, DynamicOutputShapeException):
                if not _is_small(result := self._shapes_only(operator, args, kwargs)):
                    return result
            return operator(*args, **kwargs)
        return self._without_data(operator, args, kwargs)

    def _without_data(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is aten._is_all_true.default:
            return torch.tensor(True)  # Only assertions ask.
        if operator is aten._grouped_mm.default:
            return self._grouped_product(*args)
        try:
            result = self._shapes_only(operator, args, kwargs)
        except DataDependentOutputException:
            return False  # Models ask whether to skip a layer, or whether a value has overflowed.
        except DynamicOutputShapeException:
            return self._select(operator, args, kwargs)
        if operator is aten.topk.default and _is_small(result[1]):
            return result[0], _spread_evenly(result[1].shape, *args)
        return result

    def _view(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """On the meta device, which takes a fraction of the time."""
        base, meta = args[0], torch.empty(0, dtype=args[0].dtype, device="meta")
        meta.set_(base.untyped_storage(), base.storage_offset(), base.shape, base.stride())
        views = operator(meta, *args[1:], **kwargs)
        return self._fake(views) if isinstance(views, Tensor) else [self._fake(view) for view in views]

    def _shapes_only(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Layers and loops repeat, and torch's own cache of results is several times as slow as this one."""
        if layout := self._layouts.get(key := (operator, _outline(args), _outline(list(kwargs.items())))):
            return self._fake(torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"))
        with self._mode:
            result = operator(*args, **kwargs)
        if isinstance(result, FakeTensor) and not operator._schema.is_mutable:
            self._layouts[key] = (result.shape, result.stride(), result.dtype)
        return result

    def _grouped_product(self, left: Tensor, right: Tensor, offsets: Any = None, *_: object) -> Tensor:
        """Torch's own rule for the shape takes only bf16, though the operator takes any precision."""
        groups = () if left.dim() != right.dim() else (len(left if offsets is None else offsets),)
        return self._empty((*groups, left.shape[-2], right.shape[-1]), left.dtype)

    def _select(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A mask without data selects everything, which takes the most memory."""
        if operator is aten.nonzero.default and _is_small(args[0]):
            return torch.ones(args[0].shape).nonzero()
        if operator is aten.index.Tensor:
            indices: list[Tensor | None] = []
            for index in args[1]:
                if index is not None and index.dtype == torch.bool:
                    indices += self.run(aten.nonzero.default, (index,), {}).unbind(1)
                else:
                    indices.append(index)
            with self._mode:
                return operator(args[0], indices)
        raise ValueError(f"the size of what {operator} gives depends on the data")


def _spread_evenly(shape: torch.Size, scores: Tensor, _k: int, dim: int = -1, *_: object) -> Tensor:
    """As a router does that gives every expert the same number of tokens."""
    return torch.arange(shape.numel()).remainder_(max(scores.shape[dim], 1)).view(shape)


@contextmanager
def conversions_in_place() -> Iterator[None]:
    """Some routers call `to` on a module in every pass, which torch refuses for fake tensors in use."""

    def convert(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for param in module.parameters(recurse):
            param.data = function(param.data)
        return module

    with patch.object(nn.Module, "_apply", convert):
        yield


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Picks the CPU's operators that keep for backward what a GPU's keep.

    A function mode would not reach the second pass that checkpointing makes.
    """
    attention = functional.scaled_dot_product_attention

    def attend(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A GPU's fused attention handles dropout, and values that are narrower than the keys, as DeepSeek's
        # are. The CPU's falls back on whole matrices of scores.
        kwargs["dropout_p"], width = 0.0, value.shape[-1]
        if width >= key.shape[-1]:
            return attention(query, key, value, *args[:1], **kwargs)
        padded = functional.pad(value, (0, key.shape[-1] - width))
        return attention(query, key, padded, *args[:1], **kwargs)[..., :width]

    def drop(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(values, p, True)[0] if training and p else values

    with patch.multiple(functional, scaled_dot_product_attention=attend, dropout=drop):
        yield
