"""Loads what ranks saved that divided the parameters otherwise: more or fewer, or with other chunks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint import values
from offloadctl.checkpoint.manifest import DTYPES, Layout, Shard, TensorRecord
from offloadctl.checkpoint.ranks import Choice, Part
from offloadctl.checkpoint.reading import open_shard
from offloadctl.checkpoint.resharding import Bytes, SavedTensors
from offloadctl.checkpoint.shard_io import Channel, OpenShard, Run, verified_runs
from offloadctl.errors import CheckpointError
from offloadctl.integrations.colossalai.optimizer import OWN_KEY, OffloadGeminiOptimizer
from offloadctl.tensors.places import Box


class _SavedRank:
    """One rank's state dict, with an empty tensor in the place of each saved one."""

    def __init__(self, part: Part, files: ExitStack) -> None:
        self.manifest = part.read()
        self.opened: dict[str, OpenShard] = {}
        self._folder, self._files = part.folder, files
        self._by_name = {r.name: (shard, r) for shard in self.manifest.shards for r in shard.tensors}
        self._names: dict[Tensor, str] = {}
        self.state_dict = values.decode(self.manifest.state_dict, self._placeholder)
        if OWN_KEY not in self.state_dict:
            raise CheckpointError("It was not saved under OffloadGeminiPlugin.")
        self.division = self.state_dict[OWN_KEY]["division"]

    def _placeholder(self, name: str) -> Tensor:
        self._names[placeholder := torch.empty(0)] = name
        return placeholder

    def record(self, placeholder: Tensor) -> TensorRecord:
        return self._by_name[self._names[placeholder]][1]

    def run(self, placeholder: Tensor, first: int, count: int) -> Run:
        shard, record = self._by_name[self._names[placeholder]]
        if shard.file not in self.opened:
            self.opened[shard.file] = open_shard(self._folder, shard, self._files)
        itemsize = DTYPES[record.dtype].itemsize
        return self.opened[shard.file], record.offset + first * itemsize, count * itemsize


@dataclass(frozen=True)
class _SavedPiece:
    rank: _SavedRank
    state: dict[str, Any]
    start: int
    stop: int


def _covering(pieces: Sequence[_SavedPiece], start: int, stop: int) -> Iterator[tuple[_SavedPiece, int, int]]:
    """Each with the first of its elements that is wanted, and their count."""
    while start < stop:
        if (piece := next((each for each in pieces if each.start <= start < each.stop), None)) is None:
            raise CheckpointError("It lacks part of a parameter. Load a folder with all ranks' subfolders.")
        yield piece, start - piece.start, min(stop, piece.stop) - start
        start = piece.stop


class _Redivided(SavedTensors):
    """The checkpoint that this rank would have saved, put together from runs of the others' files."""

    def __init__(self, optimizer: OffloadGeminiOptimizer, ranks: list[_SavedRank]) -> None:
        self._records: dict[Tensor, TensorRecord] = {}
        self._runs_by_name: dict[str, list[Run]] = {}
        saved: dict[int, list[_SavedPiece]] = defaultdict(list)
        for rank in ranks:
            for index, (at, start, size) in enumerate(rank.division["ranges"]):
                saved[at].append(
                    _SavedPiece(rank, rank.state_dict["state"].get(index, {}), start, start + size)
                )
        first, own = ranks[0].state_dict, optimizer.optim.state_dict()
        states = {
            index: self._state(index, list(_covering(saved[at], start, start + size)))
            for index, (at, start, size) in enumerate(optimizer.division()["ranges"])
        }
        state_dict = {
            "state": {index: state for index, state in states.items() if state},
            "param_groups": [
                theirs | {"params": ours["params"]}
                for theirs, ours in zip(first["param_groups"], own["param_groups"], strict=True)
            ],
            OWN_KEY: first[OWN_KEY] | {"division": optimizer.division()},
        }
        described = {
            "state_dict": values.encode(state_dict, "optimizer", self._name),
            "parameters": [list(map(Layout.of, group["params"])) for group in optimizer.param_groups],
            "shards": [Shard.model_construct(tensors=list(self._records.values()))],
        }
        self.manifest = ranks[0].manifest.model_copy(update=described)
        self.sources = [source for rank in ranks for source in rank.opened.values()]

    def _name(self, tensor: Tensor, where: str, _whole: Tensor) -> str:
        if tensor not in self._records:
            raise CheckpointError(f"{where} is a tensor, and can be loaded only by the rank that saved it.")
        return self._records[tensor].name

    def _state(self, index: int, cuts: list[tuple[_SavedPiece, int, int]]) -> dict[str, Any]:
        lead, state = cuts[0][0], {}
        for key, value in lead.state.items():
            state[key] = torch.empty(0) if isinstance(value, Tensor) else value
            if not isinstance(value, Tensor):
                continue
            record, changes = lead.rank.record(value), {"name": f"{index}.{key}", "parameter": index}
            runs = [lead.rank.run(value, 0, 1)] if not record.shape else []
            if record.shape:
                runs = [piece.rank.run(piece.state[key], first, count) for piece, first, count in cuts]
                shape = [sum(count for *_, count in cuts)]
                changes |= {"shape": shape, "global_shape": shape}
            self._records[state[key]] = record.model_copy(update=changes)
            self._runs_by_name[f"{index}.{key}"] = runs
        return state

    def locate(self, wanted: dict[str, Box]) -> None:
        """Every tensor is whole, and its files are open."""

    def reader(self, channel: Channel, names: Sequence[str]) -> Bytes:
        runs = (run for name in names for run in self._runs_by_name[name])
        return Bytes(verified_runs(channel, runs))


def as_divided_here(optimizer: OffloadGeminiOptimizer, choice: Choice, files: ExitStack) -> SavedTensors:
    division = optimizer.division()
    if choice.own is not None and _SavedRank(choice.own, files).division == division:
        return SavedTensors(choice, files)
    ranks = [_SavedRank(part, files) for part in choice.parts]
    if any(rank.manifest.views for rank in ranks):
        raise CheckpointError("Its state shares memory, so it loads only on ranks that are divided as then.")
    if ranks[0].division["sizes"] != division["sizes"]:
        raise CheckpointError("It was saved for another model, other parameter groups or another tp_size.")
    peers = [rank for rank in ranks if rank.division["tp_rank"] == division["tp_rank"]]
    if not peers:
        raise CheckpointError("It lacks this rank's slice of the model. Load all ranks' subfolders.")
    return _Redivided(optimizer, peers)
