"""Finds what can be offloaded, and foresees what the next backward pass and step will create.

Engines rebind `param_groups` between calls and loading replaces `state`, so neither is ever cached.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from offloadctl.errors import PolicyError
from offloadctl.policy.placement import Kind
from offloadctl.policy.schema import Policy
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import is_sharded, local
from offloadctl.tensors.storage import ManagedStorage, is_dense_and_real, is_manageable, manage
from offloadctl.transfer.store import Store
from offloadctl.update.config import MASTER, UpdateConfig
from offloadctl.update.inner import Group, State
from offloadctl.update.state_probe import StateProbe, meta_like
from offloadctl.update.units import unit_of

Path = tuple[Hashable, ...]
Tensors = Callable[[], Iterable[Tensor]]
_KINDS = {"optimizer": Kind.OPTIMIZER, "gradients": Kind.GRADIENT, "parameters": Kind.PARAMETER}


@dataclass(eq=False)
class PlannedTensor:
    """A state tensor or gradient that does not exist yet."""

    param: Tensor
    key: Hashable
    like: Tensor
    """Its shape, strides and dtype, on the meta device."""
    device: torch.device
    kind: Kind = Kind.OPTIMIZER


@dataclass
class Survey:
    storages: dict[ManagedStorage, torch.device] = field(default_factory=dict)
    """Each with the device that its model computes on."""
    planned: list[PlannedTensor] = field(default_factory=list)
    gradient_params: dict[ManagedStorage | PlannedTensor, int] = field(default_factory=dict)
    """The id of the parameter that each gradient belongs to."""
    of_engine: set[ManagedStorage] = field(default_factory=set)
    """The masters and parameters that an engine owns."""
    tensors: list[Tensor] = field(default_factory=list)
    """Keeps the storages alive while they are moved."""

    @property
    def planned_state(self) -> list[PlannedTensor]:
        return [tensor for tensor in self.planned if tensor.kind == Kind.OPTIMIZER]

    def bytes_by_device(self) -> Counter[torch.device]:
        totals: Counter[torch.device] = Counter()
        for storage in self.storages:
            totals[storage.device] += storage.nbytes
        for tensor in self.planned:
            totals[tensor.device] += tensor.like.nbytes
        return totals


def leaves(value: object, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in a state that can be offloaded, however deep they lie."""
    if isinstance(value, dict | list | tuple):
        for key, child in list(value.items() if isinstance(value, dict) else enumerate(value)):
            # Fused steps read `step` by address, and some optimizers give it a dimension.
            if key != "step":
                yield from leaves(child, (*path, key))
    elif isinstance(value, Tensor) and is_manageable(local(value)) and not value.requires_grad:
        yield path, local(value)


def is_paged(tensor: Tensor | None) -> bool:
    storage = None if tensor is None else managed_storage(tensor)
    return storage is not None and bool(storage.blocks)


def bytes_by_device(tensors: Iterable[Tensor | None], resident_only: bool = False) -> Counter[torch.device]:
    totals: Counter[torch.device] = Counter()
    dense = (local(t) for t in tensors if t is not None and not is_lazy(t) and t.layout == torch.strided)
    for tensor in {id(tensor): tensor for tensor in dense}.values():
        if not (resident_only and is_paged(tensor)):
            totals[tensor.device] += tensor.numel() * tensor.element_size()
    return totals


