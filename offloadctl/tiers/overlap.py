"""Keeps the staging ring at work between steps: it ends one step's writes, then starts the next one's reads.

Note [What was read ahead is never stale]
    A read is checked against its block's checksum only when a job takes it over. If the block has been
    written since, that check fails, and the block is read again.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.disk import DiskTier
from offloadctl.tiers.disk_io import DiskRead, DiskWrite

Layout = tuple[tuple[DiskBlock, int], ...]
"""Blocks, each with its offset in a slot."""


@dataclass(eq=False)
class LateWrite:
    writing: DiskWrite
    slot: MemoryBlock | None
    told: Sequence[Callable[[Block], None] | None]
    """For each block: whom to tell where its bytes have arrived."""


class Overlap:
    def __init__(
        self, disk: DiskTier, return_slot: Callable[[MemoryBlock], None], reserve: Callable[[int], object]
    ) -> None:
        """`reserve` enters state that stays in RAM in the ledger."""
        self._reserve = reserve
        self.late_writes: deque[LateWrite] = deque()
        self._disk = disk
        self._return_slot = weakref.WeakMethod(return_slot)
        self._expected: list[list[tuple[weakref.ref[DiskBlock], int]]] = []
        self._reads: dict[Layout, tuple[MemoryBlock, DiskRead]] = {}

    @property
    def slots(self) -> int:
        return len(self._reads) + sum(write.slot is not None for write in list(self.late_writes))

    @property
    def has_reads(self) -> bool:
        return bool(self._reads)

    def _release(self, slot: MemoryBlock | None) -> None:
        if slot is not None and (return_slot := self._return_slot()):
            return_slot(slot)

    def land_writes(self) -> None:
        while self.late_writes:
            write = self.late_writes[0]
            for told, block in zip(write.told, write.writing.confirm(self._keep), strict=True):
                if told is not None:
                    told(block)
            self._release(self.late_writes.popleft().slot)

    def _keep(self, buffer: MemoryBlock) -> MemoryBlock:
        """The step has returned, so bytes that no disk takes stay where they are. The next plan has a say."""
        self.late_writes[0].slot = None
        return replace(buffer, reservation=self._reserve(buffer.nbytes))

    def expect(self, layouts: Sequence[Layout]) -> None:
        """What the next step will read first."""
        self.drop_reads()
        self._expected = [[(weakref.ref(block), at) for block, at in layout] for layout in layouts]

    def read_ahead(self, idle_slots: list[MemoryBlock]) -> None:
        self.land_writes()
        expected, self._expected = self._expected, []
        for references in expected:
            layout = tuple((block, at) for reference, at in references if (block := reference()))
            if layout and idle_slots:
                slot = idle_slots.pop()
                pairs = [(block, slot.window(at, block.nbytes)) for block, at in layout]
                self._reads[layout] = slot, DiskRead(self._disk, pairs)

    def take_over(self, layout: Layout) -> tuple[MemoryBlock, DiskRead] | None:
        """See Note [What was read ahead is never stale]."""
        return self._reads.pop(layout, None)

    def drop_reads(self, most: int | None = None) -> None:
        for layout in list(reversed(self._reads))[:most]:
            self._reads[layout][1].wait()
            self._release(self._reads.pop(layout)[0])
