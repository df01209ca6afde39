"""`AdaptiveOffload.load`: first every check, and only then the first change."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint import job, ranks, values
from offloadctl.checkpoint.manifest import DTYPES, Layout, TensorRecord
from offloadctl.checkpoint.resharding import SavedTensors
from offloadctl.checkpoint.roll_call import whoever_comes
from offloadctl.checkpoint.shard_io import Channel, open_channel, verify
from offloadctl.checkpoint.state_classes import state_classes
from offloadctl.checkpoint.state_loader import StateLoader
from offloadctl.checkpoint.suitability import require_loadable, require_same_optimizer
from offloadctl.checkpoint.weights import Weights, entries_to_cover
from offloadctl.collector import collector_paused
from offloadctl.errors import CheckpointError
from offloadctl.tensors.aliases import as_buffer
from offloadctl.tensors.places import Box, Spread, box_of, sharded_dims
from offloadctl.tensors.shards import local
from offloadctl.tensors.views import meta_view, view_on
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.status import interrupts_deferred
from offloadctl.update.inventory import PlannedTensor

_logger = logging.getLogger("offloadctl")
LoadStateDict = Callable[[dict[str, Any]], None]
OpenSaved = Callable[[ranks.Choice, ExitStack], SavedTensors]


def _spread(record: TensorRecord, saved: Layout, param: Tensor) -> Spread | None:
    """How this job divides a state tensor, if it does. `saved` describes the parameter as it was then."""
    was_whole = saved.sharded_dims is None
    if (dims := sharded_dims(param)) is None or not (record.shape if was_whole else record.sharded_dims):
        return None
    if record.global_shape == saved.shape and record.sharded_dims == saved.sharded_dims:
        return Spread.beside(param, record.global_shape, dims)
    is_comparable = saved.sharded_dims == dims and len(record.sharded_dims or ()) == len(dims)
    own_dims = record.sharded_dims if is_comparable else None
    return Spread.beside(param, record.global_shape, own_dims or [None] * len(dims))


def _box_of_weight(name: str, weight: Tensor) -> Box:
    if (box := box_of(weight)) is None:
        raise CheckpointError(f"The DTensor for {name} is neither sharded nor replicated.")
    return box


class _Restoration:
    """Constructing one checks the manifest against the optimizer and its model, and changes nothing."""

    def __init__(
        self, loader: StateLoader, saved: SavedTensors, with_weights: bool, entries: dict[str, Any] | None
    ) -> None:
        self._loader = loader
        self._session = session = loader.session
        self.saved = saved
        self._manifest = manifest = saved.manifest
        self._records = manifest.records()
        self._params = [param for _, param in session.inventory.params()]
        self._saved_params = [layout for group in manifest.parameters for layout in group]
        self._likes: dict[str, Tensor] = {}
        """The tensors to create, on the meta device."""
        self._view_likes: dict[str, Tensor] = {}
        self._boxes: dict[str, Box] = {}
        self._spreads: dict[str, Spread] = {}
        self._weights: Weights | None = None
        require_same_optimizer(manifest, session.inventory)
        likes = values.decode(manifest.state_dict, self._like, state_classes())
        require_loadable(likes, session.inventory.optimizer)
        if with_weights and manifest.model is not None:
            if session.model is None or entries is None:
                raise CheckpointError(
                    "It holds a model's weights, and this optimizer was wrapped without model=. Pass the "
                    "model when wrapping, or call load(folder, weights=False) for the state alone."
                )
            self._weights = Weights(session.model, session.inventory, entries, manifest.model, self._records)
            self._weights.check_others(self._like)
            self._boxes |= {r.name: Box.whole(r.global_shape) for r in self._weights.read_first.values()}
            self._boxes |= {name: _box_of_weight(name, t) for name, t in self._weights.in_place.items()}
        saved.locate(self._boxes)
        self._planned = {
            name: PlannedTensor(self._params[record.parameter], name, like, self._device(record))
            for name, like in self._likes.items()
            if (record := self._records[name]).placement == "policy" and record.parameter is not None
            if like.dim() and like.numel()
        }
        loader.require_room(list(self._planned.values()))

    def _like(self, name: str) -> Tensor:
        if name in self._manifest.views:
            return self._view_like(name)
        record = self._records[name]
        dtype, strides, box = DTYPES[record.dtype], record.strides, Box.whole(record.global_shape)
        if record.parameter is not None:
            param, saved = self._params[record.parameter], self._saved_params[record.parameter]
            if dtype == param.dtype and not self._manifest.master_weights:
                dtype = self._session.inventory.config.dtype(param)
            if spread := _spread(record, saved, param):
                self._spreads[name], box = spread, spread.box
            # Fused kernels pair a parameter's elements with its state's by address.
            if (record.shape, strides) == (saved.shape, saved.strides) and box.shape == local(param).shape:
                strides = Layout.of(local(param)).strides
        if box.shape != tuple(record.shape):
            strides = list(torch.empty(box.shape, device="meta").stride())
        self._boxes[name] = box
        like = torch.empty_strided(box.shape, strides, dtype=dtype, device="meta")
        return self._likes.setdefault(name, like)

    def _view_like(self, name: str) -> Tensor:
        view = self._manifest.views[name]
        record, storage = self._records[view.storage], self._like(view.storage)
        if view.storage in self._spreads:
            raise CheckpointError(
                f"{name:.200} shares memory with other state, which DTensors cannot. Load it into an "
                "optimizer whose parameters are not sharded."
            )
        if storage.dtype != DTYPES[record.dtype] and view.dtype != record.dtype:
            raise CheckpointError(f"{name:.200} cannot be widened, since it is a view of another dtype.")
        dtype = storage.dtype if view.dtype == record.dtype else DTYPES[view.dtype]
        return self._view_likes.setdefault(name, meta_view(dtype, view.shape, view.strides, view.offset))

    def _device(self, record: TensorRecord) -> torch.device:
        if record.placement == "cpu" or not self._params:
            return HOST
        return self._session.inventory.config.device(self._params[record.parameter or 0])

    def _fill(self, targets: dict[str, Tensor], channel: Channel) -> None:
        pairs = [(record, local(targets[name])) for name, record in self._records.items() if name in targets]
        reader = self.saved.reader(channel, [record.name for record, _ in pairs])

        def fill(position: int, data: Tensor) -> None:
            record, target = pairs[position]
            if DTYPES[record.dtype] == target.dtype:
                reader.read_into(as_buffer(data))
                return
            narrow = torch.empty(len(data) // target.itemsize, dtype=DTYPES[record.dtype], device=HOST)
            reader.read_into(as_buffer(narrow))
            data.view(target.dtype).copy_(narrow)

        self._session.store.write_bytes([target for _, target in pairs], fill)

    def check_contents(self, channel: Channel) -> None:
        """What the manifest alone cannot tell. This changes nothing either."""
        for source in self.saved.sources:
            channel.try_direct_io(source.fd, os.preadv)
        verify(channel, self.saved.sources)
        if self._weights is not None:
            with torch.inference_mode(False):  # The model may keep them.
                tensors = {
                    record.name: torch.empty(record.global_shape, dtype=DTYPES[record.dtype], device=HOST)
                    for record in self._weights.read_first.values()
                }
            self._fill(tensors, channel)
            self._weights.check_read_first(tensors)

    def _new_tensors(self) -> dict[str, Tensor]:
        placed = self._loader.replace_state(list(self._planned.values()))
        return {
            name: placed[self._planned[name]]
            if name in self._planned
            else torch.empty_like(like, device=self._device(self._records[name]))
            for name, like in self._likes.items()
        }

    def carry_out(self, channel: Channel, load: LoadStateDict) -> None:
        session = self._session
        if session.status.damage:
            session.inventory.drop_paged_gradients()
        # Weights come first: making room for the state may move them, and damaged ones cannot be read.
        if self._weights is not None:
            self._fill(self._weights.in_place, channel)
            torch.autograd.graph.increment_version(list(self._weights.in_place.values()))
        tensors = self._new_tensors()
        self._fill(tensors, channel)
        tensors |= {name: spread.around(tensors[name]) for name, spread in self._spreads.items()}
        state = [tensor for name, tensor in tensors.items() if self._records[name].parameter is not None]
        for name, like in self._view_likes.items():
            state.append(view_on(tensors[self._manifest.views[name].storage], like))
            tensors[name] = state[-1]
        if self._weights is not None:
            self._weights.load_rest(tensors)
        with self._loader.leaving_alone(state):
            load(values.decode(self._manifest.state_dict, tensors.__getitem__, state_classes()))
        # An optimizer with a loader of its own may have run no hooks.
        self._loader.after_load()
        self._loader.earlier_steps = self._manifest.steps - session.stepper.steps


def _checked(
    restore: Callable[[SavedTensors], _Restoration],
    choose: Callable[[], ranks.Choice],
    files: ExitStack,
    open_saved: OpenSaved,
) -> tuple[ranks.Choice, _Restoration]:
    choice = choose()
    while True:
        with ExitStack() as attempt:
            try:
                restoration = restore(open_saved(choice, attempt))
            except CheckpointError:
                # A save may have replaced the checkpoint just now.
                stale, choice = choice, choose()
                if choice == stale:
                    raise
                continue
            files.push(attempt.pop_all())
            return choice, restoration


@collector_paused()
def load_checkpoint(
    loader: StateLoader,
    load: LoadStateDict,
    folder: Path,
    with_weights: bool,
    open_saved: OpenSaved = SavedTensors,
    peers: job.Peers | None = None,
) -> None:
    """An integration that knows how its engine divides the state can bring its own `open_saved`.

    One whose framework calls it on every rank can say so with `peers`.
    """
    session = loader.session
    session.status.require_open()
    session.status.require_own_process()
    peers = peers or (job.all_ranks() if job.has_dtensors(session.inventory) else whoever_comes())
    try:
        with interrupts_deferred(), session.store.logging_errors(), ExitStack() as stack:
            choose = partial(ranks.choose, folder, ranks.held_by_all(folder, peers))
            with peers.together():
                entries = entries_to_cover(session, with_weights)
                channel = stack.enter_context(open_channel(session))
                restore = partial(_Restoration, loader, with_weights=with_weights, entries=entries)
                choice, restoration = _checked(restore, choose, stack, open_saved)
                restoration.check_contents(channel)
            choice.require_unanimous(folder, peers)
            choice.warn(folder)
            try:
                # The next step could not update what is made in inference mode.
                with peers.together(), torch.inference_mode(False):
                    restoration.carry_out(channel, load)
            except BaseException as error:
                session.store.mark_stale(f"loading stopped halfway ({type(error).__name__}: {error})", [])
                raise
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"Cannot load the checkpoint in {folder}. {error}") from error
    if with_weights and session.model is not None and restoration.saved.manifest.model is None:
        _logger.warning(
            "The checkpoint in %s has no weights, so the model is unchanged. If you load them yourself, "
            "pass weights=False.",
            folder,
        )
