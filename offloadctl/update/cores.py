"""Leaves a core to the disk. OpenMP's idle workers spin, and would take every one."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from resource import RLIMIT_AS, RLIMIT_DATA, getrlimit

import torch

_process = ctypes.CDLL(None)
# Affects this thread alone. `torch.set_num_threads` also reconfigures MKL, which changes how it rounds.
_set_threads = getattr(_process, "omp_set_num_threads", None)
_PAUSE_SOFT = 1
_STACK_LIMITS = (RLIMIT_DATA, RLIMIT_AS)


class SleepyWorkers:
    """GNU OpenMP's idle workers sleep once it has more threads than the process has CPUs.

    So the calling thread, which must not be one that computes, gets a team of two that does nothing.
    """

    def __init__(self) -> None:
        self._has_team = False
        # Other runtimes have GNU's entry points too, but pause the whole process.
        is_gnus = hasattr(_process, "omp_pause_resource_all") and not hasattr(_process, "kmp_get_blocktime")
        is_chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
        has_every_cpu = torch.get_num_threads() >= len(os.sched_getaffinity(0)) > 1
        self._is_wanted = is_gnus and has_every_cpu and not is_chosen

    def begin(self) -> None:
        """The team ends with the calling thread at the latest."""
        # OpenMP ends the process if a thread's stack does not fit.
        if self._is_wanted and not self._has_team and all(getrlimit(kind)[0] < 0 for kind in _STACK_LIMITS):
            _process.GOMP_parallel(_process.omp_get_thread_num, None, 2, 0)
            self._has_team = True

    def end(self) -> None:
        if self._has_team:
            _process.omp_pause_resource_all(_PAUSE_SOFT)
            self._has_team = False


@contextmanager
def one_core_spared() -> Iterator[None]:
    """Only for element-wise kernels, whose results do not depend on the number of threads."""
    threads = torch.get_num_threads()
    fewer = min(threads, max(len(os.sched_getaffinity(0)) - 1, 1))
    if _set_threads is None or fewer == threads:
        yield
        return
    try:
        _set_threads(fewer)
        yield
    finally:
        _set_threads(threads)
