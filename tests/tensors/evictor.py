"""Evicts single tensors, with no optimizer."""

from offloadctl import Policy
from offloadctl.memory.headroom import Headroom
from offloadctl.policy.placement import Split
from offloadctl.tensors import aliases
from offloadctl.tensors.storage import manage
from offloadctl.tiers.tiers import Geometry, Tiers
from offloadctl.transfer.status import Status
from offloadctl.transfer.store import Store


class Evictor:
    def __init__(self, folder, device):
        headroom = Headroom(Policy())
        headroom.watch(device)
        self.store = Store(Tiers(Geometry(4096, 16384)), headroom, Status())
        self.store.tiers.disk.configure([folder], "auto")

    def guard(self, tensor):
        storage = manage(tensor, self.store)
        assert storage.can_move()
        storage.start_guarding()
        return storage

    def __call__(self, tensor):
        storage = self.guard(tensor)
        self.store.drain()
        self.store.mover.demote({storage: Split(0, 0, storage.nbytes)})
        assert aliases.storage_of(tensor).nbytes() == 0
        return tensor
