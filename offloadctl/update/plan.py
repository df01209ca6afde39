"""The streamed update: one optimizer step, divided so that its state need never be resident at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from itertools import chain, groupby
from operator import ge
from typing import Any

import torch
from torch import Tensor

from offloadctl.policy.placement import PLACED, Split
from offloadctl.tensors.predicates import is_ordinary
from offloadctl.tensors.registry import leased, managed_storage
from offloadctl.tensors.shards import local
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.jobs import batched
from offloadctl.tiers.overlap import Layout
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home, split_of
from offloadctl.transfer.store import Store
from offloadctl.transfer.unfinished import Rest
from offloadctl.update.calls import Calls
from offloadctl.update.deferring import defer, least_deferred_bytes
from offloadctl.update.foreach import KernelChoice
from offloadctl.update.inner import Group, replaced
from offloadctl.update.inventory import Inventory, Placed, PlannedTensor, is_paged
from offloadctl.update.packs import KnownState, Packs
from offloadctl.update.resident_adam import is_for_kernel, resident_step, step_whole
from offloadctl.update.slices import SlicedJobs, SlicedParam
from offloadctl.update.state_tensors import leaves
from offloadctl.update.ties import ties_of
from offloadctl.update.units import is_torchs, unit_of
from offloadctl.update.whole import ProxyParam
from offloadctl.update.whole_state import Places, WholeState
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
    whole_bytes: int = 0
    """The size of the largest parameter that is stepped whole. If it is paged, the step fetches all of it."""

    def covers(self, other: "Workspace") -> bool:
        return all(map(ge, astuple(self), astuple(other)))


@dataclass
class StepCache:
    """What one step found out, for the next ones with the same parameters and placement."""

    workspaces: dict[torch.device, Workspace]
    is_optimizers_own: bool
    plain_ids: frozenset[int] = frozenset()
    native_ids: frozenset[int] = frozenset()
    """Parameters that need no work item: the optimizer or the kernel takes them as they are."""
    known_state: dict[int, KnownState] = field(default_factory=dict)
    fitted_at: float = -math.inf
    """When a reading last showed that the optimizer's own step fits."""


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
        self._is_torchs_elementwise = is_torchs(self._optimizer) and unit_of(self._optimizer) == "slice"
        self._ties = ties_of(inventory, stepping, kwargs)
        trim = partial(_trim_after_call, store, creates_state=bool(planned))
        self._calls = Calls(
            inventory.optimizer, KernelChoice(stepping, states, inventory.config), kwargs, trim
        )
        self._stateless = [param for _, param in stepping if not states.get(param)] if planned else []
        cache = cache if cache and not self._ties else StepCache({}, False)
        self._known_state = cache.known_state
        self._as_they_are = [pair for pair in stepping if id(pair[1]) in cache.plain_ids]
        natives = [pair for pair in stepping if id(pair[1]) in cache.native_ids]
        self._step_natives = resident_step(inventory, natives) if natives else None
        skipped = cache.plain_ids | cache.native_ids if self._step_natives else cache.plain_ids
        stepping = [pair for pair in stepping if id(pair[1]) not in skipped]
        self._items = work_items(stepping, planned, self._ties, inventory, store, kwargs)

    def to_cache(self, workspaces: dict[torch.device, Workspace], is_streaming: bool) -> StepCache:
        """For a plan that was made without one, once its tensors are placed."""
        plain, native = set(), set()
        # Another library's whole parameters keep their order, since its step may draw random numbers.
        for item in (item for item in self._items if item.is_sliced or self._is_torchs_elementwise):
            state = (tensor for _, tensor in leaves(self._optimizer.state.get(item.param)))
            if item.repeats == 1 and not any(map(is_paged, state)):
                is_small = _batch_bytes(item) <= self._geometry.slot_bytes
                # While anything travels, large ones are better stepped in between.
                if item.is_native and item.is_sliced and item.param.is_cpu and (is_small or not is_streaming):
                    native.add(id(item.param))
                elif is_small and not (item.is_native or self._config.needs_proxy(item.param)):
                    plain.add(id(item.param))
            elif item.repeats == 1 and self._suits_a_pack(item.param):
                plain.add(id(item.param))
        is_own = not any(item.is_native or self._config.needs_proxy(item.param) for item in self._items)
        for group, param in self._idle():
            plain.update([id(param)] * self._suits_a_pack(param))
            is_own &= not (self._config.needs_proxy(param) or is_for_kernel(self._inventory, group, param))
        return StepCache(workspaces, is_own, frozenset(plain), frozenset(native))

    def _suits_a_pack(self, param: Tensor) -> bool:
        config, state = self._config, self._optimizer.state.get(param)
        is_plain = is_ordinary(param) and not (config.on_cpu or config.needs_proxy(param))
        is_small = sum(tensor.nbytes for _, tensor in leaves(state)) < least_deferred_bytes(self._geometry)
        return is_plain and is_small and self._is_torchs_elementwise

    def _idle(self) -> list[tuple[Group, Tensor]]:
        """Those with state and no gradient, as experts that got no token. A cache has to suit them too."""
        state = self._optimizer.state
        return [(group, p) for group, p in self._inventory.params() if p.grad is None and state.get(p)]

    @property
    def steps_whole_parameters(self) -> bool:
        return not all(item.is_sliced for item in self._items)

    def _state_of_whole_parameters(self) -> list[ManagedStorage | None]:
        states = (self._optimizer.state.get(item.param) for item in self._items if not item.is_sliced)
        return [managed_storage(tensor) for state in states for _, tensor in leaves(state)]

    def placement(self) -> object:
        """A snapshot to compare, since the step of a whole parameter may make or drop tensors."""
        places = [storage and (storage, split_of(storage)) for storage in self._state_of_whole_parameters()]
        return places, [self._store.ledger.held_bytes(d, PLACED) for d in self._store.headroom.devices]

    def needs_a_survey(self, planned_for: Mapping[torch.device, Workspace]) -> bool:
        """Whether it needs tensors or room that the last plan lacks, as when the user has replaced state."""
        if any(self._inventory.foresee(item.group, item.param, self._kwargs) for item in self._items):
            return True
        if not (self.steps_whole_parameters or any(item.hosts for item in self._items)):
            return False
        if not all(storage in self._store.storages for storage in self._state_of_whole_parameters()):
            return True
        return not all(planned_for.get(d, Workspace()).covers(own) for d, own in self.workspaces().items())

    @property
    def devices_of_slices(self) -> set[torch.device]:
        packed = {param.device for _, param in self._as_they_are}
        return packed | {self._config.device(item.param) for item in self._items if item.is_sliced}

    def workspaces(self) -> dict[torch.device, Workspace]:
        spaces: dict[torch.device, Workspace] = defaultdict(Workspace)
        tied_bytes: Counter[int | None] = Counter()
        for item in self._items if self._ties else ():
            tied_bytes[item.tie] += item.state_bytes * (item.tie is not None)
        for group, param in self._idle():
            self._add_own_step(spaces[self._config.device(param)], group, param)
        for item in self._items:
            device = self._config.device(item.param)
            if item.is_native and item.is_sliced and not item.hosts:
                continue
            space, nbytes = spaces[device], self._config.stepped_bytes(item.param)
            seen, factor = self._add_own_step(space, item.group, item.param)
            has_proxy = self._config.needs_proxy(item.param)
            factor += PROXY_TEMPORARIES * has_proxy
            batch_bytes = self._geometry.slot_bytes * nbytes // max(item.state_bytes, nbytes, 1)
            if not item.is_sliced:
                batch_bytes = max(batch_bytes, nbytes)
                home = spaces[item.param.device]
                home.whole_bytes = max(home.whole_bytes, local(item.param).nbytes)
                state_bytes = max(item.state_bytes, tied_bytes[item.tie], self._geometry.slot_bytes)
                space.fetched_bytes = max(space.fetched_bytes, state_bytes)
                least_bytes = int((seen + has_proxy) * nbytes)
                space.least_temporary_bytes = max(space.least_temporary_bytes, least_bytes)
            space.fetched_bytes = max(space.fetched_bytes, sum(h.nbytes for h in item.hosts if h.blocks))
            space.temporary_bytes = max(space.temporary_bytes, factor * batch_bytes)
        return spaces

    def _add_own_step(self, space: Workspace, group: Group, param: Tensor) -> tuple[float, int]:
        """Returns the temporaries that were seen, and those to expect, in sizes of the parameter."""
        seen, nbytes = (
            self._inventory.profile(group, param, self._kwargs).temporaries,
            self._config.stepped_bytes(param),
        )
        factor = 0 if group.get("fused") else math.ceil(seen) + _UNSEEN_TEMPORARIES
        if group.get("foreach") or (
            group.get("foreach", False) is None and self._config.device(param) != HOST
        ):
            space.own_step_bytes += factor * nbytes
        else:
            space.own_step_bytes = max(space.own_step_bytes, factor * nbytes)
        return seen, factor

    def run(self, splits: Mapping[Placed, Split], order: Mapping[int, int]) -> None:
        """Step, and create state where `splits` says. A failure before the first update changes nothing.

        The weights in `order` may be stepped later, when the next forward pass needs them.
        """
        store = self._store
        # Slices bypass the guard, which would refuse what a checkpoint has not replaced.
        store.require_readable(store.storages)
        with torch.inference_mode(False), torch.no_grad():
            fresh = {
                item: {t.key: store.empty(t.like, t.device, splits[t]) for t in item.planned}
                for item in self._items
                if item.planned and item.is_sliced
            }
            reserved: Places = {
                (id(t.param), t.key): list(
                    store.mover.new_blocks(t.device, splits[t], t.like.itemsize, t.kind)
                )
                for item in self._items
                for t in item.planned
                if not item.is_sliced and splits[t] != at_home(t.device, t.like.nbytes)
            }
            if store.tiers.disk.bytes_by_folder():
                store.tiers.disk.start_engine()
            with self._all_or_refused():
                last: list[WorkItem] = []
                for (is_sliced, fetched), run in groupby(self._items, _kind_of_run):
                    if is_sliced and not fetched:
                        last += run
                        continue
                    with leased(fetched):
                        if is_sliced:
                            self._stream_slices(run, fresh, {}, Packs((), {}, self._calls, store))
                        else:
                            self._stream_whole(run, reserved)
                    store.drain()
                packs = Packs(self._as_they_are, self._known_state, self._calls, store)
                rest = self._stream_slices(last, fresh, order, packs)
                self._step_as_they_are(packs.others)
                self._calls.end()
                # New state is listed in the parameters' order, as torch does, and not in that of the step.
                for param in filter(self._optimizer.state.__contains__, self._stateless):
                    self._optimizer.state[param] = self._optimizer.state.pop(param)
                if rest:
                    store.unfinished.begin(
                        rest, self._inventory.grouped(), partial(_mark_stale, self._inventory, store)
                    )

    def _step_as_they_are(self, stepping: Sequence[tuple[Group, Tensor]]) -> None:
        if self._step_natives:
            self._calls.progress.has_begun = True
            self._step_natives()
        # Half a slot of weights has about a slot of state, which is what temporaries were planned for.
        most_bytes, state = self._geometry.slot_bytes // 2, self._optimizer.state
        for batch in batched(stepping, lambda p: local(p[1]).nbytes, most_bytes, lambda p: id(p[0])):
            states = self._calls.step(batch[0][0], [(param, state.get(param, {})) for _, param in batch])
            for (_, param), stepped in zip(batch, states, strict=True):
                if stepped is not state.get(param):
                    self._calls.commit(param, stepped)

    def _stream_slices(
        self,
        items: Iterable[WorkItem],
        fresh: Mapping[WorkItem, dict[Hashable, Tensor]],
        order: Mapping[int, int],
        packs: Packs,
    ) -> Rest | None:
        """Returns what is left for later."""
        params = [SlicedParam(item, self._calls, self._config, fresh.get(item, {})) for item in items]
        # Other libraries read their own attributes and hooks in a step, which the program may change.
        deferred = (
            defer(params, order, self._calls, self._config, self._store)
            if order and is_torchs(self._optimizer)
            else []
        )
        jobs = SlicedJobs(params, deferred, self._geometry)
        update = self._store.scheduler.update(chain(packs, jobs))
        if deferred:
            update.run(until=lambda: packs.have_ended() and jobs.has_only_deferred_left())
            update.run(until=lambda: update.transfer.would_wait)
            return Rest(update, jobs.deferred_share_done)
        update.run()
        self.first_layouts += update.transfer.first_layouts
        return None

    def _stream_whole(self, items: Iterable[WorkItem], reserved: Places) -> None:
        state = WholeState(self._inventory, self._store, reserved)
        for batch in batched(items, _weight_in_a_batch, self._geometry.slot_bytes, self._kind_of_batch):
            state.turn_to([item.param for item in batch])
            self._step_whole(batch)
        state.turn_to([])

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
            self._store.unfinished.abandon()
            if self._calls.progress.has_begun:
                _mark_stale(self._inventory, self._store, error)
            raise

    def _step_whole(self, batch: list[WorkItem]) -> None:
        proxies, pairs = {}, {}
        for item in batch:
            pairs[item] = (item.param, self._optimizer.state.get(item.param, {}))
            if self._config.needs_proxy(item.param):
                proxies[item] = ProxyParam(*pairs[item], self._config)
                pairs[item] = (proxies[item].leaf, proxies[item].state)
        repeated = [item for item in batch for _ in range(item.repeats)]
        self._calls.progress.has_begun = True
        step = step_whole if batch[0].is_native else self._calls.step
        states = step(batch[0].group, [pairs[item] for item in repeated])
        for item, state in dict(zip(repeated, states, strict=True)).items():
            if item in proxies:
                proxies[item].write_weight()
                state = proxies[item].final_state(state)
            self._calls.commit(item.param, state)


def _mark_stale(inventory: Inventory, store: Store, error: BaseException) -> None:
    unstepped = {managed_storage(p) for p in inventory.model_params() if p.grad is None}
    store.mark_stale(store.status.stop_halfway(error), [s for s in store.storages if s not in unstepped])


def _trim_after_call(store: Store, options: Group, creates_state: bool) -> None:
    # A fused kernel allocates nothing, once its state exists.
    if creates_state or not options.get("fused"):
        store.headroom.trim_holes(2 * store.tiers.geometry.slot_bytes)


def _kind_of_run(item: WorkItem) -> tuple[bool, list[ManagedStorage]]:
    return item.is_sliced, [host for host in item.hosts if host.blocks] if item.hosts else []


def _weight_in_a_batch(item: WorkItem) -> int:
    """No size parts tied parameters."""
    return _batch_bytes(item) if item.tie is None else 0


def _batch_bytes(item: WorkItem) -> int:
    return max(item.state_bytes, local(item.param).numel() * item.param.element_size())
