"""The streamed update: one optimizer step, divided so that its state need never be resident at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from offloadctl.policy.placement import Split
from offloadctl.tensors.registry import leased, managed_storage
from offloadctl.tensors.shards import local
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.overlap import Layout
from offloadctl.tiers.pipeline import batched
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home
from offloadctl.transfer.store import Store
from offloadctl.update.foreach import KernelChoice
from offloadctl.update.inner import Group, State, replace_contents, replaced
from offloadctl.update.inventory import Inventory, Placed, PlannedTensor, is_paged, leaves
from offloadctl.update.parts import step_idle_groups, step_part
from offloadctl.update.resident_adam import resident_step, step_whole
from offloadctl.update.slices import SlicedParam, sliced_jobs
from offloadctl.update.ties import ties_of
from offloadctl.update.whole import ProxyParam, state_resident
from offloadctl.update.work_items import WorkItem, work_items

# In sizes of the tensors stepped. The probe misses small and kernel-internal temporaries, and malloc's waste.
_UNSEEN_TEMPORARIES = 1
PROXY_TEMPORARIES = 3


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


@dataclass
class StepCache:
    """What one step found out, for the next ones with the same parameters and placement."""

    workspaces: dict[torch.device, Workspace]
    is_optimizers_own: bool
    plain_ids: frozenset[int] = frozenset()
    native_ids: frozenset[int] = frozenset()
    """Resident parameters that need no work item: the optimizer or the kernel takes them as they are."""
    roomy_until: float = 0.0
    """Memory cannot run short before then, so the optimizer's own step needs no reading."""


