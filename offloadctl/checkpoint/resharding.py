"""Finds the saved pieces of the boxes that a rank loads, and puts their bytes in the boxes' order."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise, product

import torch

from offloadctl.checkpoint.manifest import CHUNK_BYTES, DTYPES, TensorRecord
from offloadctl.checkpoint.ranks import Choice
from offloadctl.checkpoint.reading import open_shard
from offloadctl.checkpoint.shard_io import Channel, OpenShard, Run, verified_runs
from offloadctl.errors import CheckpointError
from offloadctl.tensors.aliases import as_buffer
from offloadctl.tensors.places import Box
from offloadctl.tiers.tiers import HOST

BAND_BYTES = 2 * CHUNK_BYTES
"""How much of a global tensor is rearranged at once."""


def _box(record: TensorRecord) -> Box:
    return Box(tuple(record.global_offset), tuple(record.shape))


@dataclass(frozen=True)
class _Piece:
    source: OpenShard
    record: TensorRecord

    def run(self, box: Box) -> Run:
        """The box lies in the piece, and is one run of it."""
        own, itemsize = _box(self.record), DTYPES[self.record.dtype].itemsize
        first = sum(at.start * math.prod(own.shape[dim + 1 :]) for dim, at in enumerate(box.within(own)))
        return self.source, self.record.offset + first * itemsize, box.volume * itemsize


def _tile(wanted: Box, boxes: Sequence[Box]) -> bool:
    """Whether these different boxes are all the cells of a grid that covers `wanted`."""
    cells = 1
    for dim, (start, stop) in enumerate(wanted.spans):
        spans = [(start, start), *sorted({box.spans[dim] for box in boxes}), (stop, stop)]
        if any(before[1] != after[0] for before, after in pairwise(spans)):
            return False
        cells *= len(spans) - 2
    return cells == len(boxes)


def _bands(wanted: Box, pieces: Sequence[_Piece]) -> Iterator[tuple[Box, list[tuple[_Piece, Box]]]]:
    """Runs of the wanted box in row-major order, each with the run of every piece that reaches into it."""
    shape, itemsize = pieces[0].record.global_shape, DTYPES[pieces[0].record.dtype].itemsize
    row_bytes = [math.prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    dim = next(dim for dim, nbytes in enumerate(row_bytes) if nbytes <= BAND_BYTES)
    rows, (first, stop) = BAND_BYTES // row_bytes[dim], wanted.spans[dim]
    for index in product(*(range(*span) for span in wanted.spans[:dim]), range(first, stop, rows)):
        sizes = (*[1] * dim, min(rows, stop - index[-1]), *shape[dim + 1 :])
        band = Box((*index, *[0] * (len(shape) - dim - 1)), sizes)
        cuts = ((piece, band.overlap(_box(piece.record))) for piece in pieces)
        yield band.overlap(wanted), [(piece, cut) for piece, cut in cuts if cut.volume]


def _shaped(scratch: torch.Tensor, box: Box, itemsize: int) -> torch.Tensor:
    return scratch[: box.volume * itemsize].view(*box.shape, itemsize)


class Bytes:
    """Hands out the bytes of some runs in whatever portions are asked for."""

    def __init__(self, runs: Iterator[memoryview]) -> None:
        self._runs = runs
        self._run = memoryview(b"")

    def take(self, nbytes: int) -> Iterator[memoryview]:
        while nbytes:
            run = self._run or next(self._runs)
            portion, self._run = run[:nbytes], run[nbytes:]
            nbytes -= len(portion)
            yield portion

    def read_into(self, target: memoryview) -> None:
        for portion in self.take(len(target)):
            target[: len(portion)] = portion
            target = target[len(portion) :]


class SavedTensors:
    """One save, as a rank sees it. Other ranks' parts are opened only for what its own lacks."""

    def __init__(self, choice: Choice, files: ExitStack) -> None:
        self._choice = choice
        self._files = files
        self._first = choice.own or choice.parts[0]
        self.manifest = self._first.read()
        self.sources = [open_shard(self._first.folder, shard, files) for shard in self.manifest.shards]
        self._wanted: dict[str, Box] = {}
        self._pieces: dict[str, dict[Box, _Piece]] = {}
        """By the part of the wanted box that each holds, which leaves replicas out."""
        if choice.own is None:
            self._require_one_state()

    def _require_one_state(self) -> None:
        parts = self._choice.parts
        if len(parts) > 1 and len({p.stamp.fingerprint or p.read().fingerprint for p in parts}) > 1:
            raise CheckpointError(
                f"Its {len(parts)} ranks saved different states with no place in a common one, as ZeRO's "
                "partitions and a pipeline's stages do. It loads only on as many ranks, divided in the same "
                f"way. One rank's state is in its subfolder, such as {parts[0].folder.name}."
            )

    def _adds_to(self, record: TensorRecord) -> Box | None:
        if (wanted := self._wanted.get(record.name)) is None:
            return None
        overlap = wanted.overlap(_box(record))
        return overlap if overlap.volume and overlap not in self._pieces[record.name] else None

    def _take_from(self, source: OpenShard) -> None:
        for record in source.shard.tensors:
            if overlap := self._adds_to(record):
                self._pieces[record.name][overlap] = _Piece(source, record)

    def _lacking(self) -> str | None:
        lacking = (n for n, box in self._wanted.items() if box.volume and not _tile(box, [*self._pieces[n]]))
        return next(lacking, None)

    def locate(self, wanted: dict[str, Box]) -> None:
        """Open whatever holds these boxes of the tensors so named."""
        self._wanted, self._pieces = wanted, {name: {} for name in wanted}
        for source in self.sources:
            self._take_from(source)
        if self._lacking():
            self._require_one_state()
        wholes = {name: (r.dtype, r.global_shape) for name, r in self.manifest.records().items()}
        for part in (part for part in self._choice.parts if part != self._first):
            if not self._lacking():
                break
            manifest = part.read()
            if wholes != {name: (r.dtype, r.global_shape) for name, r in manifest.records().items()}:
                raise CheckpointError(f"{part.folder.name} has other tensors than {self._first.folder.name}.")
            for shard in manifest.shards:
                if any(map(self._adds_to, shard.tensors)):
                    self.sources.append(open_shard(part.folder, shard, self._files))
                    self._take_from(self.sources[-1])
        if name := self._lacking():
            raise CheckpointError(
                f"It has only part of {name:.200}. Load a folder with all ranks' subfolders."
            )

    def _whole_piece(self, name: str) -> _Piece | None:
        piece = self._pieces[name].get(self._wanted[name])
        return piece if piece and _box(piece.record) == self._wanted[name] else None

    def _runs(self, name: str) -> Iterator[Run]:
        if piece := self._whole_piece(name):
            yield piece.run(self._wanted[name])
            return
        for _, cuts in _bands(self._wanted[name], [*self._pieces[name].values()]):
            yield from (piece.run(cut) for piece, cut in cuts)

    def _in_order(self, names: Sequence[str], saved: Bytes) -> Iterator[memoryview]:
        scratch = None
        for name in names:
            if piece := self._whole_piece(name):
                yield from saved.take(piece.record.nbytes)
                continue
            if scratch is None:
                scratch = torch.empty(2, BAND_BYTES, dtype=torch.uint8, device=HOST)
            pieces = [*self._pieces[name].values()]
            itemsize = DTYPES[pieces[0].record.dtype].itemsize
            for band, cuts in _bands(self._wanted[name], pieces):
                data = _shaped(scratch[0], band, itemsize)
                for _, cut in cuts:
                    rows, common = _shaped(scratch[1], cut, itemsize), band.overlap(cut)
                    saved.read_into(as_buffer(rows))
                    data[common.within(band)] = rows[common.within(cut)]
                yield as_buffer(data)

    def reader(self, channel: Channel, names: Sequence[str]) -> Bytes:
        """The boxes' bytes, one after the other and each in row-major order, verified once more."""
        names = [name for name in names if self._wanted[name].volume]
        saved = Bytes(verified_runs(channel, (run for name in names for run in self._runs(name))))
        return Bytes(self._in_order(names, saved))
