"""Runs every transfer: in the foreground, or from a queue while the program computes.

There is no thread here. The disk and the GPU work by themselves, and a transfer is taken to its next stage
when a caller polls or waits. So a seed replays a run exactly.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from offloadctl.errors import StorageError
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import Ledger
from offloadctl.tensors.aliases import unobserved
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.overlap import Layout
from offloadctl.tiers.pipeline import ExtentCopy, SlotJob, Transfer, batched, gpu_of
from offloadctl.tiers.tiers import HOST, HOST_SLOTS, Tiers

_Show = Callable[[ExtentCopy], object]


def _show_all(show: _Show, copies: list[ExtentCopy]) -> None:
    for copy in copies:
        show(copy)


class _Queued(NamedTuple):
    transfer: Transfer
    on_end: Callable[[ManagedStorage, bool], None]
    memory: object
    """Kept alive until the end, even once the jobs have let go of it."""


class Scheduler:
    def __init__(self, tiers: Tiers, headroom: Headroom, ledger: Ledger) -> None:
        self._tiers = tiers
        self._headroom = headroom
        self._ram_has_room = partial(ledger.has_room, HOST)
        self._queue: dict[ManagedStorage, _Queued] = {}

    def _jobs(self, copies: Iterable[ExtentCopy], show: _Show | None = None) -> Iterator[SlotJob]:
        for batch in batched(copies, lambda copy: copy.slot_bytes, self._tiers.geometry.slot_bytes, gpu_of):
            yield SlotJob(batch, HOST, partial(_show_all, show, batch) if show else None)

    def run(
        self, jobs: Iterable[SlotJob], may_use_ram: bool = False, leaves_writes: bool = False
    ) -> list[Layout]:
        """Run the jobs now, in order, and return what the first ones wrote.

        With `may_use_ram`, bytes that no disk takes stay in RAM. With `leaves_writes`, the last writes are
        left running.
        """
        transfer = Transfer(jobs, self._tiers, self._ram_has_room if may_use_ram else lambda _: False)
        missing_bytes = self._tiers.missing_ring_bytes(HOST)
        has_ring = missing_bytes <= 0 or self._headroom.read(HOST).hard_bytes >= 2 * missing_bytes
        with unobserved():
            transfer.run_in_order(HOST_SLOTS if has_ring else 1, leaves_writes and has_ring)
        return transfer.first_layouts if has_ring else []

    def copy(
        self, copies: Iterable[ExtentCopy], may_use_ram: bool = False, show: _Show | None = None
    ) -> None:
        """`show` is given each copy on its way, with its bytes in RAM."""
        self.run(self._jobs(copies, show), may_use_ram)

    def submit(
        self,
        storage: ManagedStorage,
        copies: list[ExtentCopy],
        on_end: Callable[[ManagedStorage, bool], None],
    ) -> None:
        """Queue the copies of an arriving or leaving storage. `on_end` is told whether all succeeded."""
        transfer = Transfer(self._jobs(copies), self._tiers, self._ram_has_room)
        self._queue[storage] = _Queued(transfer, on_end, storage.storage)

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
        for storage in self.queued(State.LEAVING):
            self._advance(storage, to_the_end=False)
        for storage in self.queued(State.ARRIVING):
            try:
                self._advance(storage, to_the_end=False)
            except StorageError:
                # Whoever needs a storage that was only prefetched will meet the error again.
                if storage.leases:
                    raise

    def cancel(self, storage: ManagedStorage) -> None:
        entry = self._queue.pop(storage)
        entry.transfer.cancel()
        entry.on_end(storage, False)

    def _advance(self, storage: ManagedStorage, to_the_end: bool) -> None:
        entry = self._queue[storage]
        slots = HOST_SLOTS - sum(e.transfer.slots_in_use for e in self._queue.values() if e is not entry)
        try:
            entry.transfer.advance(max(slots, 2) if to_the_end else slots, to_the_end)
        except BaseException:
            self.cancel(storage)
            raise
        if entry.transfer.has_ended:
            del self._queue[storage]
            entry.on_end(storage, True)
