"""Reacts to memory running short between steps, when the monitor or a hook of `Watch` calls."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from offloadctl.control.controller import Controller
from offloadctl.control.deferral import Deferral
from offloadctl.control.refusals import Refusals
from offloadctl.control.watch import Watch
from offloadctl.errors import OffloadError
from offloadctl.memory.headroom import FASTEST_GROWTH_BYTES_PER_SECOND, NEAR_LIMIT_BYTES, Gauge
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.tensors.cuda_graphs import is_capturing
from offloadctl.tensors.predicates import is_dense_and_real
from offloadctl.tensors.shards import local
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import TIED_GRADIENTS, Inventory, bytes_by_device

_SHORTEST_SECONDS, _USUAL_SECONDS = 0.005, 0.05
# A destructor may run under a lock that the monitor needs, so it waits for that thread only so long.
_LONGEST_STEP_SECONDS = 10
# Evicting less of a GPU than this would rescue too little to be worth a hook on every module.
_WORTHWHILE_GPU_SHARE = 0.05
# Readings per iteration while all memory is spare. They grow more frequent as it fills, up to every hook.
_CHECKS_WHEN_EMPTY = 16


def _after_drop(watch: Watch, store: "weakref.ref[Store]") -> None:
    """Stop watching once the wrapper is collected, and wait for the monitor to end an unfinished step.

    That step keeps the model alive, whose memory the program may want at once.
    """
    watch.stop(wait=False)
    if (alive := store()) and alive.unfinished.has_work and not alive.status.is_forked:
        watch.wait_for_monitor(_LONGEST_STEP_SECONDS)


class Pressure:
    """Decides when to read memory in a pass, and has the controller make room before it is needed."""

    def __init__(
        self,
        inventory: Inventory,
        store: Store,
        controller: Controller,
        deferral: Deferral,
        on_eviction: Callable[[str], None],
    ) -> None:
        self._inventory = inventory
        self._store = store
        self._headroom, self._forecast = store.headroom, store.forecast
        self._controller = controller
        self._deferral = deferral
        self._on_eviction = on_eviction
        self._hook_calls = self._calls_at_sample = 0
        self._is_setting_up = True
        self._generation = -1
        self._most_before_backward_bytes = -1
        """The program bytes up to which an engine's backward pass is known to have room."""
        self.on_sample: Callable[[], None] = lambda: None
        """Called on the monitor's thread, under the lock."""
        self._watch = Watch(self, weakref.WeakMethod(store.cancel_transfers))
        self.refusals = Refusals(inventory, store, controller, self._watch)
        weakref.finalize(self, _after_drop, self._watch, weakref.ref(store)).atexit = False
        self.after_step()
        self._watch.start()

    def weights(self) -> list[Tensor]:
        return self._inventory.all_params()

    def recognise(self, model: nn.Module) -> None:
        """Count this model's modules as the wrapper's own, although the optimizer has other tensors."""
        self._watch.own.add(list(model.parameters()))

    def _is_near_limit(self, device: torch.device, gauge: Gauge) -> bool:
        """Whether the device needs hooks. A GPU can fill at once, so it does whenever evicting could help."""
        if device != HOST:
            is_worthwhile = (
                self._controller.plan.managed[device] >= _WORTHWHILE_GPU_SHARE * gauge.binding.limit_bytes
            )
            return is_worthwhile or self._controller.activations.may_move
        return gauge.spare_bytes - self._forecast.swing_bytes(HOST) < NEAR_LIMIT_BYTES

    def after_step(self) -> None:
        """Prepare for the next iteration: decide on hooks, what to keep free, and how often to trim."""
        self.refusals.end_iteration()
        controller, gauges = self._controller, dict(self._headroom.latest)
        self._iteration_has_begun = False
        self._calls_per_iteration, self._hook_calls, self._next_check = self._hook_calls, 0, 0.0
        is_first = not self._forecast.is_measured
        self._is_setting_up &= is_first
        # Until a peak is known, room is kept for what backward can take at once.
        pages_first = is_first and Kind.PARAMETER in self._inventory.movable_kinds
        if self._generation != controller.generation or is_first:
            self._generation, self._spike_bytes = controller.generation, self._gradient_spikes()
            self._watch.track_weights(self.weights() if self._headroom.has_own_ram_limit else None)
        self._kept_free = self._spike_bytes if pages_first else Counter()
        is_near = any(self._is_near_limit(*pair) for pair in gauges.items())
        self._watches_heap = controller.is_saving_ram or (is_near and controller.plan.managed[HOST] > 0)
        has_holes = self._watches_heap and not (is_first or controller.paged_devices)
        self._headroom.heap.tolerated_bytes = self._room_for_holes() if has_holes else 0
        is_offloading = bool(controller.plan.streaming or controller.paged_devices)
        is_offloading |= controller.activations.will_leave
        is_near |= bool(self.refusals.crossings.excess_bytes)
        self._watch.after_step(is_near or is_offloading or bool(self._store.tiers.disk.engine_in_use))

    def _room_for_holes(self) -> int:
        """Return how large the holes in malloc's heap may grow before they are trimmed.

        A trim costs page faults, which is slower than having a little more state on disk.
        """
        room = self._forecast.room(HOST, self._headroom.latest[HOST])
        nbytes = room.peak_bytes - self._store.ledger.committed_bytes(HOST)
        if self._controller.is_saving_ram:
            # Until a peak has shown them, they come on top of the planned one, so the reserve must hold them.
            nbytes += room.reserve_bytes * 3 // 4
            nbytes = min(nbytes, self._spike_bytes[HOST], self._controller.plan.managed[HOST] // 2)
            nbytes += room.hole_bytes * self._controller.policy.is_adaptive  # Those that a peak has shown.
        return max(nbytes, 0)

    def _gradient_spikes(self) -> Bytes:
        """Return the most that backward can allocate for gradients between two hooks, on each device."""
        spikes: Bytes = Counter()
        for shard in filter(is_dense_and_real, map(local, self._inventory.trainable())):
            spikes[shard.device] = max(spikes[shard.device], TIED_GRADIENTS * shard.nbytes)
        return spikes

    def monitor(self) -> float:
        """Take one sample on the monitor's thread, spill if RAM is short, and return the seconds to wait."""
        if self._forecast.is_paused or not self._store.lock.acquire(blocking=False):
            return _USUAL_SECONDS / 2
        try:
            self.on_sample()
            gauge = self._headroom.read(HOST)
            self._controller.tune_malloc()
            if self._is_near_limit(HOST, gauge) or self.refusals.crossings.excess_bytes:
                self._watch.arm()
            if gauge.spare_bytes < 0:
                self._next_check = 0.0
                is_saving = bool(self._store.snapshots.sweeper)  # Its pages are about to be dropped anyway.
                if not (self._forecast.is_paused or is_saving or self._store.status.damage):
                    self._controller.spill()
        finally:
            self._store.lock.release()
        return self._seconds_to_next_sample(gauge)

    def _seconds_to_next_sample(self, gauge: Gauge) -> float:
        seconds = min(gauge.spare_bytes / FASTEST_GROWTH_BYTES_PER_SECOND, _USUAL_SECONDS)
        if self._hook_calls != self._calls_at_sample and not self._needs_every_peak:
            seconds, self._calls_at_sample = _USUAL_SECONDS, self._hook_calls
        if not (self._store.mover.moved_bytes or self._store.tiers.disk.engine_in_use):
            # A sample takes a core from the program, and none is needed until the limit can be near.
            seconds = max(seconds, gauge.seconds_until_near(self._forecast.swing_bytes(HOST)))
        return max(seconds, _SHORTEST_SECONDS)

    def before_weights(self, weights: Iterable[Tensor | None]) -> None:
        """Wait for the updates of these weights, whose module is about to run."""
        if not self._store.status.is_forked:
            with self._store.lock, self._store.logging_errors():
                self._controller.visit.before_module()
                self._deferral.before_use(weights)

    def before_module(self, module: nn.Module, inputs: tuple[object, ...], is_ours: bool) -> None:
        """Make room for a module's call. Errors are raised only in the wrapper's own modules."""
        self.refusals.release_refused_graph()
        try:
            with self.refusals.raising() if is_ours else nullcontext(), self._store.between_steps():
                if self._may_act():
                    act = self._in_closure if self._store.status.is_in_undivided_step else self._in_forward
                    act(module, inputs)
                    if is_ours:
                        self.refusals.before_module()
        except OffloadError:
            # An unfinished step's failure is raised only once, and a module without weights may be ours.
            if is_ours or self._store.status.damage:
                raise

    def after_gradient(self, param: Tensor) -> None:
        """Offload a finished gradient if the plan says so, and make room for the next."""
        with self.refusals.raising(), self._store.between_steps():
            if self._may_act():
                self._in_closure() if self._store.status.is_in_undivided_step else self._in_backward(param)
                self.refusals.after_hook()

    def before_backward(self, device: torch.device, most_bytes: int) -> None:
        """Make room for an engine's backward pass, which has no hooks, if the forward pass was larger.

        Plans already have room for it after a pass that is no larger than earlier ones.
        """
        gauge = self._headroom.read(device)
        used_bytes = self._store.ledger.program_bytes(device, gauge)
        with self.refusals.raising():
            if used_bytes > self._most_before_backward_bytes:
                self.reserve(Counter({device: most_bytes}), "in backward")
                self._most_before_backward_bytes = used_bytes + gauge.reserve_bytes // 4

    def reserve(self, needed: Bytes, when: str) -> None:
        """Have the controller make room, and log an eviction as having happened `when`."""
        with self._store.lock:
            if self._controller.reserve(needed):
                self._on_eviction(when)

    def _may_act(self) -> bool:
        """Whether a hook may move tensors: not in a step's own work, or in a CUDA graph capture."""
        status, is_busy = self._store.status, self._store.is_busy
        return not (status.is_forked or status.damage or is_busy or is_capturing(self._headroom.devices))

    def _in_closure(self, module: nn.Module | None = None, inputs: tuple[object, ...] = ()) -> None:
        """Act in the closure of an undivided step, where only activations can leave."""
        is_due = self._is_reading_due()
        if module is not None:
            self._controller.activations.before_module(module, inputs, is_due)
        self._controller.reserve(Counter())
        self._controller.require_room(HOST, 0)

    def _in_forward(self, module: nn.Module, inputs: tuple[object, ...]) -> None:
        if self._controller.paged_devices:
            self._store.pager.end_launch_loans()
            self._controller.gradients.note(None)
        is_due = self._is_reading_due()
        if self._is_setting_up:
            self._forecast.forget_peak()
            self._is_setting_up = False
        is_due = self._controller.activations.before_module(module, inputs, is_due)
        if needed := self._controller.activations.room_for_new_peak():
            self.reserve(needed, "in forward")
        if not self._iteration_has_begun and torch.is_grad_enabled():
            self._begin_iteration()
        elif is_due:
            self._keep_free(self._kept_free, "in forward")

    def _in_backward(self, param: Tensor) -> None:
        self._forecast.end_forward()
        self._store.end_step()
        self._controller.gradients.after_gradient(param)
        self._controller.visit.after_gradient(param)
        if self._controller.paged_devices:
            self._store.pager.end_launch_loans()
            with self._store.paging():
                self._store.pager.release_large()
            self._controller.gradients.note(param)
        else:
            self._store.tiers.read_ahead()
        if self._is_reading_due():
            self._keep_free(self._kept_free, "in backward")

    def _keep_free(self, needed: Bytes, when: str) -> None:
        """Make room, and schedule the next reading: the fuller the memory, the sooner."""
        self.reserve(needed, when)
        share = min(g.spare_bytes / max(g.binding.limit_bytes, 1) for g in self._headroom.latest.values())
        self._next_check = self._hook_calls + share * self._calls_per_iteration / _CHECKS_WHEN_EMPTY

    @property
    def _needs_every_peak(self) -> bool:
        """Whether a pass may be refused, which goes by the peak of each recent iteration.

        The kernel reports only the highest peak ever. That does for a plan, but not for a refusal.
        """
        return bool(self._controller.paged_devices or self._controller.plan.exhausted)

    def _is_reading_due(self) -> bool:
        """Count a hook's call, trim the heap if it is due, and return whether to take a full reading.

        The resident size alone is far cheaper to read, and may show that everything fits.
        """
        headroom, gauge = self._headroom, self._headroom.latest[HOST]
        self._hook_calls += 1
        if self._watches_heap or gauge.spare_bytes < 0:
            headroom.trim_holes(2 * self._store.tiers.geometry.slot_bytes)
        if self._hook_calls < self._next_check:
            return False
        has_resident_size = self._watches_heap and gauge.is_resident_size and len(headroom.devices) == 1
        if not (has_resident_size and self._forecast.is_measured):
            return True
        grown_bytes = headroom.heap.resident_bytes - gauge.binding.used_bytes
        is_peak = self._needs_every_peak and self._forecast.is_new_peak(gauge, grown_bytes)
        return self._next_check <= 0 or grown_bytes > gauge.spare_bytes or is_peak

    def _begin_iteration(self) -> None:
        """Make room for a peak like the last one, or refuse the pass.

        If that raises in another model's hook, the error is dropped, and this runs again at the next module.
        """
        gauges, committed_bytes = self._headroom.read_all(), self._store.ledger.committed_bytes(HOST)
        is_in_reserve = self._forecast.room(HOST, gauges[HOST]).peak_bytes < committed_bytes
        if is_in_reserve and HOST in self._controller.plan.exhausted:
            self._headroom.release_caches(HOST)  # Holes would hide a part of the swing.
        trainable = self._inventory.trainable()
        self._watch.hook_gradients(trainable)  # Some may have been unfrozen since the step.
        present = bytes_by_device((param.grad for param in trainable), resident_only=True)
        present += self._store.unfinished.dropped_gradient_bytes()
        are_engines = self._inventory.engine.gradients is not None
        swings = {
            d: self._forecast.begin_iteration(d, None if are_engines else present[d])
            for d in self._headroom.devices
        }
        # A plan leaves just enough for the last peak, so noise alone must not count as a shortage.
        expected = Counter({d: swing - gauges[d].reserve_bytes // 4 for d, swing in swings.items() if swing})
        for gpu in gauges.keys() - {HOST}:
            # The last step's staging is gone by the peak, and so are the fragments around its gradients.
            expected[gpu] -= self._store.ledger.held_bytes(gpu, ["staging"])
            expected[gpu] -= gauges[gpu].binding.reclaimable_bytes * self._store.unfinished.has_work
        self._keep_free(expected | self._kept_free, "in forward")
        self.refusals.before_pass(swings[HOST], self._spike_bytes[HOST])
        self._iteration_has_begun = True

    def stop(self) -> None:
        self._watch.stop(wait=True)
