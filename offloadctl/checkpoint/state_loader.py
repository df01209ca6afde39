"""Lets the optimizer's own `load_state_dict` run without bringing all state onto the compute device.

The state is first copied to where it belongs, so that torch's casts find nothing left to do.
"""

import warnings
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from offloadctl.checkpoint.job_store import job_id
from offloadctl.checkpoint.mapped_weights import MappedWeights
from offloadctl.checkpoint.saveable import require_saveable
from offloadctl.control.session import Session
from offloadctl.errors import CapacityError
from offloadctl.policy.placement import Kind
from offloadctl.sensors.process import mapped_files
from offloadctl.tensors import aliases
from offloadctl.tensors.composites import members, with_tensors_replaced
from offloadctl.tensors.mapped_sources import drop_pages
from offloadctl.tensors.predicates import is_in_plain_memory, is_manageable
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import local, shaped_like
from offloadctl.tensors.views import meta_view, view_on, whole_storage
from offloadctl.tiers.jobs import batched
from offloadctl.update.config import MASTER
from offloadctl.update.inner import State
from offloadctl.update.inventory import PlannedTensor
from offloadctl.update.libraries import library_of
from offloadctl.update.state_tensors import leaves
from offloadctl.update.units import is_torchs


@dataclass(eq=False)
class _Copy:
    """Of a state tensor, or of a storage that several share."""

    param: Tensor
    key: Hashable
    source: Tensor
    dtype: torch.dtype
    device: torch.device
    replaces: list[tuple[State, Hashable]]
    """The entries in which the source, or views of it, lie at some depth."""
    views: dict[int, Tensor]
    """By id. Empty unless the source is their whole storage."""

    def hand_out(self, copy: Tensor) -> None:
        new = {id(self.source): shaped_like(self.source, copy)}
        for view in self.views.values():
            dtype = self.dtype if view.dtype == self.source.dtype else view.dtype
            new[id(view)] = view_on(
                copy, meta_view(dtype, view.shape, view.stride(), int(view.storage_offset()))
            )
        for state, key in self.replaces:
            state[key] = tree_map_only(Tensor, lambda tensor: new.get(id(tensor), tensor), state[key])


class _Members(dict[Hashable, Tensor]):
    """A composite's, by id. They are staged as a state is, but torch's loader would not cast them."""


def _storage_key(tensor: Tensor) -> Hashable:
    """A DTensor is tied only to itself."""
    is_plain = is_in_plain_memory(tensor) and tensor.numel() and not tensor.requires_grad
    return aliases.storage_id(tensor) if is_plain else ("object", id(tensor))


