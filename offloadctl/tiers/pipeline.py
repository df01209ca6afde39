"""Moves bytes between blocks, with disk I/O, GPU copies and computing overlapped.

Jobs advance in lock step, a stage a tick, so a fixed number of them hold a slot at any time:

    tick     0           1    2                 3                    4           5
    a job    read disk        copy to its       run its action,      write       confirm
                              device            copy back            disk

Actions run on the calling thread, in the order of the jobs.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, Protocol, TypeGuard, TypeVar

import torch

from offloadctl._native import ALIGNMENT
from offloadctl.policy.placement import Kind
from offloadctl.tiers import disk_io
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.gpu import GpuLink
from offloadctl.tiers.overlap import LateWrite, Layout
from offloadctl.tiers.tiers import HOST, HOST_SLOTS, Tiers
from offloadctl.units import round_up

T = TypeVar("T")
P = TypeVar("P", bound="_Pending")


@dataclass(slots=True, eq=False)
class ExtentCopy:
    """One extent's way through a job: written only if it has no source, read only if it has no target."""

    source: Block | None
    target: Block | None
    done: Callable[[Block], None] | None = None
    """Told where the bytes have safely arrived, which after a failed write is not `target`."""
    may_be_there: bool = False
    """The target may hold these very bytes, and its checksum is to say whether they need writing."""
    place: MemoryBlock = field(init=False)
    """The bytes on the job's device, for its action to read and change."""
    nbytes: int = field(init=False)
    slot_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        block = self.source or self.target
        assert block is not None
        self.nbytes, self.slot_bytes = block.nbytes, round_up(block.nbytes, ALIGNMENT)


@dataclass(slots=True)
class SlotJob:
    """Copies that fit one slot together, and involve one GPU at most."""

    copies: list[ExtentCopy]
    device: torch.device = HOST
    action: Callable[[], None] | None = None


class _Pending(Protocol):
    def wait(self) -> object: ...

    def done(self) -> bool: ...


Stages = Generator[_Pending | None, None, None]
"""Pauses at each tick, and yields what it will wait for when it is resumed."""


def batched(
    items: Iterable[T], size: Callable[[T], int], capacity: int, kind: Callable[[T], object]
) -> Iterator[list[T]]:
    """Runs of neighbours of one kind that fit the capacity together. A larger item goes alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        if batch and (used + size(item) > capacity or kind(item) != kind(batch[0])):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


def gpu_of(copy: ExtentCopy) -> torch.device | None:
    for block in (copy.source, copy.target):
        if isinstance(block, MemoryBlock) and block.tier == "gpu":
            return block.device
    return None


def _on(block: Block | None, device: torch.device) -> TypeGuard[MemoryBlock]:
    return isinstance(block, MemoryBlock) and block.device == device


def _is_out_of_reach(block: Block | None) -> TypeGuard[MemoryBlock]:
    """Whether it lies in a tensor's own RAM, so that bytes for or from the disk pass through a slot."""
    return _on(block, HOST) and block.slab is None


