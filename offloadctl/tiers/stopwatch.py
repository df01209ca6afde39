"""Adds up where offloadctl's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal["moving", "waiting", "computing"]


class Stopwatch:
    """Counts each moment once: for the innermost phase, except that a move keeps its waits for the disk."""

    def __init__(self) -> None:
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._phase: Phase | None = None
        self._since = 0.0

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        outer = self._phase
        try:
            self._switch("moving" if outer == "moving" else phase)
            yield
        finally:
            self._switch(outer)

    def _switch(self, phase: Phase | None) -> None:
        now = time.perf_counter()
        if self._phase is not None:
            self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
