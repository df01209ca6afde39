"""What this process's swap files take of the disk and of the page cache, according to the kernel."""

import ctypes
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from offloadctl.units import MiB

# Little enough address space to map under RLIMIT_AS.
_WINDOW_BYTES = 64 * MiB
_STAT_BLOCK_BYTES = 512


class Footprint(NamedTuple):
    disk_bytes: int
    page_cache_bytes: int


def cached_bytes(fd: int) -> int:
    """By mincore(2), on a mapping that touches no page."""
    mincore, size, pages = ctypes.CDLL(None, use_errno=True).mincore, os.fstat(fd).st_size, 0
    for offset in range(0, size, _WINDOW_BYTES):
        length = min(_WINDOW_BYTES, size - offset)
        flags = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
        with mmap.mmap(fd, length, offset=offset) as window:
            address = ctypes.addressof(ctypes.c_char.from_buffer(window))
            if mincore(ctypes.c_void_p(address), ctypes.c_size_t(length), flags):
                raise OSError(ctypes.get_errno(), "mincore failed on a swap file")
        pages += len(flags) - flags.raw.count(0)
    return pages * mmap.PAGESIZE


def _nameless_files(folder: Path) -> Iterator[tuple[int, os.stat_result]]:
    folder = folder.resolve()
    for link in list(Path("/proc/self/fd").iterdir()):
        # The listing's own descriptor is closed by now.
        with suppress(FileNotFoundError):
            status = link.stat()
            is_nameless = stat.S_ISREG(status.st_mode) and not status.st_nlink
            if is_nameless and int(link.name) > 2 and link.readlink().parent == folder:
                yield int(link.name), status


def swap_footprint(folder: Path) -> Footprint:
    files = {status.st_ino: (fd, status) for fd, status in _nameless_files(folder)}.values()
    return Footprint(
        sum(status.st_blocks for _, status in files) * _STAT_BLOCK_BYTES,
        sum(cached_bytes(fd) for fd, _ in files),
    )