class _Run:
    """One job on its way through the stages."""

    def __init__(self, job: SlotJob, tiers: Tiers, ram_can_take: Callable[[int], bool]) -> None:
        self._job = job
        self._tiers = tiers
        self._ram_can_take = ram_can_take
        self._slots: dict[torch.device, MemoryBlock] = {}
        self._pending: list[_Pending] = []
        self._offsets = dict(
            zip(job.copies, accumulate((n.slot_bytes for n in job.copies), initial=0), strict=False)
        )
        self._in_slabs: dict[ExtentCopy, MemoryBlock] = {}
        self._delivered: dict[ExtentCopy, MemoryBlock] = {}
        """Copies that are in their targets as soon as their reading is verified."""
        self._checksums: dict[ExtentCopy, int] = {}
        self.writing: disk_io.DiskWrite | None = None

    def _window(self, copy: ExtentCopy, device: torch.device) -> MemoryBlock:
        if device not in self._slots:
            self._slots[device] = self._tiers.take_slot(device)
        return self._slots[device].window(self._offsets[copy], copy.nbytes)

    def _in_slab(self, copy: ExtentCopy) -> MemoryBlock:
        """Where the copy meets the disk and the GPU: one of its own blocks if possible."""
        if copy not in self._in_slabs:
            own = [b for b in (copy.source, copy.target) if isinstance(b, MemoryBlock) and b.slab is not None]
            self._in_slabs[copy] = own[0] if own else self._window(copy, HOST)
        return self._in_slabs[copy]

    def _workplace(self, copy: ExtentCopy) -> MemoryBlock:
        first, device = copy.source or copy.target, self._job.device
        if _on(first, device):
            return first
        return self._in_slab(copy) if device == HOST else self._window(copy, device)

    def _link(self) -> GpuLink:
        on_host = self._job.device == HOST
        return self._tiers.link(
            next(filter(None, map(gpu_of, self._job.copies))) if on_host else self._job.device
        )

    def _track(self, pending: P) -> P:
        self._pending.append(pending)
        return pending

    def stages(self) -> Stages:
        try:
            yield from self._on_host() if self._job.device == HOST else self._on_gpu()
        except BaseException as error:
            # No slot or block may be reused under a transfer in flight.
            for pending in self._pending:
                with suppress(RuntimeError):
                    pending.wait()
            if not isinstance(error, Exception | GeneratorExit):
                self._slots.clear()  # An interrupt can come between a transfer's start and `_track`.
            raise
        finally:
            for slot in self._slots.values():
                self._tiers.return_slot(slot)

    def layout(self, end: Literal["source", "target"]) -> Layout:
        blocks = ((getattr(copy, end), at) for copy, at in self._offsets.items())
        return tuple((block, at) for block, at in blocks if isinstance(block, DiskBlock))

    def _start_reading(self) -> disk_io.DiskRead:
        # A move reads straight into its target, and so has no use for a slot that was read ahead.
        if self._job.action and (ahead := self._tiers.overlap.take_over(self.layout("source"))):
            self._slots[HOST] = ahead[0]
            return self._track(ahead[1])
        pairs = {n: (n.source, self._in_slab(n)) for n in self._job.copies if isinstance(n.source, DiskBlock)}
        onward = {n: n.target for n in pairs if _is_out_of_reach(n.target)}
        if not self._job.action and len(onward) == len(pairs):
            self._delivered = onward
        return self._track(disk_io.DiskRead(self._tiers.disk, [*pairs.values()], [*self._delivered.values()]))

    def _act(self, places: dict[ExtentCopy, MemoryBlock]) -> list[ExtentCopy]:
        """Run the action, and return the copies whose target lies on another device or the disk."""
        for copy, place in places.items():
            copy.place = place
        if self._job.action is not None:
            self._job.action()
        outbound = []
        for copy, place in places.items():
            if _on(copy.target, self._job.device):
                if copy.target is not place:
                    copy.target.data.copy_(place.data)
            elif copy.target is not None:
                outbound.append(copy)
        return outbound

    def _write(self, *meanwhile: _Pending | None) -> Stages:
        pairs = {n: (n.target, self._in_slab(n)) for n in self._job.copies if isinstance(n.target, DiskBlock)}
        pairs = {n: pair for n, pair in pairs.items() if not (n.may_be_there and self._is_there(n, *pair))}
        known = [self._checksums[n] for n in pairs] if pairs.keys() <= self._checksums.keys() else []
        writing = self.writing = self._track(disk_io.DiskWrite(self._tiers.disk, list(pairs.values()), known))
        for pending in meanwhile:
            yield pending
        yield writing
        for pending in filter(None, meanwhile):
            pending.wait()
        for copy, block in zip(pairs, writing.confirm(self._keep_in_ram), strict=True):
            copy.target = block

    def _is_there(self, copy: ExtentCopy, block: DiskBlock, buffer: MemoryBlock) -> bool:
        return block.checksum == (self._checksums.get(copy) or disk_io.checksum_of(buffer))

    def _keep_in_ram(self, buffer: MemoryBlock) -> MemoryBlock | None:
        with suppress(MemoryError):
            if self._ram_can_take(buffer.nbytes):
                block = self._tiers.allocate_memory(HOST, buffer.nbytes, Kind.OPTIMIZER)
                block.data.copy_(buffer.data)
                return block
        return None

    def leave_writing(self) -> None:
        """Hand the disk write over, and finish the rest. Only for copies that end where they began."""
        assert self.writing is not None
        for pending in self._pending:
            if pending is not self.writing:
                pending.wait()
        if told := [copy.done for copy in self._job.copies if isinstance(copy.target, DiskBlock)]:
            self._tiers.overlap.late_writes.append(LateWrite(self.writing, self._slots.pop(HOST, None), told))
        self._pending.clear()

    def _finish(self) -> None:
        for copy in self._job.copies:
            if copy.done is not None and copy.target is not None:
                copy.done(copy.target)

    def _on_host(self) -> Stages:
        reading = self._start_reading()
        yield None
        yield None
        places = {copy: self._delivered.get(copy) or self._workplace(copy) for copy in self._job.copies}
        pairs = [
            (n.source, at)
            for n, at in places.items()
            if isinstance(n.source, MemoryBlock) and n.source is not at
        ]
        arrival = self._track(self._link().download(pairs)) if pairs else None
        # Waiting for the disk any earlier would hold up an older job that is ready to compute.
        yield arrival or reading
        reading.verify()
        if arrival is not None:
            arrival.wait()
        outbound = self._act(places)
        staged = {n: (self._in_slab(n), places[n]) for n in outbound if self._in_slab(n) is not places[n]}
        self._checksums = dict(zip(staged, disk_io.copy_with_checksums(staged.values()), strict=True))
        pairs = [(n.target, self._in_slab(n)) for n in outbound if isinstance(n.target, MemoryBlock)]
        departure = self._track(self._link().upload(pairs)) if pairs else None
        yield from self._write(departure)
        self._finish()

    def _on_gpu(self) -> Stages:
        reading = self._start_reading()
        yield None
        yield reading
        reading.verify()
        places = {copy: self._workplace(copy) for copy in self._job.copies}
        pairs = [(at, self._in_slab(n)) for n, at in places.items() if n.source not in (None, at)]
        arrival = self._track(self._link().upload(pairs)) if pairs else None
        yield arrival
        if arrival is not None:
            self._link().kernels_wait_for(arrival)
        pairs = [(places[copy], self._in_slab(copy)) for copy in self._act(places)]
        departure = self._track(self._link().download(pairs)) if pairs else None
        yield departure
        # A job that only reads has no departure, and the disk must not refill its slot under the upload.
        if (last_copy := departure or arrival) is not None:
            last_copy.wait()
        if self._job.device in self._slots:
            self._tiers.return_slot(self._slots.pop(self._job.device))
        yield from self._write()
        self._finish()


