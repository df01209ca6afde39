"""One optimizer step: as the optimizer's own where that fits, and streamed where it does not."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from offloadctl.control import shortfall
from offloadctl.control.captures import Captures
from offloadctl.control.controller import Controller
from offloadctl.control.planner import Plan
from offloadctl.control.precedents import Precedents, Routine, Settled
from offloadctl.control.pressure import seconds_until_near
from offloadctl.control.rescue import is_out_of_memory
from offloadctl.errors import CapacityError, OffloadError, StorageError
from offloadctl.memory.headroom import Gauge
from offloadctl.tensors import cuda_graphs
from offloadctl.tensors.registry import managed_storage, managed_storages
from offloadctl.tensors.shards import local
from offloadctl.tiers.disk_io import DataLost
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import home_tier
from offloadctl.transfer.store import Store
from offloadctl.update.inner import own_step
from offloadctl.update.inventory import Inventory, Survey
from offloadctl.update.plan import Shortcuts, StreamedUpdate, Workspace
from offloadctl.update.resident_adam import resident_step
from offloadctl.update.units import may_communicate
from offloadctl.update.whole import step_everything

_logger = logging.getLogger("offloadctl")
# Memory that the program has freed shows as room only once malloc has given it back.
_CACHE_RELEASE_STEPS = 4


class Stepper:
    def __init__(self, inventory: Inventory, store: Store, controller: Controller) -> None:
        self.steps = 0
        self.last_mode = "own"
        self.continues_iteration = False
        self._inventory = inventory
        self._store = store
        self._headroom = store.headroom
        self._controller = controller
        self._workspaces: dict[torch.device, Workspace] = {}
        self._precedents = Precedents(inventory, store.mover, controller)
        self._captures = Captures(inventory, store)
        self._has_warned = False

    def unsettle(self) -> None:
        """Have the next step look at every tensor again."""
        self._precedents.forget()

    def _observe(self, gauges: Mapping[torch.device, Gauge]) -> None:
        outlook = self._controller.outlook
        (outlook.step_continued if self.continues_iteration else outlook.step_began)(gauges)

    def _own_step_fits(self, totals: dict[torch.device, int]) -> bool:
        for device in self._headroom.devices:
            outlook = self._controller.outlook.of(device)
            step_bytes = outlook.at_step_bytes - self._workspaces.get(device, Workspace()).own_step_bytes
            if totals.get(device, 0) > min(outlook.at_peak_bytes, step_bytes):
                return False
        return True

    def _safe_seconds(self, gauges: Mapping[torch.device, Gauge]) -> float:
        if len(gauges) > 1:  # A GPU can fill at once.
            return 0
        spare_bytes = gauges[HOST].lowest_spare_bytes - self._workspaces.get(HOST, Workspace()).own_step_bytes
        return seconds_until_near(gauges[HOST], spare_bytes)

    def step(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any], is_divisible: bool) -> Any:
        self._captures.before_step()
        self.continues_iteration = self._precedents.begin_call()
        self._store.status.has_step_begun = self.continues_iteration
        if is_divisible and not may_communicate(self._inventory.optimizer):
            result = self._step_divisible(kwargs)
        else:
            result = self._step_indivisible(closure, kwargs)
        self.steps += not self.continues_iteration
        return result

    def _step_divisible(self, kwargs: dict[str, Any]) -> Any:
        with self._store.lock:
            settled, step = self._precedents.settled.get(self._precedents.signature()), None
            if settled is not None:
                self._workspaces, self.last_mode = settled.workspaces, "own"
                own = partial(own_step, self._inventory.optimizer, **kwargs)
                step = resident_step(self._inventory) if settled.is_native else own
                if step and time.monotonic() < settled.trusted_until:
                    return self._undivided(step)
            with self._headroom.paused(recount=False) as gauges:
                self._observe(gauges)
                if settled and step and self._own_step_fits(self._headroom.held_bytes):
                    settled.trusted_until = time.monotonic() + self._safe_seconds(gauges)
                    return self._undivided(step)
                del step
                with self._store.working():
                    return None if self._repeat(kwargs) else self._plan_and_step(kwargs)

    def _repeat(self, kwargs: dict[str, Any]) -> bool:
        """Step by the routine, if there is one and it still holds."""
        if (routine := self._precedents.take_routine()) is None:
            return False
        self._clear_the_way()
        if routine.disk_bytes != self._store.tiers.disk.bytes_by_folder():
            return False
        if not self.continues_iteration:
            self._store.tiers.read_ahead()  # Where no hook of backward did, as for an engine's masters.
        stepping = self._inventory.with_gradients()
        update = StreamedUpdate(self._inventory, self._store, stepping, (), kwargs, routine.shortcuts)
        if update.has_surprises or not self._controller.planner.still_holds(routine.plan, routine.workspaces):
            return False
        self._workspaces = routine.workspaces
        self._stream(update, routine.plan)
        self._after(routine.plan)
        routine.uses_left -= 1
        self._precedents.keep_routine(routine)
        return True

    def _stream(self, update: StreamedUpdate, plan: Plan) -> None:
        self.last_mode = "streamed"
        self._prepare_rings(plan.streaming & update.devices_of_slices - {HOST})
        with self._store.tiers.stopwatch.timing("computing"):
            update.run(plan.planned)
        self._store.status.has_step_begun = True
        if not self.continues_iteration:
            self._store.tiers.overlap.expect(update.first_layouts)

    def _survey(self, kwargs: dict[str, Any]) -> Survey:
        self._inventory.expect_these_gradients()
        survey = self._inventory.survey(self._inventory.with_gradients(), kwargs)
        self._clear_the_way()
        return survey

    def _clear_the_way(self) -> None:
        self._store.end_loans()
        self._store.prepare_writes(managed_storages(local(p) for _, p in self._inventory.with_gradients()))

    def _plan_and_step(self, kwargs: dict[str, Any]) -> Any:
        self._precedents.settled.pop(self._precedents.signature(), None)
        survey = self._survey(kwargs)
        stepping = self._inventory.with_gradients()
        update = StreamedUpdate(
            self._inventory, self._store, stepping, survey.planned_state, kwargs, Shortcuts()
        )
        self._workspaces = update.workspaces()
        plan = self._controller.rebalance(survey, self._workspaces)
        # State that the optimizer replaces must be free to go.
        survey.tensors.clear()
        all_fits = not plan.streaming and self._own_step_fits(plan.totals)
        is_own, result = all_fits and update.is_optimizers_own, None
        if is_own:
            self.last_mode = "own"
            self._store.tiers.overlap.expect([])
            result = self._undivided(lambda: own_step(self._inventory.optimizer, **kwargs))
        else:
            self._stream(update, plan)
        is_untidy = survey.planned_state or (update.steps_whole_parameters and not is_own)
        if is_untidy:
            plan = self._tidy()
        self._after(plan)
        # Under fixed shares, what is held in place has to leave as soon as it can.
        is_lasting = self._controller.is_adaptive or all(item.movable for item in plan.items)
        if is_lasting and (is_own or (all_fits and update.is_all_native)):
            self._precedents.settle(Settled(self._workspaces, is_native=not is_own))
        if not (
            is_own or is_untidy or plan.paging or any(storage.is_visiting for storage in survey.storages)
        ):
            self._remember(plan, update)
        return result

    def _remember(self, plan: Plan, update: StreamedUpdate) -> None:
        disk_bytes = self._store.tiers.disk.bytes_by_folder()
        # Without its storages, whose blocks it must not keep alive.
        plan = replace(plan, storages={})
        self._precedents.keep_routine(Routine(plan, self._workspaces, update.shortcuts(), disk_bytes))

    def _undivided(self, step: Callable[[], Any]) -> Any:
        """Nobody can tell how far the optimizer's own step got. Its own errors are left to the user."""
        try:
            with self._store.tiers.stopwatch.timing("computing"):
                result = step()
        except BaseException as error:
            if isinstance(error, OffloadError) or not isinstance(error, Exception) or is_out_of_memory(error):
                self._store.status.stop_halfway(error)
            raise
        self._store.status.has_step_begun = True
        return result

    def _prepare_rings(self, gpus: set[torch.device]) -> None:
        if cuda_graphs.is_capturing(gpus):
            raise cuda_graphs.refusal()
        for device in gpus:
            self._store.tiers.prepare_ring(device)

    def _tidy(self) -> Plan:
        """Place whatever state the step created unforeseen."""
        self._store.end_loans()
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
        if plan.streaming:
            self._precedents.settled.clear()
        if plan.streaming and self._controller.is_adaptive and self.steps % _CACHE_RELEASE_STEPS == 0:
            self._headroom.release_caches(HOST)

    def _step_indivisible(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        """For optimizers that need all their state at once. It is parked between steps."""
        self.last_mode, self._workspaces = "own", {}
        is_settled = self._precedents.signature() in self._precedents.settled
        if is_settled and self._own_step_fits(self._headroom.held_bytes):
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
                if not plan.streaming:
                    self._precedents.settle(Settled(self._workspaces))
        return result

    def fetch_everything(self) -> None:
        self._captures.before_step()
        with self._store.working():
            self.unsettle()
            survey = self._inventory.survey(self._inventory.with_gradients())
            frozen = {managed_storage(p) for p in self._inventory.model_params() if not p.requires_grad}
            storages = [storage for storage in survey.storages if storage not in frozen]
            self._headroom.recount()
            needed: Counter[torch.device] = Counter()
            for storage in storages:
                needed[storage.device] += storage.nbytes
            for tensor in survey.planned_state:
                needed[tensor.device] += tensor.like.nbytes
            config = self._inventory.config
            for _, param in self._inventory.with_gradients():
                if config.needs_proxy(param):
                    # Its gradient in the update's precision.
                    needed[config.device(param)] += local(param).numel() * config.dtype(param).itemsize
            for device, nbytes in needed.items():
                if nbytes > (room_bytes := self._controller.outlook.of(device).hard_now_bytes):
                    name, gauge = type(self._inventory.optimizer).__name__, self._headroom.read(device)
                    raise shortfall.of_undivided_step(name, home_tier(device), nbytes, room_bytes, gauge)
            self._store.require_readable(storages)
            self._store.mover.fetch([storage for storage in storages if storage.evicted])
            for storage in storages:
                storage.stop_guarding()
