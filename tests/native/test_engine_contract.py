"""The one contract that every disk engine fulfils."""

import errno
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from offloadctl._native import ALIGNMENT, SlabPool, checksum
from offloadctl.tiers.engine_contract import Engine
from offloadctl.tiers.engines import open_engine
from tests.native import engine_scenarios as scenarios
from tests.native.children import run_in_child
from tests.native.scenarios import open_file, random_slab
from tests.native.system import MIB, cached_page_count, kernel_allows_io_uring, open_files_in

needs_io_uring = pytest.mark.skipif(not kernel_allows_io_uring(), reason="the kernel blocks io_uring")
IO_URING = pytest.param("io_uring", marks=needs_io_uring)


@pytest.fixture(params=[IO_URING, "threads", "aiofiles"])
def name(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def engine(name: str) -> Iterator[Engine]:
    engine = open_engine(name)
    assert engine.name == name
    yield engine
    engine.close()


@pytest.fixture(params=["direct", "buffered"])
def fds(request: pytest.FixtureRequest, disk_path: Path) -> Iterator[list[int]]:
    fds = [open_file(disk_path / str(index), request.param == "direct") for index in range(2)]
    yield fds
    for fd in fds:
        os.close(fd)


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def test_checksums_can_be_left_to_the_caller(engine, fds):
    source, target = random_slab(5 * MIB), SlabPool().take(5 * MIB)
    assert engine.write([(fds[0], 0, source, 0, 5 * MIB)], False).wait() == []
    assert engine.read([(fds[0], 0, target, 0, 5 * MIB)], False).wait() == []
    assert bytes(target) == bytes(source)
    with pytest.raises(OSError, match=r"Input/output error|ends early"):
        engine.read([(fds[0], ALIGNMENT, target, 0, 5 * MIB)], False).wait()


def test_scattered_segments_round_trip_each_with_its_checksum(engine, fds, disk_path):
    rng = random.Random(0)
    sizes = [1, ALIGNMENT, ALIGNMENT + 1, 9 * MIB + 5, *(rng.randint(1, 30_000) for _ in range(120))]
    layout, file_ends, slab_end = [], [0, 0], 0
    for nbytes in sizes:  # runs that are adjacent in both, in one or in neither
        file_index = int(rng.random() < 0.2)
        file_ends[file_index] += ALIGNMENT * (rng.random() < 0.2)
        slab_end += ALIGNMENT * (rng.random() < 0.2)
        layout.append((file_index, file_ends[file_index], slab_end, nbytes))
        file_ends[file_index] += padded(nbytes)
        slab_end += padded(nbytes)
    source, target = random_slab(slab_end), SlabPool().take(slab_end)

    written = engine.write([(fds[file], offset, source, start, n) for file, offset, start, n in layout])
    checksums = written.wait()
    read = engine.read([(fds[file], offset, target, start, n) for file, offset, start, n in layout])

    data, expected = bytes(source), bytearray(source.nbytes)
    assert read.wait() == checksums == [checksum(data[start : start + n]) for _, _, start, n in layout]
    files = [(disk_path / str(index)).read_bytes() for index in range(2)]
    for file, offset, start, nbytes in layout:
        moved = expected[start : start + padded(nbytes)] = data[start : start + padded(nbytes)]
        assert files[file][offset : offset + len(moved)] == moved
    assert bytes(target) == expected


def test_matching_offsets_in_other_files_or_slabs_are_not_merged(engine, fds, disk_path):
    first, second = random_slab(3 * ALIGNMENT), random_slab(3 * ALIGNMENT)
    pairs = [(fds[0], first), (fds[1], first), (fds[1], second)]
    engine.write([(fd, i * ALIGNMENT, slab, i * ALIGNMENT, 1) for i, (fd, slab) in enumerate(pairs)]).wait()
    assert (disk_path / "0").read_bytes() == bytes(first)[:ALIGNMENT]
    assert (disk_path / "1").read_bytes()[ALIGNMENT:] == (
        bytes(first)[ALIGNMENT : 2 * ALIGNMENT] + bytes(second)[2 * ALIGNMENT :]
    )


def test_offsets_beyond_32_bits(engine, fds):
    source, target = random_slab(ALIGNMENT), SlabPool().take(ALIGNMENT)
    engine.write([(fds[0], 5 << 30, source, 0, ALIGNMENT)]).wait()
    assert os.fstat(fds[0]).st_size == (5 << 30) + ALIGNMENT
    assert engine.read([(fds[0], 5 << 30, target, 0, ALIGNMENT)]).wait() == [checksum(source)]


def test_a_read_checksums_what_the_disk_holds_now(engine, fds, disk_path):
    slab = random_slab(ALIGNMENT)
    before = engine.write([(fds[0], 0, slab, 0, ALIGNMENT)]).wait()
    (disk_path / "0").write_bytes(b"x" * ALIGNMENT)
    assert before != engine.read([(fds[0], 0, slab, 0, ALIGNMENT)]).wait() == [checksum(b"x" * ALIGNMENT)]


def test_wait_can_be_repeated_and_an_empty_transfer_ends(engine, fds):
    slab = random_slab(ALIGNMENT)
    transfer = engine.write([(fds[0], 0, slab, 0, ALIGNMENT)])
    transfer.wait().clear()
    assert transfer.done()
    assert transfer.wait() == [checksum(slab)]
    assert engine.read([]).wait() == []


def test_nothing_stays_in_the_page_cache(engine, fds):
    slab = random_slab(4 * MIB)
    # On a busy machine, the kernel may still hold a page that it has just written, and then keeps it.
    for _ in range(5):
        engine.write([(fds[0], index * 4 * MIB, slab, 0, 4 * MIB) for index in range(3)]).wait()
        if not cached_page_count(fds[0]):
            break
    assert cached_page_count(fds[0]) == 0
    for index in range(8):  # small sequential reads invite readahead
        engine.read([(fds[0], index * 3 * ALIGNMENT, slab, 0, 3 * ALIGNMENT)]).wait()
    engine.read([(fds[0], 5 * MIB + ALIGNMENT, slab, 0, 3 * MIB)]).wait()
    assert cached_page_count(fds[0]) == 0


@pytest.mark.parametrize("file_bytes", [0, ALIGNMENT, ALIGNMENT + 100])
def test_a_truncated_file_is_an_error_every_time(engine, fds, file_bytes):
    segment = (fds[0], 0, random_slab(2 * ALIGNMENT), 0, 2 * ALIGNMENT)
    engine.write([segment]).wait()
    os.ftruncate(fds[0], file_bytes)
    transfer = engine.read([segment])
    for _ in range(2):
        with pytest.raises(OSError, match=f"Errno {errno.EIO}]"):
            transfer.wait()


@pytest.mark.parametrize("operation", ["write", "read"])  # reading the empty file fails
def test_an_ended_transfer_holds_neither_slab_nor_file(engine, fds, disk_path, operation):
    pool = SlabPool()
    transfer = getattr(engine, operation)([(fds[0], 0, pool.take(MIB), 0, MIB)])
    if operation == "read":
        with pytest.raises(OSError, match="Errno"):
            transfer.wait()
    else:
        transfer.wait()
    assert pool.mapped_bytes == 0
    assert len(open_files_in(disk_path)) == len(fds)


def test_a_bad_segment_is_refused_before_any_io(engine, fds, disk_path):
    fd, slab = fds[0], random_slab(MIB)
    for bad in [
        (-1, 0, slab, 0, 1),
        (999_999, 0, slab, 0, 1),
        (2**40, 0, slab, 0, 1),
        (fd, 512, slab, 0, 1),
        (fd, -ALIGNMENT, slab, 0, 1),
        (fd, 2**63 - ALIGNMENT, slab, 0, 1),
        (fd, 2**64, slab, 0, 1),
        (fd, 0, slab, 512, 1),
        (fd, 0, slab, -ALIGNMENT, 1),
        (fd, 0, slab, MIB, 1),
        (fd, 0, slab, 0, 0),
        (fd, 0, slab, 0, -1),
        (fd, 0, slab, 0, MIB + 1),
        (fd, 0, slab, ALIGNMENT, 2**63 - 1),
        (fd, 0, slab, 0, 1.5),
        (fd, 0, None, 0, 1),
        (fd, 0, bytearray(ALIGNMENT), 0, 1),
        (fd, 0, slab, 0),
        None,
    ]:
        with pytest.raises(ValueError, match=r"offset|slab|descriptor"):
            engine.write([(fd, 0, slab, 0, 1), bad])
    engine.close()
    assert os.fstat(fd).st_size == 0
    assert len(open_files_in(disk_path)) == len(fds)


def test_close_drains_and_then_refuses(engine, fds):
    slab = random_slab(ALIGNMENT)
    # More than a ring holds at once.
    transfers = [engine.write([(fds[0], index * ALIGNMENT, slab, 0, ALIGNMENT)]) for index in range(150)]
    engine.close()
    assert all(transfer.done() for transfer in transfers)
    assert all(transfer.wait() == [checksum(slab)] for transfer in transfers)
    engine.close()
    with pytest.raises(RuntimeError, match="closed"):
        engine.read([(fds[0], 0, slab, 0, ALIGNMENT)])


def test_transfers_outlive_the_threads_that_submit_them(engine, fds):
    slabs = [random_slab(MIB) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        transfers = list(pool.map(lambda i: engine.write([(fds[0], i * MIB, slabs[i], 0, MIB)]), range(8)))
    assert [transfer.wait() for transfer in transfers] == [[checksum(slab)] for slab in slabs]


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.short_and_interrupted_calls,
        scenarios.merging,
        scenarios.file_size_limit,
        scenarios.failed_flush,
        scenarios.error_waits_for_the_rest,
        scenarios.dropped_in_flight,
        scenarios.blocking_calls_release_the_gil,
        scenarios.fork_in_flight,
        scenarios.thread_habits,
        scenarios.tight_memory,
    ],
)
def test_in_its_own_process(name, scenario: Callable[[str, Path], None], disk_path, faulty_disk):
    run_in_child(scenario, name, disk_path, preload=faulty_disk)


def test_the_interpreter_exits_cleanly_with_engines_still_busy(name, disk_path):
    run_in_child(scenarios.exit_without_closing, name, disk_path)


@pytest.mark.parametrize("native_name", [IO_URING, "threads"])
def test_native_workers_create_no_malloc_arena(native_name, disk_path):
    run_in_child(scenarios.no_malloc_arenas, native_name, disk_path)


@needs_io_uring
@pytest.mark.parametrize("syscall", ["io_uring_setup", "io_uring_enter"])
def test_auto_falls_back_where_io_uring_is_blocked(syscall, disk_path):
    run_in_child(scenarios.io_uring_blocked, syscall, disk_path)


@needs_io_uring
def test_auto_really_moves_the_bytes_through_io_uring(disk_path):
    run_in_child(scenarios.only_io_uring_allowed, disk_path)


@needs_io_uring
def test_large_requests_hold_up_neither_the_other_direction_nor_other_disks(disk_path):
    run_in_child(scenarios.large_requests_overlap, disk_path)


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="libaio"):
        open_engine("libaio")
