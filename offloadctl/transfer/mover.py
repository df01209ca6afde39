"""Brings storages to the splits that placement chose for them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from offloadctl.errors import CapacityError
from offloadctl.memory.headroom import Headroom
from offloadctl.policy.placement import TIERS, Kind, Split, Tier
from offloadctl.tensors.aliases import unobserved
from offloadctl.tensors.recycling import SpareMemory
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock, with_ranges
from offloadctl.tiers.overlap import Layout
from offloadctl.tiers.pipeline import ExtentCopy, SlotJob, Transfer, batched, gpu_of, stream
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.units import format_bytes


def home_tier(device: torch.device) -> Tier:
    return "cpu" if device == HOST else "gpu"


def at_home(device: torch.device, nbytes: int) -> Split:
    return Split(0, nbytes, 0) if device == HOST else Split(nbytes, 0, 0)


def split_of_blocks(blocks: Iterable[Block]) -> Split:
    totals = dict.fromkeys(TIERS, 0)
    for block in blocks:
        totals[block.tier] += block.nbytes
    return Split(*totals.values())


def split_of(storage: ManagedStorage) -> Split:
    """Where it is placed, which for a visitor is where it will go back to."""
    return split_of_blocks(storage.blocks) if storage.blocks else at_home(storage.device, storage.nbytes)


def bytes_on(storages: Iterable[ManagedStorage]) -> Counter[torch.device]:
    """Visitors are left out, so that they are measured as part of the program's peak."""
    totals: Counter[torch.device] = Counter()
    for storage in storages:
        if not storage.blocks:
            totals[storage.device] += storage.nbytes
        for block in storage.blocks:
            if isinstance(block, MemoryBlock):
                totals[block.device] += block.nbytes
    return totals


def allocate_resident(storage: ManagedStorage, spare: SpareMemory | None = None) -> None:
    try:
        storage.allocate(spare)
    except RuntimeError as error:
        tier = home_tier(storage.device)
        raise CapacityError(
            f"{tier}: no room on {storage.device} for an offloaded tensor of "
            f"{format_bytes(storage.nbytes)}. Free other memory, or raise {tier}.reserve."
        ) from error


def copies_in(storage: ManagedStorage) -> list[ExtentCopy]:
    data = storage.bytes()
    return [ExtentCopy(block, MemoryBlock.of(data, extent)) for block, extent in with_ranges(storage.blocks)]


def copies_back(storage: ManagedStorage) -> list[ExtentCopy]:
    """From a visitor to its own blocks."""
    data, blocks = storage.bytes(), storage.blocks
    may_be_there = storage.was_lent and storage.kind == Kind.PARAMETER
    return [
        ExtentCopy(MemoryBlock.of(data, extent), block, partial(blocks.__setitem__, index), may_be_there)
        for index, (block, extent) in enumerate(with_ranges(blocks))
    ]


def _copies_out(
    data: Tensor, targets: Iterable[Block], done: Callable[[list[Block]], None]
) -> Iterator[ExtentCopy]:
    landed: list[Block] = []

    def land_last(block: Block) -> None:
        done([*landed, block])

    for target, extent in with_ranges(targets):
        yield ExtentCopy(
            MemoryBlock.of(data, extent), target, land_last if extent.stop == len(data) else landed.append
        )


