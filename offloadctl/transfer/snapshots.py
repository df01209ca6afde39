"""Copies of offloaded storages for savers, which keep every tensor until they end."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage

from offloadctl.errors import CapacityError
from offloadctl.memory.forecast import Forecast
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import in_use
from offloadctl.sensors.process import own_resident_bytes
from offloadctl.tensors.aliases import as_buffer, byte_view
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.background import BackgroundThread, is_exiting
from offloadctl.tiers.jobs import ExtentCopy
from offloadctl.tiers.scratch_file import ScratchFile
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.transfer.mover import split_of
from offloadctl.transfer.scheduler import Scheduler
from offloadctl.units import KiB, format_bytes

_SWEEP_SECONDS = 0.001
_WORTH_A_SWEEP_BYTES = 256 * KiB


class Snapshots:
    def __init__(self, tiers: Tiers, headroom: Headroom, forecast: Forecast, scheduler: Scheduler) -> None:
        self._tiers = tiers
        self._headroom = headroom
        self._forecast = forecast
        self._scheduler = scheduler
        self._mapped: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
        self._last_file: Callable[[], ScratchFile | None] = lambda: None
        self._is_swept = False
        self._least_resident_bytes = 0
        """Since the last sweep."""
        self._lock = threading.RLock()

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
        self._scheduler.copy(copies, show=lambda copy: consume(copy.place.data))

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
        with self._lock:
            self._mapped.add(file)
            if not (self._is_swept or is_exiting()):
                self._start_sweeping()
        return file

    def _start_sweeping(self) -> None:
        """For as long as a copy is mapped. A model may be saved with no optimizer, and so with no monitor."""
        is_over = threading.Event()

        def sweep() -> None:
            while not is_over.wait(_SWEEP_SECONDS):
                with self._lock:
                    self._is_swept = self.drop_pages()
                    if not self._is_swept:
                        return

        with suppress(RuntimeError):  # No room for a stack. The kernel drops the pages when it needs them.
            BackgroundThread("offloadctl-saving", sweep, is_over.set).start()
            self._is_swept = True

    def drop_pages(self) -> bool:
        """Take what savers have read out of the resident size. Returns whether any copy is mapped."""
        with self._lock:
            if not self._mapped:
                return False
            # There may be thousands of files, and none is read until the last has been made.
            resident_bytes = own_resident_bytes()
            self._least_resident_bytes = min(self._least_resident_bytes, resident_bytes)
            if resident_bytes < self._least_resident_bytes + _WORTH_A_SWEEP_BYTES:
                return True
            files = list(self._mapped)
        for file in files:
            file.drop_pages()
        self._least_resident_bytes = own_resident_bytes()
        return True
