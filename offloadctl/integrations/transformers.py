"""Hugging Face's `Trainer`: `OffloadTrainer`, and the hook that does the same for any trainer."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

try:
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers.trainer import Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. Run: pip install transformers accelerate", name=error.name
    ) from error

from offloadctl.errors import OffloadError
from offloadctl.integrations import trainer_checkpoints as checkpoints
from offloadctl.integrations.accelerate import Wrapping, engine_of, require_covered
from offloadctl.integrations.launcher.launch import Launch, warn
from offloadctl.integrations.other_models import manage_other_models, other_models, take_partitions_along
from offloadctl.integrations.pretrained import within_limits
from offloadctl.integrations.trainer_passes import run_pass
from offloadctl.integrations.trainers import logged_scalars, surround, wrapper_in
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import PolicySource, load_policy
from offloadctl.update.inner import replaced

_TESTED_VERSION = "5.27.1"
# The private methods that are surrounded or called, each with the arguments that it must be given.
_SEAMS = {
    "_inner_training_loop": [],
    "_move_model_to_device": ["model", "device"],
    "_get_output_dir": ["trial"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_best_model": [],
}


def _train(
    wrapping: Wrapping,
    train: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: str | bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The object's own methods are replaced, because a subclass need not call those that it overrides."""
    checkpoints.require_one_save(trainer, resume_from_checkpoint)
    with replaced(
        trainer,
        _inner_training_loop=partial(_loop, wrapping, trainer._inner_training_loop, trainer),
        training_step=partial(_training_step, trainer.training_step, trainer),
    ):
        return train(resume_from_checkpoint, *args, **kwargs)


