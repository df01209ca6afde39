"""The sensors' readings under a policy, and the least room that they showed since the last step."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from offloadctl import _native
from offloadctl.errors import OffloadError, PolicyError
from offloadctl.memory.heap import Heap
from offloadctl.memory.node import NODE_LIMIT, Node
from offloadctl.policy.readings import Reading
from offloadctl.policy.schema import Amount, GpuPolicy, MemoryPolicy, Policy
from offloadctl.sensors.gpu import GpuSensor
from offloadctl.sensors.host import HostSensor
from offloadctl.tiers.gpu import DRIVER_LIBRARIES
from offloadctl.tiers.tiers import HOST
from offloadctl.units import KiB, MiB, format_bytes

Bytes = Counter[torch.device]
_Section = GpuPolicy | MemoryPolicy
DEFAULT_RESERVE = Amount(share=0.1)
# The kernel kills without warning, so its limits count as reached this much earlier.
_KILL_MARGIN_SHARE = 0.02
_LARGEST_KILL_MARGIN_BYTES = 256 * MiB


@dataclass(frozen=True, slots=True)
class Gauge:
    """One device's readings, reduced to the limit that binds."""

    binding: Reading
    reserve_bytes: int
    spare_bytes: int
    """Free beyond the reserve."""
    hard_bytes: int
    """Free before something breaks."""
    lowest_spare_bytes: int
    lowest_hard_bytes: int
    """Both since the previous reading."""


@dataclass(slots=True)
class Low:
    """The least that offloadctl could have held on a device, with and without the reserve."""

    room_bytes: int
    hard_room_bytes: int


