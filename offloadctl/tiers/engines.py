"""The contract that every disk engine fulfils, and the choice between them."""

import logging
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from offloadctl._native import DiskEngine, Slab
from offloadctl.errors import StorageError

logger = logging.getLogger(__name__)

Segment: TypeAlias = tuple[int, int, Slab, int, int]
"""`(fd, file_offset, slab, slab_offset, nbytes)`.

Both offsets are multiples of `ALIGNMENT`. The engine moves `nbytes` rounded up to `ALIGNMENT`, and
checksums exactly `nbytes`.
"""


class Request(Protocol):
    """Segments in flight. It holds their slabs and files until it ends, even if it is dropped."""

    def wait(self) -> list[int]:
        """Return the segments' checksums, if asked for, or raise OSError. No I/O touches the slabs after."""

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""


class Engine(Protocol):
    """Moves segments in the background, in no particular order, and leaves none in the page cache.

    A bad segment raises ValueError before any I/O starts. Use after `close`, or in a forked child,
    raises RuntimeError.
    """

    @property
    def name(self) -> str: ...

    def read(self, segments: Iterable[Segment], with_checksums: bool = True) -> Request: ...

    def write(self, segments: Iterable[Segment], with_checksums: bool = True) -> Request: ...

    def close(self) -> None:
        """Finish every transfer and end the threads. Does nothing if repeated, or in a forked child."""


def open_engine(name: str) -> Engine:
    """Start the engine that `nvme.engine` names, or raise StorageError."""
    if name == "auto":
        try:
            return DiskEngine("io_uring")
        except OSError as error:
            logger.info("io_uring is not available (%s), so disk I/O uses a thread pool", error.strerror)
            return open_engine("threads")
    try:
        if name == "aiofiles":
            # Imported here because it needs this module's types, and asyncio is slow to load.
            from offloadctl.tiers.aiofiles_engine import AiofilesEngine

            return AiofilesEngine()
        return DiskEngine(name)
    except OSError as error:
        remedy = (
            "Containers and kernel.io_uring_disabled often block it: set nvme.engine to auto or threads."
            if name == "io_uring"
            else "Check the process's limits on memory, threads and open files."
        )
        raise StorageError(f"nvme.engine {name} cannot start ({error.strerror}). {remedy}") from error
