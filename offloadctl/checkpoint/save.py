"""`AdaptiveOffload.save`."""

import secrets
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint import ranks, values, weights
from offloadctl.checkpoint.manifest import Layout, Manifest, Placement, Shard, TensorRecord
from offloadctl.checkpoint.publishing import publishing
from offloadctl.checkpoint.shard_io import Channel, OpenShard, ShardWriter, open_channel
from offloadctl.checkpoint.shard_layout import header, lay_out
from offloadctl.errors import CheckpointError
from offloadctl.runtime.inventory import Inventory, leaves
from offloadctl.runtime.session import Session
from offloadctl.runtime.status import interrupts_deferred
from offloadctl.tiers.tiers import HOST


class _Catalogue:
    """Names and describes each tensor once."""

    def __init__(self, inventory: Inventory) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.records: list[TensorRecord] = []
        self._names: dict[Hashable, str] = {}
        self._owners: dict[int, tuple[int, Placement]] = {}
        for index, (_, param) in enumerate(inventory.params()):
            state, is_on_host = (
                inventory.optimizer.state.get(param),
                inventory.arithmetic.device(param) == HOST,
            )
            movable = {id(tensor) for _, tensor in leaves(state)}
            step = state.get("step") if isinstance(state, dict) else None
            for tensor in values.tensors_within(state):
                stays = tensor.is_cpu and (tensor is step or not is_on_host)
                placement: Placement = "cpu" if stays else "policy" if id(tensor) in movable else "compute"
                self._owners[id(tensor)] = (index, placement)

    def name(self, tensor: Tensor, where: str, whole: Tensor) -> str:
        # State that aliases a weight is stored apart from it, since a load may leave the weights out.
        section = where.partition(".")[0]
        if (key := (section, weights.identity(tensor))) in self._names:
            return self._names[key]
        name = where.encode(errors="replace").decode()
        while name in self.tensors:
            name += "'"
        owner = self._owners.get(id(whole)) if section == "optimizer" else None
        parameter, placement = owner or (None, "cpu" if tensor.is_cpu else "compute")
        place = {"global_shape": list(tensor.shape), "global_offset": [0] * tensor.dim()}
        self.records.append(
            TensorRecord.of(tensor, name=name, parameter=parameter, placement=placement, **place)
        )
        self._names[key], self.tensors[name] = name, tensor
        return name


def _describe(session: Session, state_dict: dict[str, Any]) -> tuple[Manifest, dict[str, Tensor]]:
    inventory, optimizer = session.inventory, session.inventory.optimizer
    catalogue, checkpoint_id, model = _Catalogue(inventory), secrets.token_hex(8), None
    if session.model is not None:
        entries = weights.entries(session.model, inventory)
        model = {key: values.encode(value, f"model.{key}", catalogue.name) for key, value in entries.items()}
    encoded = values.encode(state_dict, "optimizer", catalogue.name)
    manifest = Manifest(
        id=checkpoint_id,
        steps=session.loader.earlier_steps + session.stepper.steps,
        optimizer=type(optimizer).__name__,
        master_weights=any(
            inventory.arithmetic.has_master(param) and optimizer.state.get(param)
            for _, param in inventory.params()
        ),
        parameters=[list(map(Layout.of, group["params"])) for group in optimizer.param_groups],
        state_dict=encoded,
        model=model,
        shards=lay_out(checkpoint_id, catalogue.records),
    )
    manifest.to_bytes()  # One that is too large is refused before anything is written.
    return manifest, catalogue.tensors


def _write_shards(
    session: Session, channel: Channel, folder: Path, shards: list[Shard], tensors: dict[str, Tensor]
) -> None:
    contents = []
    for shard in shards:
        contents.append(torch.frombuffer(bytearray(header(shard.tensors)), dtype=torch.uint8))
        contents += (tensors[record.name] for record in shard.tensors)
    with ExitStack() as stack:
        files = (stack.enter_context((folder / shard.file).open("xb", buffering=0)) for shard in shards)
        writer = ShardWriter(channel, [OpenShard(s, f.fileno()) for s, f in zip(shards, files, strict=True)])
        session.store.read_bytes(contents, lambda _, data: writer.write(data))
        writer.finish()


def save_checkpoint(session: Session, state_dict: dict[str, Any], folder: Path) -> None:
    session.status.require_own_process()
    try:
        with interrupts_deferred(), open_channel(session) as channel:
            manifest, tensors = _describe(session, state_dict)
            own = ranks.folder_to_save(folder)
            with publishing(own, manifest):
                _write_shards(session, channel, own, manifest.shards, tensors)
                manifest.take_fingerprint(manifest.shards, [])
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot save a checkpoint in {folder}. {error}") from error