class Headroom:
    def __init__(self, policy: Policy) -> None:
        self.held_bytes: Bytes = Counter()
        """What offloadctl holds on each device, staging included."""
        self.gradient_quota: Bytes = Counter()
        self.promised_bytes: Bytes = Counter()
        """The part of the quota that no gradient took when last counted. Backward is about to."""
        self.count_held: Callable[[], tuple[Bytes, Bytes]] = lambda: (Counter(), Counter())
        """All bytes, and those of gradients."""
        self.latest: dict[torch.device, Gauge] = {}
        self.least_free_bytes: dict[torch.device, int] = {}
        """Under the limit that binds, since the log last cleared it."""
        self.node = Node()
        self._policy = policy
        self._host = HostSensor()
        self._sensors: dict[torch.device, HostSensor | GpuSensor] = {HOST: self._host}
        self._policy_limits: dict[torch.device, dict[str, int]] = {}
        self._lows: dict[torch.device, Low] = {}
        self._pauses = 0
        self._mapped_files: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_distorted = False
        self._lock = threading.RLock()
        self._frees_unmap = False
        self.heap = Heap()

    @property
    def devices(self) -> list[torch.device]:
        return list(self._sensors)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def watch(self, device: torch.device) -> None:
        if device != HOST and device.type not in DRIVER_LIBRARIES:
            raise OffloadError(f"offloadctl works on the CPU and on CUDA devices, not on {device}.")
        with self._lock:
            if device not in self._sensors:
                self._sensors[device] = GpuSensor(device)

    def shares_host_memory(self, device: torch.device) -> bool:
        sensor = self._sensors[device]
        return isinstance(sensor, GpuSensor) and sensor.unified

    def check(self, policy: Policy) -> None:
        """Refuse a reserve that leaves nothing of the tier."""
        for device, sensor in self._sensors.items():
            name, section = _section(policy, device)
            capacity_bytes = sensor.capacity_bytes()
            limit_bytes = min(_limits(name, section, capacity_bytes).values(), default=capacity_bytes)
            if section.reserve and section.reserve.of(limit_bytes) >= limit_bytes:
                raise PolicyError(
                    f"{name}.reserve: {section.reserve} leaves nothing of the {format_bytes(limit_bytes)} "
                    "that may be used; lower the reserve"
                )

    def configure(self, policy: Policy, lows: dict[torch.device, Low]) -> None:
        """Adopt the policy, and carry the depth of `lows` over to its limits."""
        with self._lock:
            before = self.sample()
            self._policy = policy
            self._policy_limits.clear()
            for device, old in before.items():
                new, low = self.read(device), self._lows.get(device)
                if low is not None:
                    room_bytes = min(low.room_bytes, lows.get(device, low).room_bytes)
                    low.room_bytes = room_bytes + new.spare_bytes - old.spare_bytes
                    low.hard_room_bytes = new.hard_bytes + self.held_bytes.get(device, 0)

    def _readings(self, device: torch.device, name: str, section: _Section) -> list[Reading]:
        sensor = self._sensors[device]
        if device == HOST and self.node.look_if_due():
            self._host.expire()
        readings = sensor.read()
        if device not in self._policy_limits:
            self._policy_limits[device] = _limits(name, section, sensor.capacity_bytes())
        for source, limit_bytes in self._policy_limits[device].items():
            own = replace(readings[0], source=source, limit_bytes=limit_bytes)
            if isinstance(sensor, GpuSensor):
                readings.append(replace(own, used_bytes=own.used_bytes + sensor.outside_allocator_bytes()))
            else:
                readings.append(replace(own, reclaimable_bytes=0))
        return readings

    def _with_reserves(self, device: torch.device) -> list[tuple[Reading, int]]:
        """Of a limit that the node's ranks share, this one's part."""
        name, section = _section(self._policy, device)
        readings, reserve = self._readings(device, name, section), section.reserve or DEFAULT_RESERVE
        parts = []
        if device == HOST:
            if not (self._pauses or self._is_distorted):
                peak_bytes = readings[0].used_bytes + readings[0].missed_peak_bytes
                self.node.note(peak_bytes, self.held_bytes[HOST] + self.promised_bytes[HOST])
            parts = self.node.divide_ram([r for r in readings if not _is_per_process(r)], reserve)
            readings = list(filter(_is_per_process, readings))
        return parts + [(reading, reserve.of(max(reading.limit_bytes, 0))) for reading in readings]

    def read(self, device: torch.device) -> Gauge:
        """Every reading counts toward the lows, because a sensor reports each missed peak only once."""
        with self._lock:
            gauge = self.latest[device] = self._gauge(device)
            free_bytes = gauge.lowest_spare_bytes + gauge.reserve_bytes
            self.least_free_bytes[device] = min(self.least_free_bytes.get(device, free_bytes), free_bytes)
            was_distorted, self._is_distorted = self._is_distorted, bool(self._mapped_files)
            if not (self._pauses or was_distorted):
                self._note(device, gauge.lowest_spare_bytes, gauge.lowest_hard_bytes)
            return gauge

    def _gauge(self, device: torch.device) -> Gauge:
        readings, reserves = zip(*self._with_reserves(device), strict=True)
        spares = [reading.free_bytes - reserve for reading, reserve in zip(readings, reserves, strict=True)]
        hards = [r.free_bytes + r.reclaimable_bytes - _kill_margin(r, device) for r in readings]
        # Only the resident high-water mark is exact. The other missed peaks are upper bounds.
        missed = [r.missed_peak_bytes * (device == HOST and not r.counts_address_space) for r in readings]
        tightest = spares.index(min(spares))
        if readings[tightest].counts_address_space and not self._frees_unmap:
            # A tensor freed into malloc's heap would go on counting against this kind of limit.
            _native.unmap_large_frees(128 * KiB)
            self._frees_unmap = True
        return Gauge(
            binding=readings[tightest],
            reserve_bytes=reserves[tightest],
            spare_bytes=spares[tightest],
            hard_bytes=min(hards),
            lowest_hard_bytes=min(hard - peak for hard, peak in zip(hards, missed, strict=True)),
            lowest_spare_bytes=min(s - r.missed_peak_bytes for s, r in zip(spares, readings, strict=True)),
        )

    def can_take(self, device: torch.device, nbytes: int) -> bool:
        """Whether an allocation may dip into the reserve for a moment, and leave half of it."""
        gauge = self.read(device)
        return nbytes <= gauge.spare_bytes + gauge.reserve_bytes // 2

    def sample(self, devices: Iterable[torch.device] | None = None) -> dict[torch.device, Gauge]:
        return {device: self.read(device) for device in devices or self.devices}

    def _note(self, device: torch.device, spare_bytes: int, hard_bytes: int) -> None:
        held_bytes = self.held_bytes[device] + self.promised_bytes[device]
        low = self._lows.setdefault(device, Low(spare_bytes + held_bytes, hard_bytes + held_bytes))
        low.room_bytes = min(low.room_bytes, spare_bytes + held_bytes)
        low.hard_room_bytes = min(low.hard_room_bytes, hard_bytes + held_bytes)

    def recount(self) -> Bytes:
        with self._lock:
            self.held_bytes, gradient_bytes = self.count_held()
            self.promised_bytes = self.gradient_quota - gradient_bytes
            return self.held_bytes

    def recount_after(self, reclassify: Callable[[], object]) -> None:
        """Bytes that become managed were part of the program's peak so far, and the reverse."""
        before = self.recount()
        reclassify()
        after = self.recount()
        for device, low in self._lows.items():
            low.room_bytes += after[device] - before[device]
            low.hard_room_bytes += after[device] - before[device]

    def low(self, device: torch.device) -> Low | None:
        return self._lows.get(device)

    def overlook(self, mapped_file: object) -> None:
        """Its pages swell the resident size while it lives, though the kernel can drop them at will."""
        self._mapped_files.add(mapped_file)
        self._is_distorted = True

    def take_lows(self, gauges: Mapping[torch.device, Gauge]) -> dict[torch.device, Low]:
        with self._lock:
            for device, gauge in gauges.items():
                self._note(device, gauge.spare_bytes, gauge.hard_bytes)
            if gauges:
                self.node.step_began()
            else:
                self.node.forget_peaks(self._host.read()[0].used_bytes, self.held_bytes[HOST])
            lows, self._lows = self._lows, {}
            return lows

    @contextmanager
    def paused(self, recount: bool = True) -> Iterator[dict[torch.device, Gauge]]:
        """Keep what offloadctl itself does from being taken for the program's own peak."""
        with self._lock:
            gauges = self.sample()
            self._pauses += 1
        try:
            yield gauges
        finally:
            with self._lock:
                try:
                    if recount:
                        self.recount()
                    self.sample()
                finally:
                    self._pauses -= 1

    def release_caches(self, device: torch.device) -> None:
        """Hand freed memory back, which malloc and torch's GPU allocator would otherwise keep."""
        if device == HOST:
            self.heap.trim()
        else:
            torch.get_device_module(device).empty_cache()

    def others_bytes(self, device: torch.device) -> int:
        sensor = self._sensors[device]
        return sensor.others_bytes() if isinstance(sensor, GpuSensor) else 0

    def close(self) -> None:
        self.node.close()
        for sensor in self._sensors.values():
            if isinstance(sensor, GpuSensor):
                sensor.close()


def _section(policy: Policy, device: torch.device) -> tuple[str, _Section]:
    return ("cpu", policy.cpu) if device == HOST else ("gpu", policy.gpu)


def _limits(name: str, section: _Section, capacity_bytes: int) -> dict[str, int]:
    return {f"{name}.{key}": limit.of(capacity_bytes) for key, limit in section.limits().items() if limit}


def _is_per_process(reading: Reading) -> bool:
    return reading.counts_address_space or reading.source == "cpu.limit"


def _kill_margin(reading: Reading, device: torch.device) -> int:
    if device != HOST or _is_per_process(reading) or reading.source.startswith(NODE_LIMIT):
        return 0
    return min(int(reading.limit_bytes * _KILL_MARGIN_SHARE), _LARGEST_KILL_MARGIN_BYTES)
