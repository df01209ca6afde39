"""Reads how much memory is free on each device, under the machine's limits and the policy's."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from offloadctl.errors import PolicyError
from offloadctl.memory.heap import Heap, Thresholds
from offloadctl.memory.node import NODE_LIMIT, Node
from offloadctl.policy.readings import Reading
from offloadctl.policy.schema import Amount, GpuPolicy, MemoryPolicy, Policy
from offloadctl.sensors.gpu import GpuSensor
from offloadctl.sensors.host import HostSensor
from offloadctl.sensors.process import own_resident_bytes
from offloadctl.tensors.storage import OWN_MAPPING_BYTES
from offloadctl.tiers.gpu import open_driver
from offloadctl.tiers.tiers import HOST
from offloadctl.units import GiB, MiB, format_bytes

DEFAULT_RESERVE = Amount(share=0.1)
NEAR_LIMIT_BYTES = 2 * GiB
# Faster than a process can fault pages in, so a limit is never reached between two readings.
FASTEST_GROWTH_BYTES_PER_SECOND = 20 * GiB
_LONGEST_UNREAD_SECONDS = 0.25
# The kernel kills without warning, so its limits count as reached this much earlier.
_KILL_MARGIN_SHARE = 0.02
_LARGEST_KILL_MARGIN_BYTES = 256 * MiB


class Gauge(NamedTuple):
    """One device's readings, reduced to the limit that leaves the least free."""

    binding: Reading
    """The reading of that limit."""
    reserve_bytes: int
    spare_bytes: int
    """What is free beyond the reserve."""
    hard_bytes: int
    """What is free before any limit is reached, reserve included."""
    used_bytes: int
    """What this process uses, whichever limit binds, without a GPU's fragments."""
    missed_bytes: int
    """How much less was spare at some moment since the previous reading."""
    is_resident_size: bool
    """Whether the limit is on resident RAM. No allocator enforces that, and its missed peaks are exact."""
    fragment_bytes: int
    """Free parts of the segments that torch's GPU allocator has in use. They do not count as spare."""
    taken_at: float

    def seconds_until_near(self, coming_bytes: int) -> float:
        """Return the least time until the limit is near, if `coming_bytes` are allocated too.

        Only resident RAM fills at a bounded rate, so the answer is zero for all other limits.
        """
        far_bytes = (self.spare_bytes - coming_bytes - NEAR_LIMIT_BYTES) * self.is_resident_size
        return min(far_bytes / FASTEST_GROWTH_BYTES_PER_SECOND, _LONGEST_UNREAD_SECONDS)

    def is_still_far(self, coming_bytes: int) -> bool:
        """Whether this reading is recent enough to show that the limit is not near, with these bytes too."""
        return time.monotonic() - self.taken_at < self.seconds_until_near(coming_bytes)


