"""Steps element-wise optimizers an extent at a time, while the pipeline reads ahead and writes behind."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from offloadctl._native import ALIGNMENT, CudaEvent
from offloadctl.errors import OffloadError
from offloadctl.tensors.aliases import address_of, memory_order
from offloadctl.tensors.edits import Edit
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import local, shaped_like
from offloadctl.tiers.blocks import Block, MemoryBlock
from offloadctl.tiers.jobs import ExtentCopy, SlotJob, batched, disk_offset
from offloadctl.tiers.tiers import HOST, Geometry
from offloadctl.transfer.unfinished import AwaitedUpdate
from offloadctl.units import round_up
from offloadctl.update import native_adam
from offloadctl.update.calls import Calls
from offloadctl.update.config import MASTER, UpdateConfig, proxy, refresh_master
from offloadctl.update.inner import State
from offloadctl.update.slicing import is_scalar
from offloadctl.update.work_items import WorkItem

_WEIGHT, _GRADIENT = object(), object()
"""Keys beside those of a parameter's state."""
# How many resident elements a device steps while one travels, at the least. PCIe is far slower than a GPU.
_RESIDENT_PER_TRAVELLING = {"cpu": 2, "gpu": 5}


class SlicedParam:
    """A parameter with its gradient and state, and the blocks of those that are not where it is stepped."""

    def __init__(
        self, item: WorkItem, calls: Calls, config: UpdateConfig, fresh: dict[Hashable, Tensor]
    ) -> None:
        """`fresh` is state whose place is reserved, and whose values this step creates."""
        param = self.param = item.param
        self.group, self.is_native, self.calls, self.fresh = item.group, item.is_native, calls, fresh
        self.state: State = calls.optimizer.state.get(param, {})
        self.device, self.has_master = config.device(param), config.has_master(param)
        self.divisor = config.divisor(param)
        self.kind = id(item.group), param.device, item.is_native, self.divisor
        """Equal for those that one call can step together."""
        self.is_read_only = not item.writes_gradient
        self.update: AwaitedUpdate | None = None
        """Set if it is stepped after `step` has returned."""
        tensors = {key: local(value) for key, value in self.state.items() if not is_scalar(value)}
        self.tensors = tensors = tensors | fresh
        tensors[_WEIGHT], tensors[_GRADIENT] = local(param), local(param.grad)
        self.numel: int = tensors[_WEIGHT].numel()
        self.flats: dict[Hashable, Tensor] = {}
        self.blocks: dict[Hashable, list[Block] | None] = {}
        """None for a tensor that is resident on another device."""
        self.edits: Sequence[Edit] = ()
        """Those that the gradient's blocks lack."""
        if self.device != param.device:
            self.blocks[_WEIGHT] = self.blocks[_GRADIENT] = None
        for key, tensor in tensors.items():
            if storage := managed_storage(tensor):
                if key is not _GRADIENT or item.writes_gradient:
                    storage.will_change()
                if storage.evicted:
                    self.blocks[key] = storage.blocks
                    self.edits = storage.waiting_edits if key is _GRADIENT else self.edits

    def flat(self, key: Hashable) -> Tensor:
        if key not in self.flats:
            self.flats[key] = memory_order(self.tensors[key])
        return self.flats[key]

    @property
    def state_keys(self) -> list[Hashable]:
        return [key for key in self.tensors if key is not _WEIGHT and key is not _GRADIENT]

    @property
    def can_wait(self) -> bool:
        """Whether all its state is offloaded, so that the guard sees whoever would read it too early."""
        keys = self.state_keys
        return bool(keys) and not self.fresh and all(map(self.blocks.get, keys))

    def defer(self, update: AwaitedUpdate, calls: Calls) -> None:
        """From here on it needs nothing that the program may change, and has no effect but on bytes."""
        for key, data in zip((_WEIGHT, _GRADIENT), update.memory(), strict=True):
            self.tensors[key] = self.flats[key] = data.view(self.tensors[key].dtype)
        self.state = {
            key: _own_copy(value) if is_scalar(value) else value for key, value in self.state.items()
        }
        self.calls, self.update = calls, update

    def pieces(self, geometry: Geometry) -> Iterator["_Piece"]:
        itemsize = max([tensor.itemsize for tensor in self.tensors.values()])
        # A power of two and at least 8,192, so slices start where whole tensors' vector loops do.
        length, resident_count = geometry.extent_elements(itemsize), max(len(self.tensors) - 2, 1)
        for index, start in enumerate(range(0, self.numel, length)):
            stop, copies = min(start + length, self.numel), {}
            # Resident slices of state count too: that bounds the optimizer's temporaries.
            slot_bytes = round_up((stop - start) * itemsize, ALIGNMENT) * resident_count
            for key, blocks in self.blocks.items():
                if blocks is None:
                    data = self.flat(key)[start:stop].view(torch.uint8)
                    block, done = MemoryBlock(data, 0, len(data)), None
                else:
                    block, done = blocks[index], partial(blocks.__setitem__, index)  # type: ignore[assignment]
                assert block.nbytes == (stop - start) * self.tensors[key].itemsize
                is_written = not (key is _GRADIENT and self.is_read_only)
                copies[key] = ExtentCopy(
                    None if key in self.fresh else block, block if is_written else None, done
                )
                slot_bytes += copies[key].slot_bytes if key is _WEIGHT or key is _GRADIENT else 0
            yield _Piece(self, start, stop, copies, slot_bytes)