class Transfer:
    """A sequence of jobs, of which some hold a slot. It moves only when its caller drives it."""

    def __init__(self, jobs: Iterable[SlotJob], tiers: Tiers, ram_can_take: Callable[[int], bool]) -> None:
        """`ram_can_take` says whether RAM may keep what no disk will."""
        self.first_layouts: list[Layout] = []
        """What its first jobs write."""
        self._waiting: Iterator[_Run] | None = (_Run(job, tiers, ram_can_take) for job in jobs)
        self._running: dict[_Run, tuple[Stages, _Pending | None]] = {}

    @property
    def slots_in_use(self) -> int:
        return len(self._running)

    @property
    def has_ended(self) -> bool:
        return self._waiting is None and not self._running

    def _start_job(self, slots: int) -> bool:
        if self._waiting is None or len(self._running) >= slots:
            return False
        if (run := next(self._waiting, None)) is None:
            self._waiting = None
            return False
        self._running[run] = run.stages(), None
        if len(self.first_layouts) < HOST_SLOTS and (layout := run.layout("target")):
            self.first_layouts.append(layout)
        return True

    def _tick(self, run: _Run) -> None:
        stages = self._running[run][0]
        try:
            self._running[run] = stages, next(stages)
        except StopIteration:
            del self._running[run]

    def run_in_order(self, slots: int, leaves_writes: bool) -> None:
        """Tick in lock step to the end, or with `leaves_writes` until only disk writes are left."""
        try:
            while self._start_job(slots) or self._running:
                # Newest first: transfers are queued before this thread computes or waits.
                for run in list(reversed(self._running)):
                    if self._waiting is None and leaves_writes and run.writing is not None:
                        run.leave_writing()
                        self._running.pop(run)[0].close()
                    else:
                        self._tick(run)
        finally:
            self.cancel()

    def advance(self, slots: int, to_the_end: bool) -> None:
        """Tick whichever job is ready, so only for jobs without actions. Waits only with `to_the_end`."""
        while True:
            while self._start_job(slots):
                pass
            ready = [run for run, (_, pending) in self._running.items() if pending is None or pending.done()]
            if not (ready or (to_the_end and self._running)):
                return
            for run in ready or [next(iter(self._running))]:
                self._tick(run)

    def cancel(self) -> None:
        self._waiting = None
        for run in list(self._running):
            self._running.pop(run)[0].close()
