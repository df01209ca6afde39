"""Ends a session: brings the weights back to their devices, and releases the state."""

from contextlib import suppress

from offloadctl.errors import StorageError
from offloadctl.policy.placement import PLACED, Kind
from offloadctl.tensors import guard
from offloadctl.tensors.eviction import stop_guarding
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.jobs import batched
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory


def require_room_for_weights(inventory: Inventory, store: Store) -> None:
    weights = [storage for storage in inventory.survey().storages if storage.kind == Kind.PARAMETER]
    for device in {storage.device for storage in weights if storage.evicted}:
        store.ledger.require_room(
            device,
            sum(s.nbytes for s in weights if s.device == device) - store.ledger.held_bytes(device, PLACED),
            "closing brings the weights home, which",
            "Nothing was released. Call save() and then close(discard=True); or allow more memory.",
        )


def _fetch(store: Store, batch: list[ManagedStorage]) -> None:
    """Fetch these storages. One that cannot be read stays guarded, and raises for whoever uses it."""
    try:
        store.mover.fetch(batch)
    except StorageError:
        for storage in [storage for storage in batch if storage.evicted]:
            with suppress(StorageError):
                store.mover.fetch([storage])


def release(inventory: Inventory, store: Store, discard: bool) -> None:
    """Drop the state, fetch or discard what the user still holds, and remove the guards."""
    inventory.survey()
    # A state dict shares the inner dicts, so those are dropped and not emptied.
    inventory.optimizer.state.clear()
    store.controller = lambda: None
    # The rest is what the user still holds. If it does not fit, it keeps its blocks for as long as it lives.
    owners = {storage: storage.owners() for storage in sorted(store.storages, key=lambda s: s.kind)}
    away = (s for s, alive in owners.items() if alive and s.evicted and not store.is_lost(s))
    for batch in batched(away, lambda s: s.nbytes, store.batch_bytes, lambda s: (s.kind, s.device)):
        fits = store.headroom.read(batch[0].device).spare_bytes >= sum(storage.nbytes for storage in batch)
        are_weights = batch[0].kind == Kind.PARAMETER
        if discard and not (are_weights and fits):
            for storage in batch:
                store.discard(storage)
        elif are_weights or fits:
            _fetch(store, batch)
    for storage in owners:
        if storage.is_fetched:
            storage.stay()  # Its address is lent out, so it could not go back to its blocks.
        stop_guarding(storage, for_good=True)
    for param in inventory.model_params():
        if managed_storage(param) is None:
            guard.detach(param)  # Its data was replaced while it was guarded.
    store.tiers.rest()
