"""Keeps the operators of small tensors on the calling thread.

Torch does so itself for most operators, but shares out `sqrt` and its like from 2,048 elements on. Its other
threads then spin through the whole step, beside the disk's, and each tensor waits for the slowest of them.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GRAIN_ELEMENTS = 32768
"""Torch's own: up to this size, it leaves arithmetic to one thread."""

# OpenMP's setting is the calling thread's alone. `torch.set_num_threads` would also change the process's,
# rebuild a thread pool and reconfigure MKL.
_set_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)


@contextmanager
def on_one_thread() -> Iterator[None]:
    count = torch.get_num_threads()
    try:
        _set_threads(1)
        yield
    finally:
        _set_threads(count)
