"""This process's own memory figures, and the peaks that fell between two samples of them."""

import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

from offloadctl.sensors.procfs import field_bytes, read_file

# To align a thread's 64 MiB arena, glibc briefly reserves twice that.
_ARENA_SLACK_BYTES = 64 * 2**20
_UNCHANGED_FILE = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ [1-9].*\n"  # a mapping with an inode
    rb"(?:[A-Z].*\n)*?Anonymous: +0 kB\n(?:[A-Z].*\n)*?Swap: +0 kB",
    re.MULTILINE,
)
# The top byte of a page's entry in `pagemap`: neither present nor swapped, or present and the file's own.
_UNCHANGED_PAGES = re.compile(rb"[\x00-\x3f\xa0-\xbf]+")


class ProcessMemory(NamedTuple):
    resident_bytes: int
    resident_peak_bytes: int
    mapped_bytes: int
    mapped_peak_bytes: int
    data_bytes: int
    """Private writable mappings, which is what `RLIMIT_DATA` counts."""

    @property
    def non_data_bytes(self) -> int:
        return self.mapped_bytes - self.data_bytes


def read_process_memory(process_folder: str) -> ProcessMemory:
    """Where the kernel keeps no high-water marks (gVisor), the peaks are the present values."""
    status = read_file(f"{process_folder}/status")
    mapped_bytes = field_bytes(status, b"\nVmSize:")
    resident_bytes = field_bytes(status, b"\nVmRSS:")
    data_bytes = field_bytes(status, b"\nVmData:")
    if not (mapped_bytes and resident_bytes and data_bytes):
        sizes = _statm_sizes(process_folder)
        resident_bytes = resident_bytes or sizes.get(1, 0)
        mapped_bytes = mapped_bytes or sizes.get(0) or resident_bytes
        data_bytes = data_bytes or sizes.get(5) or resident_bytes
    return ProcessMemory(
        resident_bytes,
        field_bytes(status, b"\nVmHWM:") or resident_bytes,
        mapped_bytes,
        field_bytes(status, b"\nVmPeak:") or mapped_bytes,
        data_bytes,
    )


def own_resident_bytes() -> int:
    """Hooks ask at every module, and the kernel writes this file several times as fast as `status`."""
    return _statm_sizes("/proc/self").get(1, 0)


def _statm_sizes(process_folder: str) -> dict[int, int]:
    pages = read_file(f"{process_folder}/statm").split()
    return dict(enumerate([int(count) * mmap.PAGESIZE for count in pages if count.isdigit()]))


def missed_resident_bytes(before: ProcessMemory, now: ProcessMemory) -> int:
    rose = now.resident_peak_bytes > before.resident_peak_bytes
    return max(0, now.resident_peak_bytes - now.resident_bytes) if rose else 0


def missed_mapped_bytes(before: ProcessMemory, now: ProcessMemory) -> int:
    rose = now.mapped_peak_bytes > before.mapped_peak_bytes
    return max(0, now.mapped_peak_bytes - now.mapped_bytes) if rose else 0


def missed_data_bytes(before: ProcessMemory, now: ProcessMemory, limit_bytes: int) -> int:
    """An estimate from the other two high-water marks, since the kernel keeps none for data."""
    room_bytes = limit_bytes - now.data_bytes
    newly_reserved_bytes = max(0, now.non_data_bytes - before.non_data_bytes)

    # Pages that left RAM while their mapping stayed (MADV_DONTNEED) still count in `data_bytes`.
    unmapped_bytes = now.mapped_peak_bytes - now.mapped_bytes + newly_reserved_bytes
    touched_bytes = min(missed_resident_bytes(before, now), unmapped_bytes, room_bytes)

    # Untouched allocations show only in the mapped peak, but so do PROT_NONE reservations, which are not
    # data. Discount what malloc's arenas can explain, and disbelieve what the limit would have refused.
    untouched_bytes = missed_mapped_bytes(before, now) - newly_reserved_bytes - _ARENA_SLACK_BYTES
    return max(0, touched_bytes, untouched_bytes if untouched_bytes <= room_bytes else 0)


def mapped_files(private_only: bool = False) -> list[range]:
    """The addresses at which files are mapped into this process. Private ones keep writes from the file."""
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    files = (row for row in rows if row[4] != b"0" and (row[1].endswith(b"p") or not private_only))
    return [range(*(int(edge, 16) for edge in row[0].split(b"-"))) for row in files]


def unchanged_files() -> list[range]:
    """The mapped files of which no page was changed privately, so that dropping their pages loses nothing."""
    files = re.findall(_UNCHANGED_FILE, Path("/proc/self/smaps").read_bytes())
    return [range(int(start, 16), int(stop, 16)) for start, stop in files]


def unchanged_pages(start: int, stop: int) -> list[range]:
    """Between these addresses of one mapped file, the runs of pages that were not changed privately."""
    first, count = start // mmap.PAGESIZE, (stop - start) // mmap.PAGESIZE
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            flags = os.pread(pagemap.fileno(), 8 * count, 8 * first)[7::8]
    except OSError:  # Some sandboxes lack it.
        return [range(start, stop) for file in unchanged_files() if start in file]
    runs = (run.span() for run in _UNCHANGED_PAGES.finditer(flags))
    return [range((first + at) * mmap.PAGESIZE, (first + end) * mmap.PAGESIZE) for at, end in runs]
