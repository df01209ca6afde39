"""A notice board in shared memory, on which the ranks of a node say what they need.

Nobody locks it or waits for it, and a notice counts only while its process lives.
"""

import itertools
import json
import mmap
import os
import stat
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from offloadctl.sensors.procfs import PROCFS, read_file

SHARED_MEMORY = Path("/dev/shm")
_DRAFT = ".draft"
_serial_numbers = itertools.count()


class Notice(NamedTuple):
    pid: int
    resident_bytes: int
    """Of its process, now."""
    contents: dict[str, Any]


class Board:
    """One notice, and a view of the others. Where the folder cannot be used, both are empty."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._folder = SHARED_MEMORY / f"offloadctl-{os.geteuid()}"
        self._namespace = self._name = self._posted = ""
        with suppress(OSError):
            if own := _life(self._pid):
                # Containers may share the folder, and then a process id means something else in each.
                self._namespace = str((PROCFS / "self/ns/pid").stat().st_ino)
                self._name = f"{self._namespace}-{self._pid}-{own.started}-{next(_serial_numbers)}"
                self._withdraw = weakref.finalize(self, _remove, self._folder / self._name, self._pid)

    def _has_folder(self) -> bool:
        """Asked each time: systemd empties /dev/shm at a logout, and anyone may then take the name."""
        with suppress(OSError):
            # At exit the notice is withdrawn while the monitor still runs.
            if self._name and self._withdraw.alive and os.getpid() == self._pid:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                status = self._folder.lstat()
                return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
        return False

    def post(self, job: str, contents: dict[str, Any]) -> None:
        text, path = json.dumps([job, contents]), self._folder / self._name
        if (text == self._posted and os.path.lexists(path)) or not self._has_folder():
            return
        # An outdated notice misleads more than none. In a full folder, its room serves the second try.
        for _ in range(2):
            try:
                path.with_suffix(_DRAFT).write_text(text)
                path.with_suffix(_DRAFT).replace(path)
            except OSError:
                _remove(path, self._pid)
            else:
                self._posted = text
                return

    def read(self, job: str) -> Iterator[Notice]:
        """The job's other notices. Those of dead processes, of any job, are removed."""
        with suppress(OSError):
            for path in self._folder.iterdir() if self._has_folder() else ():
                with suppress(ValueError, OSError):
                    namespace, pid, started, _ = path.name.split("-")
                    if namespace != self._namespace or path.name == self._name:
                        continue
                    if (life := _life(int(pid))) is None or life.started != int(started):
                        path.unlink()
                    elif not path.suffix and (posted := json.loads(read_file(path)))[0] == job:
                        yield Notice(int(pid), life.resident_bytes, posted[1])

    def close(self) -> None:
        if self._name:
            self._withdraw()


class _Life(NamedTuple):
    started: int
    """Tells the process from a later one with its id."""
    resident_bytes: int


def _life(pid: int) -> _Life | None:
    fields = read_file(f"{PROCFS}/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 22 or fields[0] in (b"Z", b"X"):
        return None
    return _Life(int(fields[19]), int(fields[21]) * mmap.PAGESIZE)


def _remove(path: Path, owner: int) -> None:
    for each in (path, path.with_suffix(_DRAFT)) if os.getpid() == owner else ():
        with suppress(OSError):
            each.unlink()


def nameless_file_bytes(pid: int) -> Counter[int]:
    """By device id, the space in a process's open files that have no name, as swap files do."""
    files = {}
    with suppress(OSError):
        for path in (PROCFS / f"{pid}/fd").iterdir():
            with suppress(OSError):
                # Asking about a named file could wait for a network file system.
                if str(path.readlink()).endswith(" (deleted)"):
                    status = path.stat()
                    files[status.st_dev, status.st_ino] = status.st_blocks * 512
    sizes: Counter[int] = Counter()
    for (device_id, _), nbytes in files.items():
        sizes[device_id] += nbytes
    return sizes
