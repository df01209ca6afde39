"""The end of a session: the weights come home, and the state is released."""

from contextlib import suppress

from offloadctl.errors import CapacityError, StorageError
from offloadctl.policy.placement import Kind
from offloadctl.tensors import guard
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.transfer.mover import home_tier
from offloadctl.transfer.store import Store
from offloadctl.units import format_bytes
from offloadctl.update.inventory import Inventory


def _weights(store: Store) -> list[ManagedStorage]:
    return [storage for storage in store.storages if storage.kind == Kind.PARAMETER]


def require_room_for_weights(inventory: Inventory, store: Store) -> None:
    inventory.survey()
    for device in store.headroom.devices:
        store.headroom.release_caches(device)
        weights = [storage for storage in _weights(store) if storage.device == device]
        needed_bytes = sum(storage.nbytes for storage in weights)
        gauge = store.headroom.read(device)
        room_bytes = gauge.hard_bytes + store.headroom.recount()[device] - store.tiers.staging_bytes(device)
        if any(storage.evicted for storage in weights) and needed_bytes > room_bytes:
            raise CapacityError(
                f"{home_tier(device)}: closing brings {format_bytes(needed_bytes)} of weights home, but "
                f"{gauge.binding.source} leaves {format_bytes(max(room_bytes, 0))} for them. Nothing was "
                "released. Save them with save(), then call close(discard=True); or allow more memory."
            )


def release(inventory: Inventory, store: Store, discard: bool) -> None:
    inventory.survey()
    # A state dict shares the inner dicts, so those are dropped and not emptied.
    inventory.optimizer.state.clear()
    store.control(None)
    # The rest is what the user still holds. If it does not fit, it keeps its blocks for as long as it lives.
    for storage in sorted(store.storages, key=lambda storage: storage.kind):
        owners = storage.owners()
        if owners and storage.evicted and not store.is_lost(storage):
            fits = store.headroom.read(storage.device).spare_bytes >= storage.nbytes
            is_weight = storage.kind == Kind.PARAMETER
            if discard and not (is_weight and fits):
                store.discard(storage)
            elif is_weight or fits:
                # What does not read back stays guarded, and raises for whoever uses it.
                with suppress(StorageError):
                    store.mover.fetch([storage])
        storage.stop_guarding(for_good=True)
    for param in inventory.model_params():
        if managed_storage(param) is None:
            guard.detach(param)  # Its data was replaced while it was guarded.
    store.tiers.rest()
