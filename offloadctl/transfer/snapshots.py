"""Copies of offloaded storages for savers, which keep every tensor until they end."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from offloadctl.errors import CapacityError
from offloadctl.memory.forecast import Forecast
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import in_use
from offloadctl.memory.sweeper import Sweeper
from offloadctl.tensors.aliases import as_buffer, byte_view
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.jobs import ExtentCopy
from offloadctl.tiers.scratch_file import ScratchFile
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.transfer.mover import split_of
from offloadctl.transfer.scheduler import Scheduler
from offloadctl.units import format_bytes


class Snapshots:
    def __init__(self, tiers: Tiers, headroom: Headroom, forecast: Forecast, scheduler: Scheduler) -> None:
        self.sweeper = Sweeper()
        """Of the copies that lie in files."""
        self._tiers = tiers
        self._headroom = headroom
        self._forecast = forecast
        self._scheduler = scheduler
        self._last_file: Callable[[], ScratchFile | None] = lambda: None

    def of(self, storage: ManagedStorage) -> UntypedStorage:
        """One copy for as long as the evicted storage is unchanged, so that tied tensors stay tied."""
        copy = storage.snapshot() if storage.snapshot else None
        if copy is None:
            has_room = self._headroom.read(HOST).spare_bytes >= storage.nbytes
            copy = (self._in_ram if has_room and not split_of(storage).nvme else self._in_file)(storage)
            storage.touch()
            storage.snapshot = weakref.ref(copy)
        return copy

    def _read(self, storage: ManagedStorage, consume: Callable[[Tensor], object]) -> None:
        copies = (ExtentCopy(block, None) for block in storage.blocks)
        self._scheduler.copy(copies, show=lambda batch: [consume(copy.place.data) for copy in batch])

    def _in_ram(self, storage: ManagedStorage) -> UntypedStorage:
        copy = UntypedStorage(storage.nbytes, device=HOST)
        extents = iter(torch.split(byte_view(copy), [block.nbytes for block in storage.blocks]))
        self._read(storage, lambda data: next(extents).copy_(data))
        return copy

    def _in_file(self, storage: ManagedStorage) -> UntypedStorage:
        try:
            file = self._file_with_room(storage.nbytes)
            copy = file.append(
                storage.nbytes, lambda write: self._read(storage, lambda d: write(as_buffer(d)))
            )
        except OSError as error:
            self._last_file = lambda: None
            swap_bytes = sum(self._tiers.disk.bytes_by_folder().values())
            raise CapacityError(
                f"nvme: saving an offloaded tensor needs {format_bytes(storage.nbytes)} of scratch space "
                f"({error}). {in_use({'swap files': swap_bytes})} Free some space, or raise nvme.reserve."
            ) from error
        return copy

    def _file_with_room(self, nbytes: int) -> ScratchFile:
        if (file := self._last_file()) and file.has_room(nbytes):
            return file
        if file:
            file.close()
        file = ScratchFile(self._tiers.disk.scratch_folder(), nbytes)
        self._last_file = weakref.ref(file)
        self._forecast.overlook(file)
        self.sweeper.add(file.mapping)
        return file
