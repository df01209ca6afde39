"""Reads the records of a policy's log, which may still be growing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import BaseModel, Field, ValidationError

from offloadctl.errors import OffloadError
from offloadctl.policy.placement import Tier
from offloadctl.units import MiB

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Bytes = Annotated[int, Field(gt=-(2**63), lt=2**63)]
_Seconds = Annotated[float, Field(ge=0, lt=1e11)]

_RECORD_START = b'{"event"'
# A record takes about a KiB. This much without one is some other file.
_LONGEST_LINE_BYTES = MiB
_FINGERPRINT_BYTES = 1024


class Limit(BaseModel):
    source: str
    limit_bytes: _Bytes
    used_bytes: _Bytes
    reserve_bytes: _Bytes
    least_free_bytes: _Bytes | None = None


class Move(BaseModel):
    source: Tier
    target: Tier
    bytes: _Count
    when: str
    reason: str


class Record(BaseModel):
    """The fields that a report uses. Others are ignored."""

    event: str
    decision: str = ""
    """Of an "error", its message."""
    time: _Seconds
    pid: int
    rank: _Count = 0
    host: str = ""
    started: _Seconds | None = None
    steps: _Count
    bytes: dict[Tier, _Count]
    offload_fraction: Annotated[float, Field(ge=0, le=1)]
    activation_bytes: dict[Tier, _Count] = Field(default_factory=dict)
    limits: dict[str, Limit]
    step_seconds: _Seconds
    step_phases: dict[str, _Seconds] = Field(default_factory=dict)
    between_steps: dict[str, _Seconds] = Field(default_factory=dict)
    moves: list[Move] = Field(default_factory=list)
    disk_read_bytes: _Count
    disk_written_bytes: _Count
    retries: _Count

    @property
    def step(self) -> int:
        """The step that it belongs to, from 1. A pass belongs to the step that follows it."""
        return max(self.steps + (self.event != "step"), 1)


def _parsed(line: bytes) -> Record | None:
    try:
        return Record.model_validate_json(line.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError:
        return None


class LogFile:
    """Each call of `records` goes on where the last one stopped."""

    def __init__(self, path: Path, tail_bytes: int | None = None) -> None:
        self.path = path
        self.read_bytes = 0
        self.damaged_lines = 0
        self._tail_bytes = tail_bytes
        self._file: BinaryIO | None = None
        self.has_records = False
        self._start_over()

    def _start_over(self) -> None:
        self._unfinished = b""
        self._last_read = b""
        self._is_mid_line = False

    @property
    def is_half_written(self) -> bool:
        return bool(self._unfinished.strip())

    def records(self) -> Iterator[Record]:
        file = self._file or self._open()
        while piece := file.readline(_LONGEST_LINE_BYTES):
            self.read_bytes += len(piece)
            self._last_read = piece[-_FINGERPRINT_BYTES:]
            line, self._unfinished = self._unfinished + piece, b""
            if record := _parsed(line):
                self.has_records, self._is_mid_line = True, False
                yield record
            elif not line.endswith(b"\n") and len(line) < _LONGEST_LINE_BYTES:
                self._unfinished = line
            else:
                yield from self._salvaged(line)

    def _salvaged(self, line: bytes) -> Iterator[Record]:
        """A job that was killed in the middle of a line has the next job's first record appended to it."""
        self.damaged_lines += bool(line.strip()) and not self._is_mid_line
        self._is_mid_line = not line.endswith(b"\n")
        if record := _parsed(line[max(line.rfind(_RECORD_START), 0) :]):
            self.has_records = True
            yield record
        elif not self.has_records and self.read_bytes >= _LONGEST_LINE_BYTES:
            raise self.without_records()

    def without_records(self) -> OffloadError:
        if self.damaged_lines or not _RECORD_START.startswith(self._unfinished[: len(_RECORD_START)]):
            return OffloadError(f"{self.path} is not an offloadctl log; name the file in the policy's `log`")
        if self._tail_bytes is not None and self.read_bytes >= self._tail_bytes:
            return OffloadError(f"no whole record is in that much of {self.path}; raise --tail")
        state = "has only a half-written record" if self.is_half_written else "is empty"
        return OffloadError(
            f"{self.path} {state}; a job writes one after each step, and --follow waits for it"
        )

    def _open(self) -> BinaryIO:
        self._file = file = self.path.open("rb")
        if self._tail_bytes is not None and file.seekable():
            # One byte early, so that a line which starts right at the cut is whole.
            start = max(os.fstat(file.fileno()).st_size - self._tail_bytes - 1, 0)
            file.seek(start)
            self._is_mid_line = start > 0
        return file

    def new_records(self) -> Iterator[Record]:
        """As `tail -F` would: the file may be missing, truncated, or replaced by another."""
        if self._file is not None and self._was_truncated(self._file):
            self._file.seek(0)
            self._start_over()
        with suppress(FileNotFoundError):
            yield from self.records()
            assert self._file is not None
            status = self.path.stat()
            # A job goes on writing to a log that was renamed, so an empty successor is not followed yet.
            if status.st_size and not os.path.samestat(status, os.fstat(self._file.fileno())):
                self.close()
                self._start_over()
                yield from self.records()

    def _was_truncated(self, file: BinaryIO) -> bool:
        """The size would not tell, since the file may have grown back meanwhile."""
        nbytes = len(self._last_read)
        return file.seekable() and os.pread(file.fileno(), nbytes, file.tell() - nbytes) != self._last_read

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
