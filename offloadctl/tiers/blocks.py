"""A block is the place that holds one extent. It is freed when the last reference to it goes."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from offloadctl._native import Slab
from offloadctl.policy.placement import Tier
from offloadctl.tiers.swap_file import SwapFile


@dataclass(frozen=True, slots=True, eq=False)
class MemoryBlock:
    """Bytes in RAM or on a GPU: offloadctl's own, or a range of somebody's tensor."""

    data: Tensor
    slab: Slab | None = None
    """Set when `data` lies in a slab, which the disk and the GPU can reach without a copy."""
    slab_offset: int = 0

    @property
    def nbytes(self) -> int:
        return self.data.numel()

    @property
    def tier(self) -> Tier:
        return "cpu" if self.data.is_cpu else "gpu"

    def window(self, offset: int, nbytes: int) -> "MemoryBlock":
        return MemoryBlock(self.data[offset : offset + nbytes], self.slab, self.slab_offset + offset)


@dataclass(slots=True, eq=False, weakref_slot=True)
class DiskBlock:
    file: SwapFile
    offset: int
    nbytes: int
    returned: deque[tuple[SwapFile, int, int]]
    checksum: int | None = None
    """Of the last confirmed write. Kept here and not on disk, so that stale bytes fail it too."""
    tier: Tier = "nvme"

    def __del__(self) -> None:
        # The collector may run this on any thread, or in a forked child: only leave a message.
        self.returned.append((self.file, self.offset, self.nbytes))


Block = MemoryBlock | DiskBlock


def with_ranges(blocks: Iterable[Block]) -> Iterator[tuple[Block, slice]]:
    """Each block of a storage, with the bytes of it that the block holds."""
    start = 0
    for block in blocks:
        yield block, slice(start, start + block.nbytes)
        start += block.nbytes