def _loop(
    wrapping: Wrapping,
    loop: Callable[..., Any],
    trainer: Any,
    batch_size: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """By now the trial has its model and its accelerator."""
    accelerator, models = trainer.accelerator, [_as_it_will_run(trainer, trainer.model)]
    wrapping, stock_prepare = replace(wrapping, others=other_models(trainer)), accelerator.prepare
    take_partitions_along(trainer)

    def prepare(*args: Any, **kwargs: Any) -> Any:
        prepared = wrapping.prepare(models, stock_prepare, accelerator, *args, **kwargs)
        manage_other_models(trainer)
        return prepared

    with replaced(accelerator, prepare=prepare), ExitStack() as engine:
        if wrapping.is_explicit and engine_of(accelerator) == "DeepSpeed":
            from offloadctl.integrations.deepspeed import taken_over

            engine.enter_context(taken_over(wrapping.policy))
        return loop(batch_size, *args, **kwargs)


def _as_it_will_run(trainer: Any, model: nn.Module) -> nn.Module:
    return nn.DataParallel(model) if trainer.args.n_gpu > 1 else model


def _training_step(step: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if (opt := wrapper_in(trainer.optimizer)) is None:
        return step(*args, **kwargs)
    return run_pass(opt, step, trainer, *args, **kwargs)


def _move_model(
    wrapping: Wrapping, move: Callable[..., None], trainer: Any, model: nn.Module, device: torch.device
) -> None:
    if trainer.args.n_gpu <= 1:
        wrapping.make_room_for(model, trainer.accelerator, device)
    move(model, device)


def _log(log: Callable[..., None], trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    if "loss" in logs and (opt := wrapper_in(trainer.optimizer)) is not None:
        logs |= logged_scalars(opt)
    log(logs, *args, **kwargs)


def hook(launch: Launch) -> None:
    def unless_its_own(
        around: Callable[..., Any], method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_done = isinstance(trainer, OffloadTrainer)
        return method(*args, **kwargs) if is_done else around(method, trainer, *args, **kwargs)

    def for_launch(
        around: Callable[..., Any], method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return around(Wrapping(type(trainer).__name__, launch), method, trainer, *args, **kwargs)

    OffloadTrainer._launch = launch
    if problem := _moved_seam():
        # The hook on accelerate still wraps the optimizer.
        warn(f"{problem} Its checkpoints may need memory for all of the state, and no pass is repeated.")
        return
    arounds: dict[str, Callable[..., Any]] = {
        "train": partial(for_launch, _train),
        "_move_model_to_device": partial(for_launch, _move_model),
        "log": _log,
        "save_model": checkpoints.save,
        "_save_checkpoint": checkpoints.save_checkpoint,
        "_save_optimizer_and_scheduler": checkpoints.save,
        "_load_optimizer_and_scheduler": checkpoints.load_state,
        "_load_from_checkpoint": checkpoints.load_weights,
        "_load_best_model": checkpoints.load_weights,
    }
    for name, around in arounds.items():
        surround(Trainer, name, partial(unless_its_own, around))


class OffloadTrainer(Trainer):
    """`Trainer`, with one more argument: `offload_policy`, a path, a mapping or a `Policy`.

    It also mixes into a subclass, as in `class MyTrainer(OffloadTrainer, Seq2SeqTrainer)`.

    Parameters and gradients move too if the policy's `offload` names them, or if the model was built under
    `offloaded_init`.
    """

    _launch: Launch | None = None

    def __init__(self, *args: Any, offload_policy: PolicySource = None, **kwargs: Any) -> None:
        if problem := _moved_seam():
            raise OffloadError(f"{problem} Or pass optimizers=(AdaptiveOffload(optimizer), None) to Trainer.")
        policy = None if offload_policy is None else load_policy(offload_policy)
        self._wrapping = Wrapping(type(self).__name__, self._launch, policy, is_explicit=True)
        self._optimizer: Any = None
        # A subclass loads its reference model here, and moves it to the device.
        with within_limits(self._wrapping.policy), ExitStack() as self._while_setting_up:
            super().__init__(*args, **kwargs)
        del self._while_setting_up
        require_covered(self.accelerator, self.model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if patches := getattr(self, "_while_setting_up", None):
            accelerator, wrapping = self.accelerator, replace(self._wrapping, is_explicit=False)
            prepare = partial(wrapping.prepare_model, accelerator.prepare_model, accelerator)
            patches.enter_context(replaced(accelerator, prepare_model=prepare))

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        """Wraps at once, so that `offload` is there early, unless an engine will replace the parameters."""
        policy = self._wrapping.own_policy
        is_plain = not isinstance(optimizer, AcceleratedOptimizer | None)
        if isinstance(optimizer, AdaptiveOffload):
            if policy is not None and optimizer is not self.offload:
                optimizer.set_policy(policy)
        elif is_plain and engine_of(self.accelerator) in (None, "DDP"):
            wrapping = replace(self._wrapping, others=other_models(self))
            optimizer = wrapping.wrap(optimizer, self.accelerator, _as_it_will_run(self, self.model))
        self._optimizer = optimizer

    @property
    def offload(self) -> AdaptiveOffload | None:
        """The wrapper, once there is an optimizer. Under FSDP2 and DeepSpeed, once training has begun."""
        return wrapper_in(self._optimizer)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return _train(self._wrapping, super().train, self, *args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        _move_model(self._wrapping, super()._move_model_to_device, self, model, device)

    def log(self, *args: Any, **kwargs: Any) -> None:
        _log(super().log, self, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        checkpoints.save(super().save_model, self, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        checkpoints.save_checkpoint(super()._save_checkpoint, self, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save(super()._save_optimizer_and_scheduler, self, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        checkpoints.require_state(self, checkpoint)
        checkpoints.load_state(super()._load_optimizer_and_scheduler, self, checkpoint)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        checkpoints.load_weights(super()._load_from_checkpoint, self, *args, **kwargs)

    def _load_best_model(self, *args: Any, **kwargs: Any) -> None:
        checkpoints.load_weights(super()._load_best_model, self, *args, **kwargs)


def _moved_seam() -> str | None:
    """A method that Trainer no longer calls would be surrounded in vain."""
    for name, expected in _SEAMS.items():
        method = getattr(Trainer, name, None)
        parameters = list(inspect.signature(method).parameters.values())[1:] if method else []
        if method is None or [p.name for p in parameters if p.default is p.empty] != expected:
            return (
                f"transformers {transformers.__version__} differs from what offloadctl was tested with: "
                f"Trainer has no {name}({', '.join(expected)}). Install transformers=={_TESTED_VERSION}."
            )
    return None
