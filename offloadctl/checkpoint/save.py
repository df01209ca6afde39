"""`AdaptiveOffload.save`."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint import job, progress, ranks, repeats, values, weights
from offloadctl.checkpoint.catalogue import Catalogue
from offloadctl.checkpoint.job_store import job_id
from offloadctl.checkpoint.manifest import Layout, Manifest, Shard, Stamp
from offloadctl.checkpoint.publishing import publishing
from offloadctl.checkpoint.shard_io import Channel, OpenShard, ShardWriter, open_channel
from offloadctl.checkpoint.shard_layout import header, lay_out
from offloadctl.checkpoint.state_classes import state_classes
from offloadctl.checkpoint.state_loader import StateLoader
from offloadctl.control.session import Session
from offloadctl.errors import CheckpointError
from offloadctl.tensors.places import sharded_dims
from offloadctl.transfer.status import interrupts_deferred


def _layout(param: Tensor) -> Layout:
    return Layout.of(param, sharded_dims=sharded_dims(param))


def _describe(
    session: Session, state_dict: dict[str, Any], stamp: Stamp, entries: dict[str, Any] | None
) -> tuple[Manifest, Catalogue]:
    inventory, optimizer = session.inventory, session.inventory.optimizer
    catalogue = Catalogue(inventory)
    model = entries and {key: values.encode(v, f"model.{key}", catalogue.name) for key, v in entries.items()}
    encoded = values.encode(state_dict, "optimizer", catalogue.name, state_classes())
    catalogue.finish()
    manifest = Manifest(
        **stamp.model_dump(),
        optimizer=type(optimizer).__name__,
        master_weights=any(
            inventory.config.has_master(param) and optimizer.state.get(param)
            for _, param in inventory.params()
        ),
        parameters=[list(map(_layout, group["params"])) for group in optimizer.param_groups],
        state_dict=encoded,
        model=model,
        shards=lay_out(stamp.id, catalogue.common, catalogue.pieces, catalogue.buffers),
        views=catalogue.views,
    )
    manifest.require_small_values()
    return manifest, catalogue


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


def _save_part(
    session: Session,
    state_dict: dict[str, Any],
    own: Path,
    stamp: Stamp,
    with_weights: bool,
    kept_id: str | None,
) -> None:
    # Before the catalogue, which must see the parameters that this puts back under FSDP2.
    entries = weights.entries_to_cover(session, with_weights)
    with open_channel(session, is_for_writing=True) as channel:
        manifest, catalogue = _describe(session, state_dict, stamp, entries)
        if len(catalogue.peers) > job.size():
            raise CheckpointError(
                "This rank has only its part of each DTensor, and the process group is gone. Save before "
                "destroy_process_group()."
            )
        names = {record.name for record in catalogue.common}
        with publishing(own, manifest, kept_id):
            _write_shards(session, channel, own, manifest.shards, catalogue.tensors)
            common = [shard for shard in manifest.shards if shard.tensors[0].name in names]
            manifest.take_fingerprint(common, sorted(catalogue.peers))
            repeats.number(own, manifest)
        repeats.remember(own, manifest)


def _stamp(loader: StateLoader, peers: job.Peers) -> Stamp:
    own_id, own_job = secrets.token_hex(8), None
    if peers.are_all_here:
        own_job = peers.gathered(secrets.token_hex(8))[0]  # New for each save.
    elif job.size() > 1:
        own_job = job_id() or loader.job_id
    return Stamp(
        id=own_id,
        steps=loader.earlier_steps + loader.session.stepper.steps,
        job=own_job,
        is_joint=peers.are_all_here,
        microseconds=time.time_ns() // 1000,
    )


def save_checkpoint(
    loader: StateLoader,
    state_dict: Callable[[], dict[str, Any]],
    folder: Path,
    with_weights: bool,
    peers: job.Peers | None = None,
) -> None:
    """An integration whose framework calls it on every rank can say so with `peers`."""
    session = loader.session
    session.status.require_open()
    session.status.require_own_process()
    peers = peers or (job.all_ranks() if job.has_dtensors(session.inventory) else job.Peers())
    try:
        with interrupts_deferred(), session.store.logging_errors():
            stamp = _stamp(loader, peers)
            kept_id = ranks.begin_save(folder, peers)
            with peers.together(), progress.reported(folder, stamp):
                _save_part(session, state_dict(), ranks.own_folder(folder), stamp, with_weights, kept_id)
            ranks.end_save(folder, stamp.is_joint)
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot save a checkpoint in {folder}. {error}") from error
