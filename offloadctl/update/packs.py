"""Steps many small parameters in one call: as they are, with their offloaded state lying in a slot.

The optimizer sees each tensor in its own layout, so nothing has to be checked or cut. That matters because
with thousands of them, as in a mixture of experts, a step takes as long as its Python.

Note [Untouched state is not looked at again]
    Each question to a tensor or its storage misses the processor's caches. But nothing can change an
    offloaded tensor without its storage's knowledge. So the answers are kept from step to step, until a
    storage is touched or the state has other tensors.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor

from offloadctl.tensors.registry import managed_storage
from offloadctl.tiers.blocks import Block, MemoryBlock
from offloadctl.tiers.jobs import ExtentCopy, SlotJob, batched, disk_offset
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store
from offloadctl.update.calls import Calls
from offloadctl.update.inner import Group, State
from offloadctl.update.one_thread import GRAIN_ELEMENTS, on_one_thread


@dataclass(eq=False, slots=True)
class _Layout:
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


# Tensors that are alike share one, which is then compared by identity.
_shared_layout = lru_cache(maxsize=4096)(_Layout)


class _Offloaded(NamedTuple):
    """One tensor of a parameter's state. It keeps neither that nor a block that has been replaced alive."""

    key: Hashable
    layout: _Layout
    blocks: list[Block]
    on_moved: Callable[[Block], None]
    watcher: "weakref.ref[Tensor]"


class KnownState(NamedTuple):
    """Of one parameter. See Note [Untouched state is not looked at again]."""

    contents: tuple[Hashable, ...]
    """Its keys, and the ids of its values."""
    offloaded: tuple[_Offloaded, ...]
    device: torch.device


class _Small(NamedTuple):
    group: Group
    param: Tensor
    state: State
    known: KnownState
    copies: list[ExtentCopy]
    slot_bytes: int


class Packs:
    def __init__(
        self,
        stepping: Sequence[tuple[Group, Tensor]],
        known: dict[int, KnownState],
        calls: Calls,
        store: Store,
    ) -> None:
        """`known` is by the parameter's id, and lasts for later steps."""
        self.others: list[tuple[Group, Tensor]] = []
        """Those so far with nothing to bring to a slot, or too much. The guard fetches that."""
        self._stepping = stepping
        self._known = known
        self._calls = calls
        self._store = store
        self._left = len(stepping)
        self._views: dict[Hashable, Tensor] = {}
        """Layers repeat, and slots come round again."""

    def have_ended(self) -> bool:
        return not self._left

    def _look_at(self, param: Tensor, state: State, contents: tuple[Hashable, ...]) -> KnownState | None:
        forget, offloaded = partial(self._known.pop, id(param)), []
        for key, value in state.items():
            storage = managed_storage(value) if isinstance(value, Tensor) else None
            if storage and (blocks := storage.blocks):
                # Views of one storage would each write all of it back.
                is_own = storage.store is self._store and storage.nbytes == value.nbytes
                if len(blocks) > 1 or not (is_own and storage.evicted):
                    return None
                storage.will_change()
                storage.touch()
                storage.on_touch = partial(forget, None)
                layout = _shared_layout(value.dtype, value.shape, value.stride(), value.storage_offset())
                on_moved = partial(blocks.__setitem__, 0)
                offloaded.append(_Offloaded(key, layout, blocks, on_moved, weakref.ref(value, forget)))
        if not offloaded:
            return None
        known = self._known[id(param)] = KnownState(contents, tuple(offloaded), param.device)
        return known

    def _small(self) -> Iterator[_Small]:
        states, most_bytes = self._calls.optimizer.state, self._store.tiers.geometry.slot_bytes
        for group, param in self._stepping:
            state, known = states.get(param, {}), self._known.get(id(param))
            contents = (*state, *map(id, state.values()))
            if known is None or known.contents != contents:
                known = self._look_at(param, state, contents)
            copies, slot_bytes = [], 0
            for _, _, (block,), on_moved, _ in known.offloaded if known else ():
                copies.append(copy := ExtentCopy(block, block, on_moved))
                slot_bytes += copy.slot_bytes
            if known and slot_bytes <= most_bytes:
                yield _Small(group, param, state, known, copies, slot_bytes)
            else:
                self.others.append((group, param))
                self._left -= 1

    def __iter__(self) -> Iterator[SlotJob]:
        for pack in batched(
            self._small(), attrgetter("slot_bytes"), self._store.tiers.geometry.slot_bytes, _kind
        ):
            copies = sorted([copy for small in pack for copy in small.copies], key=disk_offset)
            yield SlotJob(copies, pack[0].known.device, partial(self._step, pack))

    def _view(self, layout: _Layout, place: MemoryBlock) -> Tensor:
        key = id(place.whole), place.offset, layout
        if (view := self._views.get(key)) is None:
            flat = place.data.view(layout.dtype)
            view = flat.as_strided(layout.shape, layout.strides, flat.storage_offset() + layout.offset)
            view._whole = place.whole  # type: ignore[attr-defined]  # Or its id could come again.
            self._views[key] = view
        return view

    def _step(self, pack: list[_Small]) -> None:
        given = [small.state.copy() for small in pack]
        for small, state in zip(pack, given, strict=True):
            for tensor, copy in zip(small.known.offloaded, small.copies, strict=True):
                state[tensor.key] = self._view(tensor.layout, copy.place)
        tensors = [(small.param, state.copy()) for small, state in zip(pack, given, strict=True)]
        with on_one_thread() if _is_for_one_thread(pack) else nullcontext():
            stepped = self._calls.step(pack[0].group, tensors)
        for small, before, after in zip(pack, given, stepped, strict=True):
            if len(before) != len(after) or not all(map(is_, before.values(), after.values())):
                keys = [tensor.key for tensor in small.known.offloaded]
                for key in keys:
                    before[key].copy_(after[key])
                self._calls.commit(small.param, after | {key: small.state[key] for key in keys})
        self._left -= len(pack)


def _is_for_one_thread(pack: list[_Small]) -> bool:
    """Whether torch would do most of its work on one thread anyway. A fused kernel uses them all."""
    is_plain = pack[0].known.device == HOST and not pack[0].group.get("fused")
    params = (small.param for small in pack)
    # Optimizers view a complex tensor as twice as many real elements.
    return is_plain and all(param.numel() <= GRAIN_ELEMENTS and not param.is_complex() for param in params)


def _kind(small: _Small) -> tuple[int, torch.device]:
    return id(small.group), small.known.device
