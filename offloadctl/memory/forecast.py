"""Predicts how much memory offloadctl may hold in the next iteration, from the readings of past ones.

Terms:
    program bytes: what the process uses besides offloadctl's own, which is a reading less the ledger.
    room: what offloadctl may hold on a device, which is the limit less the reserve and the program bytes.
    hard room: the same, if the reserve is used up.
    swing: how far room fell from the start of one iteration to its peak.
    spike: the highest that program bytes have ever risen above their level at the steps.

Note [Spikes are remembered]
    Room falls at once, and rises only as a `Trend` allows. That is right for memory that is held and then
    freed for good, but a long batch may come again at any time. So room for the spike is kept for good.

    Paging may begin after a spike, and frees less than it seems to at the end of a forward pass: there are
    no gradients yet, and a weight is fetched. So the forward pass has a spike of its own, measured without
    gradients and fetched weights.

Note [Activations that can leave]
    They fill whatever room there is, so a peak that includes them says nothing of what the program needs.
    Optimizer state gets the room beside them. Weights and gradients get the room without them, and only
    that room decides whether a pass is refused.
"""

import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from offloadctl.memory.headroom import Gauge, Headroom
from offloadctl.memory.ledger import Bytes, Ledger
from offloadctl.memory.margin_estimate import MarginEstimate
from offloadctl.policy.placement import Kind
from offloadctl.policy.trend import Trend
from offloadctl.tiers.tiers import HOST


class Room(NamedTuple):
    """The room on one device now, in the next step and at the next peak. `hard` figures use the reserve."""

    now_bytes: int
    step_bytes: int
    peak_bytes: int
    hard_now_bytes: int
    hard_peak_bytes: int
    reserve_bytes: int
    is_measured: bool = True
    """Whether an iteration has been seen under this policy."""
    hole_bytes: int = 0
    """The most that a trim has shown malloc to keep at a step."""
    now_activation_bytes: int = 0
    peak_activation_bytes: int = 0
    """The room that activations would add by leaving. See Note [Activations that can leave]."""
    after_step_bytes: int = 0
    """What a streamed step has to leave free, so that it can end under the next forward pass."""

    def less(self, nbytes: int) -> "Room":
        return self.with_more_now(-nbytes)._replace(
            step_bytes=self.step_bytes - nbytes,
            peak_bytes=self.peak_bytes - nbytes,
            hard_peak_bytes=self.hard_peak_bytes - nbytes,
        )

    def with_more_now(self, nbytes: int) -> "Room":
        return self._replace(now_bytes=self.now_bytes + nbytes, hard_now_bytes=self.hard_now_bytes + nbytes)


class _Sample(NamedTuple):
    """The room and the program bytes at one reading, or the worst of each over several."""

    room_bytes: int = sys.maxsize
    hard_room_bytes: int = sys.maxsize
    program_bytes: int = -sys.maxsize

    def worst(self, other: "_Sample") -> "_Sample":
        return _Sample(
            min(self.room_bytes, other.room_bytes),
            min(self.hard_room_bytes, other.hard_room_bytes),
            max(self.program_bytes, other.program_bytes),
        )

    def without(self, nbytes: int) -> "_Sample":
        return _Sample(self.room_bytes + nbytes, self.hard_room_bytes + nbytes, self.program_bytes - nbytes)


