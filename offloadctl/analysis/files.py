"""Writes a command's output file whole or not at all."""

import secrets
from pathlib import Path

from offloadctl.errors import OffloadError


def check_destination(path: Path) -> None:
    """Call this before long work, so that a typo does not cost its result."""
    if path.is_dir():
        raise OffloadError(f"cannot write {path}: it is a folder; name a file")
    if not path.parent.is_dir():
        raise OffloadError(f"cannot write {path}: there is no folder {path.parent}")


def write_whole(path: Path, content: bytes) -> None:
    check_destination(path)
    if path.exists() and not path.is_file():  # A pipe or /dev/stdout must not be replaced.
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".offloadctl-{secrets.token_hex(8)}")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        raise OffloadError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
