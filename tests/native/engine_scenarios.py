"""The parts of the engine contract that need a process of their own."""

import atexit
import errno
import fcntl
import gc
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from offloadctl._native import ALIGNMENT, DiskEngine, SlabPool, checksum
from offloadctl.errors import StorageError
from offloadctl.tiers.engine_contract import Engine, Request
from offloadctl.tiers.engines import open_engine
from tests.native import system
from tests.native.scenarios import fault, open_file, raises, random_slab
from tests.native.system import MIB

NEVER = 2**63 - 1


def round_trip(engine: Engine, fd: int, nbytes: int) -> None:
    source, target = random_slab(nbytes), SlabPool().take(nbytes)
    assert engine.write([(fd, 0, source, 0, nbytes)]).wait() == [checksum(source)]
    assert engine.read([(fd, 0, target, 0, nbytes)]).wait() == [checksum(source)]
    assert bytes(target) == bytes(source)


def short_and_interrupted_calls(name: str, folder: Path) -> None:
    engine = open_engine(name)
    for direct, largest_bytes in [(True, 3 * ALIGNMENT), (False, 20_001)]:
        for interrupt in (0, 1):
            fault("largest_transfer_bytes").value = largest_bytes
            fault("interrupt_calls").value = interrupt
            for attempt in range(3):  # so that each kind of failure gets to come first
                fault("call_count").value = attempt
                round_trip(engine, open_file(folder / f"{direct}", direct), 16 * ALIGNMENT)
                assert fault("call_count").value >= 8


def merging(name: str, folder: Path) -> None:
    engine, fd, slab = open_engine(name), open_file(folder / "file"), random_slab(300 * ALIGNMENT)
    adjacent = [(fd, index * ALIGNMENT, slab, index * ALIGNMENT, 1 + index) for index in range(300)]
    for submit in (engine.write, engine.read):
        for segments, expected_calls in [(adjacent, 1), (adjacent[::2], 150)]:
            fault("call_count").value = 0
            submit(segments).wait()
            assert fault("call_count").value == expected_calls


def file_size_limit(name: str, folder: Path) -> None:
    engine, slab = open_engine(name), random_slab(2 * MIB)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # fatal, unless the workers block it
    system.set_limit(resource.RLIMIT_FSIZE, MIB)
    for direct in (True, False):
        fd = open_file(folder / f"{direct}", direct)
        with raises(OSError, f"[Errno {errno.EFBIG}]"):
            engine.write([(fd, 0, slab, 0, 2 * MIB)]).wait()
        round_trip(engine, fd, MIB)


def failed_flush(name: str, folder: Path) -> None:
    fault("flush_errno").value = errno.EDQUOT
    with raises(OSError, f"[Errno {errno.EDQUOT}]"):
        round_trip(open_engine(name), open_file(folder / "file", direct=False), ALIGNMENT)


def error_waits_for_the_rest(name: str, folder: Path) -> None:
    engine, fd, slab = open_engine(name), open_file(folder / "file"), random_slab(3 * ALIGNMENT)
    engine.write([(fd, MIB, slab, 0, ALIGNMENT)]).wait()
    write_only = os.open(folder / "file", os.O_WRONLY)
    fault("stall_from_offset").value = MIB
    transfer = engine.read([(write_only, 0, slab, ALIGNMENT, 1), (fd, MIB, slab, 2 * ALIGNMENT, 1)])
    for _ in range(20):  # later transfers overtake it, so its failing half has long been tried
        engine.read([(open_file(folder / "file", direct=False), 0, slab, ALIGNMENT, 1)]).wait()
    assert not transfer.done()
    fault("stall_from_offset").value = NEVER
    with raises(OSError, f"[Errno {errno.EBADF}]"):
        transfer.wait()
    assert bytes(slab)[2 * ALIGNMENT :] == bytes(slab)[:ALIGNMENT]


def dropped_in_flight(name: str, folder: Path) -> None:
    engine, fd, pool = open_engine(name), open_file(folder / "file"), SlabPool()
    slab = random_slab(MIB, pool)
    expected = bytes(slab)
    fault("stall_from_offset").value = 0
    engine.write([(fd, 0, slab, 0, MIB)])
    del slab
    os.close(fd)
    assert open_file(folder / "unrelated") == fd
    assert pool.mapped_bytes == MIB

    fault("stall_from_offset").value = NEVER
    engine.close()
    assert pool.mapped_bytes == 0
    assert (folder / "file").read_bytes() == expected
    assert (folder / "unrelated").read_bytes() == b""


def blocking_calls_release_the_gil(name: str, folder: Path) -> None:
    engine, fd, slab = open_engine(name), open_file(folder / "file"), random_slab(ALIGNMENT)
    sys.setswitchinterval(1000)  # the other thread now runs only when this one lets it

    def end_the_stall(go: threading.Event) -> None:
        go.wait()
        fault("stall_from_offset").value = NEVER

    for closing in (False, True):
        go = threading.Event()
        threading.Thread(target=end_the_stall, args=(go,)).start()
        fault("stall_from_offset").value = 0
        transfer = engine.write([(fd, 0, slab, 0, ALIGNMENT)])
        assert not transfer.done()
        go.set()
        (engine.close if closing else transfer.wait)()
        assert transfer.done()


