"""Whether a wrapped optimizer may still be used."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from offloadctl.errors import OffloadError, StorageError

HALFWAY_ADVICE = "The step stopped halfway, so load a checkpoint."


@dataclass
class Status:
    is_closed: bool = False
    damage: str | None = None
    """Why the state cannot be trusted."""
    has_step_begun: bool = False
    """Whether the latest step is known to have changed something, so that repeating it would be wrong."""
    is_divided: bool = False
    """Whether the optimizer's groups and state may, just now, be those of one part of a step."""
    is_in_undivided_step: bool = False
    """Whether the optimizer's own undivided step, or its closure, is running. No plan covers those."""
    pid: int = field(default_factory=os.getpid)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self.pid

    def require_open(self) -> None:
        if self.is_closed:
            raise OffloadError("This optimizer was closed, and its state released. Create a new one.")

    def require_usable(self) -> None:
        self.require_open()
        if self.damage:
            raise StorageError(f"The optimizer's state is damaged, so load a checkpoint first: {self.damage}")

    def require_whole(self) -> None:
        if self.is_divided:
            raise OffloadError("The optimizer's state cannot be read in the middle of its step.")

    def require_own_process(self) -> None:
        if self.is_forked:
            raise OffloadError("A wrapped optimizer cannot be used in a forked child. Wrap it after forking.")

    def stop_halfway(self, error: BaseException) -> str:
        """Record that the error ended a step that had changed something, and have the error say so."""
        self.damage = f"a step stopped halfway ({type(error).__name__}: {error})"
        self.has_step_begun = True
        if isinstance(error, OffloadError):
            error.args = (f"{error} {HALFWAY_ADVICE}",)
        else:
            error.add_note(HALFWAY_ADVICE)
        return self.damage


@contextmanager
def _deferred(number: signal.Signals) -> Iterator[None]:
    handler = signal.getsignal(number)
    is_due = False

    def defer(_number: int, _frame: object) -> None:
        nonlocal is_due
        is_due = True
        signal.signal(number, handler)

    try:
        signal.signal(number, defer)
        yield
    finally:
        signal.signal(number, handler)
        if is_due and callable(handler):
            handler(number, None)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Let Ctrl-C, or a scheduler's notice to save, take effect after the block. A second does at once."""
    with ExitStack() as deferrals:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
                if callable(signal.getsignal(number)):
                    deferrals.enter_context(_deferred(number))
        yield
