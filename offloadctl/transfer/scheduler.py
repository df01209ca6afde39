"""Runs every transfer: in the foreground, or from a queue while the program computes.

There is no thread here. The disk and the GPU work by themselves, and a transfer is taken to its next stage
when a caller polls or waits. So a seed replays a run exactly.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, zip_longest
from sys import maxsize
from typing import NamedTuple

import torch

from offloadctl.errors import StorageError
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import Ledger
from offloadctl.policy.placement import Kind
from offloadctl.tensors.aliases import byte_view, unobserved
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.jobs import ExtentCopy, SlotJob, batched, gpu_of, is_within_a_gpu
from offloadctl.tiers.pipeline import Transfer
from offloadctl.tiers.tiers import HOST, HOST_SLOTS, Tiers
from offloadctl.transfer.status import interrupts_deferred

_Show = Callable[[list[ExtentCopy]], object]


def _route(copy: ExtentCopy) -> tuple[torch.device | None, bool]:
    return gpu_of(copy), is_within_a_gpu(copy)


def keep_for_current_stream(storage: ManagedStorage) -> None:
    """Its memory may be another stream's, which would reuse it as soon as it is freed."""
    if (device := storage.device) != HOST:
        with storage.unsealed() as memory:
            byte_view(memory).record_stream(torch.get_device_module(device).current_stream(device))


class _Queued(NamedTuple):
    transfer: Transfer
    on_end: Callable[[ManagedStorage, bool], None]
    memory: object
    """Kept alive until the end, even once the jobs have let go of it."""
    needs_slots: bool
    """If not, its copies all start at once: a host that runs ahead of the GPU would see no slot come free."""


class Update(NamedTuple):
    """A step's jobs. Their last copies and writes are left running."""

    transfer: Transfer
    has_ring: bool

    def run(self, until: Callable[[], bool] = bool) -> None:
        with unobserved():
            self.transfer.run_in_order(HOST_SLOTS if self.has_ring else 1, self.has_ring, until)


class Scheduler:
    def __init__(self, tiers: Tiers, headroom: Headroom, ledger: Ledger) -> None:
        self._tiers = tiers
        self._headroom = headroom
        self._ram_has_room = partial(ledger.has_room, HOST)
        self._queue: dict[ManagedStorage, _Queued] = {}

    def _jobs(
        self, copies: Iterable[ExtentCopy], show: _Show | None = None, shown_on: torch.device = HOST
    ) -> Iterator[SlotJob]:
        for batch in batched(copies, lambda copy: copy.slot_bytes, self._tiers.geometry.slot_bytes, _route):
            gpu, is_within = _route(batch[0])
            if show:
                yield SlotJob(batch, shown_on, partial(show, batch))
            else:
                yield SlotJob(batch, gpu if gpu and is_within else HOST)

    def has_ring(self) -> bool:
        """Short of RAM, jobs run one at a time."""
        missing_bytes = self._tiers.missing_ring_bytes(HOST)
        return missing_bytes <= 0 or self._headroom.read(HOST).hard_bytes >= 2 * missing_bytes

    def update(self, jobs: Iterable[SlotJob]) -> Update:
        return Update(Transfer(jobs, self._tiers, self._ram_has_room, runs_ahead=True), self.has_ring())

    def copy(
        self,
        copies: Iterable[ExtentCopy],
        may_use_ram: bool = False,
        show: _Show | None = None,
        shown_on: torch.device = HOST,
        meanwhile: Iterable[ExtentCopy] = (),
    ) -> None:
        """Now, and in order. `show` is given each slot's copies, with their bytes on that device.

        With `may_use_ram`, bytes that no disk takes stay in RAM. The copies `meanwhile` take turns with them.
        """
        turns = zip_longest(self._jobs(copies, show, shown_on), self._jobs(meanwhile))
        jobs = filter(None, chain.from_iterable(turns))
        transfer = Transfer(jobs, self._tiers, self._ram_has_room if may_use_ram else lambda _: False)
        with unobserved():
            transfer.run_in_order(HOST_SLOTS if self.has_ring() else 1, leaves_writes=False)

    def submit(
        self,
        storage: ManagedStorage,
        copies: list[ExtentCopy],
        on_end: Callable[[ManagedStorage, bool], None],
    ) -> None:
        """Queue the copies of an arriving or leaving storage. `on_end` is told whether all succeeded."""
        transfer = Transfer(self._jobs(copies), self._tiers, self._ram_has_room, runs_ahead=True)
        is_staged = storage.device == HOST or any(block.tier == "nvme" for block in storage.blocks)
        # Activations take their turn anyway, since backward cancels those that have not left.
        needs_slots = is_staged or storage.kind == Kind.ACTIVATION
        self._queue[storage] = _Queued(transfer, on_end, storage.storage, needs_slots)

    def __contains__(self, storage: ManagedStorage) -> bool:
        return storage in self._queue

    def queued(self, state: State) -> list[ManagedStorage]:
        return [storage for storage in self._queue if storage.state is state]

    def wait(self, storage: ManagedStorage) -> None:
        """End the storage's transfer, if it has one."""
        if storage in self._queue:
            self._advance(storage, to_the_end=True)

    def poll(self) -> None:
        """Go as far as is possible without waiting. Writes come first, since they free memory."""
        for storage in self._worth_polling(State.LEAVING):
            self._advance(storage, to_the_end=False)
        for storage in self._worth_polling(State.ARRIVING):
            try:
                self._advance(storage, to_the_end=False)
            except StorageError:
                # Whoever needs a storage that was only prefetched will meet the error again.
                if storage.leases:
                    raise

    def _worth_polling(self, state: State) -> Iterator[ManagedStorage]:
        """Nothing starts behind a transfer that found no slot, or ends behind a GPU's running copy."""
        is_ring_full, busy = False, set[torch.device]()
        for storage in self.queued(state):
            entry = self._queue[storage]
            has_started = bool(entry.transfer.slots_in_use)
            if has_started and not entry.needs_slots and storage.device in busy:
                continue
            if not has_started and entry.needs_slots and is_ring_full:
                continue
            yield storage
            if storage in self._queue and entry.needs_slots:
                is_ring_full = not entry.transfer.slots_in_use
            elif storage in self._queue:
                busy.add(storage.device)

    def cancel(self, storage: ManagedStorage) -> None:
        # What was left of a transfer would later pass for the whole.
        with interrupts_deferred():
            self._queue[storage].transfer.cancel()
            self._end(storage, has_succeeded=False)

    def _end(self, storage: ManagedStorage, has_succeeded: bool) -> None:
        entry = self._queue.pop(storage)
        keep_for_current_stream(storage)  # Only that one waits for the copies.
        entry.on_end(storage, has_succeeded)

    def _advance(self, storage: ManagedStorage, to_the_end: bool) -> None:
        entry = self._queue[storage]
        others = (e.transfer.slots_in_use for e in self._queue.values() if e.needs_slots and e is not entry)
        slots = HOST_SLOTS - sum(others) if entry.needs_slots else maxsize
        try:
            entry.transfer.advance(max(slots, 2) if to_the_end else slots, to_the_end)
        except BaseException:
            self.cancel(storage)
            raise
        if entry.transfer.has_ended:
            self._end(storage, has_succeeded=True)
