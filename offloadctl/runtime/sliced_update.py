"""Steps element-wise optimizers an extent at a time, while the pipeline reads ahead and writes behind."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from offloadctl._native import ALIGNMENT
from offloadctl.errors import OffloadError
from offloadctl.runtime.arithmetic import MASTER, Arithmetic, refresh_master, stand_in
from offloadctl.runtime.inner import Group, State
from offloadctl.runtime.store import Store
from offloadctl.tensors.aliases import is_dense, memory_order
from offloadctl.tensors.registry import managed_storage, managed_storages
from offloadctl.tensors.shards import is_spread_like, local, shaped_like
from offloadctl.tensors.storage import ManagedStorage, is_manageable
from offloadctl.tiers.blocks import DiskBlock, MemoryBlock
from offloadctl.tiers.pipeline import Job, Lane, batched
from offloadctl.tiers.tiers import HOST, MOST_SLOT_EXTENTS, Geometry
from offloadctl.units import round_up

StepPart = Callable[[Group, Sequence[tuple[Tensor, State]]], list[State]]


def _is_scalar(value: object) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | str | None)


def _same_layout(tensor: Tensor, param: Tensor) -> bool:
    strides = zip(tensor.stride(), param.stride(), param.shape, strict=False)
    return tensor.shape == param.shape and all(a == b or size == 1 for a, b, size in strides)


def _owns_its_storage(tensor: Tensor) -> bool:
    storage = managed_storage(tensor)
    return storage is not None and storage.nbytes == tensor.nbytes and len(storage.owners()) == 1


def _can_be_windowed(tensor: Tensor, store: Store) -> bool:
    storage = managed_storage(tensor)
    return is_manageable(tensor) and (storage is None or storage.keeper is store)


def hosts_of(param: Tensor) -> tuple[ManagedStorage, ...]:
    """Storages that a weight or gradient is a part of. Its slices are no extents, so these must visit."""
    shared = (t for t in map(local, (param, param.grad)) if t is not None and not _owns_its_storage(t))
    return tuple(dict.fromkeys(managed_storages(shared)))


def can_slice(
    param: Tensor, state: State, unborn: dict[Hashable, Tensor], arithmetic: Arithmetic, store: Store
) -> bool:
    """Whether slices of the parameter, its gradient and its state line up and give the same bits."""
    tensors = [value for value in state.values() if not _is_scalar(value)]
    if not all(is_spread_like(tensor, param) for tensor in (param.grad, *tensors)):
        return False
    param, grad, tensors = local(param), local(param.grad), list(map(local, tensors))
    dtype, device = arithmetic.dtype(param), arithmetic.device(param)
    # On the CPU, 16-bit and complex kernels round differently in their vector and scalar loops.
    if dtype.is_complex or (dtype.itemsize < 4 and device == HOST):
        return False
    if grad is None or not (
        _can_be_windowed(param, store) and _can_be_windowed(grad, store) and is_dense(param)
    ):
        return False
    if not all(is_manageable(t) and _owns_its_storage(t) and t.device == device for t in tensors):
        return False
    tensors += unborn.values()
    return (
        grad.dtype == param.dtype
        and all(_same_layout(tensor, param) for tensor in (grad, *tensors))
        and all(max(tensor.element_size(), 4) == max(dtype.itemsize, 4) for tensor in tensors)
        and len(tensors) + 2 <= MOST_SLOT_EXTENTS
    )


def lanes_per_slice(param: Tensor, state: State, unborn_count: int, arithmetic: Arithmetic) -> int:
    """How many of a sliced parameter's tensors may have to pass through a slot."""
    travels = arithmetic.device(param) != param.device
    of_model = sum(t is not None and (travels or managed_storage(t) is not None) for t in (param, param.grad))
    return of_model + unborn_count + sum(not _is_scalar(value) for value in state.values())