@dataclass
class _History:
    """What has been measured on one device."""

    peak: _Sample = field(default_factory=_Sample)
    """The worst sample since the last step, without the activations that can leave."""
    full_peak: _Sample = field(default_factory=_Sample)
    """The same, with those activations."""
    activation_bytes: int | None = None
    """The most activations that were ever resident and free to leave. None until they are counted."""
    others_bytes: int = 0
    """Other wrappers' activations that were free to leave, at the last reading."""
    overflow_bytes: int = 0
    """How much higher the last iteration's peak would have been, had no activations left."""
    peaks: deque[_Sample] = field(default_factory=lambda: deque(maxlen=2))
    """The `peak` of the last two iterations. A single one that the process survived must not end the run."""
    cap_bytes: int = sys.maxsize
    """An upper bound on this iteration's room, which an eviction in a pass sets."""
    peak_trend: Trend | None = None
    full_trend: Trend | None = None
    step_trend: Trend | None = None
    """The smoothed room at `peak`, at `full_peak` and at the step."""
    start_room_bytes: int | None = None
    """The room at this iteration's first module, with resident gradients counted as room."""
    swings: deque[int] = field(default_factory=lambda: deque(maxlen=4))
    """Those of recent iterations, less the gradients' quota."""
    level_bytes: int = -sys.maxsize
    """The program bytes at the last step."""
    baseline_bytes: int = -sys.maxsize
    """The part of that level which is in use, and not just kept by malloc."""
    hole_bytes: int = 0
    """The part of that level which is in use, and the most that malloc was found to have only kept."""
    height_bytes: int = 0
    """How far the last iteration's peak lay above the level at its steps."""
    spike_bytes: int = 0
    """The greatest such height. See Note [Spikes are remembered]."""
    first_room_bytes: int = 0
    """The room at this iteration's first module."""
    forward_room_bytes: int = sys.maxsize
    """The least room from then until the first gradient."""
    forward_spike_bytes: int = 0
    """The most that room has fallen in any forward pass."""
    least_spare_bytes: int = sys.maxsize
    """The least that was free beyond the reserve since `take_least_spare_bytes`."""
    margin: MarginEstimate = field(default_factory=MarginEstimate)