class UpdatePlan:
    """One step as work items: a parameter each, to be stepped in slices or whole."""

    def __init__(
        self,
        inventory: Inventory,
        store: Store,
        planned: Sequence[PlannedTensor],
        kwargs: dict[str, Any],
        cache: StepCache | None = None,
    ) -> None:
        """`planned` is the state that the step will create."""
        states, stepping = inventory.optimizer.state, inventory.with_gradients()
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
        self._writes_gradient = partial(inventory.writes_gradient, kwargs=kwargs)
        self._ties = ties_of(inventory, stepping, kwargs)
        self._kernels = KernelChoice(stepping, states, inventory.config)
        self._stateless = [param for _, param in stepping if not states.get(param)] if planned else []
        cache = cache if cache and not self._ties else StepCache({}, False)
        self._as_they_are = [pair for pair in stepping if id(pair[1]) in cache.plain_ids]
        natives = [pair for pair in stepping if id(pair[1]) in cache.native_ids]
        self._step_natives = resident_step(inventory, natives) if natives else None
        skipped = cache.plain_ids | cache.native_ids if self._step_natives else cache.plain_ids
        stepping = [pair for pair in stepping if id(pair[1]) not in skipped]
        self._items = work_items(stepping, planned, self._ties, inventory, store)

    def to_cache(self, workspaces: dict[torch.device, Workspace], is_streaming: bool) -> StepCache:
        """For a plan that was made without one, once its tensors are placed."""
        plain, native = set(), set()
        for item in self._items:
            state = (tensor for _, tensor in leaves(self._optimizer.state.get(item.param)))
            if item.repeats == 1 and not any(map(is_paged, state)):
                is_small = _batch_bytes(item) <= self._geometry.slot_bytes
                # While anything travels, large ones are better stepped in between.
                if item.is_native and item.is_sliced and item.param.is_cpu and (is_small or not is_streaming):
                    native.add(id(item.param))
                elif is_small and not (item.is_native or self._config.needs_proxy(item.param)):
                    plain.add(id(item.param))
        is_own = not any(item.is_native or self._config.needs_proxy(item.param) for item in self._items)
        return StepCache(workspaces, is_own, frozenset(plain), frozenset(native))

    @property
    def steps_whole_parameters(self) -> bool:
        return not all(item.is_sliced for item in self._items)

    @property
    def needs_a_survey(self) -> bool:
        """Whether it would meet tensors that no plan has placed, as when the user has replaced some."""
        is_new = (self._inventory.foresee(item.group, item.param, self._kwargs) for item in self._items)
        return self.steps_whole_parameters or any(is_new)

    @property
    def devices_of_slices(self) -> set[torch.device]:
        return {self._config.device(item.param) for item in self._items if item.is_sliced}

    def workspaces(self) -> dict[torch.device, Workspace]:
        spaces: dict[torch.device, Workspace] = defaultdict(Workspace)
        tied_bytes: Counter[int | None] = Counter()
        for item in self._items if self._ties else ():
            tied_bytes[item.tie] += item.state_bytes * (item.tie is not None)
        for item in self._items:
            group, device = item.group, self._config.device(item.param)
            if item.is_native and item.is_sliced and not item.hosts:
                continue
            space, nbytes = spaces[device], self._config.stepped_bytes(item.param)
            seen = self._inventory.profile(group, item.param, self._kwargs).temporaries
            factor = 0 if group.get("fused") else math.ceil(seen) + _UNSEEN_TEMPORARIES
            if group.get("foreach") or (group.get("foreach", False) is None and device != HOST):
                space.own_step_bytes += factor * nbytes
            else:
                space.own_step_bytes = max(space.own_step_bytes, factor * nbytes)
            has_proxy = self._config.needs_proxy(item.param)
            factor += PROXY_TEMPORARIES * has_proxy
            batch_bytes = self._geometry.slot_bytes * nbytes // max(item.state_bytes, nbytes, 1)
            if not item.is_sliced:
                batch_bytes = max(batch_bytes, nbytes)
                state_bytes = max(item.state_bytes, tied_bytes[item.tie], self._geometry.slot_bytes)
                space.fetched_bytes = max(space.fetched_bytes, state_bytes)
                least_bytes = int((seen + has_proxy) * nbytes)
                space.least_temporary_bytes = max(space.least_temporary_bytes, least_bytes)
            space.fetched_bytes = max(space.fetched_bytes, sum(h.nbytes for h in item.hosts if h.blocks))
            space.temporary_bytes = max(space.temporary_bytes, factor * batch_bytes)
        return spaces

    def run(self, splits: Mapping[Placed, Split]) -> None:
        """Step, and create state where `splits` says. A failure before the first update changes nothing."""
        # Slices bypass the guard, which would refuse what a checkpoint has not replaced.
        self._store.require_readable(self._store.storages)
        with torch.inference_mode(False), torch.no_grad():
            sliced = {item: self._prepare(item, splits) for item in self._items if item.is_sliced}
            reserved: dict[tuple[int, Hashable], list[Block]] = {
                (id(t.param), t.key): list(
                    self._store.mover.new_blocks(t.device, splits[t], t.like.itemsize, t.kind)
                )
                for item in self._items
                for t in item.planned
                if not item.is_sliced and splits[t] != at_home(t.device, t.like.nbytes)
            }
            if self._store.tiers.disk.bytes_by_folder():
                self._store.tiers.disk.start_engine()
            with self._all_or_refused():
                for (is_sliced, fetched), run in groupby(self._items, _kind_of_run):
                    self._store.drain()
                    with leased(fetched):
                        if is_sliced:
                            self._stream_slices([sliced[item] for item in run])
                        else:
                            self._stream_whole(run, reserved)
                    if fetched or not is_sliced:
                        self._store.drain()
                self._step_as_they_are()
                # Some optimizers count steps in the group. Each call began from the same count.
                for group, final in self._final_groups.values():
                    group.update(final)
                step_idle_groups(self._optimizer, self._final_groups, self._kwargs)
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
        jobs = sliced_jobs(params, self._geometry, self._step, self._begin)
        self.first_layouts += self._store.scheduler.run(jobs, may_use_ram=True, leaves_writes=True)

    def _stream_whole(
        self, items: Iterable[WorkItem], reserved: dict[tuple[int, Hashable], list[Block]]
    ) -> None:
        for batch in batched(items, _weight_in_a_batch, self._geometry.slot_bytes, self._kind_of_batch):
            with state_resident([item.param for item in batch], reserved, self._inventory, self._store.mover):
                self._step_whole(batch)

    def _kind_of_batch(self, item: WorkItem) -> Hashable:
        """Tied parameters go in one call, as `foreach` interleaves them. Their proxies are not tied."""
        is_alone = item.tie is not None and self._config.needs_proxy(item.param)
        return item if is_alone else (id(item.group), item.is_native, item.tie)

    @contextmanager
    def _all_or_refused(self) -> Iterator[None]:
        try:
            with replaced(self._store.status, is_divided=True):
                yield
        except BaseException as error:
            if self._has_begun:
                frozen = {managed_storage(p) for p in self._inventory.model_params() if p.grad is None}
                stale = [storage for storage in self._store.storages if storage not in frozen]
                self._store.mark_stale(self._store.status.stop_halfway(error), stale)
            raise

    def _prepare(self, item: WorkItem, splits: Mapping[Placed, Split]) -> SlicedParam:
        fresh = {t.key: self._store.empty(t.like, t.device, splits[t]) for t in item.planned}
        state = self._optimizer.state.get(item.param, {})
        writes_gradient = is_paged(local(item.param.grad)) and self._writes_gradient(item.group, item.param)
        return SlicedParam(
            item.group, item.param, self._config, state, fresh, self._commit, item.is_native, writes_gradient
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
        self._final_groups.setdefault(id(group), (group, {}))[1].update(changes)
        # A fused kernel allocates nothing, once its state exists.
        if self._creates_state or not group.get("fused"):
            self._store.headroom.trim_holes(2 * self._geometry.slot_bytes)
        return states[: len(tensors)]

    def _step_whole(self, batch: list[WorkItem]) -> None:
        proxies, pairs = {}, {}
        for item in batch:
            pairs[item] = (item.param, self._optimizer.state.get(item.param, {}))
            if self._config.needs_proxy(item.param):
                proxies[item] = ProxyParam(*pairs[item], self._config)
                pairs[item] = (proxies[item].leaf, proxies[item].state)
        repeated = [item for item in batch for _ in range(item.repeats)]
        self._begin()
        step = step_whole if batch[0].is_native else self._step
        states = step(batch[0].group, [pairs[item] for item in repeated])
        for item, state in dict(zip(repeated, states, strict=True)).items():
            if item in proxies:
                proxies[item].write_weight()
                state = proxies[item].final_state(state)
            self._commit(item.param, state)


def _kind_of_run(item: WorkItem) -> tuple[bool, list[ManagedStorage]]:
    return item.is_sliced, [host for host in item.hosts if host.blocks]


def _weight_in_a_batch(item: WorkItem) -> int:
    """No size parts tied parameters."""
    return _batch_bytes(item) if item.tie is None else 0


def _batch_bytes(item: WorkItem) -> int:
    return max(item.state_bytes, local(item.param).numel() * item.param.element_size())