def _own_copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


@dataclass(eq=False, slots=True)
class _Piece:
    """One slice of a parameter. Each of its tensors is on the device already, or a copy brings it."""

    whole: SlicedParam
    start: int
    stop: int
    copies: dict[Hashable, ExtentCopy]
    slot_bytes: int

    @property
    def is_last(self) -> bool:
        return self.stop == self.whole.numel

    def _view(self, key: Hashable) -> Tensor:
        if (copy := self.copies.get(key)) is None:
            return self.whole.flat(key)[self.start : self.stop]
        return copy.place.data.view(self.whole.tensors[key].dtype)

    def _gradient(self) -> Tensor:
        """With its edits. Once only."""
        values, edits = self._view(_GRADIENT), self.whole.edits
        if edits and self.copies[_GRADIENT].place is self.copies[_GRADIENT].source:
            values = values.clone()  # It is the block itself, for which they go on waiting.
        for edit in edits:
            edit.bound_to(values)()
        return values

    def begin(self) -> "_Begun":
        whole = self.whole
        views = {key: self._view(key) for key in whole.state_keys}
        values = weight = self._view(_WEIGHT)
        if whole.has_master:
            values = views.pop(MASTER)
            values.copy_(weight) if MASTER in whole.fresh else refresh_master(values, weight)
        state = {}
        for key, value in whole.state.items():
            if key not in whole.tensors:
                # Every slice starts from the same step count. The last one advances the real one.
                state[key] = value if self.is_last else _own_copy(value)
            elif key in views and key not in whole.fresh:
                state[key] = views[key]
        return _Begun(proxy(values, self._gradient(), whole.divisor), state, weight, views)

    def end(self, begun: "_Begun", state: State) -> None:
        whole = self.whole
        if {key for key, value in state.items() if not is_scalar(value)} != begun.views.keys():
            raise OffloadError(
                'The optimizer is registered with unit="slice", but its step changed which tensors its '
                'state has. Register it with unit="parameter".'
            )
        for key, view in begun.views.items():
            if state[key] is not view:
                view.copy_(state[key])
        if whole.has_master:
            begun.weight.copy_(begun.leaf)
        if self.is_last and not whole.update:
            whole.calls.commit(whole.param, state | _real_state(whole))
            if not whole.group.get("fused"):
                torch.autograd.graph.increment_version(whole.param)

    def as_native(self) -> native_adam.Slice:
        whole, ranges = self.whole, {}
        for key, tensor in whole.tensors.items():
            copy = self.copies.get(key)
            address = copy.place.address if copy else address_of(tensor) + self.start * tensor.itemsize
            ranges[key] = native_adam.Range(tensor.dtype, (self.stop - self.start,), address)
        gradient: native_adam.Memory = ranges[_GRADIENT]
        # The kernel can multiply on its way, which saves a pass over RAM.
        factor = whole.edits[0].factor if len(whole.edits) == 1 else None
        if factor is None:
            gradient, factor = self._gradient() if whole.edits else gradient, 1.0
        return native_adam.slice_of(ranges[_WEIGHT], gradient, ranges, whole.state, whole.fresh, factor)


class _Begun(NamedTuple):
    leaf: Tensor
    state: State
    """Those two are what the optimizer is given."""
    weight: Tensor
    views: dict[Hashable, Tensor]


