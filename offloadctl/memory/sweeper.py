"""Drops the pages of mapped files that have been read, so that they leave the resident size."""

import mmap
import threading
import time
import weakref
from contextlib import suppress

from torch import UntypedStorage

from offloadctl import _native
from offloadctl.sensors.process import own_resident_bytes
from offloadctl.tiers.background import BackgroundThread, is_exiting
from offloadctl.units import KiB

_PAUSE_SECONDS = 0.001
_WORTH_A_SWEEP_BYTES = 256 * KiB


class Sweeper:
    """Runs a thread while it has any mapping. Unsaved changes to a private mapping would be lost."""

    def __init__(self) -> None:
        self._mappings: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._is_running = False

    def __bool__(self) -> bool:
        return bool(self._mappings)

    def add(self, mapping: UntypedStorage) -> None:
        """Keep dropping this mapping's pages for as long as it lives."""
        with self._lock:
            self._mappings.add(mapping)
            if not (self._is_running or is_exiting()):
                # There may be no room for a stack. The kernel drops the pages when it needs them.
                with suppress(RuntimeError):
                    BackgroundThread("offloadctl-sweeper", self._run, self.clear).start()
                    self._is_running = True

    def clear(self) -> None:
        """Forget all mappings. No page is dropped after this returns."""
        with self._lock:
            self._mappings.clear()

    def _run(self) -> None:
        least_bytes = 0
        while True:
            time.sleep(_PAUSE_SECONDS)
            with self._lock:
                self._is_running = bool(self._mappings)
                if not self._is_running:
                    return
                # Sweep only once pages have come in: there may be thousands of mappings, all unread.
                least_bytes = min(least_bytes, resident_bytes := own_resident_bytes())
                if resident_bytes >= least_bytes + _WORTH_A_SWEEP_BYTES:
                    self._sweep()
                    least_bytes = own_resident_bytes()

    def _sweep(self) -> None:
        for mapping in list(self._mappings):
            _native.advise_pages(mapping.data_ptr(), mapping.nbytes(), mmap.MADV_DONTNEED)