@dataclass(eq=False)
class SlicedParam:
    group: Group
    param: Tensor
    state: State
    """The optimizer's own dict, or a new one for its first step."""
    fresh: dict[Hashable, Tensor]
    """State whose place is reserved, and whose values this step creates."""
    commit: Callable[[Tensor, State], None]
    tensors: dict[Hashable, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.tensors = {key: value for key, value in self.state.items() if not _is_scalar(value)}
        self.tensors |= {key: shaped_like(self.param, shard) for key, shard in self.fresh.items()}


_Window = Tensor | tuple[Lane, torch.dtype]
"""A slice that is on the device already, or the lane that will bring it."""


def _open(window: _Window) -> Tensor:
    return window if isinstance(window, Tensor) else window[0].data.view(window[1])


class _Source:
    """One tensor of a parameter, from which windows are cut."""

    def __init__(
        self, tensor: Tensor, device: torch.device, is_read: bool = True, is_written: bool = True
    ) -> None:
        tensor = local(tensor)
        storage = managed_storage(tensor)
        if storage is not None and is_written:
            storage.will_change()
        self._dtype, self._is_read, self._is_written = tensor.dtype, is_read, is_written
        self._is_in_place = tensor.device == device
        self._place = storage.blocks if storage is not None and storage.evicted else memory_order(tensor)

    def window(self, index: int, elements: slice, lanes: list[Lane]) -> _Window:
        if isinstance(self._place, list):
            block, done = self._place[index], partial(self._place.__setitem__, index)
        elif self._is_in_place:
            return self._place[elements]
        else:
            block, done = MemoryBlock(self._place[elements].view(torch.uint8)), None
        lanes.append(Lane(block if self._is_read else None, block if self._is_written else None, done))
        return lanes[-1], self._dtype


@dataclass(eq=False)
class _Piece:
    """One slice of a parameter, with a window on each of its tensors."""

    whole: SlicedParam
    device: torch.device
    lanes: list[Lane]
    slot_bytes: int
    _weight: _Window
    _grad: _Window
    _windows: dict[Hashable, _Window]
    _has_master: bool
    _divisor: float
    _is_last: bool

    def begin(self) -> tuple[Tensor, State]:
        whole = self.whole
        self._views = {key: _open(window) for key, window in self._windows.items()}
        values = _open(self._weight)
        if self._has_master:
            master = self._views.pop(MASTER)
            if MASTER in whole.fresh:
                master.copy_(values)
            else:
                refresh_master(master, values)
            values = master
        self._leaf = stand_in(values, _open(self._grad), self._divisor)
        state = {}
        for key, value in whole.state.items():
            if key in self._views and key not in whole.fresh:
                state[key] = self._views[key]
            elif _is_scalar(value):
                # Every slice starts from the same step count. The last one advances the real one.
                state[key] = value.clone() if isinstance(value, Tensor) and not self._is_last else value
        return self._leaf, state

    def end(self, state: State) -> None:
        whole = self.whole
        if {key for key, value in state.items() if not _is_scalar(value)} != self._views.keys():
            raise OffloadError(
                'The optimizer is registered with unit="slice", but its step changed which tensors its '
                'state has. Register it with unit="parameter".'
            )
        for key, view in self._views.items():
            if state[key] is not view:
                view.copy_(state[key])
        if self._has_master:
            _open(self._weight).copy_(self._leaf)
        if self._is_last:
            whole.commit(whole.param, state | whole.tensors)
            if not whole.group.get("fused"):
                torch.autograd.graph.increment_version(whole.param)
        del self._leaf, self._views


def _pieces(whole: SlicedParam, arithmetic: Arithmetic, geometry: Geometry) -> Iterator[_Piece]:
    param, device = whole.param, arithmetic.device(whole.param)
    assert param.grad is not None
    weight, grad = _Source(param, device), _Source(param.grad, device, is_written=False)
    state = {key: _Source(t, device, is_read=key not in whole.fresh) for key, t in whole.tensors.items()}
    itemsize = max([arithmetic.dtype(param).itemsize, *(t.element_size() for t in whole.tensors.values())])
    # A power of two and at least 8,192, so slices start where whole tensors' vector loops do.
    length, numel, has_master = (
        geometry.extent_elements(itemsize),
        local(param).numel(),
        arithmetic.has_master(param),
    )
    for index, start in enumerate(range(0, numel, length)):
        lanes: list[Lane] = []
        at = index, slice(start, start + length), lanes
        of_model = weight.window(*at), grad.window(*at)
        # Resident slices of state count too: that bounds the optimizer's temporaries.
        slot_bytes = round_up(min(length, numel - start) * itemsize, ALIGNMENT) * max(len(state), 1)
        slot_bytes += sum(lane.slot_bytes for lane in lanes)
        windows = {key: source.window(*at) for key, source in state.items()}
        yield _Piece(
            whole,
            device,
            lanes,
            slot_bytes,
            *of_model,
            windows,
            has_master,
            arithmetic.gradient_divisor,
            start + length >= numel,
        )


def _disk_offset(lane: Lane) -> int:
    """Neighbours on the disk that are neighbours in the slot too become one request."""
    block = lane.source or lane.target
    return block.offset if isinstance(block, DiskBlock) else 0


def sliced_jobs(
    params: Sequence[SlicedParam], arithmetic: Arithmetic, geometry: Geometry, step: StepPart
) -> Iterator[Job]:
    pieces = (piece for whole in params for piece in _pieces(whole, arithmetic, geometry))

    def update(batch: list[_Piece]) -> None:
        states = step(batch[0].whole.group, [piece.begin() for piece in batch])
        for piece, state in zip(batch, states, strict=True):
            piece.end(state)

    def kind(piece: _Piece) -> object:
        return id(piece.whole.group), piece.whole.param.device

    for batch in batched(pieces, lambda piece: piece.slot_bytes, geometry.slot_bytes, kind):
        lanes = sorted((lane for piece in batch for lane in piece.lanes), key=_disk_offset)
        yield Job(lanes, batch[0].device, partial(update, batch))
