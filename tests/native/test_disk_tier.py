"""How the disk tier takes and returns file space: on real files, counting the system calls."""

import errno
import os
import random

import pytest

from offloadctl import CapacityError, _native
from offloadctl._native import ALIGNMENT
from offloadctl.tiers import swap_file
from offloadctl.tiers.disk import DiskTier
from offloadctl.units import KiB, MiB, round_up
from tests.native.system import open_files_in

STRIPE_BYTES = 256 * KiB


class Disk:
    """Passes the calls on, and keeps track of the pages that they hold. All folders share its capacity."""

    def __init__(self, monkeypatch):
        self.calls = []
        self.capacity_bytes, self.errno = 1 << 40, errno.ENOSPC
        self.peak_bytes = 0
        self.pages = {}
        self._truncate, self._close = os.ftruncate, swap_file.SwapFile.close
        monkeypatch.setattr(swap_file, "allocate_space", self.allocate)
        monkeypatch.setattr(swap_file, "punch_hole", self.punch)
        monkeypatch.setattr(os, "ftruncate", self.truncate)
        monkeypatch.setattr(swap_file.SwapFile, "close", lambda file: self.close(file))

    @property
    def held_bytes(self):
        return sum(map(len, self.pages.values())) * ALIGNMENT

    def allocate(self, fd, offset, nbytes):
        self.calls.append("allocate")
        if self.held_bytes + nbytes > self.capacity_bytes:
            raise OSError(self.errno, os.strerror(self.errno))
        self.pages.setdefault(fd, set()).update(range(offset, offset + nbytes, ALIGNMENT))
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        return _native.allocate_space(fd, offset, nbytes)

    def punch(self, fd, offset, nbytes):
        self.calls.append("release")
        self.pages[fd].difference_update(range(offset, offset + nbytes, ALIGNMENT))
        return _native.punch_hole(fd, offset, nbytes)

    def truncate(self, fd, nbytes):
        if fd in self.pages:  # not the probe for direct I/O
            self.calls.append("release")
            self.pages[fd] = {page for page in self.pages[fd] if page < nbytes}
        self._truncate(fd, nbytes)

    def close(self, file):
        self.pages.pop(file.fd, None)
        self._close(file)

    def assert_holds_exactly(self, blocks):
        wanted = sorted(page for block in blocks for page in pages_of(block))
        assert wanted == sorted((fd, page) for fd, pages in self.pages.items() for page in pages)


def pages_of(block):
    return [(block.file.fd, page) for page in range(block.offset, block.offset + block.nbytes, ALIGNMENT)]


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


def tier_in(root, folder_count=1):
    tier, folders = DiskTier(STRIPE_BYTES), [root / str(index) for index in range(folder_count)]
    tier.configure(folders, "auto")
    return tier, folders


def allocate_all(tier, sizes):
    tier.expect(sum(sizes))
    return [tier.allocate(nbytes) for nbytes in sizes]


SIZES = {
    "aligned": [ALIGNMENT] * 2000,
    "scalars": [4] * 2000,
    "small": [1000] * 2000,
    "mixed": [4, 256, 16 * KiB, 5000] * 500,
    "a scalar first": [4] + [16 * KiB] * 1999,
}


@pytest.mark.parametrize("folder_count", [1, 3])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_thousands_of_blocks_take_a_few_calls(sizes, folder_count, disk, tmp_path):
    tier, folders = tier_in(tmp_path, folder_count)
    blocks = allocate_all(tier, sizes)
    padded_bytes = sum(round_up(nbytes, ALIGNMENT) for nbytes in sizes)
    assert sum(tier.bytes_by_folder().values()) == padded_bytes
    tier.collect()
    disk.assert_holds_exactly(blocks)
    assert len(disk.calls) <= 12 * folder_count
    assert disk.peak_bytes <= 1.25 * padded_bytes

    disk.calls.clear()
    blocks.clear()
    tier.collect()
    assert disk.calls == []
    assert [file for folder in folders for file in open_files_in(folder)] == []


