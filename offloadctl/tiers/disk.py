"""The NVMe tier: space striped over a swap file in each folder, and the engine that reaches it."""

import errno
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from offloadctl.errors import CapacityError, StorageError
from offloadctl.tiers.blocks import DiskBlock
from offloadctl.tiers.engine_contract import Engine
from offloadctl.tiers.engines import open_engine
from offloadctl.tiers.stopwatch import Stopwatch
from offloadctl.tiers.swap_file import SwapFile
from offloadctl.units import format_bytes

_logger = logging.getLogger("offloadctl")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# For this many plans, a folder that failed a write is the last choice.
_PROBATION_PLANS = 100


class DiskRefused(StorageError):
    """No folder takes a write. The bytes are still where they were."""


class DiskTier:
    """Creates no file and no thread until the first block is asked for."""

    def __init__(self, stripe_bytes: int) -> None:
        self.bytes_read = 0
        self.bytes_written = 0
        self.stopwatch = Stopwatch()
        self._stripe_bytes = stripe_bytes
        self._folders: deque[Path] = deque()
        self._bytes_in_stripe = 0
        self._files: dict[Path, SwapFile] = {}
        self._probation: dict[Path, int] = {}
        """Plans left, for every folder that ever failed a write."""
        self._allowance: dict[Path, int] = {}
        self._returned: deque[tuple[SwapFile, int, int]] = deque()
        self._engine_name = "auto"
        self._engine: Engine | None = None

    def configure(self, folders: Sequence[Path], engine_name: str) -> None:
        """Blocks in other folders stay readable, and count as `is_misplaced`."""
        if engine_name != self._engine_name:
            self._close_engine()
        self._engine_name = engine_name
        self._folders = deque(folders)

    def start_engine(self) -> Engine:
        if self._engine is None:
            self._engine = open_engine(self._engine_name)
        return self._engine

    @property
    def engine_in_use(self) -> str | None:
        return self._engine.name if self._engine else None

    def bytes_by_folder(self) -> dict[Path, int]:
        self.collect()
        return {folder: file.reserved_bytes for folder, file in self._files.items()}

    def scratch_folder(self) -> Path:
        if not self._folders:
            raise OSError("no swap folder is set")
        self._folders[0].mkdir(parents=True, exist_ok=True)
        return self._folders[0]

    def is_misplaced(self, block: DiskBlock) -> bool:
        return block.file.folder not in self._folders

    def allow(self, bytes_by_folder: dict[Path, int]) -> None:
        """With each plan: say how much each folder should take at most."""
        self._allowance = bytes_by_folder
        self._probation = {folder: max(plans - 1, 0) for folder, plans in self._probation.items()}

    def allocate(self, nbytes: int, failed: Mapping[Path, str] | None = None) -> DiskBlock:
        """Reserve space, so that writing the block cannot find the disk full.

        `failed` has the folders that would not take these very bytes, each with the cause.
        """
        self.collect()
        if self._bytes_in_stripe >= self._stripe_bytes:
            self._folders.rotate(-1)
            self._bytes_in_stripe = 0
        self._bytes_in_stripe += nbytes
        causes, all_full = dict(failed or {}), not failed
        for folder in sorted(self._folders, key=lambda folder: self._reluctance(folder, nbytes)):
            if folder in causes:
                continue
            try:
                if folder not in self._files:
                    self._files[folder] = SwapFile(folder)
                file = self._files[folder]
                return DiskBlock(file, file.reserve(nbytes), nbytes, self._returned)
            except OSError as error:
                causes[folder] = error.strerror or str(error)
                all_full &= error.errno in _FULL
        listed = "; ".join(f"{folder}: {cause}" for folder, cause in causes.items())
        raise (CapacityError if all_full else DiskRefused)(
            f"nvme: no folder can take another {format_bytes(nbytes)} ({listed or 'none is set'}). "
            f"{'Free some space' if all_full else 'Check the disk'}, or name another folder in nvme.path."
        )

    def _reluctance(self, folder: Path, nbytes: int) -> tuple[bool, bool]:
        used = self._files[folder].reserved_bytes if folder in self._files else 0
        return used + nbytes > self._allowance.get(folder, 0), self._probation.get(folder, 0) > 0

    def distrust(self, folder: Path, cause: str) -> None:
        if folder not in self._probation:
            _logger.warning(
                "A write to %s failed (%s). Further failures there are not logged.", folder, cause
            )
        self._probation[folder] = _PROBATION_PLANS

    def collect(self) -> None:
        """Give the space of dropped blocks back to the file system."""
        # A disk that fails here only keeps blocks that nobody needs, and the range is free all the same.
        while self._returned:
            file, offset, nbytes = self._returned.popleft()
            with suppress(OSError), self.stopwatch.timing("waiting"):
                file.release(offset, nbytes)
        for folder in [folder for folder, file in self._files.items() if not file.reserved_bytes]:
            with suppress(OSError), self.stopwatch.timing("waiting"):
                self._files.pop(folder).close()

    def _close_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def rest(self) -> None:
        """End the engine's threads and close empty files. The tier wakes again when it is used."""
        self._close_engine()
        self.collect()
