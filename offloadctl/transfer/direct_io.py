"""Lets the disk reach a large tensor's own memory, so that a whole transfer needs no copy and no caller.

Direct I/O takes whole pages, and a tensor begins a few bytes into one. So its two ends get blocks of their
own, which pass through a slot. malloc gives each large tensor a mapping, in which all begin at the same
offset: the memory that one comes back to has the same ends.
"""

from mmap import PAGESIZE

from offloadctl._native import Slab
from offloadctl.tensors.storage import OWN_MAPPING_BYTES, ManagedStorage
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.jobs import ExtentCopy
from offloadctl.tiers.tiers import HOST


def _is_suited(storage: ManagedStorage) -> bool:
    return storage.device == HOST and storage.nbytes >= OWN_MAPPING_BYTES


def block_sizes(storage: ManagedStorage, most_bytes: int) -> list[int]:
    """For a resident storage."""
    head_bytes = tail_bytes = 0
    if _is_suited(storage):
        head_bytes = -storage.bytes().data_ptr() % PAGESIZE
        tail_bytes = (storage.nbytes - head_bytes) % PAGESIZE
    count, last_bytes = divmod(storage.nbytes - head_bytes - tail_bytes, most_bytes)
    return list(filter(None, [head_bytes, *[most_bytes] * count, last_bytes, tail_bytes]))


def _as_slab(block: Block | None) -> MemoryBlock | None:
    if not isinstance(block, MemoryBlock) or block.address % PAGESIZE or block.nbytes % PAGESIZE:
        return None
    return MemoryBlock(block.data, 0, block.nbytes, Slab.borrow(block.address, block.nbytes))


def without_staging(storage: ManagedStorage, copies: list[ExtentCopy]) -> list[ExtentCopy]:
    """The copies between a storage and its blocks, of which those that can take no room in a slot."""
    for copy in copies if _is_suited(storage) else ():
        if isinstance(copy.target, DiskBlock) and (pages := _as_slab(copy.source)):
            copy.source, copy.slot_bytes = pages, 0
        elif isinstance(copy.source, DiskBlock) and (pages := _as_slab(copy.target)):
            copy.target, copy.slot_bytes = pages, 0
    return copies
