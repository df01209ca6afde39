"""The streamed update: one optimizer step, divided so that its state need never be resident at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from offloadctl.policy.placement import Split
from offloadctl.tensors.registry import leased, managed_storage
from offloadctl.tensors.shards import local
from offloadctl.tensors.storage import ManagedStorage, empty_offloaded
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.overlap import Layout
from offloadctl.tiers.pipeline import batched
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home
from offloadctl.transfer.store import Store
from offloadctl.update.cores import one_core_spared
from offloadctl.update.foreach import KernelChoice
from offloadctl.update.inner import Group, State, replace_contents, step_part
from offloadctl.update.inventory import Inventory, PlannedTensor, is_paged, leaves
from offloadctl.update.resident_adam import resident_step, step_whole
from offloadctl.update.slices import SlicedParam, sliced_jobs
from offloadctl.update.ties import find_ties
from offloadctl.update.whole import ProxyParam, state_resident
from offloadctl.update.work_items import WorkItem, parts_of

# In sizes of the tensors stepped. The probe misses small and kernel-internal temporaries, and malloc's waste.
_UNSEEN_TEMPORARIES = 1
_PROXY_TEMPORARIES = 3


@dataclass
class Workspace:
    """What a step needs on one device besides the state that stays there."""

    own_step_bytes: int = 0
    """Temporaries of the optimizer's own, undivided step."""
    temporary_bytes: int = 0
    """Temporaries of the divided step."""
    fetched_bytes: int = 0
    """State that has to be resident at once."""
    least_temporary_bytes: int = 0
    """Temporaries without which the divided step would certainly fail."""


@dataclass(frozen=True)
class Shortcuts:
    """What one step found out, and the next ones need not while nothing moves."""

    small_at_home: frozenset[int] = frozenset()
    """The ids of parameters that the optimizer can step as they are, with no look at their tensors."""
    native_at_home: frozenset[int] = frozenset()
    """The same, for those that the native kernel steps."""


