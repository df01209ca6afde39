"""Reads and writes shards through a few fixed buffers, past the page cache, with the disk kept busy."""

import ctypes
import errno
import fcntl
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, groupby

from torch import Tensor

from offloadctl import _native
from offloadctl._native import ALIGNMENT, Slab
from offloadctl.checkpoint.manifest import CHUNK_BYTES, Shard, spell_checksum
from offloadctl.control.session import Session
from offloadctl.errors import CheckpointError
from offloadctl.tiers.engine_contract import Engine, Request
from offloadctl.tiers.engines import open_engine
from offloadctl.tiers.tiers import HOST
from offloadctl.units import round_up

_MOST_BUFFERED_CHUNKS = 8
# The engine merges neighbours, and a disk can be a fifth faster with 4 MiB a request than with 2.
_CHUNKS_A_WRITE = 2


@dataclass(frozen=True)
class Channel:
    engine: Engine
    buffers: list[Slab]
    chunks_a_buffer: int

    def try_direct_io(self, fd: int, probe: Callable[[int, list[memoryview], int], int]) -> None:
        """Where it is refused, the engine drops the cache behind itself."""
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT)
            # Some file systems take the flag and then refuse the I/O, or need larger blocks.
            probe(fd, [memoryview(self.buffers[0])[:ALIGNMENT]], 0)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            fcntl.fcntl(fd, fcntl.F_SETFL, flags)


