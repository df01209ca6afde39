"""Runs a measurement in a process of its own, which inherits no cache and whose crash ends no other."""

import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from offloadctl.errors import OffloadError
from offloadctl.sensors.process import read_process_memory

T = TypeVar("T")
# Time for exit handlers, after which a process that has answered is killed.
_EXIT_SECONDS = 10
_POLL_SECONDS = 0.1

_to_parent: Connection | None = None


@dataclass(frozen=True)
class Failure:
    reason: str
    error_type: type[Exception] | None = field(default=None, compare=False)
    """Set for offloadctl's own errors, whose message is the whole reason."""
    was_killed: bool = field(default=False, compare=False)
    """By a SIGKILL from outside."""
    peak_rss_bytes: int = field(default=0, compare=False)
    """The last that was seen of it."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, OffloadError):
            # A subclass may live in a module that imports torch, which unpickling it would too.
            own = next(kind for kind in type(error).__mro__ if kind.__module__ == OffloadError.__module__)
            return cls(str(error), own)
        return cls(f"{type(error).__name__}: {error}".splitlines()[0])


@dataclass(frozen=True)
class _Tick:
    pass


def tick() -> None:
    """Tell the parent, if there is one, that a unit of work is done."""
    if _to_parent is not None:
        _to_parent.send(_Tick())


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _answer(function: Callable[[], object], connection: Connection) -> None:
    global _to_parent
    _to_parent = connection
    # The parent's stdout may be JSON.
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # If memory runs out, the kernel should end this process and not the user's others.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        connection.send(function())
    except Exception as error:
        if not isinstance(error, OffloadError):
            traceback.print_exc()
        connection.send(Failure.of(error))


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """A child inherits the block, so Ctrl-C is the parent's alone to answer."""
    # Starting this would lift the block.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _await_answer(
    process: BaseProcess, receiver: Connection, timeout_seconds: float, on_tick: Callable[[], None]
) -> Any:
    deadline, peak_bytes = time.monotonic() + timeout_seconds, 0
    while True:
        has_message = receiver.poll(_POLL_SECONDS)
        peak_bytes = max(peak_bytes, read_process_memory(f"/proc/{process.pid}").resident_peak_bytes)
        try:
            message = receiver.recv() if has_message else None
        except EOFError:
            process.join(_EXIT_SECONDS)
            was_killed = process.exitcode == -signal.SIGKILL
            return Failure(f"its process ended with status {process.exitcode}", None, was_killed, peak_bytes)
        if isinstance(message, _Tick):
            on_tick()
        elif has_message:
            process.join(_EXIT_SECONDS)
            if isinstance(message, Failure):
                return Failure(message.reason, message.error_type, peak_rss_bytes=peak_bytes)
            return message
        if time.monotonic() >= deadline:
            return Failure(f"stopped after {timeout_seconds:.0f} s", peak_rss_bytes=peak_bytes)


def in_fresh_process(
    function: Callable[[], T], timeout_seconds: float = math.inf, on_tick: Callable[[], None] = lambda: None
) -> T | Failure:
    """The process is gone when this returns or raises."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(function, sender))
    try:
        with sender, _sigint_blocked():
            process.start()
        answer: T | Failure = _await_answer(process, receiver, timeout_seconds, on_tick)
        return answer
    finally:
        if process.pid is not None:
            process.kill()
            process.join()
        receiver.close()
