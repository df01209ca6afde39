import array
import lzma
import random

import pytest

from offloadctl._native import SlabPool, checksum, copy_with_checksums
from tests.native.system import releases_the_gil

DATA = random.Random(0).randbytes(70_000)


def crc64_by_liblzma(data: bytes) -> int:
    """An .xz stream stores the CRC of its one block just before the index and the 12-byte footer."""
    stream = lzma.compress(data, check=lzma.CHECK_CRC64, preset=0)
    index_bytes = (int.from_bytes(stream[-8:-4], "little") + 1) * 4
    return int.from_bytes(stream[: -12 - index_bytes][-8:], "little")


def test_equals_an_independent_crc64_at_any_length_and_alignment():
    for nbytes in [*range(1, 530), 4095, 4096, 4097, 65_537]:
        piece = memoryview(DATA)[nbytes % 67 :][:nbytes]
        assert checksum(piece) == crc64_by_liblzma(bytes(piece)), nbytes


def test_every_bit_flip_changes_it():
    data = bytearray(DATA[:1100])
    seen = {checksum(data)}
    for bit in range(8 * len(data)):
        data[bit // 8] ^= 1 << bit % 8
        seen.add(checksum(data))
        data[bit // 8] ^= 1 << bit % 8
    assert len(seen) == 1 + 8 * len(data)


@pytest.mark.parametrize("block_bytes", [8, 16, 128, 512, 4096])
def test_swapped_or_zeroed_blocks_change_it(block_bytes):
    a, b, c, d = (DATA[index * block_bytes :][:block_bytes] for index in range(4))
    zeros = bytes(block_bytes)
    variants = [(a, b, c, d), (b, a, c, d), (d, b, c, a), (zeros, b, c, d), (a, b, c, zeros)]
    assert len({checksum(b"".join(blocks)) for blocks in variants}) == len(variants)


def test_runs_of_zeros_differ_by_length():
    lengths = [*range(600), *range(4096, 100 * 4096, 4096)]
    assert len({checksum(bytes(nbytes)) for nbytes in lengths}) == len(lengths)


def test_covers_every_byte_of_wider_items_and_refuses_gaps():
    numbers = array.array("d", range(100))
    assert checksum(numbers) == checksum(numbers.tobytes())
    with pytest.raises(ValueError, match="contiguous"):
        checksum(memoryview(DATA)[::2])


@pytest.mark.parametrize("threads", [1, 3])
def test_a_copy_gives_the_same_checksums_and_writes_nothing_else(threads):
    source, target = (SlabPool().take(8 << 20) for _ in range(2))
    data = memoryview(source)[:] = random.Random(threads).randbytes(source.nbytes)
    expected, ranges, end = bytearray(target.nbytes), [], 0
    for index, nbytes in enumerate([*range(1, 400, 7), 4096, 65_537, 2 << 20, (2 << 20) + 77]):
        start = end + -end % 64 + (64, 64, 16, 1)[index % 4]
        end, origin = start + nbytes, index * 13
        expected[start:end] = data[origin : origin + nbytes]
        ranges.append((start, origin, nbytes))
    copies = [(target.address + start, source.address + origin, n) for start, origin, n in ranges]
    assert copy_with_checksums(copies, threads) == [checksum(data[at : at + n]) for _, at, n in ranges]
    assert bytes(target) == expected


def test_releases_the_gil():
    data = bytes(4 << 20)
    assert releases_the_gil(lambda: checksum(data))
