"""Fetches the state of whole parameters for their turn in a step, and sends it back to where it was."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from torch import Tensor

from offloadctl.errors import CapacityError
from offloadctl.policy.placement import Split
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home, split_of_blocks
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory
from offloadctl.update.state_tensors import Path, key_of, leaves

Places = dict[tuple[int, Hashable], list[Block]]
"""Of state, by the parameter's id and the tensor's key."""


class WholeState:
    def __init__(self, inventory: Inventory, store: Store, reserved: Places) -> None:
        """`reserved` has the places of state that the step will create."""
        self._inventory = inventory
        self._pager, self._mover = store.pager, store.mover
        self._places = reserved
        """Also of what is fetched. Those stay reserved, so that the way back cannot find the disk full."""
        self._params: Sequence[Tensor] = ()

    def turn_to(self, params: Sequence[Tensor]) -> None:
        """Have their state resident, and no longer that of the last call.

        On a GPU with room for both, one leaves while the other arrives, since its link carries each direction
        at full speed.
        """
        leaving, self._params = self._leaving(), params
        wanted = list(self._storages())
        arriving = self._note_places(wanted)
        if leaving and arriving and self._fit_on_gpus(arriving):
            with suppress(CapacityError):  # The room may be in fragments.
                self._mover.exchange(arriving, leaving)
        if outbound := {storage: blocks for storage, blocks in leaving.items() if not storage.evicted}:
            self._mover.evict(outbound, may_use_ram=True)
        # With whatever they share with the state that has just left.
        if inbound := self._note_places(wanted):
            self._mover.fetch(inbound)

    def _storages(self) -> Iterator[tuple[Tensor, Path, ManagedStorage]]:
        for param in self._params:
            for path, tensor in leaves(self._inventory.optimizer.state.get(param)):
                yield param, path, self._inventory.storage(tensor)

    def _note_places(self, wanted: list[tuple[Tensor, Path, ManagedStorage]]) -> list[ManagedStorage]:
        """Returns those that are evicted."""
        evicted = {(id(param), key_of(path)): storage for param, path, storage in wanted if storage.evicted}
        self._places.update({key: storage.blocks for key, storage in evicted.items()})
        return list(dict.fromkeys(evicted.values()))

    def _fit_on_gpus(self, storages: list[ManagedStorage]) -> bool:
        return all(storage.device != HOST for storage in storages) and self._pager.has_room_for(storages)

    def _leaving(self) -> dict[ManagedStorage, list[Block]]:
        leaving = {}
        for param, path, storage in self._storages():
            blocks = self._places.pop((id(param), key_of(path)), [])
            if not blocks or storage in leaving or storage.blocks or not storage.can_move():
                continue
            is_foreseen = storage.device == self._inventory.config.device(param)
            if is_foreseen and sum(block.nbytes for block in blocks) == storage.nbytes:
                leaving[storage] = blocks
            elif others := self._blocks_as_far_down(storage, blocks):
                leaving[storage] = others
        # Tensors that shared a storage may have parted, and only one of them can have its blocks.
        return dict({id(blocks): (storage, blocks) for storage, blocks in leaving.items()}.values())

    def _blocks_as_far_down(self, storage: ManagedStorage, planned: list[Block]) -> list[Block]:
        """For state that is not as foreseen. Left in place, that of all parameters would pile up."""
        is_on_disk = split_of_blocks(planned).nvme
        split = Split(0, 0, storage.nbytes) if is_on_disk else Split(0, storage.nbytes, 0)
        if split != at_home(storage.device, storage.nbytes):
            with suppress(CapacityError, DiskRefused):  # The plan after the step finds it a place.
                return list(self._mover.blocks_for(storage, split))
        return []
