"""One optimizer step, on one of three paths.

- The optimizer's own, while everything is resident and its temporaries fit.
- Streamed: divided into work items, whose state passes through the staging ring.
- Whole, for an optimizer that cannot be divided: all state is fetched, and parked again afterwards.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from operator import or_
from typing import Any

from torch.optim import LBFGS

from offloadctl.collector import collector_paused
from offloadctl.control.captures import Captures
from offloadctl.control.controller import Controller, Reason
from offloadctl.control.deferral import Deferral
from offloadctl.control.planning import Workspaces
from offloadctl.control.rescue import is_out_of_memory
from offloadctl.control.shortfall import raise_the_limit
from offloadctl.errors import CapacityError, OffloadError, StorageError
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Split
from offloadctl.tensors import cuda_graphs, operator_hook, reducers
from offloadctl.tensors.eviction import stop_guarding
from offloadctl.tensors.registry import managed_storages
from offloadctl.tensors.shards import local
from offloadctl.tiers.disk_io import DataLost
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import bytes_in, bytes_on
from offloadctl.transfer.store import Store
from offloadctl.transfer.unfinished import finish_all
from offloadctl.update.inner import replaced
from offloadctl.update.inventory import Inventory, Placed, Survey, bytes_by_device
from offloadctl.update.parts import step_undivided
from offloadctl.update.plan import StepCache, UpdatePlan
from offloadctl.update.units import has_patched_step, is_torchs, may_communicate
from offloadctl.update.whole import require_untied_proxies, step_everything

_logger = logging.getLogger("offloadctl")
# Parts of a model may take turns.
_CACHED_ITERATIONS = 4
# The forecast takes all that happens between two full steps for one iteration.
_LONGEST_UNFORECAST_SECONDS = 1.0


class Stepper:
    def __init__(self, inventory: Inventory, store: Store, controller: Controller) -> None:
        self.steps = 0
        self.last_path = "own"
        self.continues_iteration = False
        self.before_unplanned_work: Callable[[int], None] = lambda _: None
        """Is told the size of the weights in RAM that an undivided step is about to work on."""
        self._inventory = inventory
        self._store = store
        self._controller = controller
        self._captures = Captures(inventory, store)
        self.deferral = Deferral(store, controller, self._captures)
        self._caches: deque[dict[Hashable, StepCache]] = deque([{}], maxlen=_CACHED_ITERATIONS)
        """The latest iteration's first."""
        self._has_warned = False

    def step(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any], is_divisible: bool) -> Any:
        self._captures.before_step()
        if not self.steps:
            reducers.find_reducers(self._inventory.grouped())  # DDP may have come after the wrapper.
        reducers.note_step(self._inventory.grouped())
        self.continues_iteration = self._inventory.engine.continues_iteration(list(self._inventory.grouped()))
        self._store.status.has_step_begun = self.continues_iteration
        if not self.continues_iteration:
            self._caches.appendleft({})
        self.last_path = "own"
        own, cache = partial(step_undivided, self._inventory.optimizer, **kwargs), self._cached()
        if not is_divisible or may_communicate(self._inventory.optimizer):
            with self._store.forecast.paused():
                result = self._step_whole(closure, cache, kwargs)
        elif cache and self._is_roomy(cache):
            with self._store.lock:
                result = self._undivided(own)
        else:
            # Paging leaves the link no idle time in backward.
            may_visit = self._controller.policy.is_adaptive and not self._controller.paged_devices
            visiting = self._controller.visit.held(may_visit)
            with self._store.lock, self._undisturbed(), visiting, self._store.exclusive():
                self._controller.begin_step(self.continues_iteration)
                result = self._step_divisible(own, cache, kwargs)
                self._controller.end_step()
        self.deferral.end_step()
        self.steps += not self.continues_iteration
        return result

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Pause the cycle collector, and the checks of operators: a plan has granted the step's memory."""
        # Another library's step may leave tensors in cycles.
        pause = collector_paused if is_torchs(self._inventory.optimizer) else nullcontext
        with operator_hook.hidden(), pause():
            yield

    def _key(self) -> Hashable:
        """The same for calls that step the same parameters in the same way, under the same plan."""
        optimizer, config = self._inventory.optimizer, self._inventory.config
        # A model that routes its input may never give the same parameters gradients again.
        state, groups = optimizer.state, [group["params"] for group in optimizer.param_groups]
        ids = [tuple([id(p) for p in params if p.grad is not None or state.get(p)]) for params in groups]
        has_proxies = config.master_weights or config.on_cpu
        forms = tuple([(p.dtype, p.is_cpu) for p in self._inventory.grouped()]) if has_proxies else ()
        placement = self._controller.generation, self._store.tiers.geometry.slot_bytes
        return placement, len(optimizer.state), forms, *ids

    def _cached(self) -> StepCache | None:
        key = self._key()
        for caches in filter(None, self._caches):
            if cache := caches.get(key):
                self._caches[0][key] = cache
                return cache
        return None

    def _step_divisible(self, own: Callable[[], Any], cache: StepCache | None, kwargs: dict[str, Any]) -> Any:
        controller = self._controller
        if not self.continues_iteration:
            self._store.tiers.read_ahead()  # Where no hook of backward did, as for an engine's masters.
        if controller.paged_devices:
            controller.gradients.note(None)  # The last one. A plan that moved it would wait for the GPU.
        if cache and controller.plan_holds(cache.workspaces):
            if self._own_step_fits(cache):
                cache.fitted_at = time.monotonic()
                return self._undivided(own)
            self._clear_the_way()
            update = UpdatePlan(self._inventory, self._store, (), kwargs, cache)
            if not update.needs_a_survey(cache.workspaces):
                if self._stream(update, {}, cache.workspaces):
                    self._place_new_state(cache.workspaces)
                return None
        return self._plan_and_step(own, kwargs)

    def _plan_and_step(self, own: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        survey = self._survey(kwargs)
        update = UpdatePlan(self._inventory, self._store, survey.planned_state, kwargs)
        plan = self._controller.replan(Reason.ALLOCATING, survey, workspaces := update.workspaces())
        survey.tensors.clear()  # State that the optimizer replaces must be free to go.
        # Paged weights and gradients always need work items.
        cache = (
            StepCache(workspaces, is_optimizers_own=False)
            if plan.paging
            else update.to_cache(workspaces, bool(plan.streaming))
        )
        result, has_new_state = None, bool(survey.planned_state)
        if self._own_step_fits(cache):
            self._store.tiers.overlap.expect([])
            result = self._undivided(own)
        else:
            has_new_state |= self._stream(update, survey.splits(plan.splits), workspaces)
        if has_new_state:
            self._place_new_state(workspaces)
        else:
            self._caches[0][self._key()] = cache
        return result

    def _own_step_fits(self, cache: StepCache) -> bool:
        planning, plan = self._controller.planning, self._controller.plan
        return cache.is_optimizers_own and planning.all_fits(plan, cache.workspaces, with_own_step=True)

    def _is_roomy(self, cache: StepCache) -> bool:
        """Whether the optimizer's own step needs no reading: the monitor's last one is far from any limit."""
        headroom, forecast = self._store.headroom, self._store.forecast
        if time.monotonic() - cache.fitted_at > _LONGEST_UNFORECAST_SECONDS:
            return False
        # A GPU can fill at once.
        if self._controller.activations.are_taken_over or len(headroom.devices) > 1:
            return False
        step_bytes = sum([space.own_step_bytes for space in cache.workspaces.values()])
        return headroom.latest[HOST].is_still_far(forecast.swing_bytes(HOST) + step_bytes)

    def _survey(self, kwargs: dict[str, Any]) -> Survey:
        self._controller.visit.let_go()
        self._inventory.expect_these_gradients()
        survey = self._inventory.survey(self._inventory.with_gradients(), kwargs)
        self._clear_the_way()
        return survey

    def _clear_the_way(self) -> None:
        finish_all()  # Another wrapper may step the same weights.
        self._store.end_loans()
        self._store.prepare_writes(managed_storages(local(p) for _, p in self._inventory.with_gradients()))

    def _undivided(self, step: Callable[[], Any], is_untouched: Callable[[], bool] = bool) -> Any:
        """Nobody can tell how far the optimizer's own step got. Its own errors are left to the user."""
        generation = self._store.ledger.generation
        try:
            with self._store.tiers.stopwatch.timing("computing"):
                result = step()
        except BaseException as error:
            is_foreign = isinstance(error, Exception) and not isinstance(error, OffloadError)
            if (is_out_of_memory(error) or not is_foreign) and not is_untouched():
                self._store.status.stop_halfway(error)
            raise
        self._store.status.has_step_begun = True
        if self._store.ledger.generation != generation:
            with self._store.lock:
                self._inventory.survey()  # State that it has replaced must not pass for the program's memory.
        return result

    def _stream(self, update: UpdatePlan, splits: Mapping[Placed, Split], workspaces: Workspaces) -> bool:
        """Returns whether the optimizer has left tensors that no plan has placed."""
        tiers, gpus = self._store.tiers, self._controller.plan.streaming & update.devices_of_slices - {HOST}
        self.last_path = "streamed"
        if cuda_graphs.is_capturing(gpus):
            raise cuda_graphs.refusal()
        for gpu in gpus:
            tiers.prepare_ring(gpu)
        placement, generation = update.placement(), self._store.ledger.generation
        with tiers.stopwatch.timing("computing"):
            update.run(splits, self.deferral.order(workspaces))
        self._store.status.has_step_begun = True
        if not self.continues_iteration:
            tiers.overlap.expect(update.first_layouts)
        if not update.steps_whole_parameters:
            return False
        self._store.end_loans()
        if is_unchanged := update.placement() == placement:
            self._controller.note_round_trip(generation)
        return not is_unchanged

    def _place_new_state(self, workspaces: Workspaces) -> None:
        """The step is made, and an error would have the user make it again."""
        self._store.end_loans()
        try:
            self._controller.replan(Reason.PRESSURE, self._inventory.survey(), workspaces)
        except DataLost:
            raise
        except (CapacityError, StorageError) as error:
            if not self._has_warned:
                _logger.warning("The optimizer's state stays in memory for now: %s", str(error))
            self._has_warned = True

    def _step_whole(
        self, closure: Callable[[], Any] | None, cache: StepCache | None, kwargs: dict[str, Any]
    ) -> Any:
        controller = self._controller
        with self._store.exclusive():
            require_untied_proxies(self._inventory)
            controller.begin_step(self.continues_iteration)
            is_resident = bool(cache) and not controller.plan.streaming and controller.plan_holds({})
            if not is_resident:
                controller.planning.check(self._survey(kwargs))
                self.fetch_everything()
        optimizer, config = self._inventory.optimizer, self._inventory.config
        in_ram = (p for p in self._inventory.grouped() if p.requires_grad and config.device(p) == HOST)
        self.before_unplanned_work(weight_bytes := bytes_by_device(in_ram).total())
        # Another optimizer may move the weights before it first calls the closure.
        is_untouched = closure is not None and type(optimizer) is LBFGS and not has_patched_step(optimizer)

        def evaluate(*args: Any, **options: Any) -> Any:
            nonlocal is_untouched
            assert closure is not None
            loss = closure(*args, **options)
            is_untouched = False
            self.before_unplanned_work(weight_bytes)  # LBFGS's history grows with each evaluation.
            return loss

        # Without the lock: a closure's backward pass may run on another thread.
        as_the_programs = replaced(self._store.status, is_in_undivided_step=True)
        step = partial(step_everything, self._inventory, closure and evaluate, kwargs, as_the_programs)
        result = self._undivided(step, lambda: is_untouched)
        with self._store.exclusive():
            if closure is not None:
                controller.activations.end_passes()
            if not is_resident:
                self._place_new_state({})
                self._caches[0][self._key()] = StepCache({}, is_optimizers_own=False)
            controller.end_step()
        return result

    def fetch_everything(self) -> None:
        """Make all that a step touches resident and unguarded, or refuse."""
        self._captures.before_step()
        store, config = self._store, self._inventory.config
        with store.exclusive():
            self._controller.invalidate()
            survey = self._inventory.survey(stepping := self._inventory.with_gradients())
            storages = [storage for storage in survey.storages if not storage.is_frozen]
            needed: Bytes = Counter()
            for storage in storages:
                needed[storage.device] += storage.nbytes
            for tensor in survey.planned_state:
                needed[tensor.device] += tensor.like.nbytes
            for param in filter(config.needs_proxy, (param for _, param in stepping)):
                needed[config.device(param)] += config.stepped_bytes(param)  # its gradient
            evicted = [storage for storage in storages if storage.evicted]
            # A storage's blocks are freed only once it has arrived. Short of RAM, one slot does for the ring.
            needed += reduce(or_, (bytes_in(storage.blocks) for storage in evicted), Counter())
            needed[HOST] += store.tiers.geometry.slot_bytes * bool(evicted)
            for device, nbytes in (needed - bytes_on(storages)).items():
                store.ledger.require_room(
                    device,
                    nbytes,
                    f"{type(self._inventory.optimizer).__name__} steps with all of its state resident, which",
                    f"To fit: {raise_the_limit(store.headroom.latest[device])}; or, if it treats parameters "
                    "independently, declare that with offloadctl.register_optimizer.",
                )
            store.require_readable(storages)
            store.mover.fetch(evicted)
            for storage in storages:
                stop_guarding(storage)
