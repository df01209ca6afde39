"""Finds what can be offloaded, and foresees what the next backward pass and step will create.

Engines rebind `param_groups` between calls and loading replaces `state`, so neither is ever cached.
"""

import weakref
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from offloadctl.errors import OffloadError, PolicyError
from offloadctl.policy.placement import Item, Kind, Split
from offloadctl.policy.schema import Policy
from offloadctl.tensors.census import add_view
from offloadctl.tensors.eviction import manage
from offloadctl.tensors.predicates import is_dense_and_real, is_manageable
from offloadctl.tensors.reducers import find_reducers
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import is_sharded, local
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.transfer.store import Store
from offloadctl.update.config import MASTER, UpdateConfig
from offloadctl.update.engine import EngineAdapter
from offloadctl.update.inner import Group, State
from offloadctl.update.state_probe import StateProbe, StepMemoryProfile, meta_like
from offloadctl.update.state_tensors import leaves
from offloadctl.update.units import unit_of

# Autograd holds both gradients of a tied weight, and their sum.
TIED_GRADIENTS = 3
# Logits, their softmax and the gradients of both are alive at once. So it is with attention's scores.
LIVE_COPIES = 4
_KINDS = {
    "optimizer": Kind.OPTIMIZER,
    "gradients": Kind.GRADIENT,
    "parameters": Kind.PARAMETER,
    "activations": Kind.ACTIVATION,
}


@dataclass(eq=False)
class PlannedTensor:
    """A state tensor or gradient that does not exist yet."""

    param: Tensor
    key: Hashable
    like: Tensor
    """Its shape, strides and dtype, on the meta device."""
    device: torch.device
    kind: Kind = Kind.OPTIMIZER


Placed = ManagedStorage | PlannedTensor
"""What a plan gives a place."""


@dataclass
class Survey:
    storages: dict[ManagedStorage, torch.device] = field(default_factory=dict)
    """Each with the device that its model computes on."""
    planned: list[PlannedTensor] = field(default_factory=list)
    gradient_params: dict[Placed, int] = field(default_factory=dict)
    """The id of the parameter that each gradient belongs to."""
    of_engine: set[ManagedStorage] = field(default_factory=set)
    """The masters, parameters and gradients that an engine owns."""
    tensors: list[Tensor] = field(default_factory=list)
    """Keeps the storages alive while they are moved."""

    @property
    def planned_state(self) -> list[PlannedTensor]:
        return [tensor for tensor in self.planned if tensor.kind == Kind.OPTIMIZER]

    def items(self, movable_kinds: Container[Kind]) -> list[Item]:
        """For the planner: the storages, and then the planned tensors."""
        return [
            item_of(s, s.kind in movable_kinds and (s.is_fetched or s.can_move())) for s in self.storages
        ] + [Item(t.like.nbytes, str(t.device), t.kind in movable_kinds, t.kind) for t in self.planned]

    def splits(self, of_items: Sequence[Split]) -> dict[Placed, Split]:
        subjects: list[Placed] = [*self.storages, *self.planned]
        return dict(zip(subjects, of_items, strict=True))


