"""A block is the place that holds one extent. It is freed when the last reference to it goes."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from offloadctl._native import Slab
from offloadctl.policy.placement import Tier
from offloadctl.tiers.swap_file import SwapFile


@dataclass(slots=True, eq=False)
class MemoryBlock:
    """Bytes in RAM or on a GPU: offloadctl's own, or a range of somebody's tensor."""

    whole: Tensor
    """The flat bytes that it is a range of. A view of its own takes longer to make than most uses need."""
    offset: int
    nbytes: int
    slab: Slab | None = None
    """Set when `whole` starts a slab, which the disk and the GPU can reach without a copy."""
    reservation: object = None
    """The ledger's entry for `whole`, if that is offloadctl's own."""

    @classmethod
    def of(cls, whole: Tensor, extent: slice) -> "MemoryBlock":
        assert extent.stop <= whole.numel(), "native code trusts a block's range"
        return cls(whole, extent.start, extent.stop - extent.start)

    @property
    def data(self) -> Tensor:
        return self.whole[self.offset : self.offset + self.nbytes]

    @property
    def address(self) -> int:
        return self.whole.data_ptr() + self.offset

    @property
    def device(self) -> torch.device:
        return self.whole.device

    @property
    def tier(self) -> Tier:
        return "cpu" if self.whole.is_cpu else "gpu"

    def window(self, offset: int, nbytes: int) -> "MemoryBlock":
        assert offset + nbytes <= self.nbytes, "native code trusts a block's range"
        return MemoryBlock(self.whole, self.offset + offset, nbytes, self.slab, self.reservation)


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
