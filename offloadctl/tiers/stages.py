"""One job on its way through the stages that `pipeline.py` lists."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeGuard, TypeVar, cast

import torch

from offloadctl._native import CudaEvent
from offloadctl.policy.placement import Kind
from offloadctl.tiers import disk_io
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.gpu import GpuLink
from offloadctl.tiers.jobs import ExtentCopy, SlotJob, gpu_of, is_on, is_on_a_gpu
from offloadctl.tiers.overlap import LateWrite, Layout
from offloadctl.tiers.tiers import GPU_SLOTS, HOST, Tiers

P = TypeVar("P", bound="Pending")


class Pending(Protocol):
    def wait(self) -> object: ...

    def done(self) -> bool: ...


Stages = Generator[Pending | None, None, None]
"""Pauses at each tick, and yields what it will wait for when it is resumed."""


def _is_out_of_reach(block: Block | None) -> TypeGuard[MemoryBlock]:
    """Whether it lies in a tensor's own RAM, so that bytes for or from the disk pass through a slot."""
    return is_on(block, HOST) and block.slab is None


def _own_slab(copy: ExtentCopy) -> MemoryBlock | None:
    for block in (copy.source, copy.target):
        if isinstance(block, MemoryBlock) and block.slab is not None:
            return block
    return None


class _GpuRing:
    """A transfer's slots on one GPU. Each travels with the event after which it is free."""

    def __init__(self) -> None:
        self.slots: list[MemoryBlock] = []
        self.free: deque[tuple[MemoryBlock, CudaEvent]] = deque()

    def take(self, tiers: Tiers, gpu: torch.device) -> tuple[MemoryBlock, CudaEvent]:
        if len(self.slots) == GPU_SLOTS and self.free:
            return self.free.popleft()
        self.slots.append(tiers.take_slot(gpu))
        return self.slots[-1], tiers.link(gpu).mark()


@dataclass
class Means:
    """What the jobs of one transfer share."""

    tiers: Tiers
    ram_can_take: Callable[[int], bool]
    runs_ahead: bool
    rings: defaultdict[torch.device, _GpuRing] = field(default_factory=lambda: defaultdict(_GpuRing))

    def end_copy(self, link: GpuLink, event: CudaEvent) -> None:
        """For a copy whose bytes the host is not about to touch."""
        link.leave_running(event) if self.runs_ahead else event.wait()


