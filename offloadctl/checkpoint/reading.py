"""Opens a checkpoint's files, and nothing outside its folder."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from offloadctl.checkpoint.manifest import LARGEST_MANIFEST_BYTES, Manifest, Shard, Stamp, parse, parse_stamp
from offloadctl.checkpoint.shard_io import OpenShard
from offloadctl.errors import CheckpointError
from offloadctl.units import format_bytes

MANIFEST = "offloadctl.json"
PREVIOUS = "offloadctl.previous.json"
"""A rank's part of the last complete save, until all ranks have ended a later one."""


def open_within(folder: Path, name: str) -> BinaryIO:
    path = Path(os.path.realpath(folder / name))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise CheckpointError(f"{name} is a link that points outside the folder.")
    # Opening a pipe would wait for a writer.
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{name} is not a regular file.")
    try:
        return path.open("rb", buffering=0)
    except FileNotFoundError:
        raise CheckpointError(f"{name} is missing.") from None


def read_manifest(folder: Path, name: str) -> Manifest:
    with open_within(folder, name) as file:
        if os.fstat(file.fileno()).st_size > LARGEST_MANIFEST_BYTES:
            raise CheckpointError(f"Its manifest is larger than {format_bytes(LARGEST_MANIFEST_BYTES)}.")
        return parse(file.read())


def read_stamp(folder: Path, name: str) -> Stamp:
    with open_within(folder, name) as file:
        return parse_stamp(file.read(4096)) or read_manifest(folder, name)


def open_shard(folder: Path, shard: Shard, files: ExitStack) -> OpenShard:
    fd = files.enter_context(open_within(folder, shard.file)).fileno()
    if (nbytes := os.fstat(fd).st_size) != shard.nbytes:
        change = "truncated" if nbytes < shard.nbytes else "altered"
        raise CheckpointError(f"{shard.file} was {change}: it has {nbytes} bytes, not {shard.nbytes}.")
    return OpenShard(shard, fd)
