import os
import random
import signal
import subprocess

import pytest

from offloadctl._native import ALIGNMENT, SlabPool
from offloadctl.tiers.swap_file import SwapFile
from tests.native import swap_file_scenarios as scenarios
from tests.native.children import ROOT, child_command, run_in_child
from tests.native.scenarios import random_slab
from tests.native.swap_file_scenarios import allocated_bytes
from tests.native.system import MIB, cached_page_count, open_files_in, run_in_fork


@pytest.fixture
def swap(disk_path):
    swap = SwapFile(disk_path / "new" / "folder")
    yield swap
    swap.close()


def read_back(swap: SwapFile, offset: int, nbytes: int) -> bytes:
    slab = SlabPool().take(nbytes)
    assert os.preadv(swap.fd, [memoryview(slab)[:nbytes]], offset) == nbytes
    return bytes(slab)[:nbytes]


def test_it_is_nameless_private_empty_and_uncached(swap):
    status = os.fstat(swap.fd)
    assert list(swap.folder.iterdir()) == []
    assert (status.st_nlink, status.st_mode & 0o777, status.st_size) == (0, 0o600, 0)
    assert not os.get_inheritable(swap.fd)
    assert swap.direct
    os.pwrite(swap.fd, random_slab(MIB), swap.reserve(MIB))
    assert cached_page_count(swap.fd) == 0


def test_reservations_are_aligned_adjacent_and_backed_by_blocks(swap):
    assert [swap.reserve(n) for n in (1, ALIGNMENT + 1, 4 * MIB)] == [0, ALIGNMENT, 3 * ALIGNMENT]
    assert swap.reserved_bytes == 4 * MIB + 3 * ALIGNMENT
    assert allocated_bytes(swap) == 4 * MIB


def test_release_returns_blocks_and_spares_the_neighbours(swap):
    slab = random_slab(6 * MIB)
    first, middle, last = (swap.reserve(2 * MIB) for _ in range(3))
    os.pwrite(swap.fd, slab, first)
    swap.release(middle, 2 * MIB - 1)
    assert swap.reserved_bytes == allocated_bytes(swap) == 4 * MIB
    assert read_back(swap, first, 2 * MIB) == bytes(slab)[: 2 * MIB]
    assert read_back(swap, last, 2 * MIB) == bytes(slab)[4 * MIB :]
    swap.release(last, 2 * MIB)
    assert os.fstat(swap.fd).st_size == allocated_bytes(swap) == 2 * MIB


def test_churn_never_overlaps_and_keeps_the_size_bounded(swap):
    rng, live, largest_bytes = random.Random(0), {}, 16 * ALIGNMENT
    for _ in range(1500):
        if len(live) == 20:
            for offset in rng.sample(sorted(live), rng.randint(1, 5)):
                swap.release(offset, live.pop(offset))
        nbytes = rng.randint(1, largest_bytes)
        offset = swap.reserve(nbytes)
        assert all(offset + nbytes <= other or other + size <= offset for other, size in live.items())
        live[offset] = nbytes
        assert swap.reserved_bytes == sum(size + -size % ALIGNMENT for size in live.values())
        assert os.fstat(swap.fd).st_size <= 2 * 20 * largest_bytes
    for offset, nbytes in live.items():
        swap.release(offset, nbytes)
    assert os.fstat(swap.fd).st_size == swap.reserved_bytes == 0


def test_spare_space_is_backed_but_not_counted_and_stays_within_a_gap(swap):
    assert swap.reserve(MIB, ahead_bytes=3 * MIB + 1) == 0
    assert (swap.reserved_bytes, swap.spare_bytes, allocated_bytes(swap)) == (MIB, 3 * MIB, 4 * MIB)
    assert [swap.reserve(2 * MIB), swap.reserve(2 * MIB)] == [MIB, 3 * MIB]
    swap.release(0, 3 * MIB)
    assert swap.reserve(MIB, ahead_bytes=8 * MIB) == 0
    assert (swap.spare_bytes, allocated_bytes(swap)) == (2 * MIB, 5 * MIB)
    swap.release_spare()
    assert swap.reserved_bytes == allocated_bytes(swap) == 3 * MIB


def test_ranges_that_are_not_reserved_cannot_be_released(swap):
    swap.reserve(3 * MIB)
    swap.release(MIB, MIB)
    for offset, nbytes in [
        (MIB, MIB),
        (MIB + ALIGNMENT, 1),
        (0, MIB + 1),
        (2 * MIB, MIB + 1),
        (3 * MIB, 1),
        (-ALIGNMENT, 1),
        (1, 1),
    ]:
        with pytest.raises(ValueError, match="not reserved"):
            swap.release(offset, nbytes)
    with pytest.raises(ValueError, match="positive"):
        swap.reserve(0)
    assert swap.reserved_bytes == allocated_bytes(swap) == 2 * MIB


def test_close_is_final_but_a_late_release_is_harmless(swap):
    offset = swap.reserve(MIB)
    swap.close()
    swap.close()
    swap.release(offset, MIB)
    assert open_files_in(swap.folder) == []
    assert swap.reserved_bytes == 0
    with pytest.raises(RuntimeError, match="closed"):
        swap.reserve(MIB)


def test_dropping_it_closes_it(disk_path):
    swap = SwapFile(disk_path)
    assert len(open_files_in(disk_path)) == 1
    del swap
    assert open_files_in(disk_path) == []


def test_a_forked_child_neither_holds_nor_harms_the_file(swap):
    slab = random_slab(MIB)
    os.pwrite(swap.fd, slab, swap.reserve(MIB))

    def child() -> None:
        assert open_files_in(swap.folder) == []
        with pytest.raises(RuntimeError, match="forked child"):
            swap.reserve(MIB)
        swap.release(0, MIB)
        swap.close()

    run_in_fork(child)
    assert read_back(swap, 0, MIB) == bytes(slab)


def test_a_killed_process_leaves_nothing(disk_path):
    folder = disk_path / "swap"
    child = subprocess.run(child_command(scenarios.reserve_and_be_killed, folder), cwd=ROOT, timeout=60)
    assert child.returncode == -signal.SIGKILL
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.full_disk,
        scenarios.file_size_limit,
        scenarios.no_fallocate,
        scenarios.no_direct_io,
        scenarios.no_tmpfile,
    ],
)
def test_in_its_own_process(scenario, disk_path, faulty_disk):
    run_in_child(scenario, disk_path, preload=faulty_disk)
