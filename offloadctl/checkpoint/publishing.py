"""Replaces a folder's checkpoint atomically.

Note [The journal]
    Each save's files carry a random id in their names, and the manifest, renamed into place last, says
    which id counts. Before a save creates anything, it adds its own id and the one that it replaces to the
    journal. A file is removed only if the journal has its id, and no manifest does. The journal is
    also the lock between saves, and goes when the folder is tidy.
"""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from offloadctl.checkpoint.manifest import FORMAT, MOST_SHARDS, Manifest, shard_name
from offloadctl.checkpoint.reading import MANIFEST, PREVIOUS, open_within
from offloadctl.errors import CheckpointError

JOURNAL = "offloadctl.saving"
_LINES = re.compile(rb"(offloadctl [0-9a-f]{16}\n)*")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _foreign(name: str) -> CheckpointError:
    return CheckpointError(
        f"It has a file {name} that offloadctl did not write. Move that away, or choose another folder."
    )


def _draft_name(checkpoint_id: str) -> str:
    return f"offloadctl-{checkpoint_id}.draft"


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to sync.
            raise
    finally:
        os.close(fd)


def _create_folder(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)


def _published_id(folder: Path, name: str = MANIFEST) -> str | None:
    """Read leniently, so that a damaged checkpoint can be saved over."""
    if not os.path.lexists(folder / name):
        return None
    with open_within(folder, name) as file:
        start = file.read(4096).decode(errors="replace")
    match = re.search(rf'"format":\s*"{FORMAT}".*?"id":\s*"([0-9a-f]{{16}})"', start, re.DOTALL)
    if match is None:
        raise _foreign(name)
    return match[1]


@contextmanager
def _locked_journal(path: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """Also says whether the file system has locks."""
    while True:
        with ExitStack() as stack:
            if path.is_symlink() or (path.exists() and not path.is_file()):
                raise _foreign(JOURNAL)
            journal, is_locked = stack.enter_context(path.open("a+b", buffering=0)), True
            try:
                fcntl.flock(journal, fcntl.LOCK_EX)
                # Closing would not unlock it if the process forked meanwhile.
                stack.callback(fcntl.flock, journal, fcntl.LOCK_UN)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                is_locked = False
            try:
                is_current = os.path.samestat(path.stat(), os.fstat(journal.fileno()))
            except FileNotFoundError:
                is_current = False  # The save that held the lock has removed it.
            if is_current:
                yield journal, is_locked
                return


def _listed_ids(journal: BinaryIO) -> set[str]:
    journal.seek(0)
    if not _LINES.fullmatch(text := journal.read()):
        raise _foreign(JOURNAL)
    return set(text.decode().split()[1::2])


def _remove_unpublished(folder: Path, ids: set[str]) -> None:
    if ids := ids and ids - {_published_id(folder), _published_id(folder, PREVIOUS)}:
        # The manifest that replaced theirs must be durable first.
        sync_folder(folder)
    for each in ids:
        for name in (_draft_name(each), *(shard_name(each, index) for index in range(MOST_SHARDS))):
            (folder / name).unlink(missing_ok=True)


def _tidy(folder: Path, ids: set[str]) -> None:
    # Whatever cannot be removed now stays in the journal, for the next save.
    with suppress(OSError, CheckpointError):
        _remove_unpublished(folder, ids)
        (folder / JOURNAL).unlink()


@contextmanager
def _changing(folder: Path, new_id: str | None) -> Iterator[None]:
    """Afterwards, the files that no manifest names any more are removed. See Note [The journal]."""
    with _locked_journal(folder / JOURNAL) as (journal, is_locked):
        listed = _listed_ids(journal)
        # Without the lock, a listed save may still be running.
        ids = listed if is_locked else set()
        try:
            _remove_unpublished(folder, ids)
            added = set(filter(None, [_published_id(folder), _published_id(folder, PREVIOUS), new_id]))
            ids |= added
            journal.write("".join(f"offloadctl {each}\n" for each in added).encode())
            os.fsync(journal.fileno())
            yield
        finally:
            _tidy(folder, ids)


def _put(folder: Path, name: str, checkpoint_id: str, text: bytes) -> None:
    draft = folder / _draft_name(checkpoint_id)
    with draft.open("xb") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(folder)
    draft.replace(folder / name)
    sync_folder(folder)


@contextmanager
def publishing(folder: Path, manifest: Manifest, kept_id: str | None) -> Iterator[None]:
    """Write the manifest's shards in this block, and make them durable. `kept_id` stays as the previous."""
    _create_folder(folder)
    with _changing(folder, manifest.id):
        yield
        if kept_id is not None and kept_id == _published_id(folder):
            _put(folder, PREVIOUS, manifest.id, (folder / MANIFEST).read_bytes())
        _put(folder, MANIFEST, manifest.id, manifest.to_bytes())


def retire(folder: Path, name: str, checkpoint_id: str) -> None:
    """Remove this manifest with its shards, unless another has taken its place."""
    with _changing(folder, None):
        if _published_id(folder, name) == checkpoint_id:
            (folder / name).unlink()