def item_of(storage: ManagedStorage, movable: bool) -> Item:
    return Item(storage.nbytes, str(storage.device), movable, storage.kind, storage.is_frozen)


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
        self, optimizer: Optimizer, model: nn.Module | None, store: Store, config: UpdateConfig
    ) -> None:
        self.optimizer = optimizer
        self.config = config
        self.engine = EngineAdapter()
        self.movable_kinds: set[Kind] = set()
        self.largest_activation = (0, "")
        """The size of the largest that was seen lately, and what it is."""
        self.activations_lack_room = False
        """Whether no lower tier could take them in this iteration."""
        self.other_models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        """Those given to `manage`. Only their weights are placed, and no gradient is expected of them."""
        self._model = model
        self._store = store
        self._probe = StateProbe(optimizer)
        self._without_gradients: set[int] = set()
        find_reducers(self.all_params())

    @property
    def has_model(self) -> bool:
        """Whether the trained model's tensors are known."""
        return self._model is not None or self.engine.has_tensors

    def kinds_of(self, policy: Policy) -> set[Kind]:
        possible = set(Kind) if self.has_model else {Kind.OPTIMIZER}
        # A policy must not turn invalid when the last of the other models is collected.
        possible |= {Kind.PARAMETER} if self.other_models else {Kind.PARAMETER} & self.movable_kinds
        automatic = possible if policy.is_adaptive else possible - {Kind.ACTIVATION}
        kinds = automatic if policy.offload is None else {_KINDS[name] for name in policy.offload}
        if not kinds <= possible:
            raise PolicyError(
                "offload: parameters, gradients and activations can move only if the wrapper is given their "
                "model; write AdaptiveOffload(optimizer, policy, model=model)"
            )
        # Gathered parameters that FSDP2 puts in the model for a pass, and their gradients, are its own.
        is_under_fsdp = any(is_sharded(param) for _, param in self.params())
        return kinds & {Kind.OPTIMIZER, Kind.ACTIVATION} if is_under_fsdp else kinds

    def params(self) -> Iterator[tuple[Group, Tensor]]:
        return ((group, param) for group in self.optimizer.param_groups for param in group["params"])

    def grouped(self) -> Iterator[Tensor]:
        return chain.from_iterable([group["params"] for group in self.optimizer.param_groups])

    def with_gradients(self) -> list[tuple[Group, Tensor]]:
        return [(group, param) for group, param in self.params() if param.grad is not None]

    def _own_params(self) -> Iterable[Tensor]:
        return () if self._model is None else self._model.parameters()

    def other_params(self) -> Iterable[Tensor]:
        return chain.from_iterable([model.parameters() for model in self.other_models])

    def model_params(self) -> Iterable[Tensor]:
        return chain(self._own_params(), self.other_params())

    def all_params(self) -> list[Tensor]:
        """Those of the trained model and of the optimizer."""
        return list({id(p): p for p in (*self._own_params(), *self.grouped())}.values())

    def trainable(self) -> list[Tensor]:
        return [param for param in self.all_params() if param.requires_grad]

    def unplanned_gradient_bytes(self) -> Counter[torch.device]:
        """Of the gradients that the next backward pass will create, if no plan places them."""
        stay = Kind.GRADIENT not in self.movable_kinds
        return bytes_by_device(param for param in self.trainable() if stay and param.grad is None)

    def backward_bytes(self, device: torch.device) -> int:
        """The most that backward is sure to take for one weight: its gradients, and itself if paged."""
        factors: dict[Tensor, int] = {}
        for module in self._model.modules() if self._model is not None else ():
            is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for param in () if is_lookup and module.sparse else module.parameters(recurse=False):
                if param.requires_grad and param.device == device and is_manageable(param):
                    own = 1 + (is_paged(param) and not is_lookup)
                    factors[param] = TIED_GRADIENTS if param in factors else own
        return max((factor * param.nbytes for param, factor in factors.items()), default=0)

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
        # GaLore's projection is a view of a larger matrix, which only that view keeps alive.
        if kind == Kind.OPTIMIZER and not storage.guarded and tensor._base is not None:
            add_view(storage, tensor._base)
        if storage.store is not self._store and storage.kind == Kind.OPTIMIZER:
            storage.store.release(storage)
            self._store.adopt(storage)
        return storage

    def _model_storage(self, tensor: Tensor | None, kind: Kind) -> ManagedStorage | None:
        if tensor is None or not is_manageable(tensor) or tensor.grad_fn is not None:
            return None
        if kind not in self.movable_kinds and not is_paged(tensor):
            return None
        storage = manage(tensor, self._store, kind)
        # Two optimizers may share a model. Its tensors stay with the first for as long as that lives.
        if not storage.blocks and not storage.store.has_controller:
            self._store.adopt(storage)
        return storage if storage.store is self._store else None

    def parameter_storage(self, param: Tensor) -> ManagedStorage | None:
        return self._model_storage(param, Kind.PARAMETER)

    def gradient_storage(self, param: Tensor) -> ManagedStorage | None:
        storage = self._model_storage(param.grad, Kind.GRADIENT)
        if storage is not None:
            storage.role = ("gradient", id(param))
        return storage

    def has_new_weights(self) -> bool:
        """Whether a model has gained a weight that the last survey did not place."""
        known = self._store.storages
        strangers = (p for p in self.model_params() if not is_lazy(p) and managed_storage(p) not in known)
        return any(map(self.parameter_storage, strangers))

    def survey_gradients(self) -> dict[int, ManagedStorage]:
        """By the id of their parameters. They take the place of the last step's among the store's."""
        found = {id(p): storage for p in self._own_params() if (storage := self.gradient_storage(p))}
        self._store.storages.update(found.values())
        return found

    def _survey_model(self, survey: Survey) -> None:
        own = list(self._own_params())
        trained = {id(param) for param in chain(own, self.grouped()) if param.requires_grad}
        for param in chain(own, self.other_params()):
            if storage := self.parameter_storage(param):
                # Weights may share a storage.
                is_frozen_so_far = storage not in survey.storages or storage.is_frozen
                storage.is_frozen = is_frozen_so_far and id(param) not in trained
                survey.storages[storage] = param.device
        for param in own:
            if param.grad is not None and (storage := self.gradient_storage(param)):
                survey.storages[storage] = param.device
                survey.gradient_params[storage] = id(param)
                survey.tensors.append(param.grad)
            elif param.grad is None and self._expects_gradient(param):
                like = meta_like(param, param.dtype)
                survey.planned.append(PlannedTensor(param, None, like, param.device, Kind.GRADIENT))
                survey.gradient_params[survey.planned[-1]] = id(param)

    def _survey_engine(self, survey: Survey) -> None:
        # Parameters first: in fp32, they may be the masters too.
        for tensors, kind in (
            (self.engine.parameters, Kind.PARAMETER),
            (self.engine.masters, Kind.OPTIMIZER),
            (self.engine.gradients, Kind.GRADIENT),
        ):
            for tensor in tensors() if tensors else ():
                if is_manageable(tensor) and (storage := self.storage(tensor, kind)).store is self._store:
                    survey.storages[storage] = tensor.device
                    survey.of_engine.add(storage)
                    survey.tensors.append(tensor)

    def _expects_gradient(self, param: Tensor) -> bool:
        is_expected = param.requires_grad and id(param) not in self._without_gradients
        return is_expected and Kind.GRADIENT in self.movable_kinds and is_manageable(param)

    def survey(
        self,
        stepping: Iterable[tuple[Group, Tensor]] = (),
        kwargs: dict[str, Any] | None = None,
        also: Iterable[PlannedTensor] = (),
    ) -> Survey:
        """Every tensor to place, with the state that `stepping` will create and those `also` planned."""
        survey = Survey(planned=list(also))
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
        except OffloadError:
            raise
        except Exception:
            # The step wants arguments, `train()`, or a model yet to be moved. If that lasts, it will say so.
            return self.survey()

    def profile(self, group: Group, param: Tensor, kwargs: dict[str, Any]) -> StepMemoryProfile:
        if not is_dense_and_real(local(param)):
            return StepMemoryProfile({}, 0)
        return self._probe.profile(group, param, self.config, kwargs)

    def writes_gradient(self, group: Group, param: Tensor, kwargs: dict[str, Any]) -> bool:
        """As SGD does with `nesterov` and `foreach`. A proxy's gradient is a copy."""
        return not self.config.needs_proxy(param) and self.profile(group, param, kwargs).writes_gradient

    def foresee(self, group: Group, param: Tensor, kwargs: dict[str, Any]) -> list[PlannedTensor]:
        state: State = self.optimizer.state.get(param, {})
        wants_master = self.config.has_master(param) and MASTER not in state
        is_new = not any(key != MASTER and isinstance(v, Tensor) and v.dim() for key, v in state.items())
        if not (is_new or wants_master) or not is_dense_and_real(local(param)):
            return []
        likes = {}
        if is_new and unit_of(self.optimizer) != "everything":
            likes = self._probe.state_of(group, param, self.config, kwargs)
        if wants_master:
            likes[MASTER] = meta_like(local(param), torch.float32)
        return [PlannedTensor(param, key, like, self.config.device(param)) for key, like in likes.items()]