class StateLoader:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.earlier_steps = 0
        """Turns this wrapper's count of steps into that of the run whose checkpoint it loaded."""
        self.job_id = job_id()
        """Asked for now, since the rank that serves it may have ended by the first save."""
        self._inventory, self._store, self._controller = session.inventory, session.store, session.controller
        self._withheld: list[tuple[Tensor, State]] = []
        self._final: set[int] | None = None
        self._library = library_of(self._inventory.optimizer)
        self._steps_to_check = set() if is_torchs(self._inventory.optimizer) else {0, 1}

    def take_over(self) -> None:
        """At wrapping: conform existing state, and give weights in a mapped file their own memory."""
        self._conform()
        self._store.headroom.release_caches()
        mapped = MappedWeights(self._inventory, self._store, self._controller)
        mapped.unshare(mapped.take_out(self._inventory.all_params()))

    def before_step(self) -> None:
        # Before the first step there may be only options, and before the second there is state.
        if (steps := self.session.stepper.steps) in self._steps_to_check:
            is_saveable = require_saveable(self._inventory.optimizer)
            self._steps_to_check = self._steps_to_check - {steps} if is_saveable else set()
        # Lightning moves loaded state to the model's device.
        may_be_on_a_gpu = self._inventory.config.on_cpu and len(self._store.headroom.devices) > 1
        states = self._inventory.optimizer.state.values() if may_be_on_a_gpu else ()
        on_a_gpu = {_storage_key(t) for state in states for _, t in leaves(state) if not t.is_cpu}
        if on_a_gpu and not on_a_gpu <= self._models_storages():
            self._store.status.require_own_process()
            with self._store.exclusive():
                self._conform()
                self._controller.invalidate()

    def require_room(self, planned: Sequence[PlannedTensor]) -> None:
        """For this state in place of the present one."""
        survey = self._inventory.survey(also=planned)
        lasting = {s for s in survey.storages if s.kind != Kind.OPTIMIZER} | survey.of_engine
        survey.storages = {s: device for s, device in survey.storages.items() if s in lasting}
        self._controller.planning.check(survey)

    def replace_state(self, planned: Sequence[PlannedTensor]) -> dict[PlannedTensor, Tensor]:
        """Drop the present state, and return unfilled tensors in its room, placed by the policy."""
        # A state dict shares the inner dicts, so those are dropped and not emptied.
        self._inventory.optimizer.state.clear()
        return self._controller.create(planned)

    @contextmanager
    def leaving_alone(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Meanwhile, `load_state_dict` neither copies nor casts these, nor sparse tensors and text."""
        self._final = set(map(id, tensors))
        try:
            yield
        finally:
            self._final, self._withheld = None, []

    def _is_final(self, tensor: Tensor) -> bool:
        return self._final is not None and (id(tensor) in self._final or tensor.is_sparse)

    def _torch_would_spoil(self, param: Tensor, value: object) -> bool:
        if isinstance(value, Tensor):
            return self._is_final(value) and (value.dtype, value.device) != (param.dtype, param.device)
        if isinstance(value, dict | list | tuple):
            children = value.values() if isinstance(value, dict) else value
            return any(self._torch_would_spoil(param, child) for child in children)
        return self._final is not None and isinstance(value, str | deque)

    def before_load(self, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        self._store.status.require_own_process()
        self._withheld = []
        groups, saved_groups = self._inventory.optimizer.param_groups, state_dict["param_groups"]
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in saved_groups]:
            return None  # Torch is about to say what is wrong.
        ids = chain.from_iterable(group["params"] for group in saved_groups)
        params = dict(zip(ids, (param for _, param in self._inventory.params()), strict=True))
        states = {
            key: dict(self._library.unpacked(state))
            for key, state in state_dict["state"].items()
            if key in params and isinstance(state, dict)
        }
        for key, state in states.items():
            if not self._inventory.config.has_master(params[key]) and state.pop(MASTER, None) is not None:
                warnings.warn(
                    "The state dict's fp32 masters are dropped: master_weights is off.", stacklevel=1
                )
        if self._store.status.damage:
            self._inventory.drop_paged_gradients()
        with self._store.logging_errors(), self._store.exclusive():
            self._restage([(params[key], state) for key, state in states.items()], copy=True)
        for key, state in states.items():
            has_proxy = self._inventory.config.needs_proxy(params[key])
            # The loader would cast these to the parameter's dtype and device, or copy them.
            kept = {
                name: value
                for name, value in state.items()
                if name != "step" and not isinstance(value, int | float)
                if has_proxy or self._library.skips_load_hooks or self._torch_would_spoil(params[key], value)
            }
            if has_proxy or kept:
                self._withheld.append((params[key], kept))
                states[key] = state | dict.fromkeys(kept, torch.empty(0))
        return {**state_dict, "state": state_dict["state"] | states}

    def after_load(self) -> None:
        for param, state in self._withheld:
            loaded = self._inventory.optimizer.state[param]
            loaded.update(state)
            if isinstance(loaded.get("step"), Tensor) and self._inventory.config.on_cpu:
                loaded["step"] = loaded["step"].cpu()
        self._withheld, self._store.status.damage = [], None
        self._controller.invalidate()
        self.session.place_arrivals()

    def _conform(self) -> None:
        """Give existing state the precision and device that `master_weights` and `update_on` ask for."""
        config = self._inventory.config
        states = self._inventory.optimizer.state.items()
        self._restage(
            [(p, s) for p, s in states if isinstance(p, Tensor) and config.needs_proxy(p)], copy=False
        )

    def _models_storages(self) -> set[Hashable]:
        """State on these is not conformed, since a copy would no longer follow the weight or gradient."""
        params = filter(self._inventory.config.needs_proxy, self._inventory.grouped())
        tensors = (tensor for param in params for tensor in (param, param.grad) if tensor is not None)
        return {aliases.storage_id(tensor) for tensor in tensors if is_in_plain_memory(tensor)}

    def _dtype(self, param: Tensor, state: State, key: Hashable) -> torch.dtype:
        config, optimizer, value = self._inventory.config, self._inventory.optimizer, state[key]
        # An optimizer with its own loader may keep other dtypes, such as 8-bit moments and their scales.
        casts = type(optimizer).load_state_dict is Optimizer.load_state_dict and type(state) is not _Members
        dtype: torch.dtype = value.dtype
        if config.needs_proxy(param):
            is_counter = key == "step" or (value.dim() == 0 and param.dim() > 0)
            follows = dtype.is_floating_point if casts or key == MASTER else dtype == param.dtype
            return config.dtype(param) if follows and not is_counter else dtype
        return param.dtype if casts and param.is_floating_point() and key != "step" else dtype

    def _is_unfit_to_keep(self, tensor: Tensor, files: Sequence[range]) -> bool:
        """Another optimizer's is not ours to move, and readings miss one that lies in a mapped file."""
        if not is_manageable(tensor):
            return False
        if self._library.skips_load_hooks:
            return True  # That loader leaves the state dict as it is, whatever later steps do.
        if (storage := managed_storage(tensor)) and storage.blocks:
            return storage.store is not self._store
        address = aliases.storage_of(tensor).data_ptr() if tensor.is_cpu else 0
        return any(address in file for file in files)

    def _copies(self, states: Sequence[tuple[Tensor, State]], copy: bool) -> list[_Copy]:
        """Tensors that torch would leave sharing a storage get one copy. Its casts part the others."""
        config, files, of_model = self._inventory.config, mapped_files(), self._models_storages()
        users: dict[Hashable, list[tuple[State, Hashable, Tensor]]] = defaultdict(list)
        copies: dict[Hashable, _Copy] = {}
        for param, state in states:
            device = config.device(param)
            for key, value in state.items():
                for tensor in (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)):
                    users[_storage_key(tensor)].append((state, key, tensor))
                if not isinstance(value, Tensor) or value.requires_grad or self._is_final(value):
                    continue
                if members(value) or _storage_key(value) in of_model:
                    continue
                dtype = self._dtype(param, state, key)
                home = value.device if value.is_cpu and value.dim() == 0 else device
                fits = (value.dtype, value.device) == (dtype, home)
                # As in torch, a tensor that is right as it is becomes the state, and needs no room twice.
                if fits and not (copy and self._is_unfit_to_keep(local(value), files)):
                    continue
                stays_tied = fits or config.needs_proxy(param)
                is_cast = dtype != value.dtype
                tie = (
                    (_storage_key(value), is_cast and (value.dtype, dtype), home) if stays_tied else object()
                )
                each = copies.setdefault(tie, _Copy(param, key, value, dtype, home, [], {}))
                each.replaces.append((state, key))
                each.views[id(value)] = value
        own = {(id(state), key): each for each in copies.values() for state, key in each.replaces}
        for each in copies.values():
            if (each.source.dtype, each.source.device) == (each.dtype, each.device):
                # Counters and nested tensors need no copy of their own, but go where their storage goes.
                on_it = users[_storage_key(each.source)]
                sharers = [(s, key, t) for s, key, t in on_it if own.get((id(s), key), each) is each]
                each.replaces = [(state, key) for state, key, _ in sharers]
                each.views = {id(tensor): tensor for *_, tensor in sharers}
            # A projection's strides decide how a product with it rounds.
            has_gaps = type(each.replaces[0][0]) is _Members and not aliases.is_dense(each.source)
            if len(each.views) == 1 and not has_gaps:
                each.views = {}
                continue
            is_cast, each.source = each.dtype != each.source.dtype, whole_storage([*each.views.values()])
            each.dtype = each.dtype if is_cast else each.source.dtype
        return list(copies.values())

    def _restage(self, states: Sequence[tuple[Tensor, State]], copy: bool) -> None:
        """Replace tensors in `states` by copies that are placed by the policy."""
        composites = [
            (param, state, key, _Members({id(tensor): tensor for tensor in within}))
            for param, state in states
            for key, value in state.items()
            if (within := members(value))
        ]
        self._restage_plain([*states, *((param, within) for param, *_, within in composites)], copy)
        staged = {old: new for *_, within in composites for old, new in within.items()}
        for _, state, key, _ in composites:
            state[key] = with_tensors_replaced(state[key], lambda tensor: staged[id(tensor)])

    def _restage_plain(self, states: Sequence[tuple[Tensor, State]], copy: bool) -> None:
        homes = {}
        for each in self._copies(states, copy):
            shard, has_counter = local(each.source), any(key == "step" for _, key in each.replaces)
            is_scalars = bool(each.views) and not any(view.dim() for view in each.views.values())
            if is_manageable(shard) and not (has_counter or is_scalars or each.param.is_meta):
                like = torch.empty_like(shard, dtype=each.dtype, device="meta")
                homes[PlannedTensor(each.param, each.key, like, each.device)] = each
            else:
                each.hand_out(shard.to(each.device, each.dtype, copy=True))
        if not homes:
            return
        try:
            tensors = self._controller.create(list(homes))
        except CapacityError:
            if not copy:
                raise
            tensors = {}
        if not tensors:
            # There is no room for both, so the old state goes first. The error no longer holds on to it.
            self.require_room(list(homes))
            self._store.status.damage = "loading stopped halfway"
            tensors = self.replace_state(list(homes))
        slot_bytes, files = self._store.tiers.geometry.slot_bytes, mapped_files(private_only=True)
        for batch in batched(
            homes, lambda planned: planned.like.nbytes, slot_bytes, lambda planned: planned.device
        ):
            self._fill([(tensors[planned], local(homes[planned].source)) for planned in batch])
            drop_pages((local(homes[planned].source) for planned in batch), files)
            for planned in batch:
                homes[planned].hand_out(tensors[planned])

    def _fill(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each first tensor from the second."""
        sources = {}
        for target, source in pairs:
            if not ((storage := managed_storage(target)) and storage.blocks):
                target.copy_(source)
                continue
            if managed_storage(source) or (source.dtype, source.stride()) != (target.dtype, target.stride()):
                like = torch.empty_strided(
                    target.shape, target.stride(), dtype=target.dtype, device=source.device
                )
                source = like.copy_(source)
            sources[storage] = aliases.memory_order(source).view(torch.uint8)
        self._store.mover.fill(sources)
