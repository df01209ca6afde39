"""One optimizer step: as the optimizer's own where that fits, and streamed where it does not."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offloadctl.errors import CapacityError, OffloadError, StorageError
from offloadctl.runtime import shortfall
from offloadctl.runtime.controller import Controller
from offloadctl.runtime.headroom import Gauge
from offloadctl.runtime.inner import own_step
from offloadctl.runtime.inventory import Inventory, Survey
from offloadctl.runtime.mover import home_tier
from offloadctl.runtime.planner import Plan
from offloadctl.runtime.rescue import is_out_of_memory
from offloadctl.runtime.store import Store
from offloadctl.runtime.update import StreamedUpdate, Workspace
from offloadctl.runtime.whole_update import step_everything
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import local
from offloadctl.tiers.disk_io import DataLost
from offloadctl.tiers.tiers import HOST

_logger = logging.getLogger("offloadctl")
# Memory that the program has freed shows as room only once malloc has given it back.
_CACHE_RELEASE_STEPS = 4


class Stepper:
    def __init__(self, inventory: Inventory, store: Store, controller: Controller) -> None:
        self.steps = 0
        self.last_mode = "own"
        self._inventory = inventory
        self._store = store
        self._headroom = store.headroom
        self._controller = controller
        self._workspaces: dict[torch.device, Workspace] = {}
        self._settled: tuple[object, ...] | None = None
        self._has_warned = False
        self._stepped_in_iteration: set[int] = set()
        self.continues_iteration = False

    def note_call(self) -> None:
        """ZeRO calls `step` several times an iteration, each time with other parameters in the groups."""
        present = {id(param) for _, param in self._inventory.params()}
        self.continues_iteration = bool(self._stepped_in_iteration) and present.isdisjoint(
            self._stepped_in_iteration
        )
        self._stepped_in_iteration = (
            present | self._stepped_in_iteration if self.continues_iteration else present
        )

    def _observe(self, gauges: Mapping[torch.device, Gauge]) -> None:
        outlook = self._controller.outlook
        (outlook.step_continued if self.continues_iteration else outlook.step_began)(gauges)

    def unsettle(self) -> None:
        """Have the next step look at every tensor again."""
        self._settled = None

    def _signature(self) -> tuple[object, ...]:
        with_gradients = [id(param) for _, param in self._inventory.with_gradients()]
        return with_gradients, len(self._inventory.optimizer.state), self._store.mover.moved_bytes

    def _own_step_fits(self, totals: dict[torch.device, int]) -> bool:
        for device in self._headroom.devices:
            outlook = self._controller.outlook.of(device)
            step_bytes = outlook.at_step_bytes - self._workspaces.get(device, Workspace()).own_step_bytes
            if totals.get(device, 0) > min(outlook.at_peak_bytes, step_bytes):
                return False
        return True

    def step_divisible(self, kwargs: dict[str, Any]) -> Any:
        """For optimizers whose step can be divided."""
        if self._settled == self._signature():
            with self._store.lock, self._headroom.paused(recount=False) as gauges:
                self._observe(gauges)
                if self._own_step_fits(self._headroom.held_bytes):
                    return self._undivided(lambda: own_step(self._inventory.optimizer, **kwargs))
                return self._plan_and_step(kwargs)
        with self._store.working() as gauges:
            self._observe(gauges)
            return self._plan_and_step(kwargs)

    def _survey(self, kwargs: dict[str, Any]) -> Survey:
        self._settled = None
        self._inventory.expect_these_gradients()
        survey = self._inventory.survey(self._inventory.with_gradients(), kwargs)
        self._store.end_loans()
        return survey

    def _plan_and_step(self, kwargs: dict[str, Any]) -> Any:
        with self._store.working():
            survey = self._survey(kwargs)
            update = StreamedUpdate(
                self._inventory, self._store, self._inventory.with_gradients(), survey.unborn_state, kwargs
            )
            self._workspaces = update.workspaces()
            plan = self._controller.rebalance(survey, self._workspaces)
            # State that the optimizer replaces must be free to go.
            survey.tensors.clear()
            is_own = not (plan.streaming or update.needs_stand_ins) and self._own_step_fits(plan.totals)
            self.last_mode = "own" if is_own else "streamed"
            result = None
            if is_own:
                result = self._undivided(lambda: own_step(self._inventory.optimizer, **kwargs))
            else:
                self._prepare_rings(plan.streaming & update.devices_of_slices - {HOST})
                with self._store.tiers.stopwatch.timing("computing"):
                    update.run(plan.unborn)
            if not self.continues_iteration:
                self._store.tiers.overlap.expect(update.first_layouts)
            if survey.unborn_state or (update.steps_whole_parameters and not is_own):
                plan = self._tidy()
            self._after(plan)
            if is_own:
                self._settled = self._signature()
            return result

    def _undivided(self, step: Callable[[], Any]) -> Any:
        """Nobody can tell how far the optimizer's own step got. Its own errors are left to the user."""
        try:
            with self._store.tiers.stopwatch.timing("computing"):
                return step()
        except BaseException as error:
            if isinstance(error, OffloadError) or not isinstance(error, Exception) or is_out_of_memory(error):
                self._store.status.stop_halfway(error)
            raise

    def _prepare_rings(self, gpus: set[torch.device]) -> None:
        for device in gpus:
            if torch.get_device_module(device).is_current_stream_capturing():
                raise OffloadError("A step with offloaded state cannot be captured in a CUDA graph.")
            self._store.tiers.prepare_ring(device)

    def _tidy(self) -> Plan:
        """Place whatever state the step created unforeseen."""
        self._store.settle()
        survey = self._inventory.survey()
        plan = self._controller.planner.plan(survey, self._workspaces)
        try:
            self._controller.carry_out(plan, promote=False)
        except DataLost:
            raise
        except (CapacityError, StorageError) as error:
            # The step is made, and an error would have the user make it again.
            if not self._has_warned:
                _logger.warning("The optimizer's state stays in memory for now: %s", str(error))
            self._has_warned = True
        return plan

    def _after(self, plan: Plan) -> None:
        self._controller.rest_rings(plan)
        if plan.streaming and self._controller.is_adaptive and self.steps % _CACHE_RELEASE_STEPS == 0:
            self._headroom.release_caches(HOST)

    def step_indivisible(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        """For optimizers that need all their state at once. It is parked between steps."""
        self.last_mode, self._workspaces = "own", {}
        if self._settled == self._signature() and self._own_step_fits(self._headroom.held_bytes):
            with self._headroom.paused(recount=False) as gauges:
                self._observe(gauges)
                return self._undivided(lambda: step_everything(self._inventory, closure, kwargs))
        with self._headroom.paused() as gauges:
            with self._store.working():
                self._observe(gauges)
                if shortfall_error := self._controller.planner.plan(self._survey(kwargs)).shortfall:
                    raise shortfall_error
                self.fetch_everything()
            # Without the lock: a closure's backward pass may run on another thread.
            result = self._undivided(lambda: step_everything(self._inventory, closure, kwargs))
            with self._store.working():
                self._after(plan := self._tidy())
                self._settled = None if plan.streaming else self._signature()
        return result

    def fetch_everything(self) -> None:
        with self._store.working():
            self._settled = None
            survey = self._inventory.survey(self._inventory.with_gradients())
            frozen = {managed_storage(p) for p in self._inventory.model_params() if not p.requires_grad}
            storages = [storage for storage in survey.storages if storage not in frozen]
            self._headroom.recount()
            needed: Counter[torch.device] = Counter()
            for storage in storages:
                needed[storage.device] += storage.nbytes
            for tensor in survey.unborn_state:
                needed[tensor.device] += tensor.like.nbytes
            arithmetic = self._inventory.arithmetic
            for _, param in self._inventory.with_gradients():
                if arithmetic.needs_stand_in(param):
                    # Its gradient in the update's precision.
                    needed[arithmetic.device(param)] += (
                        local(param).numel() * arithmetic.dtype(param).itemsize
                    )
            for device, nbytes in needed.items():
                if nbytes > (room_bytes := self._controller.outlook.of(device).hard_now_bytes):
                    name, gauge = type(self._inventory.optimizer).__name__, self._headroom.read(device)
                    raise shortfall.of_undivided_step(name, home_tier(device), nbytes, room_bytes, gauge)
            self._store.require_readable(storages)
            self._store.mover.fetch([storage for storage in storages if storage.evicted])
            for storage in storages:
                storage.stop_guarding()
