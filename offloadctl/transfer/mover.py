"""Brings storages to the splits that a plan chose for them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor

from offloadctl.errors import CapacityError
from offloadctl.memory.ledger import Bytes, Ledger, home_tier
from offloadctl.policy.placement import TIERS, Kind, Split, Tier
from offloadctl.tensors.eviction import start_guarding, vacate
from offloadctl.tensors.recycling import DroppedMemory, SpareMemory
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers import shared_slabs
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock, with_ranges
from offloadctl.tiers.jobs import ExtentCopy
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.transfer.scheduler import Scheduler
from offloadctl.transfer.segments import SharedSegments

Homes = Mapping[ManagedStorage, Iterable[Block]]
BlocksFor = Callable[[ManagedStorage, Split], Iterable[Block]]
"""Gives the blocks of a storage that leaves whole. They are asked for as its turn comes."""


class GpuRefused(CapacityError):
    """A GPU's allocator did not have the room that its readings showed. Nothing has been lost."""


def at_home(device: torch.device, nbytes: int) -> Split:
    return Split(0, nbytes, 0) if device == HOST else Split(nbytes, 0, 0)


def split_of_blocks(blocks: Iterable[Block]) -> Split:
    totals = dict.fromkeys(TIERS, 0)
    for block in blocks:
        totals[block.tier] += block.nbytes
    return Split(*totals.values())


def split_of(storage: ManagedStorage) -> Split:
    """Where it is placed, which for a fetched storage is where it will go back to."""
    return split_of_blocks(storage.blocks) if storage.blocks else at_home(storage.device, storage.nbytes)


def bytes_in(blocks: Iterable[Block]) -> Bytes:
    totals: Bytes = Counter()
    for block in blocks:
        if isinstance(block, MemoryBlock):
            totals[block.device] += block.nbytes
    return totals


def bytes_on(storages: Collection[ManagedStorage]) -> Bytes:
    """The memory that they are placed in."""
    totals = bytes_in(block for storage in storages for block in storage.blocks)
    for storage in storages:
        totals[storage.device] += 0 if storage.blocks else storage.nbytes
    return totals


def allocate_resident(
    storage: ManagedStorage, ledger: Ledger, spare: SpareMemory | None = None, stays: bool = False
) -> None:
    try:
        storage.allocate(spare, stays)
    except RuntimeError as error:
        remedy = f"The allocator refused. Free other memory, or raise {home_tier(storage.device)}.reserve."
        raise ledger.refusal(
            storage.device, storage.nbytes, "fetching an offloaded tensor", remedy
        ) from error


def copies_in(storage: ManagedStorage) -> list[ExtentCopy]:
    data = storage.bytes()
    return [ExtentCopy(block, MemoryBlock.of(data, extent)) for block, extent in with_ranges(storage.blocks)]


def _copies_into(data: Tensor, blocks: list[Block], may_be_there: bool = False) -> list[ExtentCopy]:
    return [
        ExtentCopy(MemoryBlock.of(data, extent), block, partial(blocks.__setitem__, index), may_be_there)
        for index, (block, extent) in enumerate(with_ranges(blocks))
    ]


def copies_back(storage: ManagedStorage) -> list[ExtentCopy]:
    """From a fetched storage to its own blocks."""
    return _copies_into(storage.bytes(), storage.blocks, storage.was_lent and storage.kind == Kind.PARAMETER)


