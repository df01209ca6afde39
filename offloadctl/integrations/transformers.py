"""Hugging Face's `Trainer`, with its optimizer wrapped, and with checkpoints in bounded memory."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from offloadctl.checkpoint import job
from offloadctl.checkpoint.digests import digest_of
from offloadctl.checkpoint.load import load_checkpoint
from offloadctl.checkpoint.reading import MANIFEST, read_stamp
from offloadctl.errors import CheckpointError, OffloadError
from offloadctl.integrations.trainers import (
    has_offloaded_weights,
    load_mapped_state,
    logged_scalars,
    weights_read_once,
)
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import PolicySource, load_policy

try:
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers.trainer_utils import get_last_checkpoint
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. Run: pip install 'offloadctl[transformers]'", name=error.name
    ) from error

_TESTED_VERSION = "5.27.1"
# With "optimizer" in the name, a stock Trainer fails to resume, where it would start from empty state.
_STATE_FOLDER = "optimizer-offloadctl"
_STOCK_STATE_FILE, _SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"
_PROGRESS_FILE = "trainer_state.json"
# The private methods that are overridden, each with the arguments that it must be given.
_SEAMS = {
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_best_model": [],
}


class OffloadTrainer(transformers.Trainer):
    """`Trainer`, with one more argument: `offload_policy`, a path, a mapping or a `Policy`.

    It also mixes into a subclass, as in `class MyTrainer(OffloadTrainer, Seq2SeqTrainer)`.

    Parameters and gradients move too if the policy's `offload` names them, or if the model was built under
    `offloaded_init`.
    """

    def __init__(self, *args: Any, offload_policy: PolicySource = None, **kwargs: Any) -> None:
        _require_seams()
        self._offload_policy = None if offload_policy is None else load_policy(offload_policy)
        self._optimizer: Any = None
        super().__init__(*args, **kwargs)
        self._require_supported()

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        """Trainer and its subclasses create optimizers in many places, and all of them end up here."""
        if isinstance(optimizer, AdaptiveOffload):
            if self._offload_policy is not None and optimizer is not self.offload:
                optimizer.set_policy(self._offload_policy)
        elif optimizer is not None and not isinstance(optimizer, AcceleratedOptimizer):
            self._require_supported()
            optimizer = self._wrapped(optimizer)
        self._optimizer = optimizer

    @property
    def offload(self) -> AdaptiveOffload | None:
        """The wrapper, once there is an optimizer."""
        held = self._optimizer
        while isinstance(held, AcceleratedOptimizer):
            held = held.optimizer
        return held if isinstance(held, AdaptiveOffload) else None

    def _wrapped(self, optimizer: Optimizer) -> AdaptiveOffload:
        kinds = set(load_policy(self._offload_policy).offload or ())
        moves_model = kinds - {"optimizer"} or has_offloaded_weights(self.model)
        return AdaptiveOffload(optimizer, self._offload_policy, self.model if moves_model else None)

    def _require_supported(self) -> None:
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        engines = {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP": self.is_fsdp_enabled or self.args.fsdp,
            "tensor parallelism": getattr(parallelism, "tp_enabled", False)
            or getattr(self, "is_distributed_loading_by_transformers", False),
        }
        if engine := next((name for name, is_on in engines.items() if is_on), None):
            raise OffloadError(
                f"{type(self).__name__} cannot offload under {engine}, where Trainer leaves the optimizer "
                "and its checkpoints to the engine. Run it on one device or under DDP; or write the loop "
                "yourself, with offloadctl.integrations.deepspeed.initialize or with fully_shard."
            )
        if any(word in (name := self.args.optim.value) for word in ("layerwise", "lomo")):
            raise OffloadError(
                f'optim="{name}" updates weights during backward and never calls step(), so offloadctl '
                "cannot place its state. Choose another optimizer."
            )

    def _require_offload(self) -> AdaptiveOffload:
        if (opt := self.offload) is None:
            raise OffloadError(
                "This trainer's optimizer was prepared by accelerate before offloadctl could wrap it. "
                "Give the trainer the optimizer itself."
            )
        return opt

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._require_offload()._session.explaining_passes():
            return super().training_step(*args, **kwargs)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        # With a disk for each node, Trainer takes whatever is the latest on each.
        if (peers := job.all_ranks()).are_all_here:
            with peers.together():
                checkpoint = resume_from_checkpoint
                found = _describe(
                    get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
                )
            peers.require_same(found)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= logged_scalars(self._require_offload())
        super().log(logs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # Under DDP all ranks hold the same state.
        if self.args.should_save:
            folder = Path(output_dir)
            self._require_offload().save(folder / _STATE_FOLDER, weights=False)
            torch.save(self.lr_scheduler.state_dict(), folder / _SCHEDULER_FILE)
            # It would be an earlier run's, and be taken for this one's.
            (folder / _STOCK_STATE_FILE).unlink(missing_ok=True)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        opt, folder = self._require_offload(), Path(checkpoint)
        if (folder / _STOCK_STATE_FILE).is_file():
            load_mapped_state(opt, _read(folder / _STOCK_STATE_FILE, mmap=True))
        elif (folder / _STATE_FOLDER).exists():
            load_checkpoint(
                opt._loader, opt.load_state_dict, _latest_part(folder), False, peers=job.all_ranks()
            )
        elif (folder / _SCHEDULER_FILE).exists():
            raise CheckpointError(f"{folder} has a scheduler's state, but the optimizer's is missing.")
        else:
            return  # It was saved with save_only_model.
        self.lr_scheduler.load_state_dict(_read(folder / _SCHEDULER_FILE, mmap=False))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with weights_read_once(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self, *args: Any, **kwargs: Any) -> None:
        with weights_read_once(self.model):
            super()._load_best_model(*args, **kwargs)


def _latest_part(checkpoint: Path) -> Path:
    """The folder of the state, or a rank's subfolder of it if a job of several saved it."""
    parts = [path.parent for path in (checkpoint / _STATE_FOLDER).rglob(MANIFEST)]
    return max(
        parts, key=lambda part: read_stamp(part, MANIFEST).microseconds, default=checkpoint / _STATE_FOLDER
    )


