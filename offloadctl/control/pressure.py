"""What the monitor's thread and the hooks do between steps."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from offloadctl.control.controller import Controller
from offloadctl.control.watch import Watch
from offloadctl.errors import OffloadError
from offloadctl.memory.headroom import Gauge
from offloadctl.policy.placement import Kind
from offloadctl.tensors.cuda_graphs import is_capturing
from offloadctl.tensors.shards import local
from offloadctl.tensors.storage import is_dense_and_real
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store
from offloadctl.units import GiB
from offloadctl.update.cores import SleepyWorkers
from offloadctl.update.inventory import Inventory, bytes_by_device

# Faster than a process can fault pages in, so a limit is never reached between two samples.
FASTEST_GROWTH_BYTES_PER_SECOND = 20 * GiB
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.005, 0.05
_LONGEST_TRUST_SECONDS = 0.25
NEAR_LIMIT_BYTES = 2 * GiB
# Evicting less of a GPU than this would rescue too little to be worth a hook on every module.
_WORTHWHILE_GPU_SHARE = 0.05
# Readings an iteration with all memory spare. They grow more frequent, up to every hook, as it fills.
_CHECKS_WHEN_EMPTY = 16
# Between two hooks, a tied weight has two and their sum.
_GRADIENTS_IN_A_SPIKE = 3


def seconds_until_near(gauge: Gauge, spare_bytes: int) -> float:
    """At the least. Only RAM that has to be touched to count is known to fill at a bounded rate."""
    if gauge.binding.counts_address_space:
        return 0
    return min((spare_bytes - NEAR_LIMIT_BYTES) / FASTEST_GROWTH_BYTES_PER_SECOND, _LONGEST_TRUST_SECONDS)


def _largest_gradients(params: Iterable[Tensor]) -> Counter[torch.device]:
    largest: Counter[torch.device] = Counter()
    for shard in filter(is_dense_and_real, (local(param) for param in params if param.requires_grad)):
        largest[shard.device] = max(largest[shard.device], shard.nbytes)
    return largest


class Pressure:
    def __init__(
        self, inventory: Inventory, store: Store, controller: Controller, on_relief: Callable[[str], None]
    ) -> None:
        self._inventory = inventory
        self._store = store
        self._headroom = store.headroom
        self._controller = controller
        self._on_relief = on_relief
        self._hook_calls = 0
        self._workers = SleepyWorkers()
        self._watch = Watch(self)
        weakref.finalize(self, self._watch.stop, wait=False).atexit = False
        self.after_step()
        self._watch.start()

    def trainable(self) -> Iterator[Tensor]:
        return self._inventory.trainable()

    def _is_near_limit(self, device: torch.device, gauge: Gauge) -> bool:
        if device != HOST:
            return self._controller.managed_bytes[device] >= _WORTHWHILE_GPU_SHARE * gauge.binding.limit_bytes
        return gauge.spare_bytes - self._controller.outlook.swing_bytes(HOST) < NEAR_LIMIT_BYTES

    def after_step(self) -> None:
        self._iteration_has_begun = False
        self._calls_per_iteration, self._hook_calls, self._next_check = self._hook_calls, 0, 0.0
        self._fragmented = [
            device
            for device, gauge in self._headroom.latest.items()
            if device != HOST and gauge.binding.reclaimable_bytes > gauge.reserve_bytes // 2
        ]
        is_near = any(self._is_near_limit(*pair) for pair in list(self._headroom.latest.items()))
        # An engine frees large buffers at each step, which should not stay resident.
        is_alone = not (self._inventory.engine_masters or self._inventory.engine_params)
        self._headroom.heap.hold_top(
            is_alone and self._controller.is_saving_ram and not self._controller.paged_devices
        )
        self._unmeasured_bytes = self._gradient_spikes()
        self._hole_bytes = self._tolerated_hole_bytes(is_near)
        has_work = self._controller.is_saving_ram or self._controller.paged_devices
        self._watch.after_step(bool(is_near or has_work or self._store.tiers.disk.engine_in_use))

    def monitor(self) -> float:
        if self._headroom.is_paused or not self._store.lock.acquire(blocking=False):
            return _LONGEST_SECONDS / 2
        try:
            is_saving = self._store.snapshots.drop_pages()
            gauge = self._headroom.sample([HOST])[HOST]
            # Waking workers costs every operator a little, which pays only in passes that move bytes.
            (self._workers.begin if HOST in self._controller.paged_devices else self._workers.end)()
            if self._is_near_limit(HOST, gauge):
                self._watch.arm()
            if gauge.spare_bytes < 0:
                self._next_check = 0.0
            if gauge.spare_bytes < 0 and not (
                self._headroom.is_paused or is_saving or self._store.status.damage
            ):
                self._controller.spill()
        finally:
            self._store.lock.release()
        return _SHORTEST_SECONDS if is_saving else self._seconds_to_next_sample(gauge)

    def _seconds_to_next_sample(self, gauge: Gauge) -> float:
        seconds = min(gauge.spare_bytes / FASTEST_GROWTH_BYTES_PER_SECOND, _LONGEST_SECONDS)
        if self._store.mover.moved_bytes == 0 and not self._store.tiers.disk.engine_in_use:
            # A sample takes a core from the program, and none is needed until the limit can be near.
            spare_bytes = gauge.spare_bytes - self._controller.outlook.swing_bytes(HOST)
            seconds = max(seconds, seconds_until_near(gauge, spare_bytes))
        return max(seconds, _SHORTEST_SECONDS)

    def before_module(self, is_ours: bool) -> None:
        try:
            self._check(None)
        except OffloadError:
            if is_ours:
                raise

    def after_gradient(self, param: Tensor) -> None:
        self._check(param)

    def before_allocating(self, device: torch.device, nbytes: int) -> None:
        with self._store.lock:
            if self._controller.relieve({device: nbytes}):
                self._on_relief("in backward")

    def _check(self, param: Tensor | None) -> None:
        if self._store.status.is_forked or self._store.status.damage:
            return
        with self._store.lock:
            # Inside a closure of a step that needs everything resident, or a capture, which forbids copies.
            if self._headroom.is_paused or is_capturing(self._headroom.devices):
                return
            if self._controller.paged_devices:
                self._store.pager.end_launch_loans()
                self._controller.gradients.note(param)
            elif param is not None:
                self._store.tiers.read_ahead()
            if self._headroom.latest[HOST].spare_bytes < 0:
                self._headroom.heap.trim_if_grown(self._store.tiers.geometry.ring_bytes(HOST))
            elif self._hole_bytes is not None:
                self._headroom.heap.trim_at_a_new_peak(self._hole_bytes)
            self._hook_calls += 1
            expected_bytes = {}
            if param is None and not self._iteration_has_begun:
                self._iteration_has_begun = True
                self._defragment()
                gradient_bytes = bytes_by_device((p.grad for p in self.trainable()), resident_only=True)
                expected_bytes = self._controller.outlook.iteration_began(gradient_bytes)
            elif self._hook_calls < self._next_check:
                return
            if self._controller.relieve(Counter(expected_bytes) | self._unmeasured_bytes):
                self._on_relief("in forward" if param is None else "in backward")
            spare_share = min(
                g.spare_bytes / max(g.binding.limit_bytes, 1) for g in self._headroom.latest.values()
            )
            self._next_check = self._hook_calls + spare_share * self._calls_per_iteration / _CHECKS_WHEN_EMPTY

    def _gradient_spikes(self) -> Counter[torch.device]:
        """Kept free until a peak is known."""
        outlook = self._controller.outlook
        if Kind.PARAMETER not in self._inventory.movable_kinds or outlook.has_seen_a_step:
            return Counter()
        return Counter(
            {
                device: _GRADIENTS_IN_A_SPIKE * nbytes
                for device, nbytes in _largest_gradients(self._inventory.model_params()).items()
            }
        )

    def _tolerated_hole_bytes(self, is_near: bool) -> int | None:
        """Trimming costs page faults in every pass, so holes may grow until they threaten the reserve.

        Where RAM is being saved, they may be only as large as a gradient's spike.
        """
        controller, least_bytes = self._controller, 2 * self._store.tiers.geometry.slot_bytes
        if not (controller.is_saving_ram or (is_near and controller.managed_bytes[HOST])):
            return None
        if controller.is_saving_ram and controller.paged_devices:
            return least_bytes
        held_bytes = self._headroom.held_bytes[HOST] + self._headroom.promised_bytes[HOST]
        most_bytes = max(controller.outlook.of(HOST).at_peak_bytes - held_bytes, 0)
        most_bytes += self._headroom.latest[HOST].reserve_bytes // 2
        if controller.is_saving_ram:
            spike_bytes = _GRADIENTS_IN_A_SPIKE * _largest_gradients(self.trainable())[HOST]
            most_bytes = min(most_bytes, spike_bytes, controller.managed_bytes[HOST] // 2)
        return max(most_bytes, least_bytes)

    def _defragment(self) -> None:
        """Gradients settle in a long batch's large segments, which can go back only while there are none."""
        while self._fragmented:
            self._headroom.release_caches(self._fragmented.pop())

    def stop(self) -> None:
        self._watch.stop(wait=True)
        self._headroom.heap.hold_top(False)
