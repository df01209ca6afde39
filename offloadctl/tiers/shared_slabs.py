"""Lets neighbouring extents of a GPU's storage share a slab, since each is mapped and pinned by itself.

Those calls are slow, and the kernel allows a process 65,530 mappings by default.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from offloadctl.policy.placement import Use
from offloadctl.tiers.blocks import Block, MemoryBlock
from offloadctl.tiers.tiers import HOST, LARGEST_EXTENT_BYTES, Tiers

# Few enough that the reserve has room for a slab's copy. See `Geometry.choose` and `tighten`.
_MOST_EXTENTS = 8


def allocate(tiers: Tiers, sizes: Sequence[int], use: Use) -> Iterator[MemoryBlock]:
    """A block in RAM for each extent. All sizes but the last are whole pages."""
    count = min(_MOST_EXTENTS, LARGEST_EXTENT_BYTES["gpu"] // sizes[0])
    for first in range(0, len(sizes), count):
        run = sizes[first : first + count]
        slab = tiers.allocate_memory(HOST, sum(run), use)
        yield from map(slab.window, accumulate(run, initial=0), run)


def tighten(tiers: Tiers, blocks: list[Block], use: Use) -> None:
    """After some of a storage's extents have left RAM: give back slabs that the others fill only partly."""
    neighbours: dict[tuple[object, int], dict[int, MemoryBlock]] = defaultdict(dict)
    for index, block in enumerate(blocks):
        if isinstance(block, MemoryBlock) and block.slab is not None:
            neighbours[block.slab, block.whole.numel()][index] = block
    for (_, slab_bytes), staying in neighbours.items():
        if sum(sizes := [block.nbytes for block in staying.values()]) < slab_bytes:
            tiers.wait_for_gpus()
            with suppress(MemoryError):  # The ledger goes on counting the whole slab.
                for (index, old), new in zip(staying.items(), allocate(tiers, sizes, use), strict=True):
                    new.data.copy_(old.data)
                    blocks[index] = new
