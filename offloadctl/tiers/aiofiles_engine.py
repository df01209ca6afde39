"""The portable disk engine: aiofiles on an event-loop thread. The baseline for the native ones."""

import asyncio
import copy
import errno
import fcntl
import mmap
import os
import queue
import selectors
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiofiles.os

from offloadctl._native import ALIGNMENT, Slab, checksum
from offloadctl.tiers.background import BackgroundThread, is_exiting
from offloadctl.tiers.engine_contract import Segment

_WORKER_COUNT = 4
_STACK_BYTES = 1 << 20
_LARGEST_MERGE_BYTES = 4 << 20
_LARGEST_CALL_BYTES = 8 << 20
_BUSY_PAUSE_SECONDS = 0.001


class AiofilesTransfer:
    def __init__(self, outcome: Future[list[int]]) -> None:
        self._pid = os.getpid()
        self._outcome = outcome

    def wait(self) -> list[int]:
        _require_process(self._pid)
        if error := self._outcome.exception():
            # Raising the stored error would tie the caller's frames, and their slabs, into a cycle.
            raise copy.copy(error)
        return list(self._outcome.result())

    def done(self) -> bool:
        _require_process(self._pid)
        return self._outcome.done()


class AiofilesEngine:
    """Fulfils `offloadctl.tiers.engine_contract.Engine`."""

    name = "aiofiles"

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._is_closed = False
        self._threads = _Threads()
        weakref.finalize(self, self._threads.stop).atexit = False

    def read(self, segments: Iterable[Segment], with_checksums: bool = True) -> AiofilesTransfer:
        return self._submit(segments, with_checksums, writing=False)

    def write(self, segments: Iterable[Segment], with_checksums: bool = True) -> AiofilesTransfer:
        return self._submit(segments, with_checksums, writing=True)

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                self._is_closed = True
                self._threads.stop()
                self._threads.join()

    def _submit(self, segments: Iterable[Segment], with_checksums: bool, writing: bool) -> AiofilesTransfer:
        _require_process(self._pid)
        requests = _plan(segments, with_checksums)
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the disk engine is closed")
            return AiofilesTransfer(self._threads.transfer(requests, writing))


