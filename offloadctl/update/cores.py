"""Leaves a core to the disk. OpenMP's idle workers spin, and would take every one."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Affects this thread alone. `torch.set_num_threads` also reconfigures MKL, which changes how it rounds.
_set_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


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
