"""Sends each gradient to its planned place as backward produces it."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from offloadctl.errors import CapacityError
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Split
from offloadctl.tensors.eviction import start_guarding
from offloadctl.tensors.norms import Norm, Norms
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block
from offloadctl.transfer.mover import at_home, bytes_in, split_of_blocks
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory, Placed


@dataclass
class _Home:
    split: Split
    blocks: list[Block] = field(default_factory=list)
    """Kept from one gradient to the next, since reserving and pinning are slow."""
    tenant: weakref.ref[ManagedStorage] | None = None

    @property
    def is_free(self) -> bool:
        return self.tenant is not None and self.tenant() is None

    def suits(self, storage: ManagedStorage, param: Tensor) -> bool:
        """Under a scaler, an fp16 gradient is made in one size, and is twice that by the step."""
        is_resized = param.dtype == torch.float16 and param.grad is not None and storage.is_all_of(param.grad)
        return storage.nbytes == sum(self.split) or (
            is_resized and sum(self.split) in (param.nbytes, 2 * param.nbytes)
        )

    def split_for(self, storage: ManagedStorage) -> Split:
        return Split(*(nbytes * storage.nbytes // sum(self.split) for nbytes in self.split))


class Gradients:
    def __init__(self, inventory: Inventory, store: Store) -> None:
        self._inventory = inventory
        self._store = store
        self._homes: dict[int, _Home] = {}
        self._arrived: dict[int, Tensor] = {}
        self._asked_norms: dict[int, list[Norm]] = {}
        """Of each parameter's latest gradient."""

    def place(self, params: Mapping[Placed, int], all_splits: Mapping[Placed, Split]) -> None:
        """`params` has the id of each gradient's parameter."""
        pairs = ((key, all_splits[gradient], gradient.device) for gradient, key in params.items())
        splits = {key: split for key, split, device in pairs if split != at_home(device, sum(split))}
        kept = {key: home for key, home in self._homes.items() if home.split == splits.get(key)}
        self._homes = {key: kept.get(key) or _Home(split) for key, split in splits.items()}
        for gradient, key in params.items():
            if isinstance(gradient, ManagedStorage) and key in splits:
                self._follow_norms(gradient, key)

    def _follow_norms(self, gradient: ManagedStorage, key: int) -> None:
        if gradient.norms is None:
            gradient.norms = Norms(self._asked_norms.get(key, ()))
            self._asked_norms[key] = gradient.norms.asked

    def idle_bytes(self) -> Bytes:
        """The memory that waits for the next gradients."""
        return bytes_in(block for home in self._homes.values() if home.is_free for block in home.blocks)

    def note(self, param: Tensor | None) -> None:
        """Autograd still holds an alias of the gradient it has just made, so that one leaves a turn later."""
        self._offload_arrived()
        if param is not None and id(param) in self._homes:
            self._arrived[id(param)] = param

    def _offload_arrived(self) -> None:
        with self._store.paging():
            for key, param in list(self._arrived.items()):
                storage, home = self._inventory.gradient_storage(param), self._homes.get(key)
                if storage is None or home is None or storage.blocks or not home.suits(storage, param):
                    del self._arrived[key]
                elif start_guarding(storage):
                    del self._arrived[key]
                    self._follow_norms(storage, key)
                    # It stays on a full disk, and the step finds it a place or raises before it begins.
                    with suppress(CapacityError):
                        self._store.pager.offload(storage, self._blocks(home, storage))
            self._store.scheduler.poll()

    def _blocks(self, home: _Home, storage: ManagedStorage) -> list[Block]:
        mover, split = self._store.mover, home.split_for(storage)
        if (
            not home.is_free
            or split_of_blocks(home.blocks) != split
            or any(map(mover.is_misplaced, home.blocks))
        ):
            home.blocks = list(mover.new_blocks(storage.device, split, storage.itemsize, storage.kind))
        home.tenant = weakref.ref(storage)
        return home.blocks
