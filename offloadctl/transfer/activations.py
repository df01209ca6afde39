"""Pages tensors that are saved for backward: written behind, and prefetched in reverse order."""

import heapq
import weakref
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from offloadctl.errors import CapacityError, StorageError
from offloadctl.policy.placement import Kind, Tier
from offloadctl.tensors import aliases
from offloadctl.tensors.eviction import vacate
from offloadctl.tensors.saved import SavedStorage, SavedTensor, newly_saved
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.disk_io import DataLost
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.block_pool import LARGEST_RAM_BLOCK_BYTES, BlockPool
from offloadctl.transfer.direct_io import block_sizes, without_staging
from offloadctl.transfer.mover import allocate_resident, copies_back, copies_in
from offloadctl.transfer.store import Store

# Tensors that the program still holds are looked at again, but no more than this many for each module.
_LOOKS_PER_MODULE = 64
_SAVED_BY_AN_OPERATOR = 4
_Entry = tuple[int, int, "weakref.ref[SavedStorage]"]
"""Sorts in the order of the forward pass, and keeps nothing alive."""


def _entry(storage: SavedStorage) -> _Entry:
    return storage.sequence, id(storage), weakref.ref(storage)


def _if_movable(entry: _Entry) -> SavedStorage | None:
    storage = entry[-1]()
    is_current = storage and storage.sequence == entry[0] and storage.state is State.RESIDENT
    return storage if storage and is_current and storage.reservations else None


