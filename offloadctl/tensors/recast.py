"""Autocast's 16-bit copies of offloaded weights.

Its cache and the autograd graph keep one of every weight. Each is emptied between uses and cast again when
it is needed, which gives the same bits and writes nothing.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, UntypedStorage

from offloadctl.tensors import aliases
from offloadctl.tensors.registry import resident
from offloadctl.tensors.storage import ManagedStorage, manage


class Recast:
    """The keeper of one copy."""

    has_controller = True

    def __init__(self, copy: Tensor, weight: Tensor, of_weight: ManagedStorage) -> None:
        self.batch_bytes = of_weight.keeper.batch_bytes
        self._weight: Tensor | None = weight.detach()
        self._layout = copy.new_empty(0, device="meta").new_empty_strided(copy.shape, copy.stride())
        self._lock = threading.RLock()
        storage = manage(copy, self)
        storage.attach_guard()
        storage.is_dirty = False
        of_weight.copies.add(storage)

    def _fill(self, storage: ManagedStorage) -> None:
        if storage.evicted and self._weight is not None:
            with resident([self._weight]), aliases.unobserved():
                weight = aliases.plain_alias(self._weight, aliases.storage_of(self._weight))
                storage.allocate()
                aliases.plain_alias(self._layout, storage.storage).copy_(weight)
            storage.refilled(stays=True)

    @contextmanager
    def lease(self, storages: Sequence[ManagedStorage]) -> Iterator[None]:
        storage = storages[0]
        with self._lock:
            self._fill(storage)
            storage.leases += 1
        try:
            yield
        finally:
            with self._lock:
                storage.leases -= 1
                if self._weight is not None and not (storage.leases or storage.is_dirty):
                    storage.vacate([])

    def surrender(self, storage: ManagedStorage) -> None:
        with self._lock:
            self._fill(storage)
            self._weight = None

    def snapshot(self, storage: ManagedStorage) -> UntypedStorage:
        self.surrender(storage)
        return storage.storage

    def copy_in(self, target: Tensor, source: Tensor) -> bool:
        return False

    def copy_out(self, target: Tensor, source: Tensor) -> bool:
        return False

    def place_host_copy(self, copy: Tensor, storage: ManagedStorage) -> Tensor:
        return copy

    def revive(self, storage: ManagedStorage) -> None:
        """Its bytes are never lost."""

    def adopt_copy(self, copy: Tensor, weight: Tensor, storage: ManagedStorage) -> None:
        """A copy of a copy stays as it is."""
