"""Steps element-wise optimizers an extent at a time, while the pipeline reads ahead and writes behind."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from offloadctl._native import ALIGNMENT
from offloadctl.errors import OffloadError
from offloadctl.tensors.aliases import address_of, memory_order
from offloadctl.tensors.registry import managed_storage, managed_storages
from offloadctl.tensors.shards import local, shaped_like
from offloadctl.tiers.blocks import DiskBlock, MemoryBlock
from offloadctl.tiers.pipeline import ExtentCopy, SlotJob, batched
from offloadctl.tiers.tiers import Geometry
from offloadctl.units import round_up
from offloadctl.update import native_adam
from offloadctl.update.config import MASTER, UpdateConfig, proxy, refresh_master
from offloadctl.update.inner import Group, State
from offloadctl.update.slicing import is_scalar

StepPart = Callable[[Group, Sequence[tuple[Tensor, State]]], list[State]]


@dataclass(eq=False, slots=True)
class SlicedParam:
    group: Group
    param: Tensor
    config: UpdateConfig
    state: State
    """The optimizer's own dict, or a new one for its first step."""
    fresh: dict[Hashable, Tensor]
    """State whose place is reserved, and whose values this step creates."""
    commit: Callable[[Tensor, State], None]
    is_native: bool
    writes_gradient: bool
    tensors: dict[Hashable, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.tensors = {key: value for key, value in self.state.items() if not is_scalar(value)}
        self.tensors |= {key: shaped_like(self.param, shard) for key, shard in self.fresh.items()}

    def travels(self) -> bool:
        """Whether any of its bytes have to be brought to the device that steps it."""
        device = self.config.device(self.param)
        storages = managed_storages(map(local, (*self.tensors.values(), self.param.grad, self.param)))
        return any(storage.evicted for storage in storages) or local(self.param).device != device


class _Source:
    """One tensor of a parameter, from which windows are cut."""

    def __init__(
        self, tensor: Tensor, device: torch.device, is_read: bool = True, is_written: bool = True
    ) -> None:
        self.tensor = tensor = local(tensor)
        storage = managed_storage(tensor)
        if storage is not None and is_written:
            storage.will_change()
        self.dtype, self._is_read, self._is_written = tensor.dtype, is_read, is_written
        self._is_in_place = tensor.device == device
        self._blocks = storage.blocks if storage is not None and storage.evicted else None
        self._flat: Tensor | None = None

    @property
    def flat(self) -> Tensor:
        if self._flat is None:
            self._flat = memory_order(self.tensor)
        return self._flat

    def window(self, index: int, elements: slice, copies: list[ExtentCopy]) -> "_Window":
        if self._blocks is not None:
            block, done = self._blocks[index], partial(self._blocks.__setitem__, index)
        elif self._is_in_place:
            return _Window(self, elements, None)
        else:
            data = self.flat[elements].view(torch.uint8)
            block, done = MemoryBlock(data, 0, len(data)), None
        assert block.nbytes == (elements.stop - elements.start) * self.dtype.itemsize
        copies.append(ExtentCopy(block if self._is_read else None, block if self._is_written else None, done))
        return _Window(self, elements, copies[-1])


@dataclass(eq=False, slots=True)
class _Window:
    """A slice that is on the device already, or that a copy will bring."""

    source: _Source
    elements: slice
    copy: ExtentCopy | None

    def open(self) -> Tensor:
        return self.copy.place.data.view(self.source.dtype) if self.copy else self.source.flat[self.elements]

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def numel(self) -> int:
        return int(self.elements.stop - self.elements.start)

    def data_ptr(self) -> int:
        if self.copy:
            return self.copy.place.address
        return address_of(self.source.tensor) + int(self.elements.start) * self.source.dtype.itemsize


@dataclass(eq=False)
class _Piece:
    """One slice of a parameter, with a window on each of its tensors."""

    whole: SlicedParam
    copies: list[ExtentCopy]
    slot_bytes: int
    weight: _Window
    _grad: _Window
    _windows: dict[Hashable, _Window]
    is_last: bool

    def begin(self) -> tuple[Tensor, State]:
        whole = self.whole
        self._views = {key: window.open() for key, window in self._windows.items()}
        values = self.weight.open()
        if whole.config.has_master(whole.param):
            master = self._views.pop(MASTER)
            if MASTER in whole.fresh:
                master.copy_(values)
            else:
                refresh_master(master, values)
            values = master
        self._leaf = proxy(values, self._grad.open(), whole.config.divisor(whole.param))
        state = {}
        for key, value in whole.state.items():
            if key in self._views and key not in whole.fresh:
                state[key] = self._views[key]
            elif is_scalar(value):
                # Every slice starts from the same step count. The last one advances the real one.
                state[key] = value.clone() if isinstance(value, Tensor) and not self.is_last else value
        return self._leaf, state

    def end(self, state: State) -> None:
        whole = self.whole
        if {key for key, value in state.items() if not is_scalar(value)} != self._views.keys():
            raise OffloadError(
                'The optimizer is registered with unit="slice", but its step changed which tensors its '
                'state has. Register it with unit="parameter".'
            )
        for key, view in self._views.items():
            if state[key] is not view:
                view.copy_(state[key])
        if whole.config.has_master(whole.param):
            self.weight.open().copy_(self._leaf)
        if self.is_last:
            whole.commit(whole.param, state | whole.tensors)
            if not whole.group.get("fused"):
                torch.autograd.graph.increment_version(whole.param)
        del self._leaf, self._views

    def as_native(self) -> native_adam.Slice:
        whole = self.whole
        return native_adam.slice_of(self.weight, self._grad, self._windows, whole.state, whole.fresh)


def _end_native(ended: list[SlicedParam]) -> None:
    for whole in ended:
        if whole.fresh or "step" not in whole.state:
            whole.state = native_adam.new_counter() | whole.state | whole.tensors
            whole.commit(whole.param, whole.state)
    native_adam.count_step([whole.param for whole in ended], (whole.state for whole in ended))


def _pieces(whole: SlicedParam, geometry: Geometry) -> Iterator[_Piece]:
    param, device = whole.param, whole.config.device(whole.param)
    assert param.grad is not None
    weight, grad = _Source(param, device), _Source(param.grad, device, is_written=whole.writes_gradient)
    state = {key: _Source(t, device, is_read=key not in whole.fresh) for key, t in whole.tensors.items()}
    itemsize = max([whole.config.dtype(param).itemsize, *(t.element_size() for t in whole.tensors.values())])
    # A power of two and at least 8,192, so slices start where whole tensors' vector loops do.
    length, numel = geometry.extent_elements(itemsize), local(param).numel()
    for index, start in enumerate(range(0, numel, length)):
        copies: list[ExtentCopy] = []
        stop = min(start + length, numel)
        at = index, slice(start, stop), copies
        of_model = weight.window(*at), grad.window(*at)
        # Resident slices of state count too: that bounds the optimizer's temporaries.
        slot_bytes = round_up((stop - start) * itemsize, ALIGNMENT) * max(len(state), 1)
        slot_bytes += sum(copy.slot_bytes for copy in copies)
        windows = {key: source.window(*at) for key, source in state.items()}
        yield _Piece(whole, copies, slot_bytes, *of_model, windows, is_last=stop == numel)


def _disk_offset(copy: ExtentCopy) -> int:
    """Neighbours on the disk that are neighbours in the slot too become one request."""
    block = copy.source or copy.target
    return block.offset if isinstance(block, DiskBlock) else 0


def _batches(params: Sequence[SlicedParam], geometry: Geometry) -> Iterator[list[_Piece]]:
    def kind(piece: _Piece) -> object:
        whole = piece.whole
        return id(whole.group), whole.param.device, whole.is_native, whole.config.divisor(whole.param)

    pieces = (piece for whole in params for piece in _pieces(whole, geometry))
    return batched(pieces, lambda piece: piece.slot_bytes, geometry.slot_bytes, kind)


def _update(batches: list[list[_Piece]], step: StepPart, begin: Callable[[], None]) -> None:
    begin()
    for batch in batches:
        whole = batch[0].whole
        if whole.is_native:
            slices = [piece.as_native() for piece in batch]
            native_adam.update(whole.group, slices, whole.config.divisor(whole.param))
            _end_native([piece.whole for piece in batch if piece.is_last])
        else:
            states = step(whole.group, [piece.begin() for piece in batch])
            for piece, state in zip(batch, states, strict=True):
                piece.end(state)


def sliced_jobs(
    params: Sequence[SlicedParam], geometry: Geometry, step: StepPart, begin: Callable[[], None]
) -> Iterator[SlotJob]:
    """What is resident is spread over the jobs of what travels, so that it is stepped while bytes move."""

    def job(batches: list[list[_Piece]]) -> SlotJob:
        whole = batches[0][0].whole
        copies = sorted((copy for piece in batches[0] for copy in piece.copies), key=_disk_offset)
        return SlotJob(copies, whole.config.device(whole.param), partial(_update, batches, step, begin))

    travelling: list[SlicedParam] = []
    resident: list[SlicedParam] = []
    for whole in params:
        (travelling if whole.travels() else resident).append(whole)
    travelling_elements, resident_elements = (
        sum(local(whole.param).numel() for whole in each) for each in (travelling, resident)
    )
    extras, due_elements = _batches(resident, geometry), 0.0
    for batch in _batches(travelling, geometry):
        batches = [batch]
        due_elements += sum(piece.weight.numel() for piece in batch) * resident_elements / travelling_elements
        while due_elements > 0 and (extra := next(extras, None)):
            batches.append(extra)
            due_elements -= sum(piece.weight.numel() for piece in extra)
        yield job(batches)
    yield from (job([extra]) for extra in extras)
