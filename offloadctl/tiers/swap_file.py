"""A nameless scratch file, and the ranges reserved in it."""

import bisect
import contextlib
import errno
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from pathlib import Path

from offloadctl._native import ALIGNMENT, allocate_space, punch_hole
from offloadctl.units import round_up


class SwapFile:
    """Has no name, so the disk gets its space back however the process ends.

    Safe from any thread, but not from a finalizer, which may run in the middle of a change.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._ranges = _Ranges()
        self._spare_offset = 0
        self.spare_bytes = 0
        """Taken from the disk ahead of the ranges that will use it, and not part of `reserved_bytes`."""
        # Uses O_TMPFILE where it can, else creates and unlinks; 0600 and close-on-exec either way.
        with tempfile.TemporaryFile(dir=folder, prefix="offloadctl-", buffering=0) as file:
            self._fd = os.dup(file.fileno())
        self._close_fd = weakref.finalize(self, os.close, self._fd)
        self._close_fd.atexit = False  # other exit handlers may still need to read
        _swap_files.add(self)
        self.direct = _enable_direct_io(self._fd)

    @property
    def fd(self) -> int:
        self._require_usable()
        return self._fd

    @property
    def reserved_bytes(self) -> int:
        return self._ranges.taken_bytes - self.spare_bytes

    def reserve(self, nbytes: int, ahead_bytes: int = 0) -> int:
        """Reserve `nbytes`, rounded up to ALIGNMENT, and return their offset.

        They come out of the spare space if they fit. Otherwise up to `ahead_bytes` become the new spare.
        """
        nbytes = aligned_size(nbytes)
        self._require_usable()
        with self._lock:
            if nbytes > self.spare_bytes:
                self.release_spare()
                self._take_spare(nbytes, nbytes + ahead_bytes // ALIGNMENT * ALIGNMENT)
            self._spare_offset += nbytes
            self.spare_bytes -= nbytes
            return self._spare_offset - nbytes

    def release(self, offset: int, nbytes: int) -> None:
        """Give back reserved bytes: a range, an aligned part of one, or adjacent ones.

        No transfer may be using them. Does nothing once closed or in a forked child.
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._fd >= 0:
                self._give_back(offset, aligned_size(nbytes))

    def release_spare(self) -> None:
        # Checked first, because a forked child has no spare and may have inherited the lock held.
        if self.spare_bytes:
            with self._lock, contextlib.suppress(OSError):
                nbytes, self.spare_bytes = self.spare_bytes, 0
                self._give_back(self._spare_offset, nbytes)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._forget_file()

    def _take_spare(self, least_bytes: int, most_bytes: int) -> None:
        fd = self.fd
        offset, nbytes = self._ranges.take(least_bytes, most_bytes)
        try:
            allocate_space(fd, offset, nbytes)
        except BaseException:
            # A full disk keeps the blocks that it did find.
            with contextlib.suppress(OSError):
                self._give_back(offset, nbytes)
            raise
        self._spare_offset, self.spare_bytes = offset, nbytes

    def _give_back(self, offset: int, nbytes: int) -> None:
        self._ranges.give_back(offset, nbytes)
        if offset >= self._ranges.end_offset:
            os.ftruncate(self._fd, self._ranges.end_offset)
        else:
            punch_hole(self._fd, offset, nbytes)

    def _forget_file(self) -> None:
        self._fd = -1
        self._ranges = _Ranges()
        self.spare_bytes = 0
        self._close_fd()

    def _require_usable(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("a swap file cannot be used in a forked child")
        if self._fd < 0:
            raise RuntimeError("the swap file is closed")


class _Ranges:
    """First-fit allocation of offsets: everything below `end_offset` is taken, except the gaps."""

    def __init__(self) -> None:
        self.end_offset = 0
        self.taken_bytes = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), sorted and never touching

    def take(self, least_bytes: int, most_bytes: int) -> tuple[int, int]:
        """Take the first place with room for `least_bytes`, and return its offset and size."""
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= least_bytes:
                nbytes = min(stop - start, most_bytes)
                self._gaps[index : index + 1] = [(start + nbytes, stop)] if stop - start > nbytes else []
                break
        else:
            start, nbytes = self.end_offset, most_bytes
            self.end_offset += nbytes
        self.taken_bytes += nbytes
        return start, nbytes

    def give_back(self, offset: int, nbytes: int) -> None:
        start, stop = offset, offset + nbytes
        index = bisect.bisect_left(self._gaps, (start, start))
        taken_start = self._gaps[index - 1][1] if index > 0 else 0
        taken_stop = self._gaps[index][0] if index < len(self._gaps) else self.end_offset
        if start % ALIGNMENT or start < taken_start or stop > taken_stop:
            raise ValueError(f"{nbytes} bytes at offset {offset} are not reserved")

        self.taken_bytes -= nbytes
        if index < len(self._gaps) and stop == taken_stop:
            stop = self._gaps.pop(index)[1]
        if index > 0 and start == taken_start:
            index -= 1
            start = self._gaps.pop(index)[0]
        if stop == self.end_offset:
            self.end_offset = start
        else:
            self._gaps.insert(index, (start, stop))


def aligned_size(nbytes: int) -> int:
    if nbytes <= 0:
        raise ValueError(f"a range needs a positive size, not {nbytes}")
    return round_up(nbytes, ALIGNMENT)


def _enable_direct_io(fd: int) -> bool:
    buffered_flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, buffered_flags | os.O_DIRECT)
        # Some file systems take the flag and then refuse the I/O, or need larger blocks.
        with mmap.mmap(-1, ALIGNMENT) as block:
            os.pwrite(fd, block, 0)
        os.ftruncate(fd, 0)
    except OSError as error:
        # Other errors, such as a full disk, say nothing about direct I/O; `reserve` reports them.
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            fcntl.fcntl(fd, fcntl.F_SETFL, buffered_flags)
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def _close_inherited_files() -> None:
    """An inherited descriptor would keep the space taken for as long as a DataLoader worker lives."""
    for swap_file in list(_swap_files):
        swap_file._forget_file()


_swap_files: weakref.WeakSet[SwapFile] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited_files)
