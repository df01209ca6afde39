"""Blocks that activations have come back from, kept for the next ones: reserving and pinning are slow."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from offloadctl.policy.placement import Kind, Tier
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.tiers import Tiers
from offloadctl.units import MiB

# Large tensors are cut into blocks of one size, so that batches of any length can use the same ones.
LARGEST_RAM_BLOCK_BYTES = 32 * MiB


class _Idle(NamedTuple):
    block: Block
    since: int
    """The iteration that last used it."""
    device: torch.device
    """The one that it was last copied to."""


def _capacity(tier: Tier, nbytes: int) -> int:
    return 1 << (nbytes - 1).bit_length() if tier == "cpu" else nbytes


class BlockPool:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._iteration = 0
        self._idle: dict[Tier, dict[int, list[_Idle]]] = defaultdict(lambda: defaultdict(list))
        """By capacity. The last is the next to be used, so that those which are not needed grow old."""

    def take(self, tier: Tier, nbytes: int, device: torch.device) -> Block:
        capacity_bytes = _capacity(tier, nbytes)
        block = self._pop(tier, capacity_bytes, device) or self._tiers.allocate(
            tier, capacity_bytes, device, Kind.ACTIVATION
        )
        return block.window(0, nbytes) if isinstance(block, MemoryBlock) else block

    def _pop(self, tier: Tier, capacity_bytes: int, device: torch.device) -> Block | None:
        while idle := self._idle[tier].get(capacity_bytes):
            block, _, last_device = idle.pop()
            if tier == "cpu" and last_device != device:
                self._tiers.wait_for_gpus()  # Nothing orders this one's copies after another's.
            if not (isinstance(block, DiskBlock) and self._tiers.disk.is_misplaced(block)):
                return block
        return None

    def give_back(self, blocks: Iterable[Block], device: torch.device) -> None:
        for block in blocks:
            whole = replace(block, nbytes=block.whole.numel()) if isinstance(block, MemoryBlock) else block
            self._idle[block.tier][whole.nbytes].append(_Idle(whole, self._iteration, device))

    def idle_bytes(self, tier: Tier) -> int:
        return sum(nbytes * len(idle) for nbytes, idle in self._idle[tier].items())

    def missing_bytes(self, tier: Tier, sizes: Iterable[int]) -> int:
        """What taking blocks of these sizes would allocate."""
        counts, idle = Counter(_capacity(tier, nbytes) for nbytes in sizes), self._idle[tier]
        return sum(nbytes * max(count - len(idle.get(nbytes, ())), 0) for nbytes, count in counts.items())

    def free(self, tier: Tier, idle_for: int = 0, except_sizes: Iterable[int] = ()) -> None:
        """Those that so many iterations have not used."""
        spared, before_bytes = {_capacity(tier, nbytes) for nbytes in except_sizes}, self.idle_bytes(tier)
        for nbytes, idle in list(self._idle[tier].items()):
            idle[:] = [each for each in idle if nbytes in spared or each.since > self._iteration - idle_for]
            if not idle:
                del self._idle[tier][nbytes]
        if tier == "cpu" and self.idle_bytes(tier) < before_bytes:
            self._tiers.wait_for_gpus()  # A copy that was left running keeps its slab.

    def end_iteration(self) -> None:
        self._iteration += 1
