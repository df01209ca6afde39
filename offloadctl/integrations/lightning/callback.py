"""For a program that wraps its optimizers by itself."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from offloadctl.checkpoint import job
from offloadctl.checkpoint.digests import digest_of
from offloadctl.errors import OffloadError
from offloadctl.integrations.lightning import files
from offloadctl.integrations.trainers import logged_scalars
from offloadctl.optimizer import AdaptiveOffload

try:
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Run: pip install lightning", name=error.name) from error


class OffloadCallback(Callback):
    """For a `Trainer` whose module returns an `AdaptiveOffload` from `configure_optimizers`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        strategy = trainer.strategy
        # Equal and not identical, because the launcher's hook puts a proxy around it.
        loads_as_usual = type(strategy).load_optimizer_state_dict == Strategy.load_optimizer_state_dict
        if not (isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and loads_as_usual):
            raise OffloadError(
                f"OffloadCallback works on one device and under DDP, not with {type(strategy).__name__}, "
                "which keeps the optimizer's state and its checkpoints to itself."
            )
        connector = trainer._checkpoint_connector
        for around in files.OF_STRATEGY:
            _surround(strategy, around)
        _surround(connector, resume_start)
        _surround(connector, files.resume_end)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        wrappers = [opt for opt in trainer.optimizers if isinstance(opt, AdaptiveOffload)]
        every = trainer.log_every_n_steps
        if every and trainer.global_step % every == 0:
            for index, opt in enumerate(wrappers):
                suffix = f"-{index}" * (len(wrappers) > 1)
                for logger in trainer.loggers:
                    scalars = {name + suffix: value for name, value in logged_scalars(opt).items()}
                    logger.log_metrics(scalars, trainer.global_step)


def _surround(owner: object, around: Callable[..., Any]) -> None:
    """The method of the same name, on this object alone."""
    method = partial(getattr(type(owner), around.__name__), owner)
    setattr(owner, around.__name__, partial(around, method, owner))


def resume_start(
    start: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Each node reads its own copy of the file, and they may differ."""
    peers, found = job.all_ranks(), "none"
    with peers.together():
        files.resume_start(start, connector, checkpoint_path, *args, **kwargs)
        if checkpoint_path:
            found = f"one after step {connector._loaded_checkpoint.get('global_step')}"
            if files.is_local(checkpoint_path):
                found += f" ({digest_of(Path(checkpoint_path).expanduser())})"
    peers.require_same(found)
