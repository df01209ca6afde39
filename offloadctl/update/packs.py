"""Steps many small parameters in one call: as they are, with their offloaded state lying in a slot.

The optimizer sees each tensor in its own layout, so nothing has to be checked or cut. That matters because
with thousands of them, as in a mixture of experts, a step takes as long as its Python.
"""

import gc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor

from offloadctl.tensors.registry import managed_storage
from offloadctl.tiers.blocks import MemoryBlock
from offloadctl.tiers.jobs import ExtentCopy, SlotJob, batched, disk_offset
from offloadctl.transfer.store import Store
from offloadctl.update.calls import Calls
from offloadctl.update.inner import Group, State


@contextmanager
def collector_paused() -> Iterator[None]:
    """The objects for thousands of tensors would set off a full collection, which outlasts the work."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # Or else another thread's pause might have ended, and nobody would end this one.
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Small(NamedTuple):
    group: Group
    param: Tensor
    state: State
    copies: Mapping[Hashable, ExtentCopy]
    slot_bytes: int


class Packs:
    def __init__(self, stepping: Sequence[tuple[Group, Tensor]], calls: Calls, store: Store) -> None:
        self.others: list[tuple[Group, Tensor]] = []
        """Those so far with nothing to bring to a slot, or too much. The guard fetches that."""
        self._stepping = stepping
        self._calls = calls
        self._store = store
        self._left = len(stepping)
        self._views: dict[Hashable, Tensor] = {}
        """Layers repeat, and slots come round again."""

    def have_ended(self) -> bool:
        return not self._left

    def _small(self) -> Iterator[_Small]:
        states, store = self._calls.optimizer.state, self._store
        for group, param in self._stepping:
            state, copies, slot_bytes = states.get(param, {}), {}, 0
            for key, value in state.items():
                storage = managed_storage(value) if isinstance(value, Tensor) else None
                if storage and (blocks := storage.blocks):
                    # Views of one storage would each write all of it back.
                    is_own = storage.store is store and storage.nbytes == value.nbytes
                    if len(blocks) > 1 or not (is_own and storage.evicted):
                        slot_bytes = 0
                        break
                    storage.will_change()
                    copy = copies[key] = ExtentCopy(blocks[0], blocks[0], partial(blocks.__setitem__, 0))
                    slot_bytes += copy.slot_bytes
            if 0 < slot_bytes <= store.tiers.geometry.slot_bytes:
                yield _Small(group, param, state, copies, slot_bytes)
            else:
                self.others.append((group, param))
                self._left -= 1

    def __iter__(self) -> Iterator[SlotJob]:
        for pack in batched(
            self._small(), attrgetter("slot_bytes"), self._store.tiers.geometry.slot_bytes, _kind
        ):
            copies = sorted([copy for small in pack for copy in small.copies.values()], key=disk_offset)
            yield SlotJob(copies, pack[0].param.device, partial(self._step, pack))

    def _view(self, tensor: Tensor, place: MemoryBlock) -> Tensor:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        key = id(place.whole), place.offset, tensor.dtype, layout
        if (view := self._views.get(key)) is None:
            flat = place.data.view(tensor.dtype)
            view = self._views[key] = flat.as_strided(*layout[:2], flat.storage_offset() + layout[2])
            view._whole = place.whole  # type: ignore[attr-defined]  # Or its id could come again.
        return view

    def _step(self, pack: list[_Small]) -> None:
        given = [
            state | {key: self._view(state[key], copy.place) for key, copy in copies.items()}
            for _, _, state, copies, _ in pack
        ]
        tensors = [(small.param, state.copy()) for small, state in zip(pack, given, strict=True)]
        for small, before, after in zip(pack, given, self._calls.step(pack[0].group, tensors), strict=True):
            if len(before) != len(after) or not all(map(is_, before.values(), after.values())):
                for key in small.copies:
                    before[key].copy_(after[key])
                self._calls.commit(small.param, after | {key: small.state[key] for key in small.copies})
        self._left -= len(pack)


def _kind(small: _Small) -> tuple[int, torch.device]:
    return id(small.group), small.param.device
