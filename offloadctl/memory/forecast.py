"""Turns each iteration's readings into the room that the next one is planned with."""

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from offloadctl.memory.headroom import Gauge, Headroom, Low
from offloadctl.policy.schema import Policy
from offloadctl.policy.trend import Hold, Trend
from offloadctl.tiers.tiers import Geometry


@dataclass(frozen=True)
class DeviceOutlook:
    """What offloadctl may hold on a device. The `hard` figures include the reserve."""

    now_bytes: int
    at_step_bytes: int
    at_peak_bytes: int
    hard_now_bytes: int
    hard_at_peak_bytes: int
    is_measured: bool
    """Whether an iteration has been seen under this policy."""


@dataclass
class _History:
    at_peak: Trend
    at_step: Trend
    last_low: Low
    recurring_hard_bytes: int
    """The better of the last two lows: one spike, which the process survived, must not end a run."""
    later_call_bytes: int = sys.maxsize
    """The least room at the iteration's further calls of `step`."""


class Outlook:
    def __init__(self, headroom: Headroom, geometry: Geometry) -> None:
        self._swing_bytes: dict[torch.device, int] = {}
        """Without the gradients' quota, which the next plan may change."""
        self._headroom = headroom
        self._extent_bytes = geometry.extent_bytes
        self._histories: dict[torch.device, _History] = {}
        self._start_bytes: dict[torch.device, int] = {}
        self._holds: dict[torch.device, Hold] = {}

    def configure(self, policy: Policy) -> None:
        """Room under the old limits says nothing about the new ones, but the depth of the peak does."""
        self._headroom.configure(policy, {device: past.last_low for device, past in self._histories.items()})
        self._histories.clear()
        self._start_bytes.clear()
        self._holds.clear()

    @property
    def has_seen_a_step(self) -> bool:
        """Under this policy."""
        return bool(self._histories)

    def swing_bytes(self, device: torch.device) -> int:
        """How far an iteration's peak lies above its start without gradients."""
        if device not in self._swing_bytes:
            return 0
        return self._swing_bytes[device] + self._headroom.gradient_quota[device]

    def expect_swing(self, other_bytes: Mapping[torch.device, int]) -> None:
        """The gradients and these bytes, until an iteration has been seen."""
        self._swing_bytes = {**dict.fromkeys(self._headroom.gradient_quota, 0), **other_bytes}

    def hold_down(self, device: torch.device, room_bytes: int) -> None:
        """Keep the next steps from bringing back at once what was just evicted in haste."""
        self._holds[device] = self._holds.get(device, Hold()).renewed(room_bytes)

    def _room_bytes(self, device: torch.device, gauge: Gauge) -> int:
        return gauge.spare_bytes + self._headroom.held_bytes.get(device, 0)

    def iteration_began(self, gradient_bytes: Counter[torch.device]) -> dict[torch.device, int]:
        """Returns how much more the iteration is expected to take."""
        counted, quota = self._headroom.promised_bytes + gradient_bytes, self._headroom.gradient_quota
        self._start_bytes = {
            d: self._room_bytes(d, gauge) + counted[d] - quota[d]
            for d, gauge in self._headroom.sample().items()
        }
        return {d: max(self.swing_bytes(d) - gradient_bytes[d], 0) for d in self._swing_bytes}

    def step_began(self, gauges: Mapping[torch.device, Gauge]) -> None:
        for device, low in self._headroom.take_lows(gauges).items():
            promised_bytes = self._headroom.promised_bytes[device]
            now_bytes = self._room_bytes(device, gauges[device]) + promised_bytes
            noise_bytes = max(gauges[device].reserve_bytes // 4, self._extent_bytes)
            if hold := self._holds.get(device):
                self._holds[device] = hold.after_step(low.room_bytes, gauges[device].reserve_bytes)
            if device in self._start_bytes:
                self._swing_bytes[device] = max(self._start_bytes.pop(device) - low.room_bytes, 0)
            if past := self._histories.get(device):
                self._histories[device] = _History(
                    past.at_peak.after_step(low.room_bytes, noise_bytes),
                    past.at_step.after_step(min(now_bytes, past.later_call_bytes), noise_bytes),
                    low,
                    max(low.hard_room_bytes, past.last_low.hard_room_bytes),
                )
            else:
                hard_bytes = now_bytes - gauges[device].spare_bytes + gauges[device].hard_bytes
                self._histories[device] = _History(Trend(low.room_bytes), Trend(now_bytes), low, hard_bytes)

    def step_continued(self, gauges: Mapping[torch.device, Gauge]) -> None:
        """No pass has run since the last call, so its absence is no sign of more room."""
        for device, past in self._histories.items():
            now_bytes = self._room_bytes(device, gauges[device]) + self._headroom.promised_bytes[device]
            past.later_call_bytes = min(past.later_call_bytes, now_bytes)
            past.at_step = replace(past.at_step, room_bytes=min(past.at_step.room_bytes, now_bytes))
            if (low := self._headroom.low(device)) and low.room_bytes < past.at_peak.room_bytes:
                past.at_peak = replace(past.at_peak, room_bytes=low.room_bytes)

    def peak_depth_bytes(self, device: torch.device) -> int:
        """How much more the program used at its latest peak than it does now."""
        now_bytes, past = self.of(device).now_bytes, self._histories.get(device)
        lows = (self._headroom.low(device), past and past.last_low)
        return max(
            (now_bytes - low.room_bytes for low in lows if low and low.room_bytes < now_bytes), default=0
        )

    def least_hard_room_bytes(self, device: torch.device) -> int:
        past = self._histories.get(device)
        lows = (self._headroom.low(device), past and past.last_low)
        return min([self.of(device).hard_now_bytes, *(low.hard_room_bytes for low in lows if low)])

    def of(self, device: torch.device) -> DeviceOutlook:
        gauge = self._headroom.read(device)
        at_step_bytes = at_peak_bytes = now_bytes = self._room_bytes(device, gauge)
        hard_at_peak_bytes = hard_bytes = now_bytes - gauge.spare_bytes + gauge.hard_bytes
        if past := self._histories.get(device):
            at_step_bytes, at_peak_bytes = past.at_step.room_bytes, past.at_peak.room_bytes
            hard_at_peak_bytes = past.recurring_hard_bytes
        if (hold := self._holds.get(device)) and hold.is_on:
            at_peak_bytes = min(at_peak_bytes, hold.room_bytes)
        return DeviceOutlook(
            now_bytes, at_step_bytes, at_peak_bytes, hard_bytes, hard_at_peak_bytes, past is not None
        )
