"""Evicts single tensors, with no optimizer."""

from offloadctl import Policy
from offloadctl.memory.headroom import Headroom
from offloadctl.policy.placement import Split
from offloadctl.tensors import aliases
from offloadctl.tensors.eviction import manage, start_guarding
from offloadctl.tiers.tiers import Geometry
from offloadctl.transfer.store import Store


class Evictor:
    def __init__(self, folder, device):
        headroom = Headroom(Policy())
        headroom.watch(device)
        self.store = Store(Geometry(4096, 16384), headroom)
        self.store.tiers.disk.configure([folder], "auto")

    def guard(self, tensor):
        storage = manage(tensor, self.store)
        assert storage.can_move()
        start_guarding(storage)
        return storage

    def __call__(self, tensor):
        storage = self.guard(tensor)
        self.store.drain()
        self.store.mover.demote({storage: Split(0, 0, storage.nbytes)})
        assert aliases.storage_of(tensor).nbytes() == 0
        return tensor
