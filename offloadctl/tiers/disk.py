"""The NVMe tier: space striped over a swap file in each folder, and the engine that reaches it."""

import errno
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from offloadctl.errors import CapacityError, StorageError
from offloadctl.tiers.blocks import DiskBlock
from offloadctl.tiers.engine_contract import Engine
from offloadctl.tiers.engines import open_engine
from offloadctl.tiers.stopwatch import Stopwatch
from offloadctl.tiers.swap_file import SwapFile, aligned_size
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
        self._expected_bytes = 0
        self._allocated_bytes = 0
        self._padding_bytes = 0
        """The last announcement, the blocks allocated since, and what alignment has added to them."""
        self._engine_name = "auto"
        self._engine: Engine | None = None

    def configure(self, folders: Sequence[Path], engine_name: str) -> None:
        """Blocks in other folders stay readable, and count as `is_misplaced`."""
        if engine_name != self._engine_name:
            self.close_engine()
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
        self._release_dropped()
        return {folder: file.reserved_bytes for folder, file in self._files.items() if file.reserved_bytes}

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

    def expect(self, nbytes: int) -> None:
        """Announce that blocks of about `nbytes` in all follow, so that their space is reserved in bulk.

        It replaces any earlier announcement, and holds until `collect`.
        """
        self._expected_bytes = nbytes
        self._allocated_bytes = self._padding_bytes = 0

    def allocate(self, nbytes: int, failed: Mapping[Path, str] | None = None) -> DiskBlock:
        """Reserve space, so that writing the block cannot find the disk full.

        `failed` has the folders that would not take these very bytes, each with the cause.
        """
        if self._bytes_in_stripe >= self._stripe_bytes:
            self._folders.rotate(-1)
            self._bytes_in_stripe = 0
        self._bytes_in_stripe += nbytes
        self._allocated_bytes += nbytes
        self._padding_bytes += aligned_size(nbytes) - nbytes
        # While spare space lasts, dropped blocks wait, so that they can go back together.
        if self._returned and not self._has_spare(nbytes):
            self._release_dropped()
        causes, all_full = dict(failed or {}), not failed
        for folder in sorted(self._folders, key=lambda folder: self._reluctance(folder, nbytes)):
            if folder in causes:
                continue
            try:
                return self._allocate_in(folder, nbytes)
            except OSError as error:
                causes[folder] = error.strerror or str(error)
                all_full &= error.errno in _FULL
        listed = "; ".join(f"{folder}: {cause}" for folder, cause in causes.items())
        raise (CapacityError if all_full else DiskRefused)(
            f"nvme: no folder can take another {format_bytes(nbytes)} ({listed or 'none is set'}). "
            f"In use: offloadctl's swap files {format_bytes(sum(self.bytes_by_folder().values()))}. "
            f"{'Free some space' if all_full else 'Check the disk'}, or name another folder in nvme.path."
        )

    def _allocate_in(self, folder: Path, nbytes: int) -> DiskBlock:
        ahead_bytes = self._ahead_bytes(folder, nbytes)
        try:
            if folder not in self._files:
                self._files[folder] = SwapFile(folder)
            file = self._files[folder]
            return DiskBlock(file, file.reserve(nbytes, ahead_bytes), nbytes, self._returned)
        except OSError:
            if not ahead_bytes and not any(file.spare_bytes for file in self._files.values()):
                raise
        # The block alone may fit, and folders may share a disk: go on with no spare space in any.
        self.collect()
        return self._allocate_in(folder, nbytes)

    def _ahead_bytes(self, folder: Path, nbytes: int) -> int:
        """How much to reserve in `folder` for the expected blocks that follow one of `nbytes`."""
        left = max(self._expected_bytes - self._allocated_bytes, 0)
        share = max(left // len(self._folders), min(left, self._stripe_bytes))
        # Suppose that they are padded like those so far, but at most double the padding on that guess.
        ahead = share + min(self._padding_bytes * share // self._allocated_bytes, self._padding_bytes)
        if folder in self._allowance:
            ahead = min(ahead, self._allowance[folder] - self._used_bytes(folder) - aligned_size(nbytes))
        return max(ahead, 0)

    def _has_spare(self, nbytes: int) -> bool:
        """Whether the first choice among the folders has spare space for such a block."""
        folder = min(self._folders, key=lambda folder: self._reluctance(folder, nbytes), default=None)
        return folder in self._files and self._files[folder].spare_bytes >= nbytes

    def _used_bytes(self, folder: Path) -> int:
        return self._files[folder].reserved_bytes if folder in self._files else 0

    def _reluctance(self, folder: Path, nbytes: int) -> tuple[bool, bool]:
        is_over = self._used_bytes(folder) + nbytes > self._allowance.get(folder, 0)
        return is_over, self._probation.get(folder, 0) > 0

    def distrust(self, folder: Path, cause: str) -> None:
        if folder not in self._probation:
            _logger.warning(
                "A write to %s failed (%s). Further failures there are not logged.", folder, cause
            )
        self._probation[folder] = _PROBATION_PLANS

    def collect(self) -> None:
        """End an operation: give dropped blocks and unused spare space back to the file system."""
        self._expected_bytes = 0
        for file in self._files.values():
            if file.spare_bytes:
                with self.stopwatch.timing("waiting"):
                    file.release_spare()
        self._release_dropped()

    def _release_dropped(self) -> None:
        dropped: defaultdict[SwapFile, list[tuple[int, int]]] = defaultdict(list)
        while self._returned:
            file, offset, nbytes = self._returned.popleft()
            dropped[file].append((offset, aligned_size(nbytes)))
        # A disk that fails here only keeps blocks that nobody needs, and the range is free all the same.
        for folder, file in list(self._files.items()):
            runs = _joined(dropped[file])
            if sum(nbytes for _, nbytes in runs) == file.reserved_bytes + file.spare_bytes:
                with suppress(OSError), self.stopwatch.timing("waiting"):
                    self._files.pop(folder).close()
                continue
            for offset, nbytes in runs:
                with suppress(OSError), self.stopwatch.timing("waiting"):
                    file.release(offset, nbytes)

    def close_engine(self) -> None:
        """Once all its transfers have ended. It starts again when it is needed."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def rest(self) -> None:
        """End the engine's threads and close empty files. The tier wakes again when it is used."""
        self.close_engine()
        self.collect()


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sort `(offset, nbytes)` pairs, and make one of those that touch."""
    runs: list[tuple[int, int]] = []
    for offset, nbytes in sorted(ranges):
        if runs and sum(runs[-1]) == offset:
            runs[-1] = (runs[-1][0], runs[-1][1] + nbytes)
        else:
            runs.append((offset, nbytes))
    return runs
