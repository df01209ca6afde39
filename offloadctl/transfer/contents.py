"""Reads and overwrites the bytes of tensors in whatever tier they are, through the staging ring."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from offloadctl.tensors import aliases
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import BackingStore, ManagedStorage
from offloadctl.tiers.blocks import MemoryBlock, with_ranges
from offloadctl.tiers.jobs import ExtentCopy
from offloadctl.tiers.tiers import HOST, Geometry
from offloadctl.transfer.pager import Pager
from offloadctl.transfer.scheduler import Scheduler

Visit = Callable[[int, Tensor], None]
"""Gets a tensor's position in the sequence, and the next run of its bytes, which are valid for the call."""


def filling_from(parts: Iterable[Tensor], dtype: torch.dtype) -> Visit:
    """Overwrites the bytes that it is shown with the flat tensors' elements, one after the other."""
    coming, rest = iter(parts), torch.empty(0)

    def fill(_: int, data: Tensor) -> None:
        nonlocal rest
        target = data.view(dtype)
        while len(target):
            rest = rest if len(rest) else next(coming)
            count = min(len(target), len(rest))
            target[:count].copy_(rest[:count])
            target, rest = target[count:], rest[count:]

    return fill


def pouring_into(flat: Tensor, dtype: torch.dtype) -> Visit:
    """Fills the flat tensor with the bytes that it is shown, which are elements of `dtype`."""

    def pour(_: int, data: Tensor) -> None:
        nonlocal flat
        values = data.view(dtype)
        flat[: len(values)].copy_(values)
        flat = flat[len(values) :]

    return pour


def _blocks_holder(tensor: Tensor) -> ManagedStorage | None:
    storage = managed_storage(tensor)
    return storage if storage is not None and storage.blocks else None


def _in_row_major_pieces(tensor: Tensor, most_bytes: int) -> Iterator[Tensor]:
    if tensor.nbytes <= most_bytes:
        yield tensor
    elif (row_bytes := tensor.nbytes // len(tensor)) <= most_bytes:
        yield from tensor.split(most_bytes // row_bytes)
    else:
        for row in tensor:
            yield from _in_row_major_pieces(row, most_bytes)


class Contents:
    """Needs `Store.exclusive()`. Bytes come in each tensor's row-major order, whatever its strides."""

    def __init__(self, geometry: Geometry, scheduler: Scheduler, pager: Pager, store: BackingStore) -> None:
        self._geometry = geometry
        self._scheduler = scheduler
        self._pager = pager
        self._store = store

    def _can_stream(self, tensor: Tensor) -> bool:
        storage = _blocks_holder(tensor)
        return aliases.is_dense(tensor) and (
            storage is None
            or (storage.evicted and storage.store is self._store and not storage.waiting_edits)
        )

    def _copies(self, tensor: Tensor, writes: bool) -> Iterator[tuple[ExtentCopy, slice]]:
        """In the order of memory, each with the part of its bytes that is the tensor's."""
        if (managed := managed_storage(tensor)) and writes:
            managed.will_change()
        if (storage := _blocks_holder(tensor)) is None:
            data = aliases.memory_order(tensor).view(torch.uint8)
            for extent in self._geometry.extents(len(data), tensor.element_size()):
                block = MemoryBlock.of(data, extent)
                yield ExtentCopy(None, block) if writes else ExtentCopy(block, None), slice(None)
            return
        start = int(tensor.storage_offset()) * tensor.element_size()
        stop = start + tensor.nbytes
        for index, (held, extent) in enumerate(with_ranges(storage.blocks)):
            if extent.start < stop and start < extent.stop:
                is_covered = start <= extent.start and extent.stop <= stop
                done = partial(storage.blocks.__setitem__, index)
                copy = ExtentCopy(None if writes and is_covered else held, held if writes else None, done)
                yield copy, slice(max(start - extent.start, 0), stop - extent.start)

    def _stream(
        self, tensors: list[tuple[int, Tensor]], visit: Visit, writes: bool, device: torch.device = HOST
    ) -> None:
        parts: dict[ExtentCopy, tuple[int, slice]] = {}

        def copies() -> Iterator[ExtentCopy]:
            for position, tensor in tensors:
                for copy, part in self._copies(tensor, writes):
                    parts[copy] = position, part
                    yield copy

        def show(batch: list[ExtentCopy]) -> None:
            for copy in batch:
                position, part = parts.pop(copy)
                visit(position, copy.place.data[part])

        if tensors:
            self._scheduler.copy(copies(), may_use_ram=writes, show=show, shown_on=device)

    def _exchange(self, tensor: Tensor, mirror: Tensor, writes: bool) -> None:
        """Copy between a tensor and its like in RAM. A dense one needs no room on its device for that."""
        if not self._can_stream(tensor):
            tensor.copy_(mirror) if writes else mirror.copy_(tensor)
            return
        flat = aliases.memory_order(mirror).view(torch.uint8)
        visit = filling_from([flat], flat.dtype) if writes else pouring_into(flat, flat.dtype)
        self._stream([(0, tensor)], visit, writes)

    def _reorder(self, position: int, tensor: Tensor, visit: Visit, writes: bool) -> None:
        is_in_ram = tensor.is_cpu and _blocks_holder(tensor) is None
        mirror = tensor if is_in_ram else torch.empty_like(tensor, device=HOST)
        if not (is_in_ram or writes):
            self._exchange(tensor, mirror, writes)
        for piece in _in_row_major_pieces(mirror, self._geometry.extent_bytes):
            rows = torch.empty(piece.shape, dtype=piece.dtype, device=HOST)
            visit(position, aliases.memory_order(rows if writes else rows.copy_(piece)).view(torch.uint8))
            if writes:
                piece.copy_(rows)
        if writes and not is_in_ram:
            self._exchange(tensor, mirror, writes)

    def visit(
        self, tensors: Iterable[Tensor], visit: Visit, writes: bool, device: torch.device = HOST
    ) -> None:
        """Show `visit` every byte of the dense tensors in order, to read or else to overwrite.

        The bytes are in RAM, or if they can be streamed on `device`, which is then the tensors' own.
        """
        run: list[tuple[int, Tensor]] = []
        self._pager.drain()
        for position, tensor in enumerate(tensors):
            if not tensor.numel():
                continue
            storage = _blocks_holder(tensor)
            if streams := tensor.is_contiguous() and self._can_stream(tensor):
                run.append((position, tensor))
            # Views of one storage may share an extent, which must be written before it is read again.
            if not streams or (writes and storage is not None and tensor.nbytes < storage.nbytes):
                self._stream(run, visit, writes, device)
                run = []
            if not streams:
                with aliases.unobserved():
                    self._reorder(position, tensor.detach(), visit, writes)
                self._pager.drain()
        self._stream(run, visit, writes, device)
