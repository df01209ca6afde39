"""Replaces one large file atomically, and clears away what killed saves left beside it."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from offloadctl.checkpoint.publishing import sync_folder

_ID_BYTES = 8
_NAME = ".offloadctl-{}.draft"
# Some cluster file systems do not show one node's locks to another.
_IDLE_SECONDS = 600


def _remove_abandoned(folder: Path) -> None:
    """A running save locks its draft. Where there are no locks, every draft stays."""
    for draft in folder.glob(_NAME.format("[0-9a-f]" * 2 * _ID_BYTES)):
        with suppress(OSError), draft.open("r+b") as file:
            if time.time() - draft.stat().st_mtime > _IDLE_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """What the block writes becomes `target`, unless the block fails."""
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    draft = target.with_name(_NAME.format(secrets.token_hex(_ID_BYTES)))
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
        sync_folder(target.parent)
    finally:
        draft.unlink(missing_ok=True)
