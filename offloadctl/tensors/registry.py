"""Finds the managed storage behind a tensor."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch import Tensor, UntypedStorage

from offloadctl.tensors.aliases import has_storage, storage_id
from offloadctl.tensors.operators import tensors_in
from offloadctl.tensors.storage import BackingStore, ManagedStorage

_managed: dict[int, ManagedStorage] = {}
_watchers: dict[int, "weakref.ref[UntypedStorage]"] = {}


def register(managed: ManagedStorage) -> None:
    """For as long as the storage lives."""
    key = managed.storage._cdata
    _managed[key], _watchers[key] = managed, weakref.ref(managed.storage, lambda _: _forget(key))


def _forget(key: int) -> None:
    _watchers.pop(key, None)
    if managed := _managed.pop(key, None):
        managed.reservations = {}  # A survey may keep the managed storage for a little longer.


def unregister(managed: ManagedStorage) -> None:
    key = managed.storage._cdata
    del _managed[key], _watchers[key]


def every_storage() -> list[ManagedStorage]:
    return list(_managed.values())


def managed_storage(tensor: Tensor) -> ManagedStorage | None:
    return _managed.get(storage_id(tensor)) if has_storage(tensor) else None


def managed_storages(values: Iterable[object]) -> Iterator[ManagedStorage]:
    return filter(None, map(managed_storage, tensors_in(values)))


def unsealed(storage: UntypedStorage) -> AbstractContextManager[object]:
    managed = _managed.get(storage._cdata)
    return managed.unsealed() if managed else nullcontext()


def resident(values: Iterable[object]) -> AbstractContextManager[None]:
    """Keeps the tensors among the values resident."""
    return leased(managed_storages(values))


@contextmanager
def leased(storages: Iterable[ManagedStorage]) -> Iterator[None]:
    by_store: dict[BackingStore, list[ManagedStorage]] = {}
    for managed in storages:
        by_store.setdefault(managed.store, []).append(managed)
    with ExitStack() as leases:
        for store, its_own in by_store.items():
            leases.enter_context(store.lease(its_own))
            for managed in its_own:
                managed.make_edits()
        yield
