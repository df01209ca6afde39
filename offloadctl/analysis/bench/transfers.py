"""The disk's part of a step and nothing else, and its rates on each engine."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from offloadctl._native import SlabPool
from offloadctl.analysis.bench.footprint import cached_bytes
from offloadctl.analysis.bench.results import Spread
from offloadctl.errors import OffloadError, StorageError
from offloadctl.sensors.disk import free_bytes
from offloadctl.tiers.engine_contract import Request
from offloadctl.tiers.engines import open_engine
from offloadctl.tiers.swap_file import SwapFile
from offloadctl.units import GiB, MiB, format_bytes

CHUNK_BYTES = 8 * MiB
DEPTH = 3


class BareTransfers:
    """Reads a file and writes it back with the queue kept full, and computes nothing in between."""

    def __init__(self, folder: Path, nbytes: int, engine: str) -> None:
        with ExitStack() as opened:
            self.file = opened.enter_context(closing(SwapFile(folder)))
            self._engine = opened.enter_context(closing(open_engine(engine)))
            self.file.reserve(nbytes)
            pool = SlabPool()
            slabs = [pool.take(CHUNK_BYTES) for _ in range(2 * DEPTH)]
            for slab in slabs:
                # Some disks and file systems compress.
                memoryview(slab).cast("B")[:] = os.urandom(CHUNK_BYTES)
            self._segments = [
                (self.file.fd, at, slabs[index % len(slabs)], 0, min(CHUNK_BYTES, nbytes - at))
                for index, at in enumerate(range(0, nbytes, CHUNK_BYTES))
            ]
            # A chunk at a time, so that Ctrl-C need not wait for the whole file.
            self._checksums = [self._engine.write([segment]).wait() for segment in self._segments]
            self._opened = opened.pop_all()

    def run(self, read_bytes: int | None = None, written_bytes: int | None = None) -> None:
        """The whole file each way, unless amounts are given. The lesser is spread among the greater."""
        chunks = len(self._segments)
        read_count = chunks if read_bytes is None else read_bytes // CHUNK_BYTES
        write_count = chunks if written_bytes is None else written_bytes // CHUNK_BYTES
        count = max(read_count, write_count)
        reads: deque[tuple[int, Request]] = deque()
        writes: deque[Request] = deque()
        for index in range(count):
            if (index + 1) * read_count // count > index * read_count // count:
                if len(reads) == DEPTH:
                    self._verify(*reads.popleft())
                reads.append((index % chunks, self._engine.read([self._segments[index % chunks]])))
            if (index + 1) * write_count // count > index * write_count // count:
                if len(writes) == DEPTH:
                    writes.popleft().wait()
                writes.append(self._engine.write([self._segments[(index - DEPTH) % chunks]]))
        for read in reads:
            self._verify(*read)
        for write in writes:
            write.wait()

    def _verify(self, chunk: int, read: Request) -> None:
        if read.wait() != self._checksums[chunk]:
            raise StorageError(f"a file in {self.file.folder} did not read back as it was written")

    def close(self) -> None:
        self._opened.close()


@dataclass(frozen=True)
class EngineRow:
    engine: str
    reason: str | None = None
    """Why it has no figures."""
    was_refused: bool = False
    """It could not start, which is the machine's choice and no fault."""
    write_bytes_per_second: Spread | None = None
    read_bytes_per_second: Spread | None = None
    both_bytes_per_second: Spread | None = None
    """Each way, while it reads and writes as a step does."""
    cpu_seconds_per_gib: float | None = None
    page_cache_bytes: int | None = None
    is_direct: bool | None = None


@dataclass(frozen=True)
class _Round:
    write_seconds: float
    read_seconds: float
    both_seconds: float
    cpu_seconds: float
    page_cache_bytes: int
    is_direct: bool


def _measure_round(folder: Path, nbytes: int, engine: str) -> _Round:
    with closing(BareTransfers(folder, nbytes, engine)) as bare:
        seconds, cpu_started = [], time.process_time()
        for amounts in ((0, None), (None, 0), (None, None)):
            started = time.perf_counter()
            bare.run(*amounts)
            seconds.append(time.perf_counter() - started)
        write, read, both = seconds
        cpu_seconds = time.process_time() - cpu_started
        return _Round(write, read, both, cpu_seconds, cached_bytes(bare.file.fd), bare.file.direct)


def _summed_up(engine: str, nbytes: int, rounds: Sequence[_Round]) -> EngineRow:
    return EngineRow(
        engine,
        write_bytes_per_second=Spread.of([nbytes / each.write_seconds for each in rounds]),
        read_bytes_per_second=Spread.of([nbytes / each.read_seconds for each in rounds]),
        both_bytes_per_second=Spread.of([nbytes / each.both_seconds for each in rounds]),
        # A round moves the file four times.
        cpu_seconds_per_gib=Spread.of([each.cpu_seconds / (4 * nbytes / GiB) for each in rounds]).median,
        page_cache_bytes=max(each.page_cache_bytes for each in rounds),
        is_direct=all(each.is_direct for each in rounds),
    )


def check_file_size(folder: Path, nbytes: int) -> None:
    if nbytes < CHUNK_BYTES:
        raise OffloadError(f"the file must be at least {format_bytes(CHUNK_BYTES)}")
    if nbytes > (room_bytes := free_bytes(folder)):
        raise OffloadError(f"{folder} has {format_bytes(room_bytes)} free, less than {format_bytes(nbytes)}")


def measure_engines(
    folder: Path, nbytes: int, engines: Sequence[str], rounds: int, on_round: Callable[[], None]
) -> list[EngineRow]:
    """The engines take turns, since a disk's rate drifts."""
    measured: dict[str, list[_Round]] = {engine: [] for engine in engines}
    failed: dict[str, EngineRow] = {}
    for engine in engines:
        try:
            open_engine(engine).close()
        except StorageError as error:
            failed[engine] = EngineRow(engine, str(error), was_refused=True)
    for engine in [*engines] * rounds:
        try:
            if engine not in failed:
                measured[engine].append(_measure_round(folder, nbytes, engine))
        except (StorageError, OSError) as error:
            failed[engine] = EngineRow(engine, str(error))
        on_round()
    return [failed.get(engine) or _summed_up(engine, nbytes, measured[engine]) for engine in engines]


def fastest_engine(rows: Sequence[EngineRow]) -> str | None:
    """At reading and writing at once."""
    rates = {row.engine: both.median for row in rows if (both := row.both_bytes_per_second)}
    return max(rates, key=rates.__getitem__, default=None)
