"""The contract that every disk engine fulfils."""

from collections.abc import Iterable
from typing import Protocol, TypeAlias

from offloadctl._native import Slab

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
