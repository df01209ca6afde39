"""Direct I/O in a bare loop, with no copy and no checksum: the least time that some bytes can take."""

import os
import time
from collections import deque
from itertools import count
from pathlib import Path

from offloadctl._native import SlabPool, allocate_space
from offloadctl.tiers.engines import open_engine
from offloadctl.units import MiB, round_up

_REQUEST_BYTES, _IN_FLIGHT = 8 * MiB, 4
# More than the CPU's caches hold, as a model is. A virtual disk moves cached bytes a tenth faster.
_MEMORY_BYTES = 512 * MiB


class BareDisk:
    """A new file of `nbytes`. Write it all first, since unwritten blocks are read without the disk."""

    def __init__(self, path: Path, nbytes: int) -> None:
        self._engine, self._slab = open_engine("auto"), SlabPool().take(_MEMORY_BYTES)
        noise = os.urandom(_REQUEST_BYTES)  # A disk may skip zeros.
        for offset in range(0, _MEMORY_BYTES, _REQUEST_BYTES):
            memoryview(self._slab)[offset : offset + _REQUEST_BYTES] = noise
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        self._nbytes = round_up(nbytes, _REQUEST_BYTES)
        allocate_space(self._fd, 0, self._nbytes)

    def seconds(self, read_bytes: float = 0, written_bytes: float = 0) -> float:
        """With the writes spread evenly among the reads."""
        started, offsets, in_flight = time.perf_counter(), count(0, _REQUEST_BYTES), deque()
        total_bytes, written_so_far = read_bytes + written_bytes, 0
        while (at := next(offsets)) < total_bytes:
            writes = written_so_far * total_bytes < (at + _REQUEST_BYTES) * written_bytes
            written_so_far += _REQUEST_BYTES * writes
            segment = self._fd, at % self._nbytes, self._slab, at % _MEMORY_BYTES, _REQUEST_BYTES
            in_flight.append((self._engine.write if writes else self._engine.read)([segment], False))
            if len(in_flight) == _IN_FLIGHT:
                in_flight.popleft().wait()
        for transfer in in_flight:
            transfer.wait()
        return time.perf_counter() - started

    def close(self) -> None:
        self._engine.close()
        os.close(self._fd)
