"""Blocks that activations have come back from, kept for the next ones: reserving and pinning are slow."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable

import torch

from offloadctl.policy.placement import Kind, Tier
from offloadctl.tiers.blocks import Block, DiskBlock
from offloadctl.tiers.tiers import Tiers

_BySize = dict[tuple[Tier, int], list[Block]]


class BlockPool:
    """A block is freed once a whole iteration has not used it."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._newer: _BySize = defaultdict(list)
        self._older: _BySize = {}

    def take(self, tier: Tier, nbytes: int, device: torch.device) -> Block:
        for pool in (self._newer, self._older):
            while blocks := pool.get((tier, nbytes)):
                block = blocks.pop()
                if not (isinstance(block, DiskBlock) and self._tiers.disk.is_misplaced(block)):
                    return block
        return self._tiers.allocate(tier, nbytes, device, Kind.ACTIVATION)

    def give_back(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._newer[block.tier, block.nbytes].append(block)

    def _counts(self, tier: Tier) -> Counter[int]:
        counts: Counter[int] = Counter()
        for (of, nbytes), blocks in (*self._newer.items(), *self._older.items()):
            counts[nbytes] += len(blocks) * (of == tier)
        return counts

    def idle_bytes(self, tier: Tier) -> int:
        return sum(nbytes * count for nbytes, count in self._counts(tier).items())

    def missing_bytes(self, tier: Tier, sizes: Iterable[int]) -> int:
        """What taking blocks of these sizes would allocate."""
        return sum(nbytes * count for nbytes, count in (Counter(sizes) - self._counts(tier)).items())

    def free(self, tier: Tier, except_sizes: Container[int] = ()) -> None:
        for pool in (self._newer, self._older):
            for key in [(of, nbytes) for of, nbytes in pool if of == tier and nbytes not in except_sizes]:
                if pool.pop(key) and tier == "cpu":
                    self._tiers.wait_for_gpus()  # A copy that was left running keeps its slab.

    def end_iteration(self) -> None:
        self._older, self._newer = self._newer, defaultdict(list)