class ActivationPager:
    """A graph keeps it alive, so it refers to no model. Its methods need `Store.paging()`.

    A resident storage is in the ledger only while it is known to be free to leave.
    """

    def __init__(self, store: Store) -> None:
        self.margin: Counter[torch.device] = Counter()
        """What an operator may allocate next, which fetching must leave free."""
        self.spared: Counter[torch.device] = Counter()
        """What they leave free besides, for an allocation that has failed before."""
        self.largest = (0, "")
        """The size of the largest storage in this iteration, and the name of the node that saved it."""
        self.freed_bytes = 0
        self.last_sequence: int | None = None
        """Of the node that backward has come to, until the next module runs."""
        self.pool = BlockPool(store.tiers)
        self._store = store
        self._scheduler = store.scheduler
        self._largest_sent_bytes = 0
        self._storages: weakref.WeakValueDictionary[int, SavedStorage] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakSet[SavedStorage] = weakref.WeakSet()
        """Those that the program still used when they were last looked at."""
        self._modules_to_skip = 0
        self._movable: dict[torch.device, list[_Entry]] = defaultdict(list)
        """A heap. Some of its entries are out of date."""
        self._offloaded: dict[torch.device, list[_Entry]] = defaultdict(list)
        """Backward needs the last one first."""
        self._streams: dict[torch.device, torch.Stream] = {}
        """The one that each GPU's pass was last seen on."""

    @property
    def window_bytes(self) -> int:
        """How much may be on its way. One operator can save several tensors, and takes as long as they do."""
        return max(self._store.pager.window_bytes, _SAVED_BY_AN_OPERATOR * self._largest_sent_bytes)

    def take_over(self, roots: Iterable[Tensor]) -> None:
        """Whatever was saved on the way to these tensors."""
        self._follow_streams()
        self.last_sequence = None
        devices = self._store.headroom.devices
        for slot, sequence, saver in newly_saved(roots):
            if slot.data.device in devices:
                # The hook is given only an alias, which would miss a later assignment to `data`.
                saved = self._pack(sequence, saver, slot.data)
                slot.register_hooks(lambda _, saved=saved: saved, self._unpack)

    def _follow_streams(self) -> None:
        """A copy starts after the current stream's kernels, and another stream's may still use the memory."""
        for device in set(self._store.headroom.devices) - {HOST}:
            stream = torch.get_device_module(device).current_stream(device)
            if stream != (last := self._streams.get(device, stream)):
                stream.wait_stream(last)
            self._streams[device] = stream

    def _pack(self, sequence: int, saver: str, tensor: Tensor) -> SavedTensor:
        storage = self._storages.get(key := aliases.storage_id(tensor))
        if storage is None:
            storage = self._storages[key] = SavedStorage(tensor, self._store)
        self.largest = max(self.largest, (storage.nbytes, saver))
        self._note_use(storage)
        return SavedTensor(tensor, storage, sequence)

    def _note_use(self, storage: SavedStorage) -> None:
        storage.reservations = {}
        self._shared.add(storage)

    def count_movable_if_due(self) -> None:
        """At each module. A loop that keeps all its outputs would otherwise take quadratic time."""
        self._modules_to_skip -= 1
        if self._modules_to_skip < 0:
            self.count_movable()

    def count_movable(self) -> None:
        for storage in [s for s in self._shared if s.state is State.RESIDENT and s.is_autograds_alone()]:
            self._shared.discard(storage)
            self._note_movable(storage)
        self._modules_to_skip = sum(len(storage.saved) for storage in self._shared) // _LOOKS_PER_MODULE

    def _note_movable(self, storage: SavedStorage) -> None:
        storage.stay()
        heapq.heappush(self._movable[storage.device], _entry(storage))

    def take_movable(self, device: torch.device) -> Iterator[SavedStorage]:
        """Those that backward needs last come first. None is offered twice, unless it has come back."""
        while heap := self._movable[device]:
            if storage := _if_movable(heapq.heappop(heap)):
                yield storage

    def leaving(self, device: torch.device) -> list[ManagedStorage]:
        leaving = self._scheduler.queued(State.LEAVING)
        return [
            storage for storage in leaving if storage.kind == Kind.ACTIVATION and storage.device == device
        ]

    def end_iteration(self) -> None:
        self.largest, self.margin, self._modules_to_skip = (0, ""), Counter(), 0
        self._largest_sent_bytes = 0
        for heap in self._movable.values():
            heap[:] = sorted(filter(_if_movable, heap))
        for stack in self._offloaded.values():
            stack[:] = [entry for entry in stack if (storage := entry[-1]()) and storage.blocks]

    def block_sizes(self, storage: SavedStorage, tier: Tier) -> list[int]:
        slot_bytes = self._store.tiers.geometry.slot_bytes
        return block_sizes(storage, min(slot_bytes, LARGEST_RAM_BLOCK_BYTES) if tier == "cpu" else slot_bytes)

    def offload(self, storage: SavedStorage, tier: Tier) -> None:
        """Start writing it, unless somebody has come to use it."""
        if not storage.is_autograds_alone():
            self._note_use(storage)
            return
        nbytes, sizes = storage.nbytes, self.block_sizes(storage, tier)
        self._store.tiers.disk.expect(nbytes * (tier == "nvme"))
        storage.enter(State.LEAVING, [self.pool.take(tier, size, storage.device) for size in sizes])
        self._largest_sent_bytes = max(self._largest_sent_bytes, nbytes)
        storage.tally = self._store.ledger.reserve(storage.device, tier, nbytes)
        self._scheduler.submit(storage, without_staging(storage, copies_back(storage)), self._on_end)

    def _on_end(self, storage: ManagedStorage, has_succeeded: bool) -> None:
        assert isinstance(storage, SavedStorage)
        # A write that succeeded, or a read that did not.
        if has_succeeded != storage.evicted:
            vacate(storage, storage.blocks)
            self.freed_bytes += storage.nbytes
            insort(self._offloaded[storage.device], _entry(storage))
            return
        self.pool.give_back(storage.blocks, storage.device)
        storage.tally = None
        self._note_movable(storage)

    # Compiled autograd would trace it.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _unpack(self, saved: SavedTensor) -> Tensor:
        store, storage = self._store, saved.storage
        store.require_readable([storage])
        if store.status.is_forked:
            return saved.unpack()
        with store.logging_errors(), store.paging():
            storage.add_lease()
            try:
                self._follow_streams()
                self._fetch(storage, saved.sequence)
                tensor = saved.unpack()
                # Or the stream that prefetched it could reuse its memory under this node's kernels.
                if storage.fetching_stream and storage.fetching_stream != self._streams[storage.device]:
                    tensor.record_stream(self._streams[storage.device])
                return tensor
            except DataLost as error:  # The optimizer has lost nothing by it.
                advice = "It held activations: check the disk, and repeat the pass."
                raise StorageError(f"{error.failure}. {advice}") from None
            finally:
                storage.end_lease()

    def _fetch(self, storage: SavedStorage, sequence: int) -> None:
        if storage.state is State.LEAVING:
            self._scheduler.cancel(storage)
        if storage.state is State.RESIDENT:
            self._note_use(storage)
        is_new_node, self.last_sequence = sequence != self.last_sequence, sequence
        if is_new_node or storage.state is State.OFFLOADED:
            needed_bytes = storage.nbytes if storage.state is State.OFFLOADED else 0
            self._store.make_room(Counter({storage.device: needed_bytes}))
        if storage.state is State.OFFLOADED:
            self._start_fetching(storage)
        self._scheduler.wait(storage)
        self._note_use(storage)
        if is_new_node:
            self._prefetch(storage.device, sequence)

    def _start_fetching(self, storage: SavedStorage) -> None:
        allocate_resident(storage, self._store.ledger)
        storage.fetching_stream = self._streams.get(storage.device)
        self._scheduler.submit(storage, without_staging(storage, copies_in(storage)), self._on_end)

    def _prefetch(self, device: torch.device, sequence: int) -> None:
        """Once the resident ones that backward has yet to use are down to a window."""
        store, stack = self._store, self._offloaded[device]
        arriving = (s for s in self._scheduler.queued(State.ARRIVING) if s.kind == Kind.ACTIVATION)
        ahead_bytes = store.ledger.held_bytes(device, [Kind.ACTIVATION]) + sum(s.nbytes for s in arriving)
        with suppress(CapacityError):  # Nobody has asked for it yet.
            while stack and ahead_bytes < self.window_bytes:
                storage = stack[-1][-1]()
                # A later node's belongs to another graph, or to a pass that is over.
                if storage and storage.state is State.OFFLOADED and storage.sequence <= sequence:
                    # What `Sender` keeps free stays so, or it would send these away again.
                    needed_bytes = storage.nbytes + self.margin[device] + self.spared[device]
                    if ahead_bytes >= store.pager.window_bytes:
                        needed_bytes += (
                            store.headroom.latest[device].reserve_bytes // 2 + store.pager.window_bytes
                        )
                    if not store.pager.fits(Counter({device: needed_bytes})):
                        break
                    self._start_fetching(storage)
                    ahead_bytes += storage.nbytes
                stack.pop()
        self.poll()

    def poll(self) -> None:
        self._follow_streams()
        with suppress(DiskRefused):  # What no disk takes stays.
            self._scheduler.poll()