class _Threads(Executor):
    """An event loop and its workers. The standard pool starts threads late and stops them early."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())  # a fork would share an epoll
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._workers: list[BackgroundThread] = []
        self._loop_thread: BackgroundThread | None = None
        self._lock = threading.Lock()
        self._is_serving = False
        if is_exiting():
            self._tear_down()
            return
        try:
            for _ in range(_WORKER_COUNT):
                self._workers.append(_start_thread(self._work, self.stop))
            self._loop_thread = _start_thread(self._serve, self.stop)
            self._is_serving = True
        except BaseException:
            self._tear_down()
            raise

    def transfer(self, requests: list["_Request"], writing: bool) -> Future[list[int]]:
        with self._lock:
            if self._is_serving:
                held_fds = _hold_files({request.fd for request in requests})
                coroutine = _transfer(requests, held_fds, writing, self)
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        # See Note [No thread outlives the interpreter].
        self.join()
        outcome: Future[list[int]] = Future()
        _fulfil(outcome, lambda: [crc for request in requests for crc in _move(request, request.fd, writing)])
        return outcome

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put(partial(_fulfil, future, partial(function, *args, **kwargs)))
        return future

    def stop(self) -> None:
        """What was submitted is still completed."""
        if os.getpid() == self._pid:
            with self._lock:
                if self._is_serving:
                    self._is_serving = False
                    self._loop.call_soon_threadsafe(self._loop.stop)

    def join(self) -> None:
        if self._loop_thread is not None:
            self._loop_thread.wait_for_end()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    def _serve(self) -> None:
        self._loop.run_forever()
        unfinished = asyncio.all_tasks(self._loop)
        # Also needed with none left: a finished task publishes its result on the loop's next turn.
        self._loop.run_until_complete(asyncio.wait(unfinished) if unfinished else asyncio.sleep(0))
        self._tear_down()

    def _tear_down(self) -> None:
        for _ in self._workers:
            self._jobs.put(None)
        for worker in self._workers:
            worker.join()
        self._loop.close()


def _start_thread(body: Callable[[], None], ask_to_end: Callable[[], None]) -> BackgroundThread:
    thread = BackgroundThread("offloadctl-aiofiles", body, ask_to_end)
    # The thread inherits both settings. Default stacks would take 8 MiB each out of RLIMIT_DATA.
    callers_signals = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    callers_stack_bytes = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, "cannot start a disk worker thread") from error
    finally:
        threading.stack_size(callers_stack_bytes)
        signal.pthread_sigmask(signal.SIG_SETMASK, callers_signals)
    return thread


def _fulfil(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        # The traceback's frames would keep the slab mapped.
        future.set_exception(error.with_traceback(None))


def _require_process(pid: int) -> None:
    if os.getpid() != pid:
        raise RuntimeError("a disk engine cannot be used in a forked child")


@dataclass
class _Request:
    """Segments that are adjacent in both the file and the slab."""

    fd: int
    file_offset: int
    slab_view: memoryview
    slab_offset: int
    nbytes: int
    checked_slices: list[slice]


def _plan(segments: Iterable[Segment], with_checksums: bool) -> list[_Request]:
    requests: list[_Request] = []
    adjacent = None
    for segment in segments:
        fd, file_offset, slab, slab_offset, nbytes = _validated(segment)
        padded_bytes = -(-nbytes // ALIGNMENT) * ALIGNMENT
        if (fd, file_offset, slab, slab_offset) != adjacent or (
            requests[-1].nbytes + padded_bytes > _LARGEST_MERGE_BYTES
        ):
            requests.append(_Request(fd, file_offset, memoryview(slab), slab_offset, 0, []))
        requests[-1].nbytes += padded_bytes
        if with_checksums:
            requests[-1].checked_slices.append(slice(slab_offset, slab_offset + nbytes))
        adjacent = (fd, file_offset + padded_bytes, slab, slab_offset + padded_bytes)
    return requests


def _validated(segment: object) -> Segment:
    match segment:
        case (int(fd), int(file_offset), Slab() as slab, int(slab_offset), int(nbytes)):
            if min(fd, file_offset, slab_offset) < 0 or file_offset % ALIGNMENT or slab_offset % ALIGNMENT:
                raise ValueError(f"offsets must be non-negative multiples of {ALIGNMENT}: {segment}")
            if not 0 < nbytes <= min(slab.nbytes - slab_offset, 2**63 - ALIGNMENT - file_offset):
                raise ValueError(f"a segment is empty, or ends beyond its slab or any file: {segment}")
            return fd, file_offset, slab, slab_offset, nbytes
    raise ValueError(f"expected (fd, file_offset, slab, slab_offset, nbytes), not {segment!r}")


def _hold_files(fds: set[int]) -> dict[int, int]:
    """Duplicate each, so that a file closed in mid-transfer is never mistaken for the next one opened."""
    for fd in fds:
        try:
            fcntl.fcntl(fd, fcntl.F_GETFD)
        except (OSError, OverflowError):
            raise ValueError(f"file descriptor {fd} is not open") from None
    held_fds: dict[int, int] = {}
    try:
        for fd in fds:
            held_fds[fd] = os.dup(fd)
            _all_held_fds.add(held_fds[fd])
    except OSError:
        _close_held(held_fds.values())
        raise
    return held_fds


def _close_held(fds: Iterable[int]) -> None:
    for fd in list(fds):
        _all_held_fds.remove(fd)
        os.close(fd)


_all_held_fds: set[int] = set()
os.register_at_fork(after_in_child=partial(_close_held, _all_held_fds))


async def _transfer(
    requests: list[_Request], held_fds: dict[int, int], writing: bool, executor: Executor
) -> list[int]:
    # aiofiles' file objects have one position, which concurrent requests cannot share.
    move = aiofiles.os.wrap(_move)
    outcomes = await asyncio.gather(
        *(move(request, held_fds[request.fd], writing, executor=executor) for request in requests),
        return_exceptions=True,
    )
    for request in requests:
        request.slab_view.release()
    _close_held(held_fds.values())
    checksums: list[int] = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        checksums += outcome
    return checksums


def _move(request: _Request, fd: int, writing: bool) -> list[int]:
    direct = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT
    attempt = _call_once if direct else _call_once_and_drop_cache
    view, offset = request.slab_view[request.slab_offset :][: request.nbytes], request.file_offset
    while view:
        try:
            count = attempt(fd, view[:_LARGEST_CALL_BYTES], offset, writing)
        except BlockingIOError:
            time.sleep(_BUSY_PAUSE_SECONDS)
            continue
        if direct:
            count -= count % ALIGNMENT  # direct I/O can resume only at a block boundary
        if count == 0:
            raise OSError(errno.EIO, "the file ends early")
        view, offset = view[count:], offset + count
    return [checksum(request.slab_view[checked]) for checked in request.checked_slices]


def _call_once(fd: int, view: memoryview, offset: int, writing: bool) -> int:
    return os.pwrite(fd, view, offset) if writing else os.preadv(fd, [view], offset)


def _call_once_and_drop_cache(fd: int, view: memoryview, offset: int, writing: bool) -> int:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # readahead would outlive the drop below
    count = _call_once(fd, view, offset, writing)
    if writing:
        os.fdatasync(fd)  # dirty pages cannot be dropped
    start, stop = offset - offset % mmap.PAGESIZE, offset + len(view)
    os.posix_fadvise(fd, start, stop + -stop % mmap.PAGESIZE - start, os.POSIX_FADV_DONTNEED)
    return count
