"""A disk engine that does real I/O on real files, but late, out of order and sometimes wrongly.

Nothing happens in the background, so a seed decides everything.
"""

import errno
import os
import random
import threading
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

from offloadctl import _native
from offloadctl.tiers import disk, swap_file
from offloadctl.units import round_up

FAULTS = {
    "read": ("read error", "flip in transit"),
    "write": ("write error", "flip on disk", "lost write", "misdirected write"),
    "reserve": ("disk full",),
    "release": ("release error",),
    "submit": ("no descriptors",),
}


def _error(number):
    return OSError(number, os.strerror(number))


class _Transfer:
    def __init__(self, engine, segments, operation, with_checksums):
        self._engine, self.operation, self.errno = engine, operation, 0
        self._with_checksums = with_checksums
        self.segments = [(os.dup(fd), *rest) for fd, *rest in segments]
        self.checksums = [None] * len(self.segments)

    def done(self):
        self._engine.advance()
        return None not in self.checksums

    def wait(self):
        self._engine.run_while(lambda: None in self.checksums)
        if self.errno:
            raise _error(self.errno)
        return self.checksums if self._with_checksums else []


class FaultyEngine(ExitStack):
    """Stands in for every engine while it is entered.

    `choose(operation, folder)` returns the fault that an operation of `FAULTS` meets, or None.
    """

    def __init__(self, seed=0, choose=lambda operation, folder: None):
        super().__init__()
        self.choose = choose
        self.fired = Counter()
        self.history = []
        self._rng = random.Random(seed)
        self._queue = []
        self._lock = threading.RLock()
        self.callback(self.drain)
        self.enter_context(patch.object(disk, "open_engine", lambda _: _Handle(self)))
        self._intercept("allocate_space", "reserve", errno.ENOSPC)
        self._intercept("punch_hole", "release", errno.EIO)

    def inject(self, fault, times=None, skip=0, folder=None):
        """From now on, make only this fault: `times` in a row or for good, after `skip` chances."""
        chances = iter(range(-skip, 1 << 62))

        def choose(operation, where):
            if fault in FAULTS[operation] and folder in (None, where):
                return fault if 0 <= next(chances) < (times or 1 << 62) else None
            return None

        self.choose = choose

    def heal(self):
        self.choose = lambda operation, folder: None

    def _fault(self, operation, fd):
        fault = self.choose(operation, Path(f"/proc/self/fd/{fd}").readlink().parent)
        if fault:
            self.fired[fault] += 1
        return fault

    def _intercept(self, function, operation, number):
        def faulty(fd, offset, nbytes):
            if self._fault(operation, fd):
                raise _error(number)
            return getattr(_native, function)(fd, offset, nbytes)

        self.enter_context(patch.object(swap_file, function, faulty))

    def submit(self, operation, segments, with_checksums=True):
        if self._fault("submit", segments[0][0]):
            raise _error(errno.EMFILE)
        transfer = _Transfer(self, segments, operation, with_checksums)
        self._queue += [(transfer, index) for index in range(len(segments))]
        self.advance()
        return transfer

    def advance(self):
        self.run_while(lambda: self._queue and self._rng.random() < 0.5)

    def drain(self):
        self.run_while(lambda: self._queue)

    def run_while(self, condition):
        """The monitor of a wrapper that was dropped waits for transfers too, on its own thread."""
        with self._lock:
            while condition():
                self.run_one()

    def run_one(self):
        transfer, index = self._queue.pop(self._rng.randrange(len(self._queue)))
        fd, offset, slab, slab_offset, nbytes = transfer.segments[index]
        fault = self._fault(transfer.operation, fd)
        self.history.append((transfer.operation, offset, nbytes, fault))
        padded = memoryview(slab)[slab_offset : slab_offset + round_up(nbytes, _native.ALIGNMENT)]
        data, is_whole = padded[:nbytes], True
        if transfer.operation == "read":
            is_whole = os.preadv(fd, [padded], offset) == len(padded)
            data[self._rng.randrange(nbytes)] ^= self._random_bit() if fault else 0
        elif fault != "lost write":
            self._write(fd, offset, padded, nbytes, fault)
        if fault in ("read error", "write error") or not is_whole:
            transfer.errno = errno.EIO
        transfer.checksums[index] = _native.checksum(data)
        os.close(fd)

    def _random_bit(self):
        return 1 << self._rng.randrange(8)

    def _write(self, fd, offset, padded, nbytes, fault):
        if fault == "misdirected write":
            offset = self._rng.randrange(0, os.fstat(fd).st_size, _native.ALIGNMENT)
        # A write that reports an error has spoilt its range too.
        mask = self._random_bit() if fault in ("flip on disk", "write error") else 0
        position = self._rng.randrange(nbytes)
        padded[position] ^= mask
        os.pwrite(fd, padded, offset)
        padded[position] ^= mask


class _Handle:
    """What a disk tier opens and closes."""

    name = "faulty"

    def __init__(self, engine):
        self.read = partial(engine.submit, "read")
        self.write = partial(engine.submit, "write")
        self.close = engine.drain