class StreamedUpdate:
    def __init__(
        self,
        inventory: Inventory,
        store: Store,
        stepping: Sequence[tuple[Group, Tensor]],
        planned: Sequence[PlannedTensor],
        kwargs: dict[str, Any],
        shortcuts: Shortcuts,
    ) -> None:
        states = inventory.optimizer.state
        self._writes_gradient = partial(inventory.writes_gradient, kwargs=kwargs)
        self._ties = find_ties(stepping, states, self._writes_gradient)
        self._kernels = KernelChoice(stepping, states, inventory.config)
        self._stateless = [param for _, param in stepping if not states.get(param)] if planned else []
        shortcuts = Shortcuts() if self._ties else shortcuts
        self._as_they_are = [pair for pair in stepping if id(pair[1]) in shortcuts.small_at_home]
        natives = shortcuts.native_at_home
        self._step_natives = resident_step(inventory, natives) if natives else None
        skipped = shortcuts.small_at_home | natives if self._step_natives else shortcuts.small_at_home
        stepping = [pair for pair in stepping if id(pair[1]) not in skipped]
        self.first_layouts: list[Layout] = []
        """What the step wrote first, and so what the next one will read first."""
        self._inventory = inventory
        self._optimizer = inventory.optimizer
        self._config = inventory.config
        self._store = store
        self._geometry = store.tiers.geometry
        self._kwargs = kwargs
        self._final_groups: dict[int, tuple[Group, Group]] = {}
        self._has_begun = False
        self._creates_state = bool(planned)
        self._parts = parts_of(stepping, planned, self._ties, inventory, store)

    def shortcuts(self) -> Shortcuts:
        """After `run`, for an update that was given none."""
        plain, native = set(), set()
        for part in filter(self._is_small_at_home, self._parts):
            if part.is_native and part.is_sliced and part.param.is_cpu:
                native.add(id(part.param))
            elif not (part.is_native or self._config.needs_proxy(part.param)):
                plain.add(id(part.param))
        return Shortcuts(frozenset(plain), frozenset(native))

    def _is_small_at_home(self, part: WorkItem) -> bool:
        state = (tensor for _, tensor in leaves(self._optimizer.state.get(part.param)))
        is_small = part.repeats == 1 and _batch_bytes(part) <= self._geometry.slot_bytes
        return is_small and not any(map(is_paged, state))

    @property
    def is_optimizers_own(self) -> bool:
        """Whether the optimizer's own step computes the same."""
        return not any(part.is_native or self._config.needs_proxy(part.param) for part in self._parts)

    @property
    def is_all_native(self) -> bool:
        return not self._ties and all(part.is_native for part in self._parts)

    @property
    def steps_whole_parameters(self) -> bool:
        return not all(part.is_sliced for part in self._parts)

    @property
    def has_surprises(self) -> bool:
        """Whether it would meet tensors that only a survey can place, as when the user has replaced some."""
        is_new = (self._inventory.foresee(part.group, part.param, self._kwargs) for part in self._parts)
        return self.steps_whole_parameters or any(is_new)

    @property
    def devices_of_slices(self) -> set[torch.device]:
        return {self._config.device(part.param) for part in self._parts if part.is_sliced}

    def workspaces(self) -> dict[torch.device, Workspace]:
        spaces: dict[torch.device, Workspace] = defaultdict(Workspace)
        tied_bytes: Counter[int | None] = Counter()
        for part in self._parts if self._ties else ():
            tied_bytes[part.tie] += part.state_bytes * (part.tie is not None)
        for part in self._parts:
            group, device = part.group, self._config.device(part.param)
            if part.is_native and part.is_sliced and not part.hosts:
                continue
            space, nbytes = (
                spaces[device],
                local(part.param).numel() * self._config.dtype(part.param).itemsize,
            )
            seen = self._inventory.temporaries(group, part.param, self._kwargs)
            factor = 0 if group.get("fused") else math.ceil(seen) + _UNSEEN_TEMPORARIES
            if group.get("foreach") or (group.get("foreach", False) is None and device != HOST):
                space.own_step_bytes += factor * nbytes
            else:
                space.own_step_bytes = max(space.own_step_bytes, factor * nbytes)
            has_proxy = self._config.needs_proxy(part.param)
            factor += _PROXY_TEMPORARIES * has_proxy
            batch_bytes = self._geometry.slot_bytes * nbytes // max(part.state_bytes, nbytes, 1)
            if not part.is_sliced:
                batch_bytes = max(batch_bytes, nbytes)
                state_bytes = max(part.state_bytes, tied_bytes[part.tie], self._geometry.slot_bytes)
                space.fetched_bytes = max(space.fetched_bytes, state_bytes)
                space.least_temporary_bytes = max(
                    space.least_temporary_bytes, int((seen + has_proxy) * nbytes)
                )
            space.fetched_bytes = max(space.fetched_bytes, sum(h.nbytes for h in part.hosts if h.blocks))
            space.temporary_bytes = max(space.temporary_bytes, factor * batch_bytes)
        return spaces

    def run(self, places: Mapping[PlannedTensor, Split]) -> None:
        """Anything that fails before the first slice is stepped leaves the step ready to retry."""
        # Slices bypass the guard, which would refuse what a checkpoint has not replaced.
        self._store.require_readable(self._store.storages)
        with torch.inference_mode(False), torch.no_grad():
            reserved: dict[tuple[int, Hashable], list[Block]] = {
                (id(tensor.param), tensor.key): list(
                    self._store.mover.new_blocks(tensor.device, split, tensor.like.itemsize)
                )
                for tensor, split in places.items()
                if split != at_home(tensor.device, tensor.like.nbytes)
            }
            if self._store.tiers.disk.bytes_by_folder():
                self._store.tiers.disk.start_engine()
            sliced = {part: self._prepare(part, reserved) for part in self._parts if part.is_sliced}
            with self._all_or_refused():
                for (is_sliced, visitors), run in groupby(self._parts, _kind_of_run):
                    self._store.drain()
                    with leased(visitors):
                        if is_sliced:
                            self._stream_slices([sliced[part] for part in run])
                        else:
                            self._stream_whole(run, reserved)
                    if visitors or not is_sliced:
                        self._store.drain()
                self._step_as_they_are()
                # Some optimizers count steps in the group. Each call began from the same count.
                for group, final in self._final_groups.values():
                    group.update(final)
                # New state is listed in the parameters' order, as torch does, and not in that of the step.
                for param in filter(self._optimizer.state.__contains__, self._stateless):
                    self._optimizer.state[param] = self._optimizer.state.pop(param)

    def _step_as_they_are(self) -> None:
        if self._step_natives:
            self._begin()
            self._step_natives()
        # Half a slot of weights has about a slot of state, which is what temporaries were planned for.
        most_bytes, state = self._geometry.slot_bytes // 2, self._optimizer.state
        for batch in batched(self._as_they_are, lambda p: local(p[1]).nbytes, most_bytes, lambda p: id(p[0])):
            states = self._step(batch[0][0], [(param, state.get(param, {})) for _, param in batch])
            for (_, param), stepped in zip(batch, states, strict=True):
                if stepped is not state.get(param):
                    self._commit(param, stepped)

    def _stream_slices(self, params: list[SlicedParam]) -> None:
        jobs = sliced_jobs(params, self._config, self._geometry, self._step, self._begin)
        # A fused kernel outruns the disk. The others need every core.
        waits_for_disk = self._store.tiers.disk.engine_in_use and all(p.group.get("fused") for p in params)
        with one_core_spared() if waits_for_disk else nullcontext():
            self.first_layouts += self._store.mover.run(jobs, only_copies=True, leaves_writes=True)

    def _stream_whole(
        self, parts: Iterable[WorkItem], reserved: dict[tuple[int, Hashable], list[Block]]
    ) -> None:
        for batch in batched(parts, _weight_in_a_batch, self._geometry.slot_bytes, self._kind_of_batch):
            with state_resident([part.param for part in batch], reserved, self._inventory, self._store.mover):
                self._step_whole(batch)

    def _kind_of_batch(self, part: WorkItem) -> Hashable:
        """Tied parameters go in one call, as `foreach` interleaves them. Their proxies are not tied."""
        is_alone = part.tie is not None and self._config.needs_proxy(part.param)
        return part if is_alone else (id(part.group), part.is_native, part.tie)

    @contextmanager
    def _all_or_refused(self) -> Iterator[None]:
        try:
            self._store.status.is_divided = True
            yield
            self._store.status.is_divided = False
        except BaseException as error:
            self._store.status.is_divided = False
            if self._has_begun:
                frozen = {managed_storage(p) for p in self._inventory.model_params() if p.grad is None}
                stale = [storage for storage in self._store.storages if storage not in frozen]
                self._store.mark_stale(self._store.status.stop_halfway(error), stale)
            raise

    def _prepare(self, part: WorkItem, reserved: dict[tuple[int, Hashable], list[Block]]) -> SlicedParam:
        fresh = {}
        for tensor in part.planned:
            if blocks := reserved.pop((id(part.param), tensor.key), None):
                fresh[tensor.key] = empty_offloaded(tensor.like, tensor.device, blocks, self._store)
            else:
                fresh[tensor.key] = torch.empty_like(tensor.like, device=tensor.device)
        state = self._optimizer.state.get(part.param, {})
        writes_gradient = is_paged(local(part.param.grad)) and self._writes_gradient(part.group, part.param)
        return SlicedParam(
            part.group, part.param, state, fresh, self._commit, part.is_native, writes_gradient
        )

    def _begin(self) -> None:
        self._has_begun = True

    def _commit(self, param: Tensor, state: State) -> None:
        if state:
            replace_contents(self._optimizer.state[param], state)

    def _step(self, group: Group, tensors: Sequence[tuple[Tensor, State]]) -> list[State]:
        options, decoys = self._kernels.options(group), self._kernels.decoys(group, tensors)
        self._begin()
        final, states = step_part(self._optimizer, options, [*tensors, *decoys], self._kwargs)
        changes = {
            key: value for key, value in final.items() if key != "params" and value is not options.get(key)
        }
        self._final_groups[id(group)] = (group, changes)
        # A fused kernel allocates nothing, once its state exists.
        if self._creates_state or not group.get("fused"):
            self._store.headroom.heap.trim_if_grown(2 * self._geometry.slot_bytes)
        return states[: len(tensors)]

    def _step_natively(self, group: Group, tensors: Sequence[tuple[Tensor, State]]) -> list[State]:
        self._begin()
        return step_whole(group, tensors)

    def _step_whole(self, batch: list[WorkItem]) -> None:
        proxies, pairs = {}, {}
        for part in batch:
            pairs[part] = (part.param, self._optimizer.state.get(part.param, {}))
            if self._config.needs_proxy(part.param):
                proxies[part] = ProxyParam(*pairs[part], self._config)
                pairs[part] = (proxies[part].leaf, proxies[part].state)
        repeated = [part for part in batch for _ in range(part.repeats)]
        step = self._step_natively if batch[0].is_native else self._step
        states = step(batch[0].group, [pairs[part] for part in repeated])
        for part, state in dict(zip(repeated, states, strict=True)).items():
            if part in proxies:
                proxies[part].write_weight()
                state = proxies[part].final_state(state)
            self._commit(part.param, state)


def _kind_of_run(part: WorkItem) -> tuple[bool, list[ManagedStorage]]:
    return part.is_sliced, [host for host in part.hosts if host.blocks]


def _weight_in_a_batch(part: WorkItem) -> int:
    """No size parts tied parameters."""
    return _batch_bytes(part) if part.tie is None else 0


def _batch_bytes(part: WorkItem) -> int:
    return max(part.state_bytes, local(part.param).numel() * part.param.element_size())