def fork_in_flight(name: str, folder: Path) -> None:
    engine, fd, slab = open_engine(name), open_file(folder / "file"), random_slab(MIB)
    fault("stall_from_offset").value = 0
    transfer = engine.write([(fd, 0, slab, 0, MIB)])

    def child() -> None:
        nonlocal engine, transfer, slab
        assert len(system.open_files_in(folder)) == 1
        for use in (transfer.wait, transfer.done, lambda: engine.read([(fd, 0, slab, 0, MIB)])):
            with raises(RuntimeError, "forked child"):
                use()
        engine.close()
        engine = transfer = slab = use = None
        gc.collect()
        fault("stall_from_offset").value = NEVER
        round_trip(open_engine(name), open_file(folder / "own"), MIB)

    system.run_in_fork(child)
    fault("stall_from_offset").value = NEVER
    assert transfer.wait() == [checksum(slab)]
    assert (folder / "file").read_bytes() == bytes(slab)


def exit_without_closing(name: str, folder: Path) -> None:
    fd, slab = open_file(folder / "file"), random_slab(MIB)
    atexit.register(lambda: round_trip(engine, open_file(folder / "late"), MIB))
    engine = open_engine(name)

    def keep_writing() -> None:
        while True:
            engine.write([(fd, 0, slab, 0, ALIGNMENT)]).wait()

    for _ in range(3):
        threading.Thread(target=keep_writing, daemon=True).start()
    sys.unclosed_engine = open_engine(name)  # destroyed late in the shutdown
    for index in range(32):
        sys.unclosed_engine.write([(fd, index * MIB, slab, 0, MIB)])


def thread_habits(name: str, folder: Path) -> None:
    threads_before = system.thread_ids()
    engine = open_engine(name)
    round_trip(engine, open_file(folder / "file"), MIB)
    workers = system.thread_ids() - threads_before
    assert workers
    for worker in workers:
        blocked = int(system.status_field("SigBlk", f"self/task/{worker}"), 16)
        assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD))
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])

    del engine
    _wait_until_only(threads_before)


def _wait_until_only(thread_ids: set[str]) -> None:
    """A joined thread lingers in /proc for a moment, and io_uring's own helpers for longer."""

    def is_ours(thread_id: str) -> bool:
        try:
            return not system.status_field("Name", f"self/task/{thread_id}").startswith("iou-")
        except (FileNotFoundError, ProcessLookupError):
            return False

    while any(map(is_ours, system.thread_ids() - thread_ids)):
        time.sleep(0.001)


def tight_memory(name: str, folder: Path) -> None:
    import offloadctl.tiers.aiofiles_engine  # noqa: F401  (loading it needs memory too)

    fd, threads_before = open_file(folder / "file"), system.thread_ids()
    system.allow_more_data(600 * 1024)
    with raises(StorageError, "cannot start a disk worker thread"):
        open_engine(name)
    _wait_until_only(threads_before)
    system.allow_more_data(8 * MIB)
    round_trip(open_engine(name), fd, 16 * ALIGNMENT)


def no_malloc_arenas(name: str, folder: Path) -> None:
    engine, slab = open_engine(name), random_slab(MIB)
    fds = [open_file(folder / f"{direct}", direct) for direct in (True, False)]
    address_space_bytes = system.status_bytes("VmSize")
    for index in range(100):
        engine.write([(fds[index % 10 == 0], page, slab, 0, 1) for page in (0, ALIGNMENT)]).wait()
    assert system.status_bytes("VmSize") - address_space_bytes < 32 * MIB  # an arena reserves 64


def io_uring_blocked(syscall: str, folder: Path) -> None:
    system.block_syscall(syscall, errno.EPERM)
    with raises(PermissionError):
        DiskEngine("io_uring")
    for text in ("nvme.engine", os.strerror(errno.EPERM)):
        with raises(StorageError, text):
            open_engine("io_uring")
    engine = open_engine("auto")
    assert engine.name == "threads"
    round_trip(engine, open_file(folder / "file"), MIB)


def only_io_uring_allowed(folder: Path) -> None:
    system.block_syscall("pread", errno.EPERM)
    system.block_syscall("pwrite", errno.EPERM)
    round_trip(open_engine("auto"), open_file(folder / "file"), MIB)
    with raises(PermissionError):
        round_trip(open_engine("threads"), open_file(folder / "file"), MIB)


def large_requests_overlap(folder: Path) -> None:
    """Reads of an empty pipe stay in flight, and all pipes are one disk."""
    engine, nbytes = open_engine("io_uring"), 16 * MIB
    (empty, feed), (filled, filler), (drain, sink) = os.pipe(), os.pipe(), os.pipe()
    for fd in (empty, filled, sink):
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)

    def start(submit: Callable[..., Request], fd: int) -> Request:
        return submit([(fd, 0, SlabPool().take(nbytes), 0, nbytes)])

    stuck = [start(engine.read, empty)]
    os.close(filler)
    with raises(OSError):  # a second read overtakes it, and finds the end of its pipe
        start(engine.read, filled).wait()
    stuck += [start(engine.read, empty) for _ in range(2)]
    round_trip(engine, open_file(folder / "file"), nbytes)
    stuck.append(start(engine.write, sink))
    assert os.read(drain, 1)
    os.close(drain)
    os.close(feed)
    for transfer in stuck:
        with raises(OSError):
            transfer.wait()