class Headroom:
    """Reads the sensors of RAM and of each watched GPU, and applies the policy's limits and reserves."""

    def __init__(self, policy: Policy) -> None:
        self.latest: dict[torch.device, Gauge] = {}
        self.least_free_bytes: dict[torch.device, int] = {}
        """The least that was free under the binding limit, since the log last cleared this."""
        self.observer: weakref.WeakMethod[Callable[[torch.device, Gauge], None]] | None = None
        """Is given every reading, because a sensor reports each missed peak only once."""
        self.is_under_rlimit = False
        self.excess_bytes = 0
        """The most that the process has gone over `cpu.limit`, since this was last cleared."""
        self._was_within_limit = False
        """Whether any reading under this policy was within `cpu.limit`. Only then can it be crossed."""
        self.lock = threading.RLock()
        self.node = Node()
        self.heap = Heap()
        self._policy = policy
        self._host = HostSensor()
        self._gpus: dict[torch.device, GpuSensor] = {}
        self._policy_limits: dict[torch.device, dict[str, int]] = {}

    @property
    def devices(self) -> list[torch.device]:
        return [HOST, *self._gpus]

    @property
    def has_unified_memory(self) -> bool:
        return any(sensor.unified for sensor in self._gpus.values())

    @property
    def has_own_ram_limit(self) -> bool:
        """Whether the policy sets a limit on RAM, which nothing but offloadctl enforces."""
        return bool(self._policy.cpu.limit or self._policy.cpu.node_limit)

    def watch(self, device: torch.device) -> None:
        """Start reading a GPU, unless it is read already."""
        if device != HOST and device not in self._gpus:
            open_driver(device).close()  # Its first use may be halfway through a step, hours from now.
            with self.lock:
                self._gpus[device] = GpuSensor(device)

    def configure(self, policy: Policy) -> None:
        """Adopt the policy's limits, unless a reserve leaves nothing of its tier."""
        for device in self.devices:
            name, section = _section(policy, device)
            capacity_bytes = self._gpus.get(device, self._host).capacity_bytes()
            limit_bytes = min(_limits(policy, device, capacity_bytes).values(), default=capacity_bytes)
            if section.reserve and section.reserve.of(limit_bytes) >= limit_bytes:
                raise PolicyError(
                    f"{name}.reserve: {section.reserve} leaves nothing of the {format_bytes(limit_bytes)} "
                    "that may be used; lower the reserve"
                )
        with self.lock:
            self._policy, self._policy_limits, self._was_within_limit = policy, {}, False

    def _readings(self, device: torch.device) -> list[Reading]:
        """Return the sensor's readings, and one more for each limit in the policy."""
        sensor = self._gpus.get(device, self._host)
        if device == HOST and self.node.look_if_due():
            self._host.expire()
        readings = sensor.read()
        if device not in self._policy_limits:
            self._policy_limits[device] = _limits(self._policy, device, sensor.capacity_bytes())
        for source, limit_bytes in self._policy_limits[device].items():
            own = readings[0]._replace(source=source, limit_bytes=limit_bytes)
            if gpu := self._gpus.get(device):
                readings.append(own._replace(used_bytes=own.used_bytes + gpu.outside_allocator_bytes()))
            else:
                readings.append(own._replace(reclaimable_bytes=0))
            if source == "cpu.limit":
                excess_bytes = (own.missed_peak_bytes - own.free_bytes) * self._was_within_limit
                self.excess_bytes = max(self.excess_bytes, excess_bytes)
                self._was_within_limit |= own.free_bytes >= 0
        return readings

    def _gauge(self, device: torch.device) -> Gauge:
        readings = self._readings(device)
        reserve = _section(self._policy, device)[1].reserve or DEFAULT_RESERVE
        parts, used_bytes = [], readings[0].used_bytes - readings[0].reclaimable_bytes
        if device == HOST:
            used_bytes = max(reading.used_bytes for reading in readings)
            parts = self.node.divide_ram([r for r in readings if not _is_per_process(r)], reserve)
            readings = list(filter(_is_per_process, readings))
        parts += [(reading, reserve.of(max(reading.limit_bytes, 0))) for reading in readings]
        binding, reserve_bytes = min(parts, key=lambda part: part[0].free_bytes - part[1])
        spare_bytes = binding.free_bytes - reserve_bytes
        return Gauge(
            binding,
            reserve_bytes,
            spare_bytes,
            min(r.free_bytes + r.reclaimable_bytes - _kill_margin(r, device) for r, _ in parts),
            used_bytes,
            spare_bytes - min(r.free_bytes - kept - r.missed_peak_bytes for r, kept in parts),
            is_resident_size=device == HOST and not binding.counts_address_space,
            fragment_bytes=0 if device == HOST else binding.reclaimable_bytes,
            taken_at=time.monotonic(),
        )

    def read(self, device: torch.device) -> Gauge:
        """Take a new reading, keep it in `latest`, and show it to the observer."""
        with self.lock:
            gauge = self.latest[device] = self._gauge(device)
            self.is_under_rlimit |= gauge.binding.counts_address_space
            free_bytes = gauge.binding.free_bytes - gauge.missed_bytes
            self.least_free_bytes[device] = min(self.least_free_bytes.get(device, free_bytes), free_bytes)
            if self.observer and (observe := self.observer()):
                observe(device, gauge)
            return gauge

    def read_all(self) -> dict[torch.device, Gauge]:
        return {device: self.read(device) for device in self.devices}

    def is_surely_spare(self, nbytes: int) -> bool:
        """Whether RAM has these bytes beyond the reserve, by the resident size, which is cheaper to read."""
        gauge = self.latest[HOST]
        # A small reserve lies within the margin that is kept from the kernel's limits.
        most_bytes = gauge.binding.used_bytes + min(gauge.spare_bytes, gauge.hard_bytes)
        return gauge.is_resident_size and own_resident_bytes() + nbytes <= most_bytes

    def release_caches(self, *devices: torch.device) -> None:
        """Hand back freed memory that malloc and torch's GPU allocator keep, by default on all devices."""
        for device in devices or self.devices:
            if device == HOST:
                self.heap.trim()
            else:
                torch.get_device_module(device).empty_cache()

    def trim_holes(self, least_bytes: int) -> None:
        """Trim malloc's heap if its holes have grown too large, or reach into the reserve."""
        gauge = self.latest[HOST]
        self.heap.trim_holes(least_bytes, gauge.binding.used_bytes + gauge.spare_bytes)

    def trim_for(self, nbytes: int) -> None:
        """Trim the heap before a large allocation that would touch the reserve, since it fills no hole."""
        if nbytes >= OWN_MAPPING_BYTES and nbytes > self.read(HOST).spare_bytes:
            self.heap.trim()

    def others_bytes(self, device: torch.device) -> int:
        """Return what other processes and CUDA contexts take of a GPU."""
        return self._gpus[device].others_bytes() if device in self._gpus else 0

    def close(self) -> None:
        self.node.close()
        self.heap.set_thresholds(Thresholds.DEFAULT)
        for sensor in self._gpus.values():
            sensor.close()


def _section(policy: Policy, device: torch.device) -> tuple[str, GpuPolicy | MemoryPolicy]:
    return ("cpu", policy.cpu) if device == HOST else ("gpu", policy.gpu)


def _limits(policy: Policy, device: torch.device, capacity_bytes: int) -> dict[str, int]:
    name, section = _section(policy, device)
    return {f"{name}.{key}": limit.of(capacity_bytes) for key, limit in section.limits().items() if limit}


def _is_per_process(reading: Reading) -> bool:
    return reading.counts_address_space or reading.source == "cpu.limit"


def _kill_margin(reading: Reading, device: torch.device) -> int:
    if device != HOST or _is_per_process(reading) or reading.source.startswith(NODE_LIMIT):
        return 0
    return min(int(reading.limit_bytes * _KILL_MARGIN_SHARE), _LARGEST_KILL_MARGIN_BYTES)