class Mover:
    """A source is let go only once its copy is confirmed, so a move that fails loses nothing."""

    def __init__(self, tiers: Tiers, ledger: Ledger, scheduler: Scheduler) -> None:
        self.traffic: Counter[tuple[Tier, Tier]] = Counter()
        """The bytes moved so far, by the tier that they left and the one that they went to."""
        self.segments = SharedSegments()
        self._tiers = tiers
        self._ledger = ledger
        self._copy = scheduler.copy

    @property
    def moved_bytes(self) -> int:
        return self.traffic.total()

    def new_blocks(self, device: torch.device, split: Split, itemsize: int, kind: Kind) -> Iterator[Block]:
        extents = self._tiers.geometry.extents(sum(split), itemsize)
        for tier, run in groupby(extents, lambda extent: split.tier_at(extent.start)):
            sizes = [extent.stop - extent.start for extent in run]
            if tier == "cpu" and device != HOST:
                yield from shared_slabs.allocate(self._tiers, sizes, kind)
            else:
                yield from (self._tiers.allocate(tier, nbytes, device, kind) for nbytes in sizes)

    def fill(self, sources: Mapping[ManagedStorage, Tensor]) -> None:
        """Overwrite offloaded storages with flat bytes."""
        self._copy(copy for storage, data in sources.items() for copy in _copies_into(data, storage.blocks))

    def _copies_out(self, homes: Homes, dropped: DroppedMemory | None = None) -> Iterator[ExtentCopy]:
        def copies(storage: ManagedStorage, blocks: list[Block]) -> list[ExtentCopy]:
            outbound = _copies_into(storage.bytes(), blocks)
            outbound[-1].done = lambda last: vacate(storage, [*blocks[:-1], last], dropped)
            return outbound

        leaving = (copies(s, list(blocks)) for s, blocks in homes.items() if start_guarding(s))
        return chain.from_iterable(leaving)

    def evict(self, homes: Homes, may_use_ram: bool = False, dropped: DroppedMemory | None = None) -> None:
        """With `dropped`, their RAM goes back to the system while the disk works, and not only to malloc."""
        try:
            self._copy(self._copies_out(homes, dropped), may_use_ram)
        finally:
            if dropped:
                dropped.clear()

    def blocks_for(self, storage: ManagedStorage, split: Split) -> Iterator[Block]:
        return self.new_blocks(storage.device, split, storage.itemsize, storage.kind)

    def _evict_to(self, splits: Mapping[ManagedStorage, Split], blocks_for: BlocksFor) -> None:
        # Another stream may still be using them, as ZeRO-3's does to gather its partitions.
        for gpu in {storage.device for storage in splits} - {HOST}:
            torch.get_device_module(gpu).synchronize(gpu)
        homes = {s: blocks_for(s, split) for s, split in splits.items()}
        # RAM has to be back before a GPU's storages take it.
        self.evict({s: home for s, home in homes.items() if s.device == HOST}, dropped=DroppedMemory())
        self.evict({s: home for s, home in homes.items() if s.device != HOST})
        for storage in splits:
            for block in storage.blocks:
                self.traffic[home_tier(storage.device), block.tier] += block.nbytes

    def fetch(self, storages: Iterable[ManagedStorage]) -> None:
        """Bring evicted storages home."""
        self.exchange(storages, {})

    def exchange(self, storages: Iterable[ManagedStorage], leaving: Homes) -> None:
        """Fetch the storages while others are evicted. What no disk takes of those stays in RAM."""
        begun: list[ManagedStorage] = []

        def copies(storage: ManagedStorage) -> list[ExtentCopy]:
            allocate_resident(storage, self._ledger, stays=True)
            begun.append(storage)
            inbound = copies_in(storage)
            inbound[-1].done = lambda _: storage.mark_clean(stays=True)
            return inbound

        try:
            inbound = (copy for storage in storages for copy in copies(storage))
            self._copy(inbound, may_use_ram=True, meanwhile=self._copies_out(leaving))
        finally:
            for storage in begun:
                if storage.evicted:
                    vacate(storage, storage.blocks)

    def _shift(
        self, targets: Mapping[ManagedStorage, Split], to: Tier, moves: Callable[[Block], bool]
    ) -> None:
        def copies() -> Iterator[ExtentCopy]:
            for storage, split in targets.items():
                for index, (block, extent) in enumerate(with_ranges(storage.blocks)):
                    if split.tier_at(extent.start) == to and moves(block):
                        self.traffic[block.tier, to] += block.nbytes
                        target = self._tiers.allocate(to, block.nbytes, storage.device, storage.kind)
                        yield ExtentCopy(block, target, partial(storage.blocks.__setitem__, index))

        self._copy(copies())
        for storage in targets:
            shared_slabs.tighten(self._tiers, storage.blocks, storage.kind)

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

    def demote(self, targets: Mapping[ManagedStorage, Split], blocks_for: BlocksFor | None = None) -> None:
        """Move down whatever lies above its target, starting with RAM, which makes way for the GPU."""
        self._shift(targets, "nvme", lambda block: block.tier != "nvme" or self.is_misplaced(block))
        self._shift(targets, "cpu", lambda block: block.tier == "gpu")
        leaving = {s: split for s, split in targets.items() if not s.blocks and split != split_of(s)}
        whole = {s: split for s, split in leaving.items() if not getattr(split, home_tier(s.device))}
        self._evict_to(whole, blocks_for or self.blocks_for)
        for storage, split in leaving.items():
            if not storage.evicted:
                self._evict_to({storage: self._stopover(split)}, self.blocks_for)

    def _stopover(self, split: Split) -> Split:
        """Where a storage goes first, when the share that stays cannot be copied beside it."""
        in_memory = split.gpu + split.cpu
        if self._ledger.has_room(HOST, in_memory):
            return Split(0, in_memory, split.nvme)
        return Split(0, split.cpu, split.gpu + split.nvme) if split.gpu else Split(0, 0, sum(split))

    def promote(self, targets: Mapping[ManagedStorage, Split]) -> None:
        """Move up whatever lies below its target, starting with the GPU, which makes way in RAM."""
        try:
            self._promote_to("gpu", targets, lambda block: block.tier != "gpu")
        except (CapacityError, torch.OutOfMemoryError) as error:
            raise GpuRefused(str(error)) from error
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
            if self._ledger.has_room(storage.device, storage.nbytes):
                self._bring_home([storage])
        self._shift(targets, tier, is_below)

    def _bring_home(self, storages: list[ManagedStorage]) -> None:
        for storage in storages:
            for block in storage.blocks:
                self.traffic[block.tier, home_tier(storage.device)] += block.nbytes
        self.fetch(self.segments.in_turn(storages))