def _describe(checkpoint: str | bool | None) -> str:
    """Equal on ranks that are about to resume from one save."""
    if isinstance(checkpoint, bool | None) or not (folder := Path(checkpoint)).is_dir():
        return "none"
    # Trainer writes this last.
    if not (folder / _PROGRESS_FILE).is_file():
        return f"{folder.name} without {_PROGRESS_FILE}"
    found = f"one after step {json.loads((folder / _PROGRESS_FILE).read_text()).get('global_step')}"
    if (folder / _STOCK_STATE_FILE).is_file():
        return f"{found} ({digest_of(folder / _STOCK_STATE_FILE)})"
    if (folder / _STATE_FOLDER).exists():
        stamp = read_stamp(_latest_part(folder), MANIFEST)
        return f"{found} (job {stamp.job or stamp.fingerprint})"
    return f"{found} without the optimizer's state"


def _read(path: Path, mmap: bool) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _require_seams() -> None:
    """An override that Trainer no longer calls would fail in silence."""
    for name, expected in _SEAMS.items():
        method = getattr(transformers.Trainer, name, None)
        parameters = list(inspect.signature(method).parameters.values())[1:] if method else []
        if method is None or [p.name for p in parameters if p.default is p.empty] != expected:
            raise OffloadError(
                f"transformers {transformers.__version__} differs from what offloadctl was tested with: "
                f"Trainer has no {name}({', '.join(expected)}). Install transformers=={_TESTED_VERSION}, or "
                "pass optimizers=(AdaptiveOffload(optimizer), None) to the stock Trainer."
            )
