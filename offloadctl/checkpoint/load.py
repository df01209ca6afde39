"""`AdaptiveOffload.load`: first every check, and only then the first change."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint import ranks, values
from offloadctl.checkpoint.manifest import DTYPES, Manifest, TensorRecord
from offloadctl.checkpoint.reading import open_checkpoint
from offloadctl.checkpoint.shard_io import TensorReader, open_channel, verify
from offloadctl.checkpoint.suitability import require_loadable, require_same_optimizer
from offloadctl.checkpoint.weights import Weights
from offloadctl.errors import CheckpointError
from offloadctl.runtime.inventory import Unborn
from offloadctl.runtime.session import Session
from offloadctl.runtime.status import interrupts_deferred
from offloadctl.tensors.aliases import as_buffer
from offloadctl.tiers.tiers import HOST

_logger = logging.getLogger("offloadctl")
LoadStateDict = Callable[[dict[str, Any]], None]


class _Restoration:
    """Constructing one checks the manifest against the optimizer and its model, and changes nothing."""

    def __init__(self, session: Session, manifest: Manifest, with_weights: bool) -> None:
        self._session = session
        self._manifest = manifest
        self._records = manifest.records()
        self._params = [param for _, param in session.inventory.params()]
        self._saved_params = [layout for group in manifest.parameters for layout in group]
        self._likes: dict[str, Tensor] = {}
        """The tensors to create, on the meta device."""
        self._weights: Weights | None = None
        require_same_optimizer(manifest, session.inventory)
        require_loadable(values.decode(manifest.state_dict, self._like), session.inventory.optimizer)
        if with_weights and manifest.model is not None:
            if session.model is None:
                raise CheckpointError(
                    "It holds a model's weights, and this optimizer was wrapped without model=. Pass the "
                    "model when wrapping, or call load(folder, weights=False) for the state alone."
                )
            self._weights = Weights(session.model, session.inventory, manifest.model, self._records)
            values.decode(list(self._weights.others.values()), self._like)
        self._unborn = {
            name: Unborn(self._params[record.parameter], name, like, self._device(record))
            for name, like in self._likes.items()
            if (record := self._records[name]).placement == "policy" and record.parameter is not None
            if like.dim() and like.numel()
        }
        session.loader.require_room(list(self._unborn.values()))

    def _like(self, name: str) -> Tensor:
        record = self._records[name]
        dtype, strides = DTYPES[record.dtype], record.strides
        if record.parameter is not None:
            param, saved = self._params[record.parameter], self._saved_params[record.parameter]
            if dtype == param.dtype and not self._manifest.master_weights:
                dtype = self._session.inventory.arithmetic.dtype(param)
            # Fused kernels pair a parameter's elements with its state's by address.
            if (record.shape, strides) == (saved.shape, saved.strides):
                strides = type(saved).of(param).strides
        like = torch.empty_strided(record.shape, strides, dtype=dtype, device="meta")
        return self._likes.setdefault(name, like)

    def _device(self, record: TensorRecord) -> torch.device:
        if record.placement == "cpu" or not self._params:
            return HOST
        return self._session.inventory.arithmetic.device(self._params[record.parameter or 0])

    def _fill(self, targets: dict[str, Tensor], open_reader: Callable[[set[str]], TensorReader]) -> None:
        pairs = [(record, targets[name]) for name, record in self._records.items() if name in targets]
        reader = open_reader(set(targets))

        def fill(position: int, data: Tensor) -> None:
            record, target = pairs[position]
            if DTYPES[record.dtype] == target.dtype:
                reader.read_into(as_buffer(data))
                return
            narrow = torch.empty(len(data) // target.itemsize, dtype=DTYPES[record.dtype], device=HOST)
            reader.read_into(as_buffer(narrow))
            data.view(target.dtype).copy_(narrow)

        self._session.store.write_bytes([target for _, target in pairs], fill)

    def _new_tensors(self) -> dict[str, Tensor]:
        placed = self._session.loader.replace_state(list(self._unborn.values()))
        return {
            name: placed[self._unborn[name]]
            if name in self._unborn
            else torch.empty_like(like, device=self._device(self._records[name]))
            for name, like in self._likes.items()
        }

    def carry_out(self, open_reader: Callable[[set[str]], TensorReader], load: LoadStateDict) -> None:
        session = self._session
        if session.status.damage:
            session.inventory.drop_paged_gradients()
        # Weights come first: making room for the state may move them, and damaged ones cannot be read.
        if self._weights is not None:
            self._fill(self._weights.in_place, open_reader)
            torch.autograd.graph.increment_version(list(self._weights.in_place.values()))
        tensors = self._new_tensors()
        self._fill(tensors, open_reader)
        if session.model is not None and self._weights is not None and self._weights.others:
            others = {k: values.decode(v, tensors.__getitem__) for k, v in self._weights.others.items()}
            session.model.load_state_dict(others, strict=False)
        with session.loader.leaving_alone(
            t for n, t in tensors.items() if self._records[n].parameter is not None
        ):
            load(values.decode(self._manifest.state_dict, tensors.__getitem__))
        # An optimizer with a loader of its own may have run no hooks.
        session.status.damage = None
        session.stepper.unsettle()
        session.after_load()
        session.loader.earlier_steps = self._manifest.steps - session.stepper.steps


def load_checkpoint(session: Session, load: LoadStateDict, folder: Path, with_weights: bool) -> None:
    session.status.require_open()
    session.status.require_own_process()
    try:
        own = ranks.folder_to_load(folder)
        with (
            interrupts_deferred(),
            open_checkpoint(own) as (manifest, sources),
            open_channel(session) as channel,
        ):
            ranks.require_same_save(folder, manifest)
            restoration = _Restoration(session, manifest, with_weights)
            for source in sources:
                channel.try_direct_io(source.fd, os.preadv)
            verify(channel, sources)
            try:
                restoration.carry_out(partial(TensorReader, channel, sources), load)
            except BaseException as error:
                session.store.condemn(f"loading stopped halfway ({type(error).__name__}: {error})", [])
                raise
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot load the checkpoint in {folder}. {error}") from error
    if with_weights and session.model is not None and manifest.model is None:
        _logger.warning(
            "The checkpoint in %s has no weights, so the model is unchanged. If you load them yourself, "
            "pass weights=False.",
            folder,
        )