class Mover:
    """A source is let go only once its copy is confirmed, so a move that fails loses nothing."""

    def __init__(self, tiers: Tiers, headroom: Headroom) -> None:
        self.moved_bytes = 0
        self.traffic: Counter[tuple[Tier, Tier]] = Counter()
        """The same bytes, by the tier that they left and the one that they went to."""
        self._tiers = tiers
        self._headroom = headroom

    def run(
        self, jobs: Iterable[SlotJob], only_copies: bool = False, leaves_writes: bool = False
    ) -> list[Layout]:
        """With `only_copies`, a write that no disk takes falls back on RAM. See `stream` for the rest."""

        def ram_can_take(nbytes: int) -> bool:
            return only_copies and self._headroom.can_take(HOST, nbytes)

        missing_bytes = self._tiers.geometry.ring_bytes(HOST) - self._tiers.staging_bytes(HOST)
        with unobserved():
            if missing_bytes <= 0 or self._headroom.read(HOST).hard_bytes >= 2 * missing_bytes:
                return stream(jobs, self._tiers, ram_can_take, leaves_writes)
            for job in jobs:
                stream([job], self._tiers, ram_can_take)
        return []

    def batches(self, copies: Iterable[ExtentCopy]) -> Iterator[list[ExtentCopy]]:
        return batched(copies, lambda copy: copy.slot_bytes, self._tiers.geometry.slot_bytes, gpu_of)

    def _copy(self, copies: Iterable[ExtentCopy], only_copies: bool = False) -> None:
        self.run(map(SlotJob, self.batches(copies)), only_copies)

    def flight(self, copies: Iterable[ExtentCopy]) -> Transfer:
        return Transfer(
            map(SlotJob, self.batches(copies)), self._tiers, partial(self._headroom.can_take, HOST)
        )

    def new_blocks(self, device: torch.device, split: Split, itemsize: int) -> Iterator[Block]:
        for extent in self._tiers.geometry.extents(sum(split), itemsize):
            yield self._tiers.allocate(split.tier_at(extent.start), extent.stop - extent.start, device)

    def write_out(self, data: Tensor, targets: Iterable[Block]) -> list[Block]:
        """Copy bytes into blocks, and return the blocks that took them."""
        blocks: list[Block] = []
        self._copy(_copies_out(data, targets, blocks.extend))
        return blocks

    def evict(self, homes: Mapping[ManagedStorage, Iterable[Block]], only_copies: bool = False) -> None:
        def copies() -> Iterator[ExtentCopy]:
            for storage, targets in homes.items():
                if storage.start_guarding():
                    yield from _copies_out(storage.bytes(), targets, storage.vacate)

        self._copy(copies(), only_copies)

    def _evict_to(self, splits: Mapping[ManagedStorage, Split]) -> None:
        # Another stream may still be using them, as ZeRO-3's does to gather its partitions.
        for gpu in {storage.device for storage in splits} - {HOST}:
            torch.get_device_module(gpu).synchronize(gpu)
        self.evict({s: self.new_blocks(s.device, split, s.itemsize) for s, split in splits.items()})
        self.moved_bytes += sum(storage.nbytes for storage in splits)
        for storage in splits:
            for block in storage.blocks:
                self.traffic[home_tier(storage.device), block.tier] += block.nbytes

    def fetch(self, storages: Iterable[ManagedStorage]) -> None:
        """Bring evicted storages home."""
        begun: list[ManagedStorage] = []

        def copies(storage: ManagedStorage) -> list[ExtentCopy]:
            allocate_resident(storage)
            begun.append(storage)
            inbound = copies_in(storage)
            inbound[-1].done = lambda _: storage.refilled(stays=True)
            return inbound

        try:
            self._copy(copy for storage in storages for copy in copies(storage))
        finally:
            for storage in begun:
                if storage.evicted:
                    storage.vacate(storage.blocks)

    def _shift(
        self, targets: Mapping[ManagedStorage, Split], to: Tier, moves: Callable[[Block], bool]
    ) -> None:
        def copies() -> Iterator[ExtentCopy]:
            for storage, split in targets.items():
                for index, (block, extent) in enumerate(with_ranges(storage.blocks)):
                    if split.tier_at(extent.start) == to and moves(block):
                        self.moved_bytes += block.nbytes
                        self.traffic[block.tier, to] += block.nbytes
                        target = self._tiers.allocate(to, block.nbytes, storage.device)
                        yield ExtentCopy(block, target, partial(storage.blocks.__setitem__, index))

        self._copy(copies())

    def is_misplaced(self, block: Block) -> bool:
        return isinstance(block, DiskBlock) and self._tiers.disk.is_misplaced(block)

    def pending(self, targets: Mapping[ManagedStorage, Split]) -> dict[ManagedStorage, Split]:
        """The targets that are not met yet."""
        return {
            storage: split
            for storage, split in targets.items()
            if storage.evicted == (split == at_home(storage.device, storage.nbytes))
            or split != split_of(storage)
            or any(map(self.is_misplaced, storage.blocks))
        }

    def demote(self, targets: Mapping[ManagedStorage, Split]) -> None:
        """Move down whatever lies above its target, starting with RAM, which makes way for the GPU."""
        self._shift(targets, "nvme", lambda block: block.tier != "nvme" or self.is_misplaced(block))
        self._shift(targets, "cpu", lambda block: block.tier == "gpu")
        leaving = {s: split for s, split in targets.items() if not s.blocks and split != split_of(s)}
        self._evict_to({s: split for s, split in leaving.items() if not getattr(split, home_tier(s.device))})
        for storage, split in leaving.items():
            if not storage.evicted:
                self._evict_to({storage: self._stopover(split)})

    def _stopover(self, split: Split) -> Split:
        """Where a storage goes first, when the share that stays cannot be copied beside it."""
        in_memory = split.gpu + split.cpu
        if self._headroom.can_take(HOST, in_memory):
            return Split(0, in_memory, split.nvme)
        return Split(0, split.cpu, split.gpu + split.nvme) if split.gpu else Split(0, 0, sum(split))

    def promote(self, targets: Mapping[ManagedStorage, Split]) -> None:
        """Move up whatever lies below its target, starting with the GPU, which makes way in RAM."""
        self._promote_to("gpu", targets, lambda block: block.tier != "gpu")
        self._promote_to("cpu", targets, lambda block: block.tier == "nvme")

    def _promote_to(
        self, tier: Tier, targets: Mapping[ManagedStorage, Split], is_below: Callable[[Block], bool]
    ) -> None:
        own = {s: split for s, split in targets.items() if s.evicted and home_tier(s.device) == tier}
        homeward = [s for s, split in own.items() if split == at_home(s.device, s.nbytes)]
        # Extents already on the device would be there twice for a moment, so these come last.
        partly_home = dict.fromkeys(s for s in homeward if getattr(split_of(s), tier))
        self._bring_home([s for s in homeward if s not in partly_home])
        for storage in partly_home:
            if self._headroom.can_take(storage.device, storage.nbytes):
                self._bring_home([storage])
        self._shift(targets, tier, is_below)

    def _bring_home(self, storages: list[ManagedStorage]) -> None:
        for storage in storages:
            for block in storage.blocks:
                self.traffic[block.tier, home_tier(storage.device)] += block.nbytes
        self.fetch(storages)
        self.moved_bytes += sum(storage.nbytes for storage in storages)
