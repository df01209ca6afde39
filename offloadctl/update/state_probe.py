"""Finds out what an optimizer's step allocates, by stepping a tiny parameter."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl.tensors.aliases import unguarded
from offloadctl.tensors.operators import tensors_in
from offloadctl.tensors.predicates import is_ordinary
from offloadctl.tensors.shards import local
from offloadctl.tiers.tiers import HOST
from offloadctl.update.config import MASTER, UpdateConfig, proxy, standing_for
from offloadctl.update.inner import Group, State
from offloadctl.update.libraries import library_of
from offloadctl.update.parts import step_part
from offloadctl.update.state_tensors import key_of, leaves
from offloadctl.update.trial import isolated, rehearsing, require_divisible
from offloadctl.update.units import is_torchs, state_depends_on_size, unit_of

# Each size tells which of a parameter's dimensions a dimension of its state follows.
_PROBE_SIZES = (2, 3, 5, 7, 11, 13)


@dataclass(frozen=True)
class StepMemoryProfile:
    state: dict[Hashable, Tensor]
    """The tiny parameter's."""
    temporaries: float
    """What a later step allocates at its peak, in sizes of the parameter."""
    writes_gradient: bool = False
    draws_random_numbers: bool = False
    tiny_shape: tuple[int, ...] = ()

    def state_of(self, param: Tensor) -> dict[Hashable, Tensor]:
        """The parameter's state tensors, on the meta device."""
        return {key: _scaled(small, self.tiny_shape, param) for key, small in self.state.items()}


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
        self._library = library_of(optimizer)
        self._profiles: dict[Hashable, StepMemoryProfile] = {}
        self._states: dict[Hashable, dict[Hashable, Tensor]] = {}

    def profile(
        self, group: Group, param: Tensor, config: UpdateConfig, kwargs: dict[str, Any]
    ) -> StepMemoryProfile:
        dtype, device, grad = config.dtype(param), config.device(param), param.grad
        sparse = isinstance(self._optimizer, torch.optim.SparseAdam) if grad is None else grad.is_sparse
        # A low-rank projection takes the shorter side.
        is_tall = param.dim() == 2 and param.size(0) > param.size(1) and not is_torchs(self._optimizer)
        known = self._library.temporaries(self._optimizer, group, device)
        kind = (_switches(group), dtype, device, param.dim(), is_tall, sparse, known)
        if kind not in self._profiles:
            shape = (*[1] * (param.dim() - len(_PROBE_SIZES)), *_PROBE_SIZES[: param.dim()])
            with torch.inference_mode(False):
                values = torch.ones(shape[::-1] if is_tall else shape, dtype=dtype, device=device)
                tiny = proxy(values, values.to_sparse(1) if sparse else values.clone())
                profile = self._learn(group, param, tiny, kwargs)
            if known is not None:
                profile = replace(profile, temporaries=known * torch.float32.itemsize / dtype.itemsize)
            self._profiles[kind] = profile
        return self._profiles[kind]

    def state_of(
        self, group: Group, param: Tensor, config: UpdateConfig, kwargs: dict[str, Any]
    ) -> dict[Hashable, Tensor]:
        """The tensors that the parameter's first step creates, on the meta device."""
        optimizer, shard = self._optimizer, local(param)
        profile = self.profile(group, param, config, kwargs)
        if not state_depends_on_size(type(optimizer)):
            return profile.state_of(shard)
        overrides = repr(self._library.overrides(optimizer, [param]))
        kind = (id(group), id(profile), shard.shape, shard.stride(), overrides)
        if kind not in self._states:
            state: State = {}
            # The state exists by the time a kernel finds that there are no values.
            with rehearsing(optimizer, HOST), suppress(Exception):
                like = meta_like(shard, config.dtype(param))
                leaf = standing_for(param, proxy(like, torch.empty_like(like)))
                step_part(optimizer, isolated(group), [(leaf, state)], kwargs)
            found = leaves(state, is_wanted=lambda t: is_ordinary(t) and t.is_meta and t.dim() > 0)
            self._states[kind] = {key_of(path): _with_its_storage(tensor) for path, tensor in found}
        return dict(self._states[kind] or profile.state_of(shard))

    def _learn(self, group: Group, param: Tensor, tiny: Tensor, kwargs: dict[str, Any]) -> StepMemoryProfile:
        state = {key: value for key, value in self._optimizer.state.get(param, {}).items() if key != MASTER}
        # Some state is made only by a constructor: APOLLO's seed, and Adagrad's sums in torch 2.11.
        for kinds in ((), (int, float)):
            with suppress(KeyError):
                return self._try(group, tiny, partial(_shrunk, state, kinds, tiny), kwargs)
        return self._try(group, tiny, partial(_shrunk, state, (int, float, str, Tensor), tiny), kwargs)

    def _try(
        self, group: Group, tiny: Tensor, new_state: Callable[[], State], kwargs: dict[str, Any]
    ) -> StepMemoryProfile:
        optimizer, grad, meter = self._optimizer, tiny.grad, _PeakMeter(tiny.numel())
        assert grad is not None
        version = grad._version
        with rehearsing(optimizer, tiny.device):
            _, (state,) = step_part(optimizer, isolated(group), [(tiny, new_state())], kwargs)
            created = {key_of(path): tensor for path, tensor in leaves(state)}
            if not grad.is_sparse:  # Or its temporaries follow the rows that were touched.
                options = isolated(group)
                with meter:
                    step_part(optimizer, options, [(tiny, state)], kwargs)
        # Under a dispatch mode, multi-tensor operators leave the version as it is.
        writes_gradient = not grad.is_sparse and (grad._version != version or not bool((grad == 1).all()))
        is_on_trial = not is_torchs(optimizer) and unit_of(optimizer) != "everything"
        draws_numbers = is_on_trial and require_divisible(optimizer, group, tiny, new_state, kwargs)
        return StepMemoryProfile(
            created, meter.peak_bytes / tiny.nbytes, writes_gradient, draws_numbers, tiny.shape
        )


def _switches(group: Group) -> Hashable:
    return tuple((key, bool(v)) for key, v in group.items() if isinstance(v, bool | int | float | None))


def _shrunk(state: State, kinds: tuple[type, ...], tiny: Tensor) -> State:
    """The entries of these kinds, for the tiny parameter."""

    def shrunk(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return torch.ones_like(tiny, dtype=value.dtype) if value.dim() else value.clone()

    return {key: shrunk(value) for key, value in state.items() if isinstance(value, kinds)}


def _with_its_storage(like: Tensor) -> Tensor:
    """A view takes the room of all that it is a view of."""
    elements = like.untyped_storage().nbytes() // like.itemsize
    return like if elements == like.numel() else like.new_empty(elements)


def meta_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    with unguarded():  # It reads no byte.
        return torch.empty_like(param.detach(), dtype=dtype, device="meta")


def _scaled(small: Tensor, tiny_shape: tuple[int, ...], param: Tensor) -> Tensor:
    if small.shape == tiny_shape:
        return meta_like(param, small.dtype)
    sizes = {tiny: real for tiny, real in zip(tiny_shape, param.shape, strict=True) if tiny > 1}
    return torch.empty([sizes.get(size, size) for size in small.shape], dtype=small.dtype, device="meta")
