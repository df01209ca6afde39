"""What the pipeline is asked to do: copies of extents, in jobs that fit a slot."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeGuard, TypeVar

import torch

from offloadctl._native import ALIGNMENT, CudaEvent
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.tiers import HOST

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class ExtentCopy:
    """One extent's way through a job: written only if it has no source, read only if it has no target."""

    source: Block | None
    target: Block | None
    done: Callable[[Block], None] | None = None
    """Told where the bytes have arrived, unless that is `source`. After a failed write it is not `target`."""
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
    action: Callable[[], object] | None = None
    on_results: Callable[[CudaEvent | None], None] | None = None
    """Told when what the action wrote may be used, on a GPU after this event. It may not be on disk yet."""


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
        if is_on_a_gpu(block):
            return block.device
    return None


def is_on(block: Block | None, device: torch.device) -> TypeGuard[MemoryBlock]:
    return isinstance(block, MemoryBlock) and block.device == device


def is_on_a_gpu(block: Block | None) -> TypeGuard[MemoryBlock]:
    return isinstance(block, MemoryBlock) and block.tier == "gpu"


def is_within_a_gpu(copy: ExtentCopy) -> bool:
    return (gpu := gpu_of(copy)) is not None and is_on(copy.source, gpu) and is_on(copy.target, gpu)
