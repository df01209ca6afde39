"""Verified reads and confirmed writes of disk blocks."""

import errno
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from offloadctl import _native
from offloadctl.errors import StorageError
from offloadctl.tiers.blocks import Block, DiskBlock, MemoryBlock
from offloadctl.tiers.compute_threads import thread_count
from offloadctl.tiers.disk import DiskRefused, DiskTier
from offloadctl.tiers.engine_contract import Request, Segment
from offloadctl.units import format_bytes

Pair = tuple[DiskBlock, MemoryBlock]
KeepInRam = Callable[[MemoryBlock], MemoryBlock | None]
ATTEMPTS = 3
_AFTER_LOSS = ". Check the disk, and load a checkpoint."
# These are the process's own limits, and say nothing about the bytes on the disk.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DataLost(StorageError):
    """The only copy of an extent does not read back."""

    @property
    def failure(self) -> str:
        return str(self).removesuffix(_AFTER_LOSS)


def _segments(pairs: Sequence[Pair]) -> list[Segment]:
    fds = {file: file.fd for file in {block.file for block, _ in pairs}}
    return [(fds[b.file], b.offset, at.slab, at.offset, b.nbytes) for b, at in pairs]  # type: ignore[misc]


def checksum_of(buffer: MemoryBlock) -> int:
    assert buffer.slab is not None
    return _native.checksum(memoryview(buffer.slab)[buffer.offset :][: buffer.nbytes])


def copy_with_checksums(pairs: Iterable[tuple[MemoryBlock, MemoryBlock]]) -> list[int]:
    """To each first block from the second."""
    copies = []
    for target, source in pairs:
        assert target.nbytes == source.nbytes
        assert target.tier == source.tier == "cpu"
        copies.append((target.address, source.address, source.nbytes))
    return _native.copy_with_checksums(copies, thread_count()) if copies else []


class _Attempt:
    """A transfer whose failure, at its start or its end, is a value."""

    def __init__(self, disk: DiskTier, pairs: Sequence[Pair], writes: bool, with_checksums: bool) -> None:
        # Only the number, since an exception's traceback would keep the buffers.
        self.error_number = 0
        self._disk = disk
        self._pairs = pairs
        self._checksums: Sequence[int] = ()
        self._transfer: Request | None = None
        if pairs:
            engine = disk.start_engine()
            try:
                self._transfer = (engine.write if writes else engine.read)(_segments(pairs), with_checksums)
            except OSError as error:
                self.error_number = error.errno or errno.EIO

    def wait(self) -> Sequence[int]:
        """A checksum for each pair, or none if it failed or was to give none."""
        if self._transfer is not None:
            try:
                with self._disk.stopwatch.timing("waiting"):
                    self._checksums = self._transfer.wait()
            except OSError as error:
                self.error_number = error.errno or errno.EIO
            self._transfer = None
        return self._checksums

    def done(self) -> bool:
        return self._transfer is None or self._transfer.done()


class DiskRead(_Attempt):
    """With `onward`, each buffer's bytes go on to one of these, and are checked as they are copied."""

    def __init__(self, disk: DiskTier, pairs: Sequence[Pair], onward: Sequence[MemoryBlock] = ()) -> None:
        super().__init__(disk, pairs, writes=False, with_checksums=not onward)
        self._onward = onward
        disk.bytes_read += sum([block.nbytes for block, _ in pairs])

    def verify(self) -> None:
        """Return once every buffer holds exactly what was written."""
        checksums = self.wait()
        if self._onward and not self.error_number:
            checksums = copy_with_checksums(zip(self._onward, (pair[1] for pair in self._pairs), strict=True))
        for index, pair in enumerate(self._pairs):
            if not checksums or checksums[index] != pair[0].checksum:
                self._read_again(pair)
                if self._onward:
                    self._onward[index].data.copy_(pair[1].data)

    def _read_again(self, pair: Pair) -> None:
        block = pair[0]
        for _ in range(ATTEMPTS - 1):
            reading = DiskRead(self._disk, [pair])
            if block.checksum in reading.wait():
                return
        number = reading.error_number
        cause = os.strerror(number) if number else "its checksum differs from the one written"
        failure = (
            f"nvme: an extent of {format_bytes(block.nbytes)} in {block.file.folder} failed {ATTEMPTS} reads"
        )
        if number in _SHORTAGES:
            raise StorageError(f"{failure}: {cause}. Check the process's limits on memory and open files.")
        raise DataLost(f"{failure}: {cause}{_AFTER_LOSS}")


class DiskWrite(_Attempt):
    """`checksums` has one for each buffer, if they are known already."""

    def __init__(self, disk: DiskTier, pairs: Sequence[Pair], checksums: Sequence[int] = ()) -> None:
        super().__init__(disk, pairs, writes=True, with_checksums=not checksums)
        self._known_checksums = checksums
        disk.bytes_written += sum([block.nbytes for block, _ in pairs])

    def _has_succeeded(self) -> bool:
        checksums = self.wait() or self._known_checksums
        if not self.error_number:
            for (block, _), checksum in zip(self._pairs, checksums, strict=True):
                block.checksum = checksum
        return not self.error_number

    def confirm(self, keep_in_ram: KeepInRam) -> list[Block]:
        """Where each buffer's bytes now are: after a failure, in another folder or in RAM."""
        if self._has_succeeded():
            return [block for block, _ in self._pairs]
        return [self._rescue(block, buffer, keep_in_ram) for block, buffer in self._pairs]

    def _rescue(self, block: DiskBlock, buffer: MemoryBlock, keep_in_ram: KeepInRam) -> Block:
        failed: dict[Path, str] = {}
        while not (writing := DiskWrite(self._disk, [(block, buffer)]))._has_succeeded():
            failed[block.file.folder] = os.strerror(writing.error_number)
            self._disk.distrust(block.file.folder, failed[block.file.folder])
            try:
                block = self._disk.allocate(block.nbytes, failed)
            except DiskRefused:
                if (kept := keep_in_ram(buffer)) is None:
                    raise
                return kept
        return block
