"""The C++ extension, built from csrc/. In a forked child its objects raise instead of working."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Final, TypeAlias, final

from typing_extensions import Buffer

ALIGNMENT: Final[int]

@final
class Slab:
    """Zeroed, page-aligned host memory, unmapped when its last reference goes."""

    @staticmethod
    def borrow(address: int, nbytes: int, /) -> Slab:
        """Whole pages of other memory, which the caller keeps until every transfer on them has ended."""
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int:
        """The size asked for, rounded up to a page. The buffer has this length."""
    @property
    def pinned(self) -> bool: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class SlabPool:
    def __init__(self) -> None: ...
    def take(self, nbytes: int) -> Slab:
        """Map a new slab, or raise MemoryError."""
    @property
    def mapped_bytes(self) -> int: ...

def checksum(buffer: Buffer) -> int:
    """The CRC-64/XZ of a contiguous buffer."""

def copy_with_checksums(copies: Iterable[tuple[int, int, int]], threads: int) -> list[int]:
    """Copy memory given by address, as `(target, source, nbytes)`, and checksum it in the same pass."""

def trim_heap() -> None:
    """Give the C heap's free pages back to the operating system."""

def heap_used_bytes() -> int: ...
def advise_pages(address: int, nbytes: int, advice: int) -> None:
    """madvise(2) for the whole pages within the range."""

class PageDropper:
    """Gives pages back to the system on a thread of its own."""

    def drop(self, owner: object, address: int, nbytes: int) -> None:
        """The whole pages within the range. Their `owner` lives as long as the dropper does."""

    def finish(self) -> None:
        """Wait for them all, and end the thread."""

def set_malloc_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
    """Set glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD for the whole process. Does nothing without glibc.

    Allocations of `mmap_bytes` or more get their own mapping, and `free` leaves up to `trim_bytes` at the top
    of the heap. Both must be positive, and are clamped: to 32 MiB, and to just under 2 GiB.
    """

@final
class StorageLayout:
    """The offsets of fields in `c10::StorageImpl`, with 0 for those that it lacks, and a seal's error."""

    def __init__(
        self,
        *,
        resizable: int,
        checks_reads: int,
        checks_writes: int,
        refuses_writes: int,
        refuses_all: int,
        materializer: int,
        extra_meta: int,
        error: str,
    ) -> None: ...

@final
class StorageSeal:
    def __init__(self, weak_reference: int, layout: StorageLayout, release: Callable[[int], None], /) -> None:
        """When it is dropped, it lifts the seal and releases the reference."""

    def set_resizable(self, is_resizable: bool, /) -> None: ...
    def set(self, is_set: bool, lets_readers_in: bool, /) -> None:
        """Readers are those who ask for a `const` address."""

    def watch(self) -> None:
        """Start to note requests for a writable address."""

    def stop_watching(self) -> bool:
        """Whether there may have been one."""

def allocate_space(fd: int, offset: int, nbytes: int) -> bool:
    """Reserve disk blocks. False where the file system cannot."""

def punch_hole(fd: int, offset: int, nbytes: int) -> bool:
    """Give disk blocks back. False where the file system cannot."""

@final
class Transfer:
    def wait(self) -> list[int]: ...
    def done(self) -> bool: ...

_Segment: TypeAlias = tuple[int, int, Slab, int, int]

@final
class DiskEngine:
    """Fulfils `offloadctl.tiers.engine_contract.Engine`. `kind` is "io_uring" or "threads"."""

    def __init__(self, kind: str) -> None: ...
    @property
    def name(self) -> str: ...
    def read(self, segments: Iterable[_Segment], with_checksums: bool = True) -> Transfer: ...
    def write(self, segments: Iterable[_Segment], with_checksums: bool = True) -> Transfer: ...
    def close(self) -> None: ...

class CudaError(RuntimeError):
    """A driver call failed. The message names the call and the error."""

@final
class CudaEvent:
    """A point in a stream. It holds its copies' slabs until `wait` or `done` has seen them end."""

    def wait(self) -> None: ...
    def done(self) -> bool: ...
    def block(self, stream_handle: int) -> None:
        """Make later work on a stream of this event's device wait for it."""

@final
class CudaDevice:
    """An upload and a download stream on one GPU. Raises OSError if `library` cannot be loaded.

    A copy is `(device_address, slab, slab_offset, nbytes)`. Its slab is kept alive until it ends; keeping
    the device memory alive is up to the caller.
    """

    def __init__(self, library: str, ordinal: int) -> None: ...
    def pin(self, slab: Slab) -> None:
        """Pin it for every device and the rest of its life. Raises CudaError if the driver refuses."""
    def record(self, stream_handle: int) -> CudaEvent:
        """Mark the work queued so far on one of torch's streams. 0 is the default stream."""
    def upload(self, copies: Iterable[tuple[int, Slab, int, int]], after: CudaEvent | None) -> CudaEvent: ...
    def download(
        self, copies: Iterable[tuple[int, Slab, int, int]], after: CudaEvent | None
    ) -> CudaEvent: ...
    def close(self) -> None:
        """Wait for the copies and release the streams. Events and pinned slabs stay valid."""

ADAM_KERNELS: Final[tuple[str, ...]]
"""Those that this CPU can run, fastest first. They all give the same bits."""

@final
class FloatFormat:
    FLOAT32: ClassVar[FloatFormat]
    BFLOAT16: ClassVar[FloatFormat]
    FLOAT16: ClassVar[FloatFormat]

_AdamSlice: TypeAlias = tuple[
    int, int, FloatFormat, int, FloatFormat, int, int, int, int, float, bool, bool, float
]

def adam_update(
    slices: Iterable[_AdamSlice],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    gradient_divisor: float,
    threads: int,
    kernel: str,
) -> None:
    """Update memory given by address. A slice has the fields of `AdamSlice` in csrc/kernels/adam.h."""

def stop_compute_threads() -> None:
    """Join the threads of `adam_update` and `copy_with_checksums`, which start them again when needed."""
