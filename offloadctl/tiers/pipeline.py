"""Moves bytes between blocks, with disk I/O, GPU copies and computing overlapped.

Jobs advance in lock step, a stage a tick, so a fixed number of them hold a slot at any time:

    tick     0           1    2                 3                    4           5
    a job    read disk        copy to its       run its action,      write       confirm
                              device            copy back            disk

Actions run on the calling thread, in the order of the jobs. The host waits for a GPU's copy only if it has
to touch the bytes, as for the disk. Otherwise it has the GPU's stream wait, and runs ahead.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeGuard, TypeVar, cast

import torch

from offloadctl._native import ALIGNMENT, CudaEvent
from offloadctl.policy.placement import Kind
from offloadctl.tiers import disk_io
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.gpu import GpuLink
from offloadctl.tiers.overlap import LateWrite, Layout
from offloadctl.tiers.tiers import GPU_SLOTS, HOST, HOST_SLOTS, Tiers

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
    slot_offset: int = field(init=False)
    buffer: MemoryBlock = field(init=False)
    """Where the bytes meet the disk and the GPU: in a slab of one of its own blocks, or else in a slot."""

    def __post_init__(self) -> None:
        block = self.source or self.target
        assert block is not None
        self.nbytes = nbytes = block.nbytes
        self.slot_bytes = nbytes + -nbytes % ALIGNMENT


@dataclass(slots=True)
class SlotJob:
    """Copies that fit one slot together, and involve one GPU at most."""

    copies: list[ExtentCopy]
    device: torch.device = HOST
    action: Callable[[], None] | None = None
    on_results: Callable[[CudaEvent | None], None] | None = None
    """Told when what the action wrote may be used, on a GPU after this event. It may not be on disk yet."""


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
    used, last_kind = 0, None
    for item in items:
        its_size, its_kind = size(item), kind(item)
        if batch and (used + its_size > capacity or its_kind != last_kind):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used, last_kind = used + its_size, its_kind
    if batch:
        yield batch


def disk_offset(copy: ExtentCopy) -> int:
    """To sort a job by: neighbours on the disk that are neighbours in the slot too become one request."""
    block = copy.source or copy.target
    return block.offset if isinstance(block, DiskBlock) else 0


def gpu_of(copy: ExtentCopy) -> torch.device | None:
    for block in (copy.source, copy.target):
        if _is_on_a_gpu(block):
            return block.device
    return None


def _on(block: Block | None, device: torch.device) -> TypeGuard[MemoryBlock]:
    return isinstance(block, MemoryBlock) and block.device == device


def _is_on_a_gpu(block: Block | None) -> TypeGuard[MemoryBlock]:
    return isinstance(block, MemoryBlock) and block.tier == "gpu"


def _is_out_of_reach(block: Block | None) -> TypeGuard[MemoryBlock]:
    """Whether it lies in a tensor's own RAM, so that bytes for or from the disk pass through a slot."""
    return _on(block, HOST) and block.slab is None


def is_within_a_gpu(copy: ExtentCopy) -> bool:
    return (gpu := gpu_of(copy)) is not None and _on(copy.source, gpu) and _on(copy.target, gpu)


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
class _Means:
    """What the jobs of one transfer share."""

    tiers: Tiers
    ram_can_take: Callable[[int], bool]
    runs_ahead: bool
    rings: defaultdict[torch.device, _GpuRing] = field(default_factory=lambda: defaultdict(_GpuRing))

    def end_copy(self, link: GpuLink, event: CudaEvent) -> None:
        """For a copy whose bytes the host is not about to touch."""
        link.leave_running(event) if self.runs_ahead else event.wait()


class _Run:
    """One job on its way through the stages."""

    def __init__(self, job: SlotJob, means: _Means) -> None:
        self._job = job
        self._means = means
        self._tiers = means.tiers
        self._slot: MemoryBlock | None = None
        self._pending: list[_Pending] = []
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
            if own or all(end is None or _on(end, device) for end in (copy.source, copy.target)):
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
            if _on(copy.target, self._job.device) and copy.target is not copy.place:
                copy.target.data.copy_(copy.place.data)

    def _outbound(self, copies: list[ExtentCopy]) -> list[ExtentCopy]:
        return [n for n in copies if n.target is not None and not _on(n.target, self._job.device)]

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
            if copy.done is not None and copy.target is not None:
                copy.done(copy.target)

    def _on_host(self) -> Stages:
        job, reading = self._job, self._start_reading()
        yield None
        yield None
        for copy in self._with_memory:
            first = copy.source or copy.target
            copy.place = first if _on(first, HOST) else self._delivered.get(copy) or copy.buffer
        from_gpu = [(n.source, n.place) for n in self._with_memory if _is_on_a_gpu(n.source)]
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
            if _on(first := copy.source or copy.target, job.device):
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


class Transfer:
    """A sequence of jobs, of which some hold a slot. It moves only when its caller drives it."""

    def __init__(
        self,
        jobs: Iterable[SlotJob],
        tiers: Tiers,
        ram_can_take: Callable[[int], bool],
        runs_ahead: bool = False,
    ) -> None:
        """`ram_can_take` says whether RAM may keep what no disk will.

        With `runs_ahead`, it ends with its GPU copies still running. See Note [The host runs ahead].
        """
        self.first_layouts: list[Layout] = []
        """What its first jobs write."""
        self._means = means = _Means(tiers, ram_can_take, runs_ahead)
        self._waiting: Iterator[_Run] | None = (_Run(job, means) for job in jobs)
        self._running: dict[_Run, tuple[Stages, _Pending | None]] = {}

    @property
    def slots_in_use(self) -> int:
        return len(self._running)

    @property
    def has_ended(self) -> bool:
        return self._waiting is None and not self._running

    @property
    def would_wait(self) -> bool:
        """Whether some job's next stage depends on a copy that is still running."""
        return not all(pending is None or pending.done() for _, pending in self._running.values())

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

    def run_in_order(self, slots: int, leaves_writes: bool, until: Callable[[], bool] = bool) -> None:
        """Tick in lock step `until` that holds, or to the end. `leaves_writes` ends it at the last writes."""
        try:
            while not until() and (self._start_job(slots) or self._running):
                # Newest first: transfers are queued before this thread computes or waits.
                for run in list(reversed(self._running)):
                    if self._waiting is None and leaves_writes and run.writing is not None:
                        run.leave_writing()
                        self._running.pop(run)[0].close()
                    else:
                        self._tick(run)
        except BaseException:
            self.cancel()
            raise
        if self.has_ended:
            self._return_rings()

    def leave_copies_running(self) -> None:
        """Have the GPUs' streams wait for the copies that have started, as they would at the end."""
        for run in self._running:
            run.leave_copies_running()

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
        self._return_rings()

    def _return_rings(self) -> None:
        means = self._means
        while means.rings:
            gpu, ring = means.rings.popitem()
            for _, last in ring.free:
                with suppress(RuntimeError):  # A broken device has raised already.
                    means.end_copy(means.tiers.link(gpu), last)
            for slot in ring.slots:
                means.tiers.return_slot(slot)
