"""Writes a command's output file whole or not at all."""

import errno
import os
import secrets
import shutil
from pathlib import Path

from offloadctl.errors import OffloadError


def check_destination(path: Path, replace: bool = True) -> None:
    """Call this before long work, so that a typo does not cost its result."""
    if path.is_dir():
        raise OffloadError(f"cannot write {path}: it is a folder; name a file")
    if not path.parent.is_dir():
        raise OffloadError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file() and not replace:
        raise OffloadError(f"{path} exists; name another file, or add --force to replace it")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OffloadError(f"cannot write {path}: {os.strerror(errno.EACCES)}")


def write_whole(path: Path, content: bytes) -> None:
    check_destination(path)
    if path.exists() and not path.is_file():  # A pipe or /dev/stdout must not be replaced.
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".offloadctl-{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OffloadError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
