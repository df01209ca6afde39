import ctypes
import mmap
import platform
from pathlib import Path

import pytest

from offloadctl._native import ALIGNMENT, PageDropper, SlabPool, set_malloc_thresholds, trim_heap
from tests.native import system
from tests.native.children import run_in_child
from tests.native.system import MIB, libc, mapping_flags, status_bytes

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")


@pytest.mark.parametrize("nbytes", [1, mmap.PAGESIZE, 5 * MIB + 1])
def test_a_slab_is_aligned_zeroed_writable_and_rounded_only_to_a_page(nbytes):
    pool = SlabPool()
    slab = pool.take(nbytes)
    view = memoryview(slab)
    assert slab.nbytes == len(view) == pool.mapped_bytes == nbytes + -nbytes % mmap.PAGESIZE
    assert slab.address % ALIGNMENT == 0
    assert view == bytes(slab.nbytes)
    view[-1] = 7
    assert ctypes.string_at(slab.address + slab.nbytes - 1, 1) == b"\x07"
    assert not slab.pinned


def test_the_last_reference_unmaps_it_even_if_that_is_a_view():
    pool = SlabPool()
    slab = pool.take(MIB)
    address, view = slab.address, memoryview(slab)[10:]
    del slab
    assert pool.mapped_bytes == MIB
    assert "dc" in mapping_flags(address)  # the kernel's name for MADV_DONTFORK
    del view
    assert libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.create_string_buffer(1)) == -1
    assert pool.mapped_bytes == 0


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_huge_pages_are_advised_only_where_whole_ones_fit():
    slab, small = SlabPool().take(5 * MIB), SlabPool().take(MIB)
    assert slab.address % (2 * MIB) == 0
    assert "hg" in mapping_flags(slab.address) & mapping_flags(slab.address + 4 * MIB - 1)
    assert "hg" not in mapping_flags(slab.address + 4 * MIB) | mapping_flags(small.address)


def test_impossible_sizes_are_refused():
    pool = SlabPool()
    for nbytes in (0, -1):
        with pytest.raises(ValueError, match="positive"):
            pool.take(nbytes)
        with pytest.raises(ValueError, match="positive"):
            set_malloc_thresholds(nbytes, MIB)
        with pytest.raises(ValueError, match="positive"):
            set_malloc_thresholds(MIB, nbytes)
    with pytest.raises(MemoryError):
        pool.take(2**63 - 1)
    assert pool.mapped_bytes == 0


def fill_the_data_limit() -> None:
    pool, address_space_bytes = SlabPool(), status_bytes("VmSize")
    system.allow_more_data(33 * MIB)
    for _ in range(20):
        slab = pool.take(32 * MIB)
        with pytest.raises(MemoryError, match=str(4 * MIB)):
            pool.take(4 * MIB)
        assert pool.mapped_bytes == 32 * MIB
        del slab
    assert status_bytes("VmSize") - address_space_bytes < 2 * MIB


def test_slabs_count_exactly_against_the_data_limit():
    run_in_child(fill_the_data_limit)


def test_a_forked_child_cannot_reach_a_slab_or_unmap_its_address():
    slabs = [SlabPool().take(MIB)]
    address = slabs[0].address

    def child() -> None:
        with pytest.raises(BufferError):
            memoryview(slabs[0])
        libc.mmap.restype = ctypes.c_void_p
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        assert libc.mmap(ctypes.c_void_p(address), mmap.PAGESIZE, mmap.PROT_READ, flags, -1, 0) == address
        slabs.clear()
        assert ctypes.string_at(address, 1) == b"\0"

    system.run_in_fork(child)


def drop_all_but_the_ends(may_start_a_thread: bool) -> None:
    pool, dropper, page = SlabPool(), PageDropper(), mmap.PAGESIZE
    slabs = [pool.take(MIB) for _ in range(8)]
    for slab in slabs:
        ctypes.memset(slab.address, 1, MIB)
    expected, threads_before = b"\1" * page + bytes(MIB - 2 * page) + b"\1" * page, system.thread_ids()
    if not may_start_a_thread:
        system.allow_more_data(128 * 1024)
    for slab in slabs:
        dropper.drop(slab, slab.address + 1, MIB - 2)
    assert len(system.thread_ids() - threads_before) == may_start_a_thread
    dropper.finish()
    assert all(memoryview(slab) == expected for slab in slabs)


@pytest.mark.parametrize("may_start_a_thread", [True, False])
def test_only_whole_pages_are_dropped(may_start_a_thread):
    run_in_child(drop_all_but_the_ends, may_start_a_thread)


def test_a_dropper_keeps_the_owners_of_its_pages_alive():
    """Or it could wipe whatever has got their addresses since."""
    pool, dropper = SlabPool(), PageDropper()
    slab = pool.take(MIB)
    dropper.drop(slab, slab.address, MIB)
    del slab
    assert pool.mapped_bytes == MIB
    del dropper
    assert pool.mapped_bytes == 0


def free_blocks_under_a_live_one() -> None:
    blocks = [b"x" * (64 * 1024) for _ in range(512)]
    del blocks[:-1]
    resident_bytes = status_bytes("VmRSS")
    trim_heap()
    assert resident_bytes - status_bytes("VmRSS") > 24 * MIB


@needs_glibc
def test_trim_heap_returns_freed_pages():
    run_in_child(free_blocks_under_a_live_one)


def free_large_blocks(tuned: bool) -> None:
    if tuned:
        set_malloc_thresholds(MIB, 2 * MIB)
    bytearray(16 * MIB)  # freeing this teaches an untuned glibc to keep smaller blocks on its heap
    blocks = [bytearray(2 * MIB) for _ in range(16)]
    data_bytes = status_bytes("VmData")
    del blocks[:-1]
    assert (data_bytes - status_bytes("VmData") > 24 * MIB) == tuned


@needs_glibc
@pytest.mark.parametrize("tuned", [False, True])
def test_a_low_mmap_threshold_returns_address_space(tuned):
    run_in_child(free_large_blocks, tuned)


def free_the_top_of_the_heap() -> None:
    sbrk = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None)))
    # Unclamped, 2**40 would be 0 as an int. The last round shows that no call outlasts the next.
    for trim_bytes, is_kept in (MIB, False), (2**40, True), (MIB, False):
        set_malloc_thresholds(2**40, trim_bytes)
        block = bytearray(16 * MIB)
        end = sbrk(0)
        del block
        assert (end - sbrk(0) < 8 * MIB) == is_kept


@needs_glibc
def test_the_trim_threshold_decides_whether_the_heap_shrinks():
    run_in_child(free_the_top_of_the_heap)
