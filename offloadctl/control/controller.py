"""Makes every decision about placement: it surveys the tensors, plans, and has the plan carried out."""

import logging
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

import torch
from torch import Tensor

from offloadctl.control.activations import Activations
from offloadctl.control.gradients import Gradients
from offloadctl.control.planner import Plan
from offloadctl.control.planning import Planning, Workspaces
from offloadctl.control.visit import StateVisit
from offloadctl.errors import CapacityError
from offloadctl.memory.heap import Thresholds
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import PLACED, Kind, Split, keep_within
from offloadctl.policy.schema import Policy
from offloadctl.tensors.eviction import start_guarding, stop_guarding
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import GpuRefused, split_of
from offloadctl.transfer.store import Store
from offloadctl.units import format_bytes
from offloadctl.update.inventory import Inventory, PlannedTensor, Survey, item_of

_logger = logging.getLogger("offloadctl")


class Reason(Enum):
    """Why a plan is made."""

    WRAPPING = auto()
    """The optimizer is being wrapped. Tensors move both ways, as far as there is room."""
    ALLOCATING = auto()
    """A step or new tensors need room. Tensors move both ways, and a plan that does not fit is refused."""
    PRESSURE = auto()
    """Memory is short. Tensors only leave, as far as there is room below."""


class Controller:
    """Owns the current plan, and evicts. Its methods need `Store.exclusive()` unless they say otherwise."""

    def __init__(self, inventory: Inventory, store: Store, policy: Policy) -> None:
        self.plan = Plan()
        self.generation = 0
        """Changes with the placement and the policy. What a step has cached is valid for one generation."""
        self.paged_devices: set[torch.device] = set()
        """The devices from which some parameter or gradient is offloaded."""
        self.is_asleep = False
        """Whether `sleep()` is in force, during which no tensor comes back."""
        self.gradients = Gradients(inventory, store)
        self.planning = Planning(inventory, store, self.gradients)
        self.activations = Activations(inventory, store, self.planning)
        self.visit = StateVisit(inventory, store, self.gradients.passes)
        self._inventory = inventory
        self._store = store
        self._headroom, self._ledger, self._forecast = store.headroom, store.ledger, store.forecast
        self._geometry = store.tiers.geometry
        self._carried_out_at: int | None = None
        """The ledger's generation at which everything was where the plan wants it."""
        self._held: weakref.WeakSet[ManagedStorage] = weakref.WeakSet()
        """The storages that the plan had to leave in place, because something was using them."""
        self._paged_in_pass: Mapping[torch.device, set[Kind]] = {}
        """The kinds that were paged at the last step. The first pass, which cannot prefetch, has none."""
        self._exhausted: set[torch.device] = set()
        """Devices with nothing left to evict in this iteration, so that hooks need not plan again."""
        self._exhausted_at = 0
        """The ledger's generation then. A weight that the program replaces is something new to evict."""
        self._stateless: set[torch.device] = set()
        """Devices from which no more optimizer state will leave in this iteration."""
        self._has_announced_disk = False
        self.configure(policy)
        store.controller = weakref.ref(self)

    @property
    def policy(self) -> Policy:
        return self.planning.policy

    @property
    def is_saving_ram(self) -> bool:
        """Whether tensors that the CPU computes with are on disk."""
        return HOST in self.plan.streaming and self.plan.managed[HOST] > 0

    def configure(self, policy: Policy) -> None:
        self.planning.configure(policy)
        self.activations.reset_spared()
        self.tune_malloc()
        self.invalidate()

    def invalidate(self) -> None:
        """Have the next step look at every tensor again."""
        self.generation += 1
        self._carried_out_at = None
        self._exhausted.clear()
        self.visit.call_off()

    def tune_malloc(self) -> None:
        """Set malloc's thresholds to suit the limit and the plan. It is safe from any thread."""
        # An engine frees large buffers at each step, which should not stay resident.
        keeps_top = self.is_saving_ram and not (self.paged_devices or self._inventory.engine.has_tensors)
        if self._headroom.is_under_rlimit:
            self._headroom.heap.set_thresholds(Thresholds.UNMAP_FREED)
        else:
            self._headroom.heap.set_thresholds(Thresholds.KEEP_TOP if keeps_top else Thresholds.DEFAULT)

    def replan(
        self, reason: Reason, survey: Survey, workspaces: Workspaces | None = None, extra: Bytes | None = None
    ) -> Plan:
        """Plan, and move the tensors. The `extra` bytes are about to be allocated by someone else."""
        workspaces, extra, must_fit = workspaces or {}, extra or Counter(), reason is Reason.ALLOCATING
        plan = (self.planning.check if must_fit else self.planning.make)(survey, workspaces, extra)
        try:
            self._carry_out(plan, survey, reason)
        except (CapacityError, DiskRefused) as error:
            # A tier has less room than its reading showed: see if the others can do without it.
            if is_of_gpu := isinstance(error, GpuRefused):
                self._treat_gpus_as_full(plan)
            plan = self.planning.make(survey, workspaces, extra, disk_is_full=not is_of_gpu)
            if must_fit and plan.missing_bytes:
                raise self.planning.refusal(plan, extra) from error
            self._carry_out(plan, survey, reason)
            if plan.overfills_disk:
                raise
        return plan

    def _treat_gpus_as_full(self, plan: Plan) -> None:
        """Cap the room of each GPU that could not be filled as planned at what it holds, less its reserve."""
        for device, gauge in self._headroom.read_all().items():
            if device != HOST and (held_bytes := self._ledger.committed_bytes(device)) < plan.totals[device]:
                self._forecast.cap(device, held_bytes - gauge.reserve_bytes)

    def _carry_out(self, plan: Plan, survey: Survey, reason: Reason) -> None:
        """Adopt a plan, move the tensors, and guard those that may have to leave in a pass."""
        if plan.overfills_disk:
            self.plan = replace(self.plan, exhausted=plan.exhausted)
            return
        store, splits = self._store, survey.splits(plan.splits)
        promotes = reason is not Reason.PRESSURE and not self.is_asleep
        early = self.planning.lets_gradients_leave_early(plan)
        gone = [
            storage for storage in survey.storages if storage in survey.gradient_params and storage.evicted
        ]
        if self.gradients.leave_early and not (early or self.is_asleep):
            store.mover.promote({storage: splits[storage] for storage in gone})  # The plan needs their RAM.
        # A storage that is in use goes back to the blocks that it has.
        targets = {storage: splits[storage] for storage in survey.storages if not storage.is_fetched}
        targets |= {storage: split_of(storage) for storage in gone if early}
        if plan.disk_bytes and not self._has_announced_disk:
            self._announce_disk(plan, targets)
        self._adopt(plan, promotes)
        self.gradients.place(survey.gradient_params, splits, early)
        pending = store.mover.pending({s: split for s, split in targets.items() if not store.is_suspect(s)})
        self.activations.sender.follow(plan)
        if pending or survey.planned_state:
            self.activations.idle_blocks.make_way(plan.totals[HOST])
        else:
            self.activations.idle_blocks.give_up_ram(0)
        coming_bytes = sum(max(split.nvme - split_of(s).nvme, 0) for s, split in pending.items())
        store.tiers.disk.expect(coming_bytes + sum(splits[tensor].nvme for tensor in survey.planned_state))
        if pending:
            self._move(pending, promotes)
        for storage in targets:
            # Unguarded, a parameter could not leave in the middle of a pass that has used it.
            if storage.kind == Kind.PARAMETER and storage.device in plan.paging and self.policy.is_adaptive:
                start_guarding(storage)
            elif promotes and (storage.guarded or storage in pending):
                stop_guarding(storage)
        held = (s for s, item in zip(survey.storages, plan.items, strict=False) if not item.movable)
        self._held = weakref.WeakSet(s for s in held if s.kind in self._inventory.movable_kinds)
        is_done = len(targets) == len(survey.storages) and not store.mover.pending(pending)
        if is_done and (promotes or not any(storage.guarded for storage in targets)):
            self._carried_out_at = self._ledger.generation

    def _adopt(self, plan: Plan, promotes: bool) -> None:
        """Make this the current plan, and tell the ledger, the forecast and the pager."""
        if plan.paging:
            self._headroom.heap.tolerated_bytes = 0
        if plan.splits != self.plan.splits and (plan.streaming or self.plan.streaming):
            self.generation += 1
        self.plan, self._carried_out_at = plan, None
        # No pass allocates an engine's gradients, and a quota for them would hide a part of its peak.
        self._ledger.gradient_quota = Counter() if self._inventory.engine.gradients else plan.gradient_totals
        self._forecast.largest_paged = plan.largest_paged
        self.paged_devices = set(plan.paging) | (set() if promotes else self.paged_devices)
        reserves = (self._headroom.latest[d].reserve_bytes for d in self.paged_devices or plan.managed)
        self._store.pager.fit_window(min(reserves, default=0))

    def _announce_disk(self, plan: Plan, targets: Mapping[ManagedStorage, Split]) -> None:
        frozen = (storage for storage in targets if storage.is_frozen)
        folders = ", ".join(map(str, self.planning.disk_budget.folders))
        written_bytes = plan.disk_bytes - sum(targets[storage].nvme for storage in frozen)
        news = (
            f"is keeping {format_bytes(plan.disk_bytes)} in {folders}, "
            f"and writes {format_bytes(written_bytes)} there at every step"
        )
        if next(self._inventory.grouped(), None) is None:  # A model is being built, and more will follow.
            news = f"has begun to keep weights in {folders}"
        level = logging.INFO if self.policy.nvme.path else logging.WARNING
        _logger.log(level, "offloadctl %s. Choose the folder with nvme.path.", news)
        self._has_announced_disk = True

    def _move(self, targets: Mapping[ManagedStorage, Split], promotes: bool) -> None:
        """Demote and then promote, releasing caches in between so that the freed memory can be used."""
        # Emptying a GPU's cache stops the device, and the next gradients will want the memory of these.
        kinds = {d: PLACED if d == HOST else (Kind.PARAMETER, Kind.OPTIMIZER) for d in self._headroom.devices}
        before = {device: self._ledger.held_bytes(device, kinds[device]) for device in kinds}
        with self._store.tiers.stopwatch.timing("moving"):
            self._store.mover.demote(targets)
            for device, held_bytes in before.items():
                if self._ledger.held_bytes(device, kinds[device]) < held_bytes:
                    self._headroom.release_caches(device)
            if promotes:
                self._store.mover.promote(targets)
        self._headroom.heap.lower_peak(before[HOST] - self._ledger.held_bytes(HOST, PLACED))

    def plan_holds(self, workspaces: Workspaces) -> bool:
        """Whether everything is where the plan wants it, and planning again would give the same."""
        if self._carried_out_at is None or self.paged_devices != self.plan.paging.keys():
            return False
        if self.paged_devices and not self._is_model_as_planned():
            return False
        if self.policy.is_adaptive and not self.plan.streaming:
            # Where the tensors are does not depend on which they are, so the ledger may have changed.
            return self.planning.all_fits(self.plan, workspaces)
        if self._carried_out_at != self._ledger.generation or any(s.can_move() for s in self._held):
            return False
        return self.planning.would_repeat(self.plan, workspaces)

    def _is_model_as_planned(self) -> bool:
        if self._inventory.engine.has_tensors:  # Its gradients come and go unseen.
            return False
        return not self._inventory.has_new_weights() and self.gradients.are_as_planned()

    def note_round_trip(self, generation: int) -> None:
        """Every storage that has moved since this generation of the ledger is back where it was."""
        if self._carried_out_at == generation:
            self._carried_out_at = self._ledger.generation

    def begin_step(self, continues_iteration: bool) -> None:
        """Learn from the iteration that has ended, unless this is an engine's further call in one step."""
        if continues_iteration:
            self._forecast.continue_step()
        else:
            self.planning.paged_in_peak = self._paged_in_pass
            self.activations.end_iteration(self.plan)
            self.gradients.end_iteration()
            if self.gradients.leave_early and self.gradients.keep_coming_back:
                self.invalidate()
            wanted_ram_bytes = self.plan.totals[HOST] + self.plan.disk_bytes * self.policy.is_adaptive
            self._forecast.begin_step(wanted_ram_bytes, self.is_saving_ram)

    def end_step(self) -> None:
        self._paged_in_pass, self._exhausted, self._stateless = self.plan.paging, set(), set()
        self.gradients.end_step(self.plan if self.policy.is_adaptive else Plan())
        self.tune_malloc()
        self.free_staging()

    def free_staging(self) -> None:
        """Between steps, keep the host's ring only while it is in use and there is room for it."""
        tiers, plan = self._store.tiers, self.plan
        for device in () if self._store.unfinished.has_work else self._headroom.devices:
            is_used = device == HOST and (HOST in plan.streaming or self.policy.update_on == "cpu")
            needed_bytes = plan.totals[device] + 2 * self._geometry.ring_bytes(device)
            if not is_used or self._forecast.room(device).hard_peak_bytes < needed_bytes:
                tiers.drop_ring(device)
        if not plan.disk_bytes:
            tiers.disk.rest()

    def create(
        self, tensors: Sequence[PlannedTensor], spared: Bytes | None = None
    ) -> dict[PlannedTensor, Tensor]:
        """Return unfilled tensors, each in the tier that has room, leaving `spared` free if possible."""
        self._headroom.release_caches()
        survey = self._inventory.survey(also=tensors)
        if spared and not self.planning.make(survey, {}, spared).fits:
            spared = None
        splits = survey.splits(self.replan(Reason.ALLOCATING, survey, extra=spared).splits)
        return {t: self._store.empty(t.like, t.device, splits[t], t.kind) for t in tensors}

    def admit(self, storage: ManagedStorage) -> None:
        """Offload a weight that has just been loaded, if RAM is short or the fixed shares use the disk.

        No plan is made, since readings do not yet show the weights that are still to come.
        """
        if (placement := self.policy.placement) == "adaptive":
            # The next weight is resident twice for a moment, and may need the ring.
            needed_bytes = 2 * storage.nbytes + self._geometry.ring_bytes(HOST)
            stays = self._headroom.read(HOST).spare_bytes >= needed_bytes
        else:
            stays = not placement.nvme
        if not stays and self.planning.disk_budget.folders:
            self._store.mover.demote({storage: Split(0, 0, storage.nbytes)})
            self._headroom.heap.trim_holes(self._geometry.slot_bytes)

    def _short_of(self, needed: Bytes) -> dict[torch.device, int]:
        """Return the devices whose reserve these bytes would touch, each with the size of that reserve."""
        return {d: g.reserve_bytes for d, g in self._headroom.read_all().items() if g.spare_bytes < needed[d]}

    def reserve(self, needed: Bytes) -> bool:
        """Evict until these bytes and the activations' margin fit. Returns whether a plan moved anything.

        It is for use between steps, and needs only `Store.lock`. It raises if a limit is broken even so.
        """
        has_moved, margin = False, +self.activations.margin()
        needed = needed + margin
        if self._store.status.is_in_undivided_step:  # The step around it needs everything else resident.
            self.activations.relieve(needed, self._headroom.devices)
            return False
        self.activations.idle_blocks.give_up_ram(needed[HOST])
        if self._store.unfinished.has_work and self._short_of(needed):
            self._store.drain()
        # State travels once a step and activations once a pass, so it leaves first.
        self.activations.relieve(needed, filter(self._is_stateless, self._headroom.devices))
        # Paging needs room of its own, so weights that left for too high a guess might never come back.
        for gpu in filter(self._is_stateless, margin.keys() - {HOST}):
            needed[gpu] -= margin[gpu] - self._forecast.measured_margin(gpu, margin[gpu])
        if self._exhausted_at != self._ledger.generation:
            self._exhausted.clear()
        is_worth_trying = not self._short_of(needed).keys() <= self._exhausted
        if is_worth_trying or any(gauge.hard_bytes < 0 for gauge in self._headroom.latest.values()):
            with self._store.exclusive():
                extra = self._extra_to_evict_for(needed)
                has_moved = bool(extra) and self._evict_in_pass(extra)
            self.activations.relieve(needed, extra)
        for device, gauge in list(self._headroom.latest.items()):
            if gauge.hard_bytes < 0:
                self._store.tiers.drop_ring(device)
                self.require_room(device, 0)
        return has_moved

    def _extra_to_evict_for(self, needed: Bytes) -> Bytes:
        """Return what a new plan must leave free on each device that is short of these bytes."""
        # What only malloc keeps is no reason to evict. A GPU's cache reads as free already.
        self._headroom.release_caches(HOST)
        extra: Bytes = Counter()
        for device, reserve_bytes in self._short_of(needed).items():
            # The plan keeps room for promised gradients by itself. A little more than is missing goes, or
            # the very next layer would have to stop again.
            unpromised_bytes = max(needed[device] - self._ledger.promised_bytes(device), 0)
            extra[device] = unpromised_bytes + reserve_bytes // 4
        return extra

    def _evict_in_pass(self, extra: Bytes) -> bool:
        """Evict, and remember the outcome for the rest of the iteration. Returns whether anything left."""
        has_moved = self._evict(extra)
        self._exhausted |= extra.keys() & (self.plan.exhausted if self.policy.is_adaptive else extra)
        self._exhausted_at = self._ledger.generation
        if has_moved:
            for device in extra:
                self._forecast.cap(device, self._ledger.committed_bytes(device))
        else:
            self._stateless.update(extra)
        return has_moved

    def _is_stateless(self, device: torch.device) -> bool:
        """Whether the device has no optimizer state left that would leave."""
        is_spent = device in self._stateless or device in self._exhausted
        return is_spent or not self._ledger.held_bytes(device, [Kind.OPTIMIZER])

    def require_room(self, device: torch.device, nbytes: int) -> None:
        """Raise `CapacityError` if the program's next bytes would break a limit. It needs `Store.lock`."""
        if missing_bytes := self._ledger.missing_bytes(device, nbytes):
            raise self.planning.lack_of_memory(device, missing_bytes, self._ledger.held_bytes(device, PLACED))

    def _evict(self, extra: Bytes) -> bool:
        """Replan with these bytes left free. Returns whether anything moved."""
        before = self._store.mover.moved_bytes
        if self.policy.is_adaptive:
            # The pass may yet fit in the reserve. If the disk stays so, the next step will say it.
            with suppress(CapacityError, DiskRefused):
                self.replan(Reason.PRESSURE, self._inventory.survey(), extra=extra)
            self.free_staging()
        return self._store.mover.moved_bytes > before

    def shed(self, devices: list[torch.device], share: float) -> bool:
        """Evict this share of the devices' tensors after a failed allocation. Returns whether any left."""
        self._headroom.release_caches()
        self._inventory.survey()
        before = {device: self._ledger.committed_bytes(device, PLACED) for device in devices}
        for device in devices:
            self._forecast.cap(device, int(self._ledger.committed_bytes(device) * (1 - share)))
        self._evict(Counter())
        return any(self._ledger.committed_bytes(device, PLACED) < was for device, was in before.items())

    def spill(self) -> None:
        """Move offloaded blocks from RAM to disk. The monitor calls it under `Store.lock`.

        It evicts no resident storage, which the training thread may be using.
        """
        self._store.unfinished.finish_quietly()
        self._store.tiers.overlap.land_writes()
        if self.activations.idle_blocks.give_up_ram(0):
            return
        splits = {s: split_of(s) for s in list(self._store.storages) if s.state is State.OFFLOADED}
        in_ram = [item_of(s, True)._replace(nbytes=split.cpu) for s, split in splits.items()]
        if not (self.policy.is_adaptive and (ram_bytes := sum(item.nbytes for item in in_ram))):
            return
        gauge, disk = self._headroom.read(HOST), self.planning.read_disk(self.plan.items)
        free_bytes = disk.room_bytes - sum(self._store.tiers.disk.bytes_by_folder().values())
        # Cuts fall between extents, so up to one more leaves.
        quota = ram_bytes - min(
            gauge.reserve_bytes // 2 - gauge.spare_bytes, free_bytes - self._geometry.extent_bytes
        )
        kept = keep_within([item.nbytes for item in in_ram], in_ram, quota, self._geometry.extent_bytes)
        targets = {
            storage: Split(split.gpu, stays, split.nvme + split.cpu - stays)
            for (storage, split), stays in zip(splits.items(), kept, strict=True)
            if stays < split.cpu
        }
        with self._forecast.paused(), self._store.tiers.stopwatch.timing("moving"):
            self._store.mover.demote(targets)
