"""Keeps Lightning from gathering offloaded state when it saves, resumes and tears down."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from offloadctl.checkpoint import job
from offloadctl.checkpoint.digests import digest_of
from offloadctl.checkpoint.drafts import replacing
from offloadctl.errors import OffloadError
from offloadctl.integrations.trainers import (
    has_offloaded_weights,
    load_mapped_state,
    logged_scalars,
    weights_read_once,
)
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.inner import replaced

try:
    from lightning.pytorch import Callback
    from lightning.pytorch.plugins import TorchCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. Run: pip install 'offloadctl[lightning]'", name=error.name
    ) from error


class OffloadCallback(Callback):
    """For a `Trainer` whose module returns an `AdaptiveOffload` from `configure_optimizers`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        loads_as_usual = type(strategy).load_optimizer_state_dict is Strategy.load_optimizer_state_dict
        if not (isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and loads_as_usual):
            raise OffloadError(
                f"OffloadCallback works on one device and under DDP, not with {type(strategy).__name__}, "
                "which keeps the optimizer's state and its checkpoints to itself."
            )
        # A plugin of the user's own stays.
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = _StreamingIO()
        for around in (_load_model_state_dict, _load_optimizer_state_dict, _teardown):
            name = around.__name__.removeprefix("_")
            setattr(strategy, name, partial(around, getattr(type(strategy), name), strategy))
        # The strategy is not asked on a node that has found nothing to resume from.
        connector = trainer._checkpoint_connector
        connector.resume_start = partial(_resume_start, type(connector).resume_start, connector)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        wrappers = [opt for opt in trainer.optimizers if isinstance(opt, AdaptiveOffload)]
        every = trainer.log_every_n_steps
        if every and trainer.global_step % every == 0:
            for index, opt in enumerate(wrappers):
                suffix = f"-{index}" * (len(wrappers) > 1)
                for logger in trainer.loggers:
                    scalars = {name + suffix: value for name, value in logged_scalars(opt).items()}
                    logger.log_metrics(scalars, trainer.global_step)


class _StreamingIO(TorchCheckpointIO):
    """The same files. Lightning's own plugin builds each in RAM, and reads each into RAM."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if _is_remote(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path).expanduser()) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        if _is_remote(path):
            return super().load_checkpoint(path, map_location, weights_only)
        return torch.load(Path(path).expanduser(), map_location, weights_only=weights_only, mmap=True)


def _is_remote(path: Any) -> bool:
    return "://" in str(path)


def _resume_start(
    start: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Each node reads its own copy of the file, and they may differ."""
    peers, found = job.all_ranks(), "none"
    with peers.together():
        start(connector, checkpoint_path, *args, **kwargs)
        if checkpoint_path:
            found = f"one after step {connector._loaded_checkpoint.get('global_step')}"
            if not _is_remote(checkpoint_path):
                found += f" ({digest_of(Path(checkpoint_path).expanduser())})"
    peers.require_same(found)


def _load_model_state_dict(load: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    with weights_read_once(strategy.lightning_module):
        load(strategy, *args, **kwargs)


def _load_optimizer_state_dict(load: Callable[..., None], strategy: Any, saved: Mapping[str, Any]) -> None:
    """Lightning would go on to move the state to the model's device."""
    for opt, state_dict in zip(strategy.optimizers, saved["optimizer_states"], strict=False):
        if isinstance(opt, AdaptiveOffload):
            load_mapped_state(opt, state_dict)
        else:
            with replaced(strategy, _optimizers=[opt]):
                load(strategy, {"optimizer_states": [state_dict]})


def _teardown(teardown: Callable[..., None], strategy: Any) -> None:
    """Lightning would move all state and weights to RAM."""
    others = [opt for opt in strategy.optimizers if not isinstance(opt, AdaptiveOffload)]
    module = strategy.lightning_module
    with replaced(strategy, _optimizers=others), ExitStack() as patches:
        if module is not None and has_offloaded_weights(module):
            patches.enter_context(replaced(module, cpu=lambda: module))
        teardown(strategy)