def test_each_run_of_dropped_blocks_takes_one_call(disk, tmp_path):
    tier, _ = tier_in(tmp_path)
    blocks = allocate_all(tier, [100] * 2000)
    kept = [blocks[500], blocks[1000]]
    random.Random(0).shuffle(blocks)
    disk.calls.clear()
    blocks.clear()
    tier.collect()
    assert disk.calls == ["release"] * 3
    disk.assert_holds_exactly(kept)
    assert os.fstat(kept[0].file.fd).st_size == 1001 * ALIGNMENT


def test_replacing_blocks_one_by_one_takes_a_few_calls(disk, tmp_path):
    tier, _ = tier_in(tmp_path)
    blocks = allocate_all(tier, [ALIGNMENT] * 2000)
    disk.calls.clear()
    tier.expect(2000 * ALIGNMENT)
    for index in range(2000):
        blocks[index] = tier.allocate(ALIGNMENT)
    tier.collect()
    assert disk.calls == ["allocate", "release"]
    disk.assert_holds_exactly(blocks)


def test_spare_space_outlasts_a_count_but_not_the_operation(disk, tmp_path):
    tier, (folder,) = tier_in(tmp_path)
    tier.expect(8 * MiB)
    tier.allocate(MiB)
    assert (tier.bytes_by_folder(), disk.held_bytes) == ({}, 7 * MiB)
    blocks = [tier.allocate(MiB)]
    assert (tier.bytes_by_folder(), disk.held_bytes) == ({folder: MiB}, 7 * MiB)
    tier.collect()
    blocks.append(tier.allocate(MiB))
    disk.assert_holds_exactly(blocks)


def test_no_folder_reserves_ahead_beyond_its_allowance(disk, tmp_path):
    tier, folders = tier_in(tmp_path, 2)
    allowance = {folders[0]: MiB, folders[1]: 7 * MiB}
    tier.allow(allowance)
    tier.expect(64 * MiB)
    blocks = [tier.allocate(64 * KiB) for _ in range(128)]
    assert tier.bytes_by_folder() == allowance
    assert (disk.peak_bytes, len(disk.calls)) == (8 * MiB, 2)
    disk.assert_holds_exactly(blocks)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
@pytest.mark.parametrize("folder_count", [1, 2])
@pytest.mark.parametrize("expected_bytes", [0, 2 * MiB, 4 * MiB, 64 * MiB])
def test_what_fits_still_fits_and_the_error_says_what_is_in_use(
    expected_bytes, folder_count, number, disk, tmp_path
):
    disk.capacity_bytes, disk.errno = 2 * MiB, number
    tier, _ = tier_in(tmp_path, folder_count)
    tier.expect(expected_bytes)
    blocks = [tier.allocate(nbytes) for nbytes in (STRIPE_BYTES, 6 * STRIPE_BYTES, STRIPE_BYTES)]
    with pytest.raises(CapacityError, match=r"\)\. In use: offloadctl's swap files 2 MiB\. Free some space"):
        tier.allocate(1)
    disk.assert_holds_exactly(blocks)


@pytest.mark.parametrize("seed", range(3))
def test_every_block_is_backed_through_churn(seed, disk, tmp_path):
    rng, blocks = random.Random(seed), []
    tier, _ = tier_in(tmp_path, 2)
    for _ in range(15):
        tier.expect(rng.randrange(2 * MiB))
        for _ in range(rng.randrange(20)):
            blocks.append(tier.allocate(rng.randint(1, 100 * KiB)))
            if rng.random() < 0.6:
                del blocks[rng.randrange(len(blocks))]
            assert all(page in disk.pages[fd] for block in blocks for fd, page in pages_of(block))
        tier.collect()
        disk.assert_holds_exactly(blocks)
