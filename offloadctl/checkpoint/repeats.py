"""Tells apart the saves that one job makes to one folder at one step, as it does after a rollback.

A plain count would also part ranks that hold the same save, when one of them has saved it twice. So a part
stands for the whole run of counts over which its contents stayed the same.
"""

from pathlib import Path

from offloadctl.checkpoint.manifest import Manifest

_saved: dict[tuple[Path, str | None, int], tuple[str, list[int]]] = {}
"""By folder, job and step: the checksum and the `repeats` of this rank's last part."""


def _key(folder: Path, manifest: Manifest) -> tuple[Path, str | None, int]:
    return folder.resolve(), manifest.job, manifest.steps


def number(folder: Path, manifest: Manifest) -> None:
    """Set the manifest's `repeats`, once its shards have their checksums."""
    if before := _saved.get(_key(folder, manifest)):
        checksum, (first, last) = before
        manifest.repeats = [first if checksum == manifest.contents_checksum() else last + 1, last + 1]


def remember(folder: Path, manifest: Manifest) -> None:
    """Once it is published."""
    if manifest.job is not None and not manifest.is_joint:
        _saved[_key(folder, manifest)] = manifest.contents_checksum(), manifest.repeats
