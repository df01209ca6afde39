"""Finds out what an optimizer's step allocates, by stepping a tiny parameter."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl.tensors.operators import tensors_in
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tiers.tiers import HOST
from offloadctl.update.config import MASTER, UpdateConfig, proxy
from offloadctl.update.inner import Group, State, step_part

# Each size tells which of a parameter's dimensions a dimension of its state follows.
_PROBE_SIZES = (2, 3, 5, 7, 11, 13)


@dataclass(frozen=True)
class StepMemoryProfile:
    state: dict[Hashable, Tensor]
    """The tiny parameter's."""
    temporaries: float
    """What a later step allocates at its peak, in sizes of the parameter."""
    writes_gradient: bool = False

    def state_of(self, param: Tensor) -> dict[Hashable, Tensor]:
        """The parameter's state tensors, on the meta device."""
        return {key: _scaled(small, param) for key, small in self.state.items()}


class _PeakMeter(TorchDispatchMode):
    """Counts new tensors that are at least as large as the parameter, for as long as they live."""

    def __init__(self, least_elements: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak_bytes = 0
        self._least_elements = least_elements
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not any(value.alias_info for value in operator._schema.returns):
            dense = (tensor for tensor in tensors_in((result,)) if tensor.layout == torch.strided)
            self._alive.update(t.untyped_storage() for t in dense if t.numel() >= self._least_elements)
            self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._alive))
        return result


class StateProbe:
    """It also has the optimizer reject what it cannot step, before anything real has changed."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._profiles: dict[Hashable, StepMemoryProfile] = {}

    def profile(
        self, group: Group, param: Tensor, config: UpdateConfig, kwargs: dict[str, Any]
    ) -> StepMemoryProfile:
        dtype, device, grad = config.dtype(param), config.device(param), param.grad
        sparse = isinstance(self._optimizer, torch.optim.SparseAdam) if grad is None else grad.is_sparse
        switches = tuple((k, bool(v)) for k, v in group.items() if isinstance(v, bool | int | float | None))
        kind = (switches, dtype, device, param.dim(), sparse)
        if kind not in self._profiles:
            shape = (*[1] * (param.dim() - len(_PROBE_SIZES)), *_PROBE_SIZES[: param.dim()])
            gpus = [] if device == HOST else [device]
            with (
                torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
                torch.inference_mode(False),
            ):
                values = torch.ones(shape, dtype=dtype, device=device)
                tiny = proxy(values, values.to_sparse(1) if sparse else values.clone())
                try:
                    self._profiles[kind] = self._try(group, tiny, {}, kwargs)
                except KeyError:
                    # It creates state only in its constructor, as Adagrad does in torch 2.11.
                    state = self._optimizer.state.get(param, {})
                    seed = {key: _shrunk(value, values) for key, value in state.items() if key != MASTER}
                    self._profiles[kind] = self._try(group, tiny, seed, kwargs)
        return self._profiles[kind]

    def _try(self, group: Group, tiny: Tensor, seed: State, kwargs: dict[str, Any]) -> StepMemoryProfile:
        grad = tiny.grad
        assert grad is not None
        version = grad._version
        _, (state,) = step_part(self._optimizer, group, [(tiny, seed)], kwargs)
        created = {key: value for key, value in state.items() if key != "step" and is_manageable(value)}
        if grad.is_sparse:
            return StepMemoryProfile(created, 0)  # Its temporaries follow the rows that were touched.
        with _PeakMeter(tiny.numel()) as meter:
            step_part(self._optimizer, group, [(tiny, state)], kwargs)
        # Under a dispatch mode, multi-tensor operators leave the version as it is.
        writes_gradient = grad._version != version or not bool((grad == 1).all())
        return StepMemoryProfile(created, meter.peak_bytes / tiny.nbytes, writes_gradient)


def _shrunk(value: object, tiny: Tensor) -> object:
    if not isinstance(value, Tensor):
        return value
    return torch.ones_like(tiny, dtype=value.dtype) if value.dim() else value.clone()


def meta_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(param.detach(), dtype=dtype, device="meta")


def _scaled(small: Tensor, param: Tensor) -> Tensor:
    sizes = dict(zip(_PROBE_SIZES, param.shape[-len(_PROBE_SIZES) :], strict=False))
    if small.dim() == param.dim() and small.shape[-len(sizes) :] == tuple(sizes):
        return meta_like(param, small.dtype)
    return torch.empty([sizes.get(size, size) for size in small.shape], dtype=small.dtype, device="meta")
