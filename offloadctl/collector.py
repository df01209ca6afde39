"""Keeps Python's cycle collector out of work on thousands of tensors."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Their objects would set off a full collection, which outlasts the work."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Or else another thread's pause might have ended, and nobody would end this one.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