def _real_state(whole: SlicedParam) -> State:
    kept = {key: whole.state[key] for key in whole.state_keys if key not in whole.fresh}
    return kept | {key: shaped_like(whole.param, shard) for key, shard in whole.fresh.items()}


def _end_native(ended: list[SlicedParam]) -> None:
    for whole in ended:
        if whole.fresh or "step" not in whole.state:
            whole.state = native_adam.new_counter() | whole.state | _real_state(whole)
            whole.calls.commit(whole.param, whole.state)
    native_adam.count_step([whole.param for whole in ended], (whole.state for whole in ended))


def _update(batch: list[_Piece]) -> None:
    whole = batch[0].whole
    whole.calls.progress.has_begun = True
    if whole.is_native:
        slices = [piece.as_native() for piece in batch]
        native_adam.update(whole.calls.options(whole.group), slices, whole.divisor)
        _end_native([piece.whole for piece in batch if piece.is_last and not whole.update])
    else:
        begun = [piece.begin() for piece in batch]
        states = whole.calls.step(whole.group, [each[:2] for each in begun])
        for piece, each, state in zip(batch, begun, states, strict=True):
            piece.end(each, state)


def _end_updates(batch: list[_Piece], event: CudaEvent | None) -> None:
    for piece in batch:
        if piece.is_last and (update := piece.whole.update):
            update.end(event)
            # The guard would count them as users.
            piece.whole.tensors, piece.whole.flats = {}, {}
        piece.copies = {}


class SlicedJobs:
    """What is resident is spread over the first jobs of what travels, and so is stepped while bytes move."""

    def __init__(
        self, params: Sequence[SlicedParam], deferred: Sequence[SlicedParam], geometry: Geometry
    ) -> None:
        """The `deferred` ones among the parameters come last, in their own order."""
        self._geometry = geometry
        self._travelling = [whole for whole in params if whole.blocks and not whole.update]
        self._resident = [whole for whole in params if not whole.blocks]
        self._deferred = deferred
        self._undeferred_elements = sum([whole.numel for whole in params if not whole.update])
        self._deferred_elements, self._done_elements = sum([whole.numel for whole in deferred]), 0

    def deferred_share_done(self) -> float:
        return self._done_elements / self._deferred_elements

    def has_only_deferred_left(self) -> bool:
        return not self._undeferred_elements

    def _batches(self, params: Iterable[SlicedParam]) -> Iterator[list[_Piece]]:
        pieces = (piece for whole in params for piece in whole.pieces(self._geometry))
        return batched(pieces, attrgetter("slot_bytes"), self._geometry.slot_bytes, attrgetter("whole.kind"))

    def _update(self, batches: list[list[_Piece]]) -> None:
        for batch in batches:
            _update(batch)
            if batch[0].whole.update:
                self._done_elements += _elements(batch)
            else:
                self._undeferred_elements -= _elements(batch)

    def _job(self, batches: list[list[_Piece]]) -> SlotJob:
        whole = batches[0][0].whole
        copies = sorted([copy for piece in batches[0] for copy in piece.copies.values()], key=disk_offset)
        on_results: Callable[[CudaEvent | None], None] = partial(_end_updates, batches[0])
        return SlotJob(
            copies, whole.device, partial(self._update, batches), on_results if whole.update else None
        )

    def __iter__(self) -> Iterator[SlotJob]:
        travelling_elements = sum([whole.numel for whole in (*self._travelling, *self._deferred)])
        share = sum([whole.numel for whole in self._resident]) / max(travelling_elements, 1)
        extras, due_elements = self._batches(self._resident), 0.0
        for params in (self._travelling, self._deferred):
            for batch in self._batches(params):
                batches, tier = [batch], "cpu" if batch[0].whole.device == HOST else "gpu"
                # They have to be over before `step` can return.
                least_share = _RESIDENT_PER_TRAVELLING[tier] if self._deferred else 0
                due_elements += _elements(batch) * max(share, least_share)
                while due_elements > 0 and (extra := next(extras, None)):
                    batches.append(extra)
                    due_elements -= _elements(extra)
                yield self._job(batches)
        yield from (self._job([extra]) for extra in extras)


def _elements(batch: list[_Piece]) -> int:
    return sum([piece.stop - piece.start for piece in batch])
