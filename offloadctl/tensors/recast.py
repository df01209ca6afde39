"""Autocast's 16-bit copies of offloaded weights.

Its cache and the autograd graph keep one of every weight. Each is emptied between uses and cast again when
it is needed, which gives the same bits and writes nothing. Before its weight changes, it is cast a last
time, and becomes an offloaded tensor like any other.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import torch
from torch import Tensor, UntypedStorage

from offloadctl.errors import StorageError
from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases
from offloadctl.tensors.eviction import attach_guard, manage, vacate
from offloadctl.tensors.registry import resident
from offloadctl.tensors.storage import ManagedStorage


class Recast:
    """The store of one copy, for as long as its weight is unchanged."""

    has_controller = True

    def __init__(self, copy: Tensor, weight: Tensor, of_weight: ManagedStorage) -> None:
        self.batch_bytes = of_weight.store.batch_bytes
        self._of_weight = of_weight
        self._weight: Tensor | None = weight.detach()
        self._layout = copy.new_empty(0, device="meta").new_empty_strided(copy.shape, copy.stride())
        storage = manage(copy, self, Kind.PARAMETER)
        attach_guard(storage)
        storage.is_dirty = False
        self._storage = weakref.ref(storage)
        of_weight.add_copy(self)

    @property
    def lock(self) -> AbstractContextManager[object]:
        return self._of_weight.store.lock

    def between_steps(self) -> AbstractContextManager[object]:
        return self._of_weight.store.between_steps()

    def fill(self) -> None:
        if (storage := self._storage()) is None or not storage.evicted:
            return
        if self._weight is None:
            raise StorageError("Autocast's copy of a weight was lost with it. Compute the loss again.")
        with resident([self._weight]):
            storage.allocate()
            self._cast(self._weight, storage.bytes())
        storage.mark_clean(stays=True)

    def _cast(self, weight: Tensor, into: Tensor) -> Tensor:
        with aliases.unobserved():
            source = aliases.plain_alias(weight, aliases.storage_of(weight))
            aliases.plain_alias(self._layout, into.untyped_storage()).copy_(source)
        return into

    def is_current(self) -> bool:
        if (storage := self._storage()) is None or self._weight is None or storage.evicted:
            return True
        with aliases.unobserved():
            data = storage.bytes()
            return torch.equal(data, self._cast(self._weight, torch.empty_like(data)))

    def empty(self) -> None:
        storage, may_change = self._storage(), self._of_weight.loan
        if storage and storage.store is self and not (storage.is_dirty or may_change) and storage.can_move():
            vacate(storage, [])

    def preserve(self) -> None:
        storage = self._storage()
        # A weight that cannot be read must not keep a checkpoint from replacing it.
        with suppress(StorageError):
            self.fill()
        self._of_weight.drop_copy(self)
        self._weight = None
        if storage and not storage.evicted:
            self._of_weight.store.take_copy(storage, self._of_weight)

    @contextmanager
    def lease(self, storages: Sequence[ManagedStorage]) -> Iterator[None]:
        storage = storages[0]
        with self.lock:
            # Another thread may have changed the weight since the caller looked.
            if is_ours := storage.store is self:
                self.fill()
                storage.add_lease()
        if not is_ours:
            with storage.store.lease(storages):
                yield
            return
        try:
            yield
        finally:
            with self.lock:
                storage.end_lease()
                self.empty()

    def release(self, storage: ManagedStorage) -> None:
        with self.lease([storage]):
            storage.will_change()
            self._of_weight.drop_copy(self)

    def snapshot(self, storage: ManagedStorage) -> UntypedStorage:
        self.release(storage)
        return storage.storage

    def copy_in(self, target: Tensor, source: Tensor) -> bool:
        return False

    def copy_out(self, target: Tensor, source: Tensor) -> bool:
        return False

    def place_host_copy(self, copy: Tensor, storage: ManagedStorage) -> Tensor:
        return copy

    def record(self, storage: ManagedStorage) -> None:
        """Like any activation, the copy counts as the program's own memory."""

    def prepare_overwrite(self, storage: ManagedStorage) -> None:
        """Its bytes are lost only with its weight's."""

    def adopt_copy(self, copy: Tensor, weight: Tensor, storage: ManagedStorage) -> None:
        """A copy of a copy stays as it is."""

    def take_copy(self, copy: ManagedStorage, original: ManagedStorage) -> None:
        """It has none."""

    def take_for_saver(self, copy: Tensor, original: ManagedStorage) -> None:
        """No state dict has it."""
