"""Gathers what `stats()` returns, and writes the policy's log."""

import json
import logging
import os
import socket
import time
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils._pytree import tree_leaves_with_path

from offloadctl.control.controller import Controller
from offloadctl.control.moves import Traffic, explained
from offloadctl.control.rescue import Rescuer
from offloadctl.control.stepper import Stepper
from offloadctl.errors import OffloadError, PolicyError
from offloadctl.memory.headroom import Gauge
from offloadctl.memory.ledger import home_tier
from offloadctl.policy.placement import PLACED, TIERS
from offloadctl.sensors.launcher import current_rank
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home, split_of
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory
from offloadctl.update.units import unit_of

_logger = logging.getLogger("offloadctl")


@dataclass(frozen=True)
class DeviceStats:
    """The limit that binds on one device."""

    source: str
    limit_bytes: int
    used_bytes: int
    reserve_bytes: int
    room_bytes: int
    """What offloadctl may hold there at the forecast peak."""


@dataclass(frozen=True)
class Stats:
    bytes: dict[str, int]
    """Each managed byte once, under "gpu", "cpu" or "nvme", without staging buffers."""
    offload_fraction: float
    """The share of them that is off the device that the model computes on."""
    staging_bytes: int
    held_in_place_bytes: int
    """What cannot move, because a view, an array or its address is in use."""
    activation_bytes: dict[str, int]
    """The most that "cpu" and "nvme" held of offloaded activations in the last iteration."""
    limits: dict[str, DeviceStats]
    """By device: "cpu", "cuda:0" and so on."""
    steps: int
    step_seconds: float
    """The last step's time, without its closure and hooks. An engine's calls in one iteration add up."""
    step_phases: dict[str, float]
    """Those seconds, split into "planning", "moving", "waiting" for the disk and "computing"."""
    moved_bytes: int
    """Moved from one tier to another so far. A step's own reads and writes are not moves."""
    disk_read_bytes: int
    disk_written_bytes: int
    retries: int
    """Passes that `run()` repeated after running out of memory."""
    engine: str | None
    """The disk engine, while one is running."""

    def scalars(self, prefix: str = "offload/") -> dict[str, float]:
        """Return every number under a flat name, such as `offload/bytes/nvme`, for TensorBoard or W&B."""
        fields: list[Any] = tree_leaves_with_path(asdict(self))
        numbers = {
            "/".join(k.key for k in path): float(n) for path, n in fields if isinstance(n, int | float)
        }
        for device, limit in self.limits.items():
            numbers[f"limits/{device}/headroom_bytes"] = float(limit.limit_bytes - limit.used_bytes)
        # Some trackers make a file of each name, and refuse the colon of `cuda:0`.
        return {prefix + name.replace(":", ""): value for name, value in numbers.items()}


@dataclass
class Totals:
    """The totals of a run up to its last step. They can be read after the wrapper has gone."""

    steps: int = 0
    retries: int = 0
    most_ram_bytes: int = 0
    """The most that lay in RAM instead of on a GPU."""
    most_disk_bytes: int = 0
    moved_bytes: int = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0
    stalled_seconds: float = 0.0
    """The time spent moving tensors and waiting for the disk."""


