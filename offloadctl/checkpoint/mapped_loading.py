"""Reads files of `torch.save` that may be larger than memory."""

import ctypes
import gc
import mmap
import resource
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from offloadctl.control.session import Session
from offloadctl.errors import CapacityError
from offloadctl.memory.sweeper import Sweeper
from offloadctl.tensors.composites import with_tensors_replaced
from offloadctl.tensors.predicates import is_manageable
from offloadctl.update.inner import replaced


def _make_writable(address: int, nbytes: int) -> bool:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    return not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), protection)


@contextmanager
def outside_the_data_limit() -> Iterator[None]:
    """Meanwhile, torch and safetensors map files read-only if `RLIMIT_DATA` is set.

    It counts a writable mapping whole, however little of it is resident. What is still mapped at the end
    becomes writable, as it would have been.
    """
    from_file = UntypedStorage.from_file
    mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()

    def map_read_only(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        if shared or not nbytes:
            return from_file(filename, shared, nbytes)
        with Path(filename).open("rb") as file:
            mapping = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
        with warnings.catch_warnings(action="ignore"):  # That it is not writable.
            storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
        mappings[storage.data_ptr()] = mapping
        return storage

    is_limited = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    with replaced(UntypedStorage, **{"from_file": staticmethod(map_read_only)} if is_limited else {}):
        yield
    if mappings:
        gc.collect()
    if not all(_make_writable(address, len(mapping)) for address, mapping in list(mappings.items())):
        raise CapacityError(
            "cpu: the loader has kept tensors that lie in the checkpoint's file, and RLIMIT_DATA has no room "
            "for that file. Raise the limit."
        )


class MappedLoading:
    """Within its block, what has been read of a file leaves the resident size again.

    The loaded tensors are only to be copied from, since a change to one would be dropped with its page.
    """

    def __init__(self, session: Session) -> None:
        self._forecast = session.store.forecast
        self._mapped: list[UntypedStorage] = []
        self._sweeper = Sweeper()
        self._exit = ExitStack()

    def load(self, path: str) -> Any:
        contents = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        return with_tensors_replaced(contents, self.take)

    def take(self, tensor: Tensor) -> Tensor:
        # An optimizer keeps its counters as they come, and the file may be rewritten while it lives.
        if not is_manageable(tensor) or tensor.numel() == 1:
            return tensor.clone()
        self._mapped.append(tensor.untyped_storage())
        self._forecast.overlook(self._mapped[-1])
        self._sweeper.add(self._mapped[-1])
        return tensor

    def __enter__(self) -> Self:
        self._exit.enter_context(outside_the_data_limit())
        return self

    def __exit__(self, *failure: Any) -> None:
        self._sweeper.clear()
        self._mapped.clear()
        self._exit.__exit__(*failure)
