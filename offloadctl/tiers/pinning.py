"""Pins slabs as far as the driver allows, and leaves some of that allowance to the rest of the program."""

import platform
import warnings
import weakref

from offloadctl import _native
from offloadctl.units import MiB

_SPARED_SHARE = 8
_MOST_SPARED_BYTES = 256 * MiB
_LONGEST_PAUSE_COPIES = 4096


class Pinning:
    """WSL rations pinned memory, and tells how much is left only by refusing.

    A refused slab is merely slower to copy, but a refused `DataLoader(pin_memory=True)` raises. So under a
    ration, a slab is pinned only after a trial has shown that some would be left.
    """

    def __init__(self, driver: _native.CudaDevice, device_name: str) -> None:
        self._driver = driver
        self._device_name = device_name
        self._is_rationed = "microsoft" in platform.release().lower()
        self._pinned: weakref.WeakSet[_native.Slab] = weakref.WeakSet()
        self._granted_bytes = 0
        """What may still be pinned on the strength of the last trial."""
        self._pause_copies = self._copies_to_skip = 0
        self._has_warned = False

    def before_copy(self, slab: _native.Slab) -> None:
        if slab.pinned:
            return
        if self._copies_to_skip:
            self._copies_to_skip -= 1
            return
        try:
            if self._is_rationed:
                self._take_grant(slab.nbytes)
            self._driver.pin(slab)
        except (_native.CudaError, MemoryError) as refusal:
            self._back_off(refusal)
        else:
            self._pinned.add(slab)
            self._pause_copies = 0

    def _take_grant(self, nbytes: int) -> None:
        if self._granted_bytes < nbytes:
            # The trial takes RAM for a moment, so it stays small beside what has been taken already.
            spared_bytes = min(sum(slab.nbytes for slab in self._pinned) // _SPARED_SHARE, _MOST_SPARED_BYTES)
            grant_bytes = max(nbytes, spared_bytes // 2)
            self._driver.pin(_native.SlabPool().take(grant_bytes + spared_bytes))
            self._granted_bytes = grant_bytes
        self._granted_bytes -= nbytes

    def _back_off(self, refusal: Exception) -> None:
        """A refusal may pass, but asking takes time."""
        self._is_rationed, self._granted_bytes = True, 0
        self._pause_copies = self._copies_to_skip = min(2 * self._pause_copies + 1, _LONGEST_PAUSE_COPIES)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"No more memory can be pinned for {self._device_name}: {refusal}. offloadctl uses pageable "
                "memory until that changes: results are the same, and copies are slower.",
                stacklevel=1,
            )