class Run:
    def __init__(self, job: SlotJob, means: Means) -> None:
        self._job = job
        self._means = means
        self._tiers = means.tiers
        self._slot: MemoryBlock | None = None
        self._pending: list[Pending] = []
        offset = 0
        for copy in job.copies:
            copy.slot_offset = offset
            offset += copy.slot_bytes
        self._reads = [n for n in job.copies if isinstance(n.source, DiskBlock)]
        self._writes = [n for n in job.copies if isinstance(n.target, DiskBlock)]
        self._with_memory = [
            n for n in job.copies if isinstance(n.source, MemoryBlock) or isinstance(n.target, MemoryBlock)
        ]
        """The others lie in the slot alone. There may be hundreds of those, so they take few steps."""
        self._delivered: dict[ExtentCopy, MemoryBlock] = {}
        """Copies that are in their targets as soon as their reading is verified."""
        self._checksums: dict[ExtentCopy, int] = {}
        self.writing: disk_io.DiskWrite | None = None

    def _find_buffers(self) -> None:
        device, needs_none = self._job.device, set()
        for copy in self._with_memory:
            if own := _own_slab(copy):
                copy.buffer = own
            if own or all(end is None or is_on(end, device) for end in (copy.source, copy.target)):
                needs_none.add(copy)
        if staged := [copy for copy in self._job.copies if copy not in needs_none]:
            slot = self._slot = self._slot or self._tiers.take_slot(HOST)
            for copy in staged:
                copy.place = copy.buffer = slot.window(copy.slot_offset, copy.nbytes)

    @property
    def _link(self) -> GpuLink:
        on_host = self._job.device == HOST
        return self._tiers.link(
            next(filter(None, map(gpu_of, self._with_memory))) if on_host else self._job.device
        )

    def _track(self, pending: P) -> P:
        self._pending.append(pending)
        return pending

    def _end_copy(self, event: CudaEvent | None) -> None:
        if event is not None:
            event.wait() if self._slot else self._means.end_copy(self._link, event)

    def stages(self) -> Stages:
        try:
            yield from self._on_host() if self._job.device == HOST else self._on_gpu()
        except BaseException as error:
            # No slot or block may be reused under a transfer in flight.
            for pending in self._pending:
                with suppress(RuntimeError):
                    self._end_copy(pending) if isinstance(pending, CudaEvent) else pending.wait()
            if not isinstance(error, Exception | GeneratorExit):
                # An interrupt can come between a transfer's start and `_track`.
                self._slot = None
                self._means.rings.clear()
                self._tiers.disk.close_engine()
            raise
        finally:
            if self._slot:
                self._tiers.return_slot(self._slot)

    def layout(self, end: Literal["source", "target"]) -> Layout:
        copies = self._reads if end == "source" else self._writes
        return tuple([(getattr(copy, end), copy.slot_offset) for copy in copies])

    def _start_reading(self) -> disk_io.DiskRead:
        overlap, job = self._tiers.overlap, self._job
        # A move reads straight into its target, and so has no use for a slot that was read ahead.
        if job.action and overlap.has_reads and (ahead := overlap.take_over(self.layout("source"))):
            self._slot = ahead[0]
            self._find_buffers()
            return self._track(ahead[1])
        self._find_buffers()
        onward = {} if job.action else {n: n.target for n in self._reads if _is_out_of_reach(n.target)}
        self._delivered = onward if len(onward) == len(self._reads) else {}
        pairs = cast("list[disk_io.Pair]", [(n.source, n.buffer) for n in self._reads])
        return self._track(disk_io.DiskRead(self._tiers.disk, pairs, [*self._delivered.values()]))

    def _act(self) -> None:
        """Run the action, and fill the targets that lie on its device."""
        if self._job.action is not None:
            self._job.action()
        for copy in self._with_memory:
            if is_on(copy.target, self._job.device) and copy.target is not copy.place:
                copy.target.data.copy_(copy.place.data)

    def _outbound(self, copies: list[ExtentCopy]) -> list[ExtentCopy]:
        return [n for n in copies if n.target is not None and not is_on(n.target, self._job.device)]

    def _write(self, *departures: CudaEvent | None) -> Stages:
        writes = [n for n in self._writes if not (n.may_be_there and self._is_there(n))]
        known = [self._checksums[n] for n in writes] if all(map(self._checksums.__contains__, writes)) else []
        pairs = cast("list[disk_io.Pair]", [(n.target, n.buffer) for n in writes])
        writing = self.writing = self._track(disk_io.DiskWrite(self._tiers.disk, pairs, known))
        yield from departures
        yield writing
        for departure in departures:
            self._end_copy(departure)
        for copy, block in zip(writes, writing.confirm(self._keep_in_ram), strict=True):
            copy.target = block

    def _is_there(self, copy: ExtentCopy) -> bool:
        checksum = self._checksums.get(copy) or disk_io.checksum_of(copy.buffer)
        return cast(DiskBlock, copy.target).checksum == checksum

    def _keep_in_ram(self, buffer: MemoryBlock) -> MemoryBlock | None:
        with suppress(MemoryError):
            if self._means.ram_can_take(buffer.nbytes):
                block = self._tiers.allocate_memory(HOST, buffer.nbytes, Kind.OPTIMIZER)
                block.data.copy_(buffer.data)
                return block
        return None

    def leave_copies_running(self) -> None:
        for pending in self._pending:
            if isinstance(pending, CudaEvent):
                self._link.leave_running(pending)

    def leave_writing(self) -> None:
        """Hand the disk write over, and finish the rest. Only for copies that end where they began."""
        assert self.writing is not None
        for pending in self._pending:
            if pending is not self.writing:
                pending.wait()
        if self._writes:
            told = [copy.done for copy in self._writes]
            self._tiers.overlap.late_writes.append(LateWrite(self.writing, self._slot, told))
            self._slot = None
        self._pending.clear()

    def _finish(self) -> None:
        for copy in self._job.copies:
            if copy.done is not None and copy.target is not None and copy.target is not copy.source:
                copy.done(copy.target)

    def _on_host(self) -> Stages:
        job, reading = self._job, self._start_reading()
        yield None
        yield None
        for copy in self._with_memory:
            first = copy.source or copy.target
            copy.place = first if is_on(first, HOST) else self._delivered.get(copy) or copy.buffer
        from_gpu = [(n.source, n.place) for n in self._with_memory if is_on_a_gpu(n.source)]
        arrival = self._track(self._link.download(from_gpu)) if from_gpu else None
        # Waiting for the disk any earlier would hold up an older job that is ready to compute.
        yield arrival or reading
        reading.verify()
        if job.action or not all(_own_slab(n) and gpu_of(n) for n in job.copies):
            if arrival is not None:
                arrival.wait()
            self._tiers.wait_for_gpus()
        else:
            self._end_copy(arrival)
        self._act()
        outbound = self._outbound(self._with_memory)
        staged = {n: (n.buffer, n.place) for n in outbound if n.buffer is not n.place}
        self._checksums = dict(zip(staged, disk_io.copy_with_checksums(staged.values()), strict=True))
        to_gpu = [(n.target, n.buffer) for n in outbound if isinstance(n.target, MemoryBlock)]
        departure = self._track(self._link.upload(to_gpu)) if to_gpu else None
        if job.on_results:
            job.on_results(departure)
        yield from self._write(departure)
        self._finish()

    def _on_gpu(self) -> Stages:
        job, link, reading = self._job, self._link, self._start_reading()
        ring, slot, is_free = self._means.rings[job.device], None, None
        yield None
        yield reading
        reading.verify()
        for copy in job.copies:
            if is_on(first := copy.source or copy.target, job.device):
                copy.place = first
            else:
                slot, is_free = (slot, is_free) if slot else ring.take(self._tiers, job.device)
                copy.place = slot.window(copy.slot_offset, copy.nbytes)
        inbound = [(n.place, n.buffer) for n in job.copies if n.source not in (None, n.place)]
        arrival = self._track(link.upload(inbound, after=is_free)) if inbound else None
        yield arrival
        if ready := arrival or is_free:
            link.kernels_wait_for(ready)
        self._act()
        computed = link.mark()
        if job.on_results:
            job.on_results(computed)
        outbound = [(n.place, n.buffer) for n in self._outbound(job.copies)]
        last = self._track(link.download(outbound, after=computed) if outbound else computed)
        if slot:
            ring.free.append((slot, last))
        if self._slot or self._writes or not self._means.runs_ahead:
            yield last
            last.wait()
            yield from self._write()
        elif not slot:
            link.leave_running(last)
        self._finish()
