"""A nameless mapped file for copies of tensors, whose pages the kernel can drop at will."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import cast

from torch import UntypedStorage

from offloadctl.units import MiB, round_up

# Small tensors share a file: creating one is slow, and the kernel allows a process 65,530 mappings.
# In a larger one, the kernel's read-ahead would make pages resident faster than they are dropped.
_SHARED_BYTES = 2 * MiB
_OWNER = "_offloadctl_file"


class ScratchFile:
    """It lives as long as one of its copies does."""

    def __init__(self, folder: Path, least_bytes: int) -> None:
        self._nbytes, self._used_bytes = max(least_bytes, _SHARED_BYTES), 0
        # No buffer, which a forked child would write out again as it exits.
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        """Gives up its descriptor, and so takes no more copies."""
        self._file.truncate(self._nbytes)
        # Mapped by name, so that it holds no descriptor. Shared, so that RLIMIT_DATA leaves it out.
        path = f"/proc/self/fd/{self._file.fileno()}"
        self.mapping = cast(UntypedStorage, UntypedStorage.from_file(path, True, self._nbytes))

    def has_room(self, nbytes: int) -> bool:
        return self.close.alive and self._used_bytes + nbytes <= self._nbytes

    def append(self, nbytes: int, fill: Callable[[Callable[[memoryview], object]], None]) -> UntypedStorage:
        """`fill` is given a function that writes the next of these bytes."""
        start, descriptor = self._used_bytes, self._file.fileno()
        self._used_bytes += round_up(nbytes, mmap.PAGESIZE)
        self._file.seek(start)
        fill(self._write)
        os.fdatasync(descriptor)  # A write that failed later would go unnoticed.
        os.posix_fadvise(descriptor, start, 0, os.POSIX_FADV_DONTNEED)
        copy: UntypedStorage = self.mapping[start : start + nbytes]
        setattr(copy, _OWNER, self)
        return copy

    def _write(self, data: memoryview) -> None:
        while data:
            data = data[self._file.write(data) :]
