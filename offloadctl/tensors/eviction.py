"""Takes a tensor's storage under management, guards it, and frees its memory.

Note [Eviction is safe only under a complete guard]
    An evicted storage has no memory, so an access that nobody intercepts would fail. A storage is
    therefore guarded only at a moment when all of its users are known. From then on every alias is
    born guarded, the views that autograd saves included. Handing out raw memory ends that certainty:
    the storage then stays in place until its users are all known again.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, UntypedStorage

from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases, guard, registry
from offloadctl.tensors.recycling import DroppedMemory, SpareMemory
from offloadctl.tensors.storage import BackingStore, ManagedStorage, State
from offloadctl.tiers.blocks import Block


def manage(tensor: Tensor, store: BackingStore, kind: Kind = Kind.OPTIMIZER) -> ManagedStorage:
    """The tensor's managed storage. One that exists keeps its store."""
    managed = registry.managed_storage(tensor)
    if managed is None:
        managed = ManagedStorage(tensor, store, aliases.storage_of(tensor).nbytes())
        registry.register(managed)
    elif not managed.evicted and managed.nbytes != managed.storage.nbytes():
        managed.nbytes = managed.storage.nbytes()
        managed.stay()
    elif managed.waiting_edits and kind != Kind.GRADIENT:
        managed.store.release(managed)  # An optimizer has kept a gradient, and its slices would not get them.
    managed.add_owner(tensor)
    if kind < managed.kind or not managed.reservations:
        managed.kind = min(managed.kind, kind)
        managed.store.record(managed)
    return managed


def empty_offloaded(like: Tensor, device: torch.device, blocks: list[Block], store: BackingStore) -> Tensor:
    """A tensor laid out as `like` whose bytes are in `blocks`. Allocates nothing on its device."""
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    guard.attach(tensor, aliases.storage_of(tensor), like)
    managed = ManagedStorage(tensor, store, sum(block.nbytes for block in blocks))
    registry.register(managed)
    managed.add_owner(tensor)
    managed.guarded = True
    vacate(managed, blocks)
    return tensor


def attach_guard(managed: ManagedStorage) -> None:
    """Guard its known users. The caller knows that there are no others."""
    for user in managed.known_users():
        guard.attach(user, managed.storage)
    managed.guarded = True


def start_guarding(managed: ManagedStorage) -> bool:
    """Returns whether it may be evicted now. See Note [Eviction is safe only under a complete guard]."""
    if not managed.can_move():
        return False
    if not managed.guarded:
        attach_guard(managed)
        managed.will_change()
        # Another thread may have taken a view in between.
        managed.guarded = managed.knows_all_users()
    managed.update_seal()
    return managed.guarded


def stop_guarding(managed: ManagedStorage, for_good: bool = False) -> None:
    """Make its tensors ordinary again. Unknown views put that off, so that it can still move."""
    if managed.blocks or managed.leases or (managed.guarded and not (for_good or managed.knows_all_users())):
        return
    managed.will_change()
    managed.guarded = False  # First, or an interrupt could leave it to be evicted unguarded.
    for user in managed.known_users():
        guard.detach(user)


@contextmanager
def without_guard(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile these are resident and ordinary, and count as changed."""
    guarded = {id(t): t for t in tensors if aliases.has_guard_key(t) and registry.managed_storage(t)}.values()
    storages = dict.fromkeys(registry.managed_storages(guarded))

    def strangers(managed: ManagedStorage) -> int:
        return managed.unknown_references() if managed.known_users() else 0

    with registry.leased(storages):
        before = {managed: strangers(managed) for managed in storages}
        for managed in storages:
            managed.will_change()
        try:
            for tensor in guarded:
                guard.detach(tensor)
            yield
        finally:
            for tensor in guarded:
                if (present := registry.managed_storage(tensor)) and present.guarded:
                    guard.attach(tensor, present.storage)
            # A view that was made meanwhile, and kept, has no guard.
            for managed in storages:
                if strangers(managed) > before[managed] or not managed.known_users():
                    managed.lose_track()


def vacate(
    managed: ManagedStorage, blocks: list[Block], heir: SpareMemory | DroppedMemory | None = None
) -> None:
    """Free the memory of a guarded storage whose bytes `blocks` now hold."""
    managed.enter(State.OFFLOADED, blocks)  # First, or an interrupt could leave it resident with no memory.
    with managed.unsealed() as storage:
        if not storage.resizable():
            _replace_storage(managed, UntypedStorage(0, device=managed.device))
        elif not (heir and heir.keep(storage)):
            storage.resize_(0)


def take_own_memory(managed: ManagedStorage) -> None:
    """Copy the bytes out of memory that is not torch's own. Needs `can_move()`."""
    _replace_storage(managed, cast(UntypedStorage, managed.storage.clone()))
    managed.guarded = True
    stop_guarding(managed)


def _replace_storage(managed: ManagedStorage, fresh: UntypedStorage) -> None:
    """For a storage that was loaded from a file, or once lent to NumPy, and that only its owners use."""
    owners = managed.owners()
    registry.unregister(managed)
    managed.follow(fresh)
    registry.register(managed)
    for owner in owners:
        guard.attach(owner, fresh)
