"""Tells other programs' checkpoints apart without reading their tensors."""

import zipfile
from pathlib import Path

from offloadctl.checkpoint.manifest import checksum_of


def _tensor_checksums(path: Path) -> list[int]:
    """A file of `torch.save` lists one for each storage. Of any other, the size must do."""
    if not zipfile.is_zipfile(path):
        return [path.stat().st_size]
    with zipfile.ZipFile(path) as archive:
        return [entry.CRC for entry in archive.infolist() if "/data/" in entry.filename]


def digest_of(path: Path) -> str:
    """Of a file, or of those in a folder. The order in which a replica holds its state does not count."""
    files = filter(Path.is_file, path.iterdir() if path.is_dir() else [path])
    return f"checksum {checksum_of(sorted(each for file in files for each in _tensor_checksums(file)))}"
