"""Makes a store that suits a model and this machine, or finds the one that the model was built into."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from offloadctl.memory.headroom import Headroom
from offloadctl.policy.schema import Policy
from offloadctl.tensors import guard
from offloadctl.tensors.registry import managed_storages
from offloadctl.tensors.seal import require_seals
from offloadctl.tensors.self_check import require_torch_internals
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.tiers import Geometry
from offloadctl.transfer.status import Status
from offloadctl.transfer.store import Store
from offloadctl.transfer.unfinished import finish_all


def new_store(policy: Policy, devices: Iterable[torch.device], parameter_bytes: int | None) -> Store:
    require_torch_internals()
    require_seals()
    guard.prepare()
    headroom = Headroom(policy)
    for device in devices:
        if device.type != "meta":
            headroom.watch(device)
    # What is resident now may be the very state and weights that are about to leave.
    limits = [gauge.binding for gauge in headroom.read_all().values()]
    room_bytes = min(min(r.limit_bytes, max(r.free_bytes, 0) + 2 * (parameter_bytes or 0)) for r in limits)
    geometry = Geometry.choose(
        "gpu" if len(headroom.devices) > 1 else "cpu",
        parameter_bytes or room_bytes,
        room_bytes,
    )
    return Store(geometry, headroom)


def _orphans(params: Iterable[Tensor]) -> Iterator[tuple[ManagedStorage, Store]]:
    for storage in managed_storages(params):
        if storage.blocks and isinstance(store := storage.store, Store) and not store.has_controller:
            yield storage, store


def orphaned_store(params: Iterable[Tensor]) -> Store | None:
    """One that holds some of the parameters and that nobody controls. Taking it over moves no byte."""
    for _, store in _orphans(params):
        store.status = Status()
        return store
    return None


def adopt_orphans(store: Store, params: Iterable[Tensor]) -> None:
    """Take over, one at a time, the parameters that were built into other stores."""
    finish_all()
    for storage, other in _orphans(params):
        if other is not store:
            store.take_over(storage)