def _added(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {phase: seconds + second[phase] for phase, seconds in first.items()}


class Reporter:
    def __init__(
        self, inventory: Inventory, store: Store, controller: Controller, stepper: Stepper, rescuer: Rescuer
    ) -> None:
        self._inventory = inventory
        self._store = store
        self._controller = controller
        self._stepper = stepper
        self._rescuer = rescuer
        self.totals = Totals()
        self._seconds: dict[str, float] = {}
        self._step = self._between_steps = self._before_call = dict.fromkeys(self._lap(), 0.0)
        self._log: BinaryIO | None = None
        self._started = time.time()
        self._traffic: Traffic = Counter()
        self._moves: list[dict[str, object]] = []
        """The moves since the last record."""
        self._policy = controller.policy
        """The policy as of the last step."""
        store.error_log = weakref.WeakMethod(self._record_error)

    def stats(self) -> Stats:
        self._store.status.require_own_process()
        with self._store.lock:
            survey, tiers = self._inventory.survey(), self._store.tiers
            totals: Counter[str] = Counter(dict.fromkeys(TIERS, 0))
            at_work_bytes = 0
            for storage, computes_on in survey.storages.items():
                split = split_of(storage) if storage.evicted else at_home(storage.device, storage.nbytes)
                totals.update(split._asdict())
                at_work_bytes += getattr(split, home_tier(computes_on))
            gauges = self._store.headroom.read_all()
            staging_bytes = sum(self._store.ledger.held_bytes(device, ["staging"]) for device in gauges)
            return Stats(
                bytes=dict(totals),
                offload_fraction=1 - at_work_bytes / totals.total() if totals.total() else 0.0,
                staging_bytes=staging_bytes + self._controller.activations.idle_blocks.ram_bytes,
                held_in_place_bytes=sum(s.nbytes for s in survey.storages if not s.can_move()),
                activation_bytes=dict(self._controller.activations.last_bytes),
                limits={str(device): self._device_stats(device, gauge) for device, gauge in gauges.items()},
                steps=self._stepper.steps,
                step_seconds=sum(self._step.values()),
                step_phases={"planning" if name == "other" else name: s for name, s in self._step.items()},
                moved_bytes=self._store.mover.moved_bytes,
                disk_read_bytes=tiers.disk.bytes_read,
                disk_written_bytes=tiers.disk.bytes_written,
                retries=self._rescuer.retries,
                engine=tiers.disk.engine_in_use,
            )

    def _device_stats(self, device: torch.device, gauge: Gauge) -> DeviceStats:
        binding, room_bytes = gauge.binding, self._store.forecast.room(device, gauge).peak_bytes
        return DeviceStats(
            binding.source, binding.limit_bytes, binding.used_bytes, gauge.reserve_bytes, room_bytes
        )

    @staticmethod
    def open_log(path: Path | None) -> BinaryIO | None:
        if path is None:
            return None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Unbuffered and appending, so that each record is one write, which ranks cannot interleave.
            return path.open("ab", buffering=0)
        except OSError as error:
            raise PolicyError(f"log: cannot write {path} ({error.strerror}); name another file") from error

    def log_to(self, log: BinaryIO | None) -> None:
        if self._log is not None:
            self._log.close()
        elif self._stepper.steps:
            # What happened while there was no log is not news.
            self._traffic = self._store.mover.traffic.copy()
            self._store.headroom.least_free_bytes = {}
        self._log = log
        self.note_moves("between steps" if self._stepper.steps else "when wrapping")

    def _lap(self) -> dict[str, float]:
        """Return the seconds in each phase since the last call, and the rest as "other"."""
        before, self._seconds = self._seconds, dict(self._store.tiers.stopwatch.seconds.items())
        self._seconds["other"] = time.perf_counter() - sum(self._seconds.values())
        return {phase: max(total - before.get(phase, 0), 0.0) for phase, total in self._seconds.items()}

    def begin_step(self) -> None:
        self._before_call = self._lap()
        self.note_moves("between steps")

    def record_step(self) -> None:
        step, between = self._lap(), self._before_call
        if self._stepper.continues_iteration:
            step, between = _added(self._step, step), _added(self._between_steps, between)
        self._step, self._between_steps = step, between
        if self._log is not None:
            self.note_moves("in the step", self._reason_at_step())
            between = {phase: between[phase] for phase in ("moving", "waiting", "other")}
            self._record("step", f"{self._stepper.last_path} step", between_steps=between)
        self._policy = self._controller.policy
        self._update_totals()

    def _update_totals(self) -> None:
        totals, store, disk = self.totals, self._store, self._store.tiers.disk
        totals.steps, totals.retries = self._stepper.steps, self._rescuer.retries
        if self._stepper.last_path == "own" and not (store.mover.traffic or disk.bytes_written):
            return
        if len(store.headroom.devices) > 1:
            totals.most_ram_bytes = max(totals.most_ram_bytes, store.ledger.held_bytes(HOST, PLACED))
        with store.lock:
            totals.most_disk_bytes = max(totals.most_disk_bytes, sum(disk.bytes_by_folder().values()))
        totals.moved_bytes = store.mover.moved_bytes
        totals.disk_read_bytes, totals.disk_written_bytes = disk.bytes_read, disk.bytes_written
        seconds = store.tiers.stopwatch.seconds
        totals.stalled_seconds = seconds["moving"] + seconds["waiting"]

    def record_eviction(self, when: str) -> None:
        self.note_moves(when)
        self._record("pressure", when)

    def record_retry(self) -> None:
        self.note_moves("before a retry", "ran out of memory")
        self._record("pressure", "retried after running out of memory")

    def _record_error(self, error: OffloadError) -> None:
        # It may pass several of offloadctl's calls on its way out, and measuring may fail as well.
        if not vars(error).get("is_logged"):
            vars(error)["is_logged"] = True
            with suppress(OffloadError, MemoryError, OSError, RuntimeError):
                self._record("error", str(error))

    def _reason_at_step(self) -> str | None:
        if self._controller.policy != self._policy:
            return "the policy changed"
        if unit_of(self._inventory.optimizer) == "everything":
            return "parked until the next step, which needs all of it"
        return None

    def note_moves(self, when: str, reason: str | None = None) -> None:
        """Attribute the moves since the last call to this moment and reason, for the next record."""
        if self._log is None:
            return
        with self._store.lock:
            traffic, self._traffic = self._traffic, self._store.mover.traffic.copy()
            reason = reason or (None if self._controller.policy.is_adaptive else "the policy's fixed shares")
            self._moves += explained(self._traffic - traffic, when, reason, self._store.headroom.latest)

    def _record(self, event: str, decision: str, **more: object) -> None:
        if self._log is None:
            return
        record = {"event": event, "time": time.time(), "pid": os.getpid(), "decision": decision}
        record |= {"rank": current_rank(), "host": socket.gethostname(), "started": self._started}
        stats, headroom = asdict(self.stats()), self._store.headroom
        least_free, headroom.least_free_bytes = headroom.least_free_bytes, {}
        for device, free_bytes in list(least_free.items()):
            stats["limits"][str(device)]["least_free_bytes"] = free_bytes
        moves, self._moves = self._moves, []
        try:
            self._log.write(json.dumps(record | stats | more | {"moves": moves}).encode() + b"\n")
        except OSError as error:
            _logger.warning("The log %s is no longer written: %s", self._log.name, error)
            self.log_to(None)
