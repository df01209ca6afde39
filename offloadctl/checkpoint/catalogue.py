"""Names and describes each tensor of a save once, and each storage that several of them share."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor

from offloadctl.checkpoint import values, weights
from offloadctl.checkpoint.manifest import Placement, TensorRecord, View
from offloadctl.errors import CheckpointError
from offloadctl.tensors.aliases import extent_of, is_dense, storage_id
from offloadctl.tensors.composites import members
from offloadctl.tensors.places import box_of, ranks_sharing, sharded_dims
from offloadctl.tensors.shards import is_sharded
from offloadctl.tensors.views import whole_storage
from offloadctl.tiers.tiers import HOST
from offloadctl.update.inventory import Inventory
from offloadctl.update.state_tensors import leaves


@dataclass(frozen=True, eq=False)
class _Entry:
    tensor: Tensor
    record: TensorRecord
    kind: list[TensorRecord]


def _byte_span(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + extent_of(tensor.shape, tensor.stride())) * tensor.itemsize


def _require_apart(entries: list[_Entry]) -> None:
    spans = sorted((_byte_span(entry.tensor), entry.record.name) for entry in entries)
    for ((_, stop), name), ((start, _), other) in pairwise(spans):
        if start < stop:
            raise CheckpointError(
                f"{name} and {other} cannot be stored: they overlap in memory, which a DTensor that is "
                "resharded could not. Use one tensor for both, or clone one."
            )


class Catalogue:
    """Give `name` to `values.encode`, and then call `finish`."""

    def __init__(self, inventory: Inventory) -> None:
        self.tensors: dict[str, Tensor] = {}
        """What is to be written, by the name of its record."""
        self.views: dict[str, View] = {}
        self.common: list[TensorRecord] = []
        """Equal on ranks that are replicas of each other."""
        self.pieces: list[TensorRecord] = []
        self.buffers: list[TensorRecord] = []
        """Even under DDP, each rank's running statistics are its own."""
        self.peers: set[int] = set()
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._sharers: dict[Hashable, list[_Entry]] = defaultdict(list)
        self._params = set(map(id, inventory.all_params()))
        self._owners: dict[int, tuple[int, Placement]] = {}
        self._with_gaps: set[int] = set()
        """Projections, whose strides decide how a product with them rounds."""
        for index, (_, param) in enumerate(inventory.params()):
            state = inventory.optimizer.state.get(param)
            is_on_host = inventory.config.device(param) == HOST
            movable = {id(tensor) for _, tensor in leaves(state)}
            step = state.get("step") if isinstance(state, dict) else None
            for value in state.values() if isinstance(state, dict) else ():
                self._with_gaps.update(id(tensor) for tensor in members(value) if not is_dense(tensor))
            for tensor in values.tensors_within(state):
                stays = tensor.is_cpu and (tensor is step or not is_on_host)
                # A shard that is empty here may not be on the rank that loads it.
                moves = id(tensor) in movable or is_sharded(tensor)
                self._owners[id(tensor)] = (index, "cpu" if stays else "policy" if moves else "compute")

    def _place(self, tensor: Tensor, where: str, is_owned: bool) -> dict[str, Any]:
        if (box := box_of(tensor)) is None or (is_sharded(tensor) and not is_owned):
            raise CheckpointError(
                f"{where} cannot be stored: a DTensor must be sharded or replicated, and be a weight, "
                "a buffer or the state of a parameter."
            )
        self.peers.update(ranks_sharing(tensor))
        shape, dims = list(tensor.shape), sharded_dims(tensor)
        return {"global_shape": shape, "global_offset": list(box.offset), "sharded_dims": dims}

    def _new_name(self, wanted: str) -> str:
        name = wanted.encode(errors="replace").decode()
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def name(self, tensor: Tensor, where: str, whole: Tensor) -> str:
        # State that aliases a weight is stored apart from it, since a load may leave the weights out.
        is_models = where.startswith("model.")
        # Weights load in place, so it is the model that keeps them tied.
        is_weight = is_models and "._extra_state." not in where
        key = is_models, weights.identity(tensor) if is_weight or is_sharded(whole) else id(tensor)
        if key in self._names:
            return self._names[key]
        name = self._names[key] = self._new_name(where)
        owner = None if is_models else self._owners.get(id(whole))
        parameter, placement = owner or (None, "cpu" if tensor.is_cpu else "compute")
        place = self._place(whole if is_sharded(whole) else tensor, where, is_models or owner is not None)
        is_buffer = is_models and id(whole) not in self._params
        kind = self.pieces if is_sharded(whole) else self.buffers if is_buffer else self.common
        record = TensorRecord.of(tensor, name=name, parameter=parameter, placement=placement, **place)
        storage = name if is_weight or not tensor.numel() else (is_models, storage_id(tensor))
        self._sharers[storage].append(_Entry(tensor, record, kind))
        return name

    def _as_views(self, entries: list[_Entry]) -> _Entry:
        """Returns the entry of their storage."""
        entries.sort(key=lambda entry: (entry.record.parameter is None, entry.record.name))
        lead, flat = entries[0], whole_storage([entry.tensor for entry in entries])
        name = self._new_name(f"{lead.record.name}.storage")
        for entry in entries:
            self.views[entry.record.name] = View.of(entry.tensor, name)
        placements = {entry.record.placement for entry in entries}
        record = TensorRecord.of(
            flat,
            name=name,
            parameter=lead.record.parameter,
            # Fused steps read `step` by address, so a storage with one is not born offloaded.
            placement=next(each for each in ("cpu", "policy", "compute") if each in placements),
            **self._place(flat, name, True),
        )
        return _Entry(flat, record, lead.kind)

    def finish(self) -> None:
        for entries in self._sharers.values():
            if any(entry.kind is self.pieces for entry in entries):
                _require_apart(entries)
            elif len(entries) > 1 or id(entries[0].tensor) in self._with_gaps:
                entries = [self._as_views(entries)]
            for entry in entries:
                entry.kind.append(entry.record)
                self.tensors[entry.record.name] = entry.tensor
        # Replicas must lay their state out alike, in whatever order they created it.
        self.common.sort(key=lambda record: "" if record.name.startswith("model.") else record.name)
        self.views = dict(sorted(self.views.items()))