@contextmanager
def open_channel(session: Session, is_for_writing: bool = False) -> Iterator[Channel]:
    """The context of a save or a load. It takes fewer buffers where RAM is short, and keeps none."""
    store = session.store
    with store.exclusive(), closing(open_engine(session.policy.nvme.engine)) as engine:
        count = max(min(store.headroom.read(HOST).hard_bytes // (4 * CHUNK_BYTES), _MOST_BUFFERED_CHUNKS), 1)
        each = _CHUNKS_A_WRITE if is_for_writing and count == _MOST_BUFFERED_CHUNKS else 1
        try:
            slabs = (_native.SlabPool().take(each * CHUNK_BYTES) for _ in range(count // each))
            channel = Channel(engine, list(slabs), each)
        except MemoryError as error:
            remedy = "The allocator refused. Free other memory, or raise cpu.reserve."
            raise store.ledger.refusal(HOST, count * CHUNK_BYTES, "a checkpoint", remedy) from error
        had_ring = store.tiers.staging_bytes(HOST)
        try:
            yield channel
        finally:
            channel.buffers.clear()
            if not had_ring:
                store.tiers.drop_ring(HOST)


@dataclass(frozen=True, eq=False)
class OpenShard:
    shard: Shard
    fd: int


class ShardWriter:
    """Takes the bytes of all shards, headers included, as one stream, so that the queue never drains."""

    def __init__(self, channel: Channel, targets: Sequence[OpenShard]) -> None:
        self._channel = channel
        self._targets = targets
        self._writes = zip(_neighbours(targets, channel.chunks_a_buffer), cycle(channel.buffers))
        self._filling = next(self._writes, None)
        self._filled_bytes = 0
        self._in_flight: deque[tuple[list[_Chunk], Request]] = deque()
        for target in targets:
            channel.try_direct_io(target.fd, os.pwritev)
            # A full disk then shows at once, and writes that do not extend the file can overlap.
            _native.allocate_space(target.fd, 0, round_up(target.shard.nbytes, ALIGNMENT))

    def write(self, data: Tensor) -> None:
        """`data` is contiguous and in RAM."""
        address, stop = data.data_ptr(), data.data_ptr() + data.nbytes
        while address < stop:
            assert self._filling is not None
            chunks, buffer = self._filling
            wanted_bytes = sum(chunk.nbytes for chunk in chunks) - self._filled_bytes
            count = min(stop - address, wanted_bytes)
            # Unlike a memoryview's copy, this one releases the GIL.
            ctypes.memmove(buffer.address + self._filled_bytes, address, count)
            self._filled_bytes, address = self._filled_bytes + count, address + count
            if count == wanted_bytes:
                self._send(chunks, buffer)

    def _send(self, chunks: list["_Chunk"], buffer: Slab) -> None:
        segments = [(c.source.fd, c.offset, buffer, c.offset - chunks[0].offset, c.nbytes) for c in chunks]
        self._in_flight.append((chunks, self._channel.engine.write(segments)))
        self._filling, self._filled_bytes = next(self._writes, None), 0
        if len(self._in_flight) == len(self._channel.buffers):
            self._land()

    def _land(self) -> None:
        chunks, transfer = self._in_flight.popleft()
        for chunk, checksum in zip(chunks, transfer.wait(), strict=True):
            chunk.source.shard.checksums[chunk.index] = spell_checksum(checksum)

    def finish(self) -> None:
        """Make the files durable. Their shards then have their checksums."""
        assert self._filling is None, "every byte was written"
        while self._in_flight:
            self._land()
        for target in self._targets:
            # The engine writes whole blocks, and safetensors refuses padding.
            os.ftruncate(target.fd, target.shard.nbytes)
        # The first sync flushes the disk's cache and the file system's log for all of them.
        for target in self._targets:
            os.fsync(target.fd)
            os.posix_fadvise(target.fd, 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class _Chunk:
    source: OpenShard
    index: int

    @property
    def offset(self) -> int:
        return self.index * CHUNK_BYTES

    @property
    def nbytes(self) -> int:
        return min(CHUNK_BYTES, self.source.shard.nbytes - self.offset)

    def start(self, engine: Engine, buffer: Slab) -> Request | None:
        whole_bytes = self.nbytes - self.nbytes % ALIGNMENT
        return engine.read([(self.source.fd, self.offset, buffer, 0, whole_bytes)]) if whole_bytes else None

    def finish(self, transfer: Request | None, buffer: Slab) -> memoryview:
        shard, fd, data = self.source.shard, self.source.fd, memoryview(buffer)
        try:
            checksums = transfer.wait() if transfer else []
            if tail_bytes := self.nbytes % ALIGNMENT:
                # The engine reads whole blocks only, and the file ends within this one.
                at = self.nbytes - tail_bytes
                os.preadv(fd, [data[at : at + ALIGNMENT]], self.offset + at)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                checksums = [_native.checksum(data[: self.nbytes])]
        except OSError as error:
            raise CheckpointError(f"{shard.file} cannot be read at byte {self.offset}: {error}.") from error
        if spell_checksum(checksums[0]) != shard.checksums[self.index]:
            raise CheckpointError(
                f"{shard.file} was altered: the checksum of bytes {self.offset} to "
                f"{self.offset + self.nbytes} differs."
            )
        return data[: self.nbytes]


def _verified(channel: Channel, chunks: Iterable[_Chunk]) -> Iterator[tuple[_Chunk, memoryview]]:
    """Each chunk's bytes, which last until the next is asked for."""
    in_flight: deque[tuple[_Chunk, Request | None, Slab]] = deque()

    def land() -> tuple[_Chunk, memoryview]:
        chunk, transfer, buffer = in_flight.popleft()
        return chunk, chunk.finish(transfer, buffer)

    for chunk, buffer in zip(chunks, cycle(channel.buffers)):
        in_flight.append((chunk, chunk.start(channel.engine, buffer), buffer))
        if len(in_flight) == len(channel.buffers):
            yield land()
    while in_flight:
        yield land()


def _chunks_of(sources: Iterable[OpenShard]) -> Iterator[_Chunk]:
    return (_Chunk(source, index) for source in sources for index in range(len(source.shard.checksums)))


def _neighbours(sources: Iterable[OpenShard], most: int) -> Iterator[list[_Chunk]]:
    groups = groupby(_chunks_of(sources), lambda chunk: (chunk.source, chunk.index // most))
    return (list(chunks) for _, chunks in groups)


def verify(channel: Channel, sources: Iterable[OpenShard]) -> None:
    deque(_verified(channel, _chunks_of(sources)), maxlen=0)


Run = tuple[OpenShard, int, int]
"""A file, an offset in it and a length."""


def _parts(source: OpenShard, start: int, nbytes: int) -> Iterator[tuple[_Chunk, slice]]:
    stop = start + nbytes
    while start < stop:
        chunk = _Chunk(source, start // CHUNK_BYTES)
        yield chunk, slice(start - chunk.offset, stop - chunk.offset)
        start = chunk.offset + CHUNK_BYTES


def verified_runs(channel: Channel, runs: Iterable[Run]) -> Iterator[memoryview]:
    """Their bytes in portions, each of which lasts until the next is asked for."""
    spans: deque[list[slice]] = deque()

    def chunks() -> Iterator[_Chunk]:
        for chunk, parts in groupby((part for run in runs for part in _parts(*run)), lambda part: part[0]):
            spans.append([span for _, span in parts])
            yield chunk

    return (data[span] for _, data in _verified(channel, chunks()) for span in spans.popleft())