class Forecast:
    """Sees every reading of `Headroom`, learns from them at each step, and answers with a `Room`."""

    def __init__(self, headroom: Headroom, ledger: Ledger, extent_bytes: int) -> None:
        self.largest_paged: Bytes = Counter()
        """The size of the largest weight that has to be fetched to each device."""
        self.after_step_bytes: Bytes = Counter()
        """What a forward pass takes while a streamed step is still ending under it."""
        self.others_activation_bytes: Callable[[torch.device], int] = lambda _: 0
        """Returns the activations that other wrappers in the process would evict for this one."""
        self.are_fragments_passing = False
        """Whether a GPU's fragments are due to an unfinished step, so that no plan needs room for them."""
        self._headroom = headroom
        self._ledger = ledger
        self._extent_bytes = extent_bytes
        self._histories: dict[torch.device, _History] = {}
        self._pauses = 0
        self._is_in_forward = self._is_ignoring = False
        self._mapped_files: weakref.WeakSet[object] = weakref.WeakSet()
        self._had_mapped_files = False
        headroom.observer = weakref.WeakMethod(self._observe)

    def _history(self, device: torch.device) -> _History:
        return self._histories.get(device) or self._histories.setdefault(device, _History())

    def _sample(self, device: torch.device, gauge: Gauge, missed_bytes: int = 0) -> _Sample:
        """Turn a reading into a sample, at a peak that lay `missed_bytes` above it."""
        own_bytes = self._ledger.committed_bytes(device)
        return _Sample(
            gauge.spare_bytes + own_bytes - missed_bytes,
            gauge.hard_bytes + own_bytes - missed_bytes * gauge.is_resident_size,
            gauge.used_bytes - own_bytes + missed_bytes,
        )

    def activation_bytes(self, device: torch.device) -> int:
        """Return the activations of all wrappers that are resident and free to leave."""
        return self._ledger.held_bytes(device, [Kind.ACTIVATION]) + self.others_activation_bytes(device)

    def _without_passing_fragments(self, gauge: Gauge) -> Gauge:
        if not (gauge.fragment_bytes and self.are_fragments_passing):
            return gauge
        return gauge._replace(spare_bytes=gauge.spare_bytes + gauge.fragment_bytes, fragment_bytes=0)

    def _observe(self, device: torch.device, gauge: Gauge) -> None:
        """Add a reading to this iteration's peaks."""
        has_mapped_pages = device == HOST and self._had_mapped_files
        if device == HOST:
            self._had_mapped_files = bool(self._mapped_files)
        else:
            self._history(device).margin.note(gauge.used_bytes, gauge.missed_bytes, not self._pauses)
        if not (self._pauses or has_mapped_pages or self._is_ignoring):
            gauge = self._without_passing_fragments(gauge)
            past, sample = self._history(device), self._sample(device, gauge, gauge.missed_bytes)
            if gauge.fragment_bytes:
                sample = sample._replace(program_bytes=sample.program_bytes + gauge.fragment_bytes)
            others_bytes = self.others_activation_bytes(device)
            if activation_bytes := self._ledger.held_bytes(device, [Kind.ACTIVATION]) + others_bytes:
                past.activation_bytes = max(past.activation_bytes or 0, activation_bytes)
            # Another wrapper's backward has no readings, so a missed peak may be of activations since freed.
            freed_bytes = min(max(past.others_bytes - others_bytes, 0), gauge.missed_bytes)
            past.others_bytes = others_bytes
            past.peak = past.peak.worst(sample.without(activation_bytes + freed_bytes))
            past.full_peak = past.full_peak.worst(sample)
            past.least_spare_bytes = min(past.least_spare_bytes, gauge.spare_bytes - gauge.missed_bytes)
            if self._is_in_forward:
                own_bytes = self._ledger.held_bytes(device) + self.largest_paged[device]
                room_bytes = gauge.spare_bytes - gauge.missed_bytes + own_bytes
                past.forward_room_bytes = min(past.forward_room_bytes, room_bytes)
            if device == HOST:
                self._tell_other_ranks()

    def _tell_other_ranks(self) -> None:
        """Post how much RAM offloadctl holds here, and how much more the program is expected to take."""
        past, own_bytes = self._history(HOST), self._ledger.committed_bytes(HOST)
        peaks = [peak.program_bytes for peak in (past.peak, *past.peaks)]
        peak_bytes = max(past.baseline_bytes + past.spike_bytes - (past.activation_bytes or 0), *peaks)
        coming_bytes = max(peak_bytes - (self._headroom.latest[HOST].used_bytes - own_bytes), 0)
        # The first step creates the state, and only the iteration after it shows the true peak.
        self._headroom.node.note(own_bytes, coming_bytes, len(past.peaks) > 1)

    @property
    def is_measured(self) -> bool:
        """Whether an iteration has been seen under this policy."""
        return bool(self._history(HOST).peaks)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a step's or a move's temporaries, which plans account for, out of the program's peak."""
        with self._headroom.lock:
            if not self._pauses:
                self._headroom.read_all()
            self._pauses += 1
        try:
            yield
        finally:
            with self._headroom.lock:
                try:
                    if self._pauses == 1:
                        self._headroom.read_all()
                finally:
                    self._pauses -= 1

    def overlook(self, mapped_file: object) -> None:
        """Ignore readings of RAM while this object lives, since the kernel can drop a mapped file's pages."""
        self._mapped_files.add(mapped_file)
        self._had_mapped_files = True

    def ignore_until_next_pass(self) -> None:
        """Ignore readings, since what the program takes during `sleep()` says nothing about training."""
        self._is_ignoring = True

    def stop_ignoring(self) -> None:
        if self._is_ignoring:
            self._headroom.read_all()  # A sensor still has the peaks that fell between samples.
            self._is_ignoring = False

    def forget_peak(self) -> None:
        """Drop the peak so far, which came from setting up or loading, and will not come again."""
        for device in self._headroom.read_all():
            past = self._history(device)
            past.peak = past.full_peak = _Sample()
        self._tell_other_ranks()

    def restart_iteration(self) -> None:
        """Measure the iteration from here on, after tensors have joined the ledger outside a step."""
        self.forget_peak()
        for device, gauge in self._headroom.latest.items():
            past = self._history(device)
            past.level_bytes = past.baseline_bytes = self._sample(device, gauge).program_bytes
            past.start_room_bytes = None

    def forget(self) -> None:
        """Drop all history but the height of the latest peak, after a change of policy."""
        for device, gauge in self._headroom.read_all().items():
            past = self._history(device)
            base_bytes = max(self._sample(device, gauge).program_bytes, past.level_bytes)
            height_bytes = max(past.height_bytes, past.full_peak.program_bytes - base_bytes)
            self._histories[device] = _History(height_bytes=height_bytes, spike_bytes=height_bytes)

    def forward_rise_bytes(self) -> Bytes:
        """Return the most that this forward pass has taken so far."""
        pasts = {device: self._history(device) for device in self._headroom.read_all()}
        return Counter(
            {d: max(past.first_room_bytes - past.forward_room_bytes, 0) for d, past in pasts.items()}
        )

    def take_least_spare_bytes(self, device: torch.device) -> int:
        """Return the least that was free beyond the reserve since the last call."""
        past, spare_bytes = self._history(device), self._headroom.read(device).spare_bytes
        least_bytes, past.least_spare_bytes = past.least_spare_bytes, spare_bytes
        return min(least_bytes, spare_bytes)

    def measured_margin(self, gpu: torch.device, margin_bytes: int) -> int:
        """Lower a guessed margin to what earlier passes needed. A margin counts on half of the reserve."""
        half_bytes = self._headroom.latest[gpu].reserve_bytes // 2
        return max(self._history(gpu).margin.expect(margin_bytes + half_bytes) - half_bytes, 0)

    def forget_swings(self) -> None:
        """Drop the swings after a refused pass, since the next pass may be smaller."""
        self._history(HOST).swings.clear()

    def begin_iteration(self, device: torch.device, gradient_bytes: int | None) -> int | None:
        """Note the first module's call, and return how much more RAM or GPU memory the pass should take.

        That is None before the first swing is known. `gradient_bytes` are the gradients that are resident
        now, or None if they are an engine's, which stay allocated as state does.
        """
        self.stop_ignoring()
        past, ledger = self._history(device), self._ledger
        passing_bytes = 0 if gradient_bytes is None else ledger.held_bytes(device, [Kind.GRADIENT])
        held_bytes, gradient_bytes = ledger.held_bytes(device) - passing_bytes, gradient_bytes or 0
        spare_bytes = self._without_passing_fragments(self._headroom.read(device)).spare_bytes
        past.start_room_bytes = spare_bytes + held_bytes + gradient_bytes
        past.first_room_bytes = spare_bytes + ledger.held_bytes(device)
        past.forward_room_bytes, self._is_in_forward = past.first_room_bytes, True
        if not past.swings:
            return None
        # Take the second highest: the highest may be a one-off, and low ones may have missed their peaks.
        swing_bytes = min(sorted(past.swings)[-2:])
        if len(past.swings) == 1:  # What that iteration took for good, it will not take again.
            swing_bytes = min(swing_bytes, past.start_room_bytes - past.peaks[-1].room_bytes)
        return max(swing_bytes + ledger.gradient_quota[device] - gradient_bytes, 0)

    def count_activations_apart(self) -> None:
        """Restart the peak without activations, which have just been taken over and may have made it."""
        for past in self._histories.values():
            past.peak, past.activation_bytes = _Sample(), past.activation_bytes or 0

    def note_overflow(self, overflow: Bytes) -> None:
        """Note how much more the iteration that is ending would have taken, had no activations left."""
        for device in self._headroom.devices:
            self._history(device).overflow_bytes = overflow[device]

    def is_above_usual(self, device: torch.device, gauge: Gauge) -> bool:
        """Whether the program uses clearly more than at any earlier peak, or no peak is known."""
        past, program_bytes = self._history(device), self._sample(device, gauge).program_bytes
        return (
            not past.peaks or program_bytes > past.level_bytes + past.spike_bytes + gauge.reserve_bytes // 4
        )

    def is_new_peak(self, gauge: Gauge, grown_bytes: int) -> bool:
        """Whether RAM, grown by `grown_bytes` since this reading, is at its fullest since the last step."""
        program_bytes = self._sample(HOST, gauge).program_bytes + grown_bytes
        return program_bytes > self._history(HOST).peak.program_bytes

    def are_activations_few(self, device: torch.device) -> bool:
        """Whether activations have been counted, and were too few to be worth taking over again."""
        nbytes = self._history(device).activation_bytes
        return nbytes is not None and nbytes <= self._headroom.latest[device].reserve_bytes

    def is_model_crowded(self, device: torch.device, gauge: Gauge) -> bool:
        """Whether weights and gradients have little room to spare, or none."""
        model_bytes = self._ledger.committed_bytes(device) - self._ledger.held_bytes(device, [Kind.OPTIMIZER])
        return self.room(device, gauge).peak_bytes - model_bytes < gauge.reserve_bytes // 2

    def end_forward(self) -> None:
        """Close the forward pass's measurement. It is called at every gradient, and acts at the first."""
        if self._is_in_forward:
            self._headroom.read_all()
            self._is_in_forward = False

    def swing_bytes(self, device: torch.device) -> int:
        """Return how far the last iteration's peak lay above its start without gradients."""
        return sum(list(self._history(device).swings)[-1:]) + self._ledger.gradient_quota[device]

    def begin_step(self, wanted_ram_bytes: int, is_saving_ram: bool) -> None:
        """Learn from the iteration that has ended. `wanted_ram_bytes` would keep everything off the disk."""
        self.are_fragments_passing = False
        self._is_in_forward = False
        for device, gauge in list(self._headroom.latest.items()):
            # A GPU's last reading has the gradients that were still on their way, which have left since.
            gauge = gauge if device == HOST else self._headroom.read(device)
            wanted_bytes = wanted_ram_bytes if device == HOST else -sys.maxsize
            self._learn(device, gauge, wanted_bytes, is_saving_ram and device == HOST)

    def _learn(self, device: torch.device, gauge: Gauge, wanted_bytes: int, keeps_holes: bool) -> None:
        """Add the iteration that has ended to one device's history."""
        past, now = self._history(device), self._sample(device, gauge)
        peak = past.peak.worst(now.without(self.activation_bytes(device)))
        full_peak = past.full_peak.worst(now)
        past.peak = past.full_peak = _Sample()
        past.margin.end_iteration()
        noise_bytes = max(gauge.reserve_bytes // 4, self._extent_bytes)
        self._note_spike(past, full_peak, now, noise_bytes, wanted_bytes)
        # Fragments come and go with the gradients, so they count as a part of the spike.
        base_room_bytes = _room_at_baseline(past, now) + gauge.fragment_bytes
        if past.start_room_bytes is not None:
            past.swings.append(past.start_room_bytes - peak.room_bytes)
            rise_bytes = min(past.first_room_bytes, base_room_bytes) - past.forward_room_bytes
            past.forward_spike_bytes = max(past.forward_spike_bytes, rise_bytes)
            past.start_room_bytes = None
        past.peaks.append(peak if past.peaks else peak._replace(hard_room_bytes=now.hard_room_bytes))

        forward_bytes = past.forward_spike_bytes + self.largest_paged[device]
        spike_bytes = max(past.spike_bytes, forward_bytes - self._ledger.gradient_quota[device])
        at_spike_bytes = base_room_bytes - spike_bytes
        full_bytes = min(full_peak.room_bytes - past.overflow_bytes, at_spike_bytes, past.cap_bytes)
        if keeps_holes:
            # Trims keep the heap's holes out of the measured peak, so their room has to be added here.
            hole_bytes = min(self._headroom.heap.tolerated_bytes, gauge.reserve_bytes * 3 // 4)
            full_bytes = min(full_bytes, base_room_bytes - hole_bytes)
        room_bytes = min(peak.room_bytes, at_spike_bytes + (past.activation_bytes or 0), past.cap_bytes)
        past.cap_bytes = sys.maxsize
        past.full_trend = Trend.following(past.full_trend, full_bytes, noise_bytes)
        past.peak_trend = Trend.following(past.peak_trend, room_bytes, noise_bytes)
        past.step_trend = Trend.following(past.step_trend, now.room_bytes, noise_bytes)

    def _note_spike(
        self, past: _History, peak: _Sample, now: _Sample, noise_bytes: int, wanted_bytes: int
    ) -> None:
        """Update the level and the spike.

        A peak is measured from the higher of the levels before and after it, since what stays is no spike.
        """
        before_bytes, level_bytes = past.baseline_bytes, now.program_bytes
        base_bytes, past.level_bytes = max(past.level_bytes, level_bytes), level_bytes
        past.baseline_bytes = min(max(before_bytes, level_bytes - past.hole_bytes), level_bytes)
        # Only a trim tells freed RAM from used. It costs page faults, so it is done only if RAM is short.
        is_short = min(peak.room_bytes, _room_at_baseline(past, now) - past.spike_bytes) < wanted_bytes
        growth_bytes = max(peak.program_bytes - past.spike_bytes, past.baseline_bytes) - before_bytes
        if is_short and (self._headroom.heap.may_have_shrunk(noise_bytes) or growth_bytes > noise_bytes):
            self._headroom.release_caches(HOST)
            past.baseline_bytes = self._sample(HOST, self._headroom.read(HOST)).program_bytes
            past.hole_bytes = max(past.hole_bytes, level_bytes - past.baseline_bytes)
            base_bytes = max(before_bytes, past.baseline_bytes)
        past.height_bytes = max(peak.program_bytes - base_bytes, 0)
        past.spike_bytes = max(past.spike_bytes, past.height_bytes)

    def continue_step(self) -> None:
        """Lower the trends at an engine's further call of `step`. No pass has run, so none may rise."""
        for device, gauge in list(self._headroom.latest.items()):
            past = self._history(device)
            if past.step_trend and past.peak_trend and past.full_trend:
                past.full_trend = past.full_trend.at_most(past.full_peak.room_bytes)
                past.step_trend = past.step_trend.at_most(self._sample(device, gauge).room_bytes)
                past.peak_trend = past.peak_trend.at_most(past.peak.room_bytes)

    def cap(self, device: torch.device, room_bytes: int) -> None:
        """Limit this iteration's room after an eviction in a pass, so that nothing returns at once."""
        if not self._is_ignoring:
            past = self._history(device)
            past.cap_bytes = min(past.cap_bytes, room_bytes)

    def peak_depth_bytes(self, device: torch.device) -> int:
        """Return how much more the program used at its latest peak than it does now."""
        return max(self.room(device).now_bytes - self.latest_peak(device).room_bytes, 0)

    def latest_peak(self, device: torch.device) -> _Sample:
        """Return the worst sample of this iteration and the last."""
        past = self._history(device)
        return past.peak.worst(past.peaks[-1]) if past.peaks else past.peak

    def room(self, device: torch.device, gauge: Gauge | None = None) -> Room:
        """Return the device's room, from this reading or a new one."""
        gauge, past = gauge or self._headroom.read(device), self._history(device)
        held_bytes = self._ledger.held_bytes(device)
        now_bytes, hard_bytes = gauge.spare_bytes + held_bytes, gauge.hard_bytes + held_bytes
        activation_bytes = self.activation_bytes(device)
        peak_bytes = min(
            past.peak_trend.room_bytes if past.peak_trend else now_bytes + activation_bytes, past.cap_bytes
        )
        full_bytes = min(past.full_trend.room_bytes if past.full_trend else now_bytes, peak_bytes)
        return Room(
            now_bytes,
            past.step_trend.room_bytes if past.step_trend else now_bytes + activation_bytes,
            full_bytes,
            hard_bytes,
            max((peak.hard_room_bytes for peak in past.peaks), default=hard_bytes),
            gauge.reserve_bytes,
            is_measured=bool(past.peaks),
            hole_bytes=min(past.hole_bytes, self._headroom.heap.tolerated_bytes, gauge.reserve_bytes // 2),
            now_activation_bytes=activation_bytes,
            peak_activation_bytes=peak_bytes - full_bytes,
            after_step_bytes=self.after_step_bytes[device],
        )


def _room_at_baseline(past: _History, now: _Sample) -> int:
    return now.room_bytes + max(now.program_bytes - past.baseline_bytes, 0)