class Inventory:
    def __init__(
        self,
        optimizer: Optimizer,
        model_params: Tensors | None,
        store: Store,
        config: UpdateConfig,
    ) -> None:
        self.optimizer = optimizer
        self.config = config
        self.movable_kinds: set[Kind] = set()
        self.engine_masters: Tensors | None = None
        self.engine_params: Tensors | None = None
        self._model_params = model_params
        self._store = store
        self._probe = StateProbe(optimizer)
        self._without_gradients: set[int] = set()

    def kinds_of(self, policy: Policy) -> set[Kind]:
        is_given = self._model_params or self.engine_masters or self.engine_params
        possible = set(Kind) if is_given else {Kind.OPTIMIZER}
        kinds = possible if policy.offload is None else {_KINDS[name] for name in policy.offload}
        if not kinds <= possible:
            raise PolicyError(
                "offload: parameters and gradients can move only if the wrapper is given their model; "
                "write AdaptiveOffload(optimizer, policy, model=model)"
            )
        # Gathered parameters that FSDP2 puts in the model for a pass, and their gradients, are its own.
        is_under_fsdp = any(is_sharded(param) for _, param in self.params())
        return kinds & {Kind.OPTIMIZER} if is_under_fsdp else kinds

    def params(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, param) for group in self.optimizer.param_groups for param in group["params"])

    def grouped(self) -> Iterator[Tensor]:
        return chain.from_iterable([group["params"] for group in self.optimizer.param_groups])

    def with_gradients(self) -> list[tuple[Group, Tensor]]:
        return [(group, param) for group, param in self.params() if param.grad is not None]

    def model_params(self) -> Iterable[Tensor]:
        return self._model_params() if self._model_params else ()

    def all_params(self) -> list[Tensor]:
        return list({id(p): p for p in (*self.model_params(), *self.grouped())}.values())

    def trainable(self) -> Iterator[Tensor]:
        return iter([param for param in self.all_params() if param.requires_grad])

    def drop_paged_gradients(self) -> None:
        """Before a load that repairs damage: they may be unreadable, and their step will never be made."""
        for param in self.all_params():
            if is_paged(param.grad):
                param.grad = None

    def expect_these_gradients(self) -> None:
        """At a step: keep no room for the gradients of parameters that this iteration left unused."""
        self._without_gradients = {id(param) for param in self.model_params() if param.grad is None}

    def storage(self, tensor: Tensor, kind: Kind = Kind.OPTIMIZER) -> ManagedStorage:
        storage = manage(tensor, self._store, kind)
        if storage.store is not self._store and storage.kind == Kind.OPTIMIZER:
            storage.store.release(storage)
            storage.store = self._store
        return storage

    def _model_storage(self, tensor: Tensor | None, kind: Kind) -> ManagedStorage | None:
        if tensor is None or not is_manageable(tensor) or tensor.grad_fn is not None:
            return None
        if kind not in self.movable_kinds and not is_paged(tensor):
            return None
        storage = manage(tensor, self._store, kind)
        # Two optimizers may share a model. Its tensors stay with the first for as long as that lives.
        if not storage.blocks and not storage.store.has_controller:
            storage.store = self._store
        return storage if storage.store is self._store else None

    def parameter_storage(self, param: Tensor) -> ManagedStorage | None:
        return self._model_storage(param, Kind.PARAMETER)

    def gradient_storage(self, param: Tensor) -> ManagedStorage | None:
        storage = self._model_storage(param.grad, Kind.GRADIENT)
        if storage is not None:
            storage.role = ("gradient", id(param))
        return storage

    def _survey_model(self, survey: Survey) -> None:
        for param in self.model_params():
            if storage := self.parameter_storage(param):
                survey.storages[storage] = param.device
            if param.grad is not None and (storage := self.gradient_storage(param)):
                survey.storages[storage] = param.device
                survey.gradient_params[storage] = id(param)
                survey.tensors.append(param.grad)
            elif param.grad is None and self._expects_gradient(param):
                planned = PlannedTensor(
                    param, None, meta_like(param, param.dtype), param.device, Kind.GRADIENT
                )
                survey.planned.append(planned)
                survey.gradient_params[planned] = id(param)

    def _survey_engine(self, survey: Survey) -> None:
        # Parameters first: in fp32, they may be the masters too.
        for tensors, kind in ((self.engine_params, Kind.PARAMETER), (self.engine_masters, Kind.OPTIMIZER)):
            for tensor in tensors() if tensors else ():
                if is_manageable(tensor) and (storage := self.storage(tensor, kind)).store is self._store:
                    survey.storages[storage] = tensor.device
                    survey.of_engine.add(storage)
                    survey.tensors.append(tensor)

    def _expects_gradient(self, param: Tensor) -> bool:
        is_expected = param.requires_grad and id(param) not in self._without_gradients
        return is_expected and Kind.GRADIENT in self.movable_kinds and is_manageable(param)

    def survey(
        self, stepping: Iterable[tuple[Group, Tensor]] = (), kwargs: dict[str, Any] | None = None
    ) -> Survey:
        survey = Survey()
        self._survey_model(survey)
        self._survey_engine(survey)
        for param, state in list(self.optimizer.state.items()):
            for _, tensor in leaves(state):
                storage = self.storage(tensor)
                if storage.store is self._store:
                    survey.tensors.append(tensor)
                    survey.storages[storage] = param.device if isinstance(param, Tensor) else tensor.device
        for group, param in {id(param): (group, param) for group, param in stepping}.values():
            survey.planned += self.foresee(group, param, kwargs or {})
        for device in {storage.device for storage in survey.storages} | {u.device for u in survey.planned}:
            self._store.headroom.watch(device)
        self._store.storages.clear()
        self._store.storages.update(survey.storages)
        return survey

    def survey_all(self) -> Survey:
        """As if every trainable parameter had a gradient."""
        try:
            return self.survey((group, param) for group, param in self.params() if param.requires_grad)
        except (TypeError, RuntimeError, AssertionError):
            # The step wants arguments, or a model that is yet to be moved. If that lasts, it will say so.
            return self.survey()

    def temporaries(self, group: Group, param: Tensor, kwargs: dict[str, Any]) -> float:
        """What stepping the parameter allocates, in sizes of it."""
        if not is_dense_and_real(local(param)):
            return 0
        return self._probe.profile(group, param, self.config, kwargs).temporaries

    def writes_gradient(self, group: Group, param: Tensor, kwargs: dict[str, Any]) -> bool:
        """As SGD does with `nesterov` and `foreach`. A proxy's gradient is a copy."""
        if self.config.needs_proxy(param) or not is_dense_and_real(local(param)):
            return False
        return self._probe.profile(group, param, self.config, kwargs).writes_gradient

    def foresee(self, group: Group, param: Tensor, kwargs: dict[str, Any]) -> list[PlannedTensor]:
        state: State = self.optimizer.state.get(param, {})
        wants_master = self.config.has_master(param) and MASTER not in state
        is_new = not any(key != MASTER and isinstance(v, Tensor) and v.dim() for key, v in state.items())
        if not (is_new or wants_master) or not is_dense_and_real(local(param)):
            return []
        likes = {}
        if is_new and unit_of(self.optimizer) != "everything":
            likes = self._probe.profile(group, param, self.config, kwargs).state_of(local(param))
        if wants_master:
            likes[MASTER] = meta_like(local(param), torch.float32)
        return [PlannedTensor(param, key, like, self.config.device(param)) for key, like in likes.items()]
