"""Reads files of `torch.save` that may be larger than memory."""

import mmap
import threading
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from offloadctl import _native
from offloadctl.control.session import Session
from offloadctl.tensors.predicates import is_manageable

_SWEEP_SECONDS = 0.005


class MappedLoading:
    """Within its block, what has been read of a file leaves the resident size again.

    The loaded tensors are only to be copied from, since a change to one would be dropped with its page.
    """

    def __init__(self, session: Session) -> None:
        self._forecast = session.store.forecast
        self._mapped: list[UntypedStorage] = []
        self._is_over = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="offloadctl-loading", daemon=True)

    def load(self, path: str) -> Any:
        contents = torch.load(path, map_location="cpu", mmap=True, weights_only=False)
        return tree_map_only(Tensor, self.take, contents)

    def take(self, tensor: Tensor) -> Tensor:
        # An optimizer keeps its counters as they come, and the file may be rewritten while it lives.
        if not is_manageable(tensor) or tensor.numel() == 1:
            return tensor.clone()
        self._mapped.append(tensor.untyped_storage())
        self._forecast.overlook(self._mapped[-1])
        return tensor

    def _sweep(self) -> None:
        while not self._is_over.wait(_SWEEP_SECONDS):
            for storage in list(self._mapped):
                _native.advise_pages(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)

    def __enter__(self) -> Self:
        self._sweeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._sweeper.join()
        self._mapped.clear()
