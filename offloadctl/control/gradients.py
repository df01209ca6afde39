"""Sends each gradient to its planned place as backward produces it.

Note [Gradients leave early for the CPU]
    With `update_on: cpu` they have to go down anyway, and the link is idle under backward. So if RAM has room
    beside the plan, those of the last pass leave at once. The GPU keeps their room, and so can take them back
    at any time. A program that keeps fetching them back is left alone.
"""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from offloadctl.control.lasting_gradients import LastingGradients
from offloadctl.control.passes import Passes
from offloadctl.control.planner import Plan
from offloadctl.errors import CapacityError
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind, Split
from offloadctl.tensors.eviction import start_guarding
from offloadctl.tensors.norms import Norm, Norms
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import at_home, bytes_in, split_of, split_of_blocks
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory, Placed

# The first time, clipping has yet to show which norms it asks for.
_MOST_RETURNS = 3
# A gradient below this share of an extent is not worth a copy of its own.
_LEAST_SHARE = 1 / 64


@dataclass
class _Place:
    """Where the plan puts one parameter's gradient."""

    split: Split
    blocks: list[Block] = field(default_factory=list)
    """Kept from one gradient to the next, since reserving and pinning are slow."""
    user: weakref.ref[ManagedStorage] | None = None
    """The gradient that was last given the blocks."""

    @property
    def is_free(self) -> bool:
        return self.user is not None and self.user() is None

    def suits(self, storage: ManagedStorage, param: Tensor) -> bool:
        """Whether the gradient has the planned size. Under a scaler, an fp16 one doubles before the step."""
        is_resized = param.dtype == torch.float16 and param.grad is not None and storage.is_all_of(param.grad)
        return storage.nbytes == sum(self.split) or (
            is_resized and sum(self.split) in (param.nbytes, 2 * param.nbytes)
        )

    def split_for(self, storage: ManagedStorage) -> Split:
        return Split(*(nbytes * storage.nbytes // sum(self.split) for nbytes in self.split))


class Gradients:
    """Offloads gradients from the backward hooks."""

    def __init__(self, inventory: Inventory, store: Store) -> None:
        self.passes = Passes()
        self.leave_early = False
        """Whether Note [Gradients leave early for the CPU] applies."""
        self._returns = 0
        """For how many iterations in a row most gradients that left early were fetched again."""
        self._lasting = LastingGradients()
        self._inventory = inventory
        self._store = store
        self._places: dict[int, _Place] = {}
        self._planned: dict[int, Split] = {}
        """The split of each gradient that the plan was free to place, also if it stays."""
        self._arrived: dict[int, Tensor] = {}
        self._asked_norms: dict[int, list[Norm]] = {}
        """The norms that clipping asked of each parameter's latest gradient."""

    @property
    def keep_coming_back(self) -> bool:
        return self._returns >= _MOST_RETURNS

    @property
    def are_lasting(self) -> bool:
        """Whether gradients are being given GPU segments of their own."""
        return bool(self._lasting)

    def _is_large(self, nbytes: int) -> bool:
        return nbytes >= _LEAST_SHARE * self._store.tiers.geometry.extent_bytes

    def place(self, params: Mapping[Placed, int], all_splits: Mapping[Placed, Split], early: bool) -> None:
        """Take each gradient's place from a new plan. `params` has the id of each gradient's parameter.

        With `early`, the plan keeps all of them resident, and the large ones go to RAM nonetheless.
        """
        self.leave_early = early
        pairs = [(key, all_splits[gradient], gradient.device) for gradient, key in params.items()]
        held = {key for g, key in params.items() if isinstance(g, ManagedStorage) and not g.can_move()}
        self._planned = {key: split for key, split, _ in pairs if key not in held}
        splits = {key: split for key, split, device in pairs if split != at_home(device, sum(split))}
        if early:
            splits = {key: Split(0, split.gpu, 0) for key, split, _ in pairs if self._is_large(split.gpu)}
        kept = {key: place for key, place in self._places.items() if place.split == splits.get(key)}
        self._places = {key: kept.get(key) or _Place(split) for key, split in splits.items()}
        for gradient, key in params.items():
            if isinstance(gradient, ManagedStorage) and key in splits:
                self._follow_norms(gradient, key)

    def _follow_norms(self, gradient: ManagedStorage, key: int) -> None:
        """Have the norms that clipping asked for last time computed as this gradient leaves."""
        if gradient.norms is None:
            gradient.norms = Norms(self._asked_norms.get(key, ()))
            self._asked_norms[key] = gradient.norms.asked

    def are_as_planned(self) -> bool:
        """Whether this step has just the gradients that the plan has counted, each in its place."""
        found = self._inventory.survey_gradients()
        return {key: split_of(storage) for key, storage in found.items()} == self._planned

    def idle_bytes(self) -> Bytes:
        """Return the size of the blocks that are kept for the next gradients."""
        return bytes_in(block for place in self._places.values() if place.is_free for block in place.blocks)

    def after_gradient(self, param: Tensor) -> None:
        self.passes.note(param)
        if self.leave_early:
            self.note(param if self.passes.is_last(param) else None)

    def end_iteration(self) -> None:
        self.passes.end_iteration()
        if self.leave_early:
            self._arrived.clear()  # The step downloads those itself.
            sent = [storage for place in self._places.values() if place.user and (storage := place.user())]
            back_bytes = sum(storage.nbytes for storage in sent if storage.has_our_memory)
            have_returned = 2 * back_bytes > sum(storage.nbytes for storage in sent)
            self._returns = self._returns + 1 if have_returned else 0

    def end_step(self, plan: Plan) -> None:
        """Choose the next gradients that get segments of their own. That pays only if state has left."""
        gpus = {gpu for gpu in plan.streaming - {HOST} if Kind.GRADIENT not in plan.paging.get(gpu, ())}
        # An engine accumulates in buffers of its own.
        is_worthwhile = gpus and self.passes.are_accumulated and not self._inventory.engine.has_tensors
        weights = self._inventory.trainable() if is_worthwhile else []
        self._lasting.keep_for(
            w for w in weights if w.device in gpus and is_manageable(w) and self._is_large(w.nbytes)
        )

    def close(self) -> None:
        self.place({}, {}, early=False)
        self._lasting.keep_for([])

    def note(self, param: Tensor | None) -> None:
        """Offload the gradients that were finished earlier, and queue this parameter's, if one is given.

        Autograd still holds an alias of the gradient that it has just made, so that one cannot leave yet.
        """
        self._offload_arrived()
        if param is not None and id(param) in self._places:
            self._arrived[id(param)] = param

    def _offload_arrived(self) -> None:
        with self._store.paging():
            for key, param in list(self._arrived.items()):
                storage, place = self._inventory.gradient_storage(param), self._places.get(key)
                if (
                    storage is None
                    or place is None
                    or storage.blocks
                    or not self._takes(place, storage, param)
                ):
                    del self._arrived[key]
                elif start_guarding(storage):
                    del self._arrived[key]
                    self._follow_norms(storage, key)
                    # It stays on a full disk, and the step finds it a place or raises before it begins.
                    with suppress(CapacityError):
                        self._store.pager.offload(storage, self._blocks(place, storage))
            self._store.scheduler.poll()

    def _takes(self, place: _Place, storage: ManagedStorage, param: Tensor) -> bool:
        """Whether the gradient can go to this place. No plan has promised RAM to one that leaves early."""
        needs_ram = self.leave_early and not place.is_free
        has_room = not needs_ram or storage.nbytes <= self._store.headroom.read(HOST).spare_bytes
        return has_room and place.suits(storage, param)

    def _blocks(self, place: _Place, storage: ManagedStorage) -> list[Block]:
        mover, split = self._store.mover, place.split_for(storage)
        if (
            not place.is_free
            or split_of_blocks(place.blocks) != split
            or any(map(mover.is_misplaced, place.blocks))
        ):
            place.blocks = list(mover.blocks_for(storage, split))
        place.user = weakref.ref(storage)
        return place.blocks
