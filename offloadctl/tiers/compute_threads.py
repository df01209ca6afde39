"""The extension's threads for copying and for Adam, which start when they are first needed."""

import os
from functools import cache

from offloadctl._native import stop_compute_threads
from offloadctl.sensors.cpu import usable_cores


def thread_count() -> int:
    return _count_in(os.getpid())


def stop_threads() -> None:
    """Later work counts the cores again, and starts new ones."""
    stop_compute_threads()
    _count_in.cache_clear()


@cache
def _count_in(pid: int) -> int:
    """By process, because a forked rank has its own share of the cores."""
    return usable_cores()
