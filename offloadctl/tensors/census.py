"""Finds the views that Python code made of a storage before it was guarded, as ZeRO does of all its state."""

import gc
from collections.abc import Iterable

from torch import Tensor

from offloadctl.tensors.predicates import is_ordinary
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import ManagedStorage


def _can_be_guarded(view: Tensor) -> bool:
    # Asking for `grad_fn` raises, if the view was made under no_grad and its base has changed since.
    is_tracked = view.requires_grad and (view._is_view() or view.grad_fn is not None)
    return not (is_tracked or view.is_conj() or view.is_neg() or view.is_nested)


def add_view(storage: ManagedStorage, view: Tensor) -> None:
    if is_ordinary(view) and _can_be_guarded(view):
        storage.add_view(view)


def find_views(storages: Iterable[ManagedStorage]) -> bool:
    """Returns whether it looked, which walks every object, and is done again only once the users change."""
    wanted = {
        s for s in storages if s.may_be_held_by_views() and s.unknown_references() != s.references_not_found
    }
    if not wanted:
        return False
    for found in gc.get_objects():
        if issubclass(type(found), Tensor) and is_ordinary(found):
            storage = managed_storage(found)
            if storage in wanted:
                add_view(storage, found)
    for storage in wanted:
        storage.references_not_found = None if storage.can_move() else storage.unknown_references()
    return True
