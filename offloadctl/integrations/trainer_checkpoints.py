"""What goes around the methods with which Hugging Face's Trainer saves and resumes. The files are its own."""

import json
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from offloadctl.checkpoint import job
from offloadctl.checkpoint.digests import digest_of
from offloadctl.checkpoint.load import load_checkpoint
from offloadctl.checkpoint.reading import MANIFEST, read_stamp
from offloadctl.errors import CheckpointError
from offloadctl.integrations.accelerate import engine_of
from offloadctl.integrations.accelerate_files import reading_state, writing_state
from offloadctl.integrations.trainers import weights_read_once, wrapper_in
from offloadctl.optimizer import AdaptiveOffload

_STATE_FILE, _SCHEDULER_FILE, _PROGRESS_FILE = "optimizer.pt", "scheduler.pt", "trainer_state.json"
# Where OffloadTrainer 0.2 stored the state, as an offloadctl checkpoint.
_STATE_FOLDER = "optimizer-offloadctl"


def _wrapper(trainer: Any) -> AdaptiveOffload | None:
    """None under DeepSpeed, whose engine reads and writes the state."""
    return None if engine_of(trainer.accelerator) == "DeepSpeed" else wrapper_in(trainer.optimizer)


def save_checkpoint(
    method: Callable[..., None], trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> None:
    """Trainer overwrites an earlier run's folder file by file. Cut short, that must not pass for a save.

    No resume starts without the file of progress, which Trainer writes last.
    """
    if trainer.args.should_save:
        folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        (folder / _PROGRESS_FILE).unlink(missing_ok=True)
        shutil.rmtree(folder / _STATE_FOLDER, ignore_errors=True)
    method(model, trial, *args, **kwargs)


def save(method: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    with writing_state(_wrapper(trainer)):
        method(*args, **kwargs)


def load_weights(method: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    opt = _wrapper(trainer)
    with weights_read_once(trainer.model), nullcontext() if opt is None else reading_state({0: opt}):
        method(*args, **kwargs)


def load_state(method: Callable[..., None], trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or (opt := _wrapper(trainer)) is None:
        method(checkpoint)
    elif _states_in(folder := Path(checkpoint)) == [folder / _STATE_FOLDER]:
        load_checkpoint(opt._loader, opt.load_state_dict, _latest_part(folder), False, peers=job.all_ranks())
        trainer.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER_FILE, "cpu", weights_only=True))
    else:
        with reading_state({0: opt}):
            method(checkpoint)


def require_state(trainer: Any, checkpoint: str | None) -> None:
    """Trainer would start from empty state in silence."""
    if checkpoint is None or engine_of(trainer.accelerator) not in (None, "DDP"):
        return
    if (Path(checkpoint) / _SCHEDULER_FILE).exists() and not _states_in(Path(checkpoint)):
        raise CheckpointError(f"{checkpoint} has a scheduler's state, but the optimizer's is missing.")


def require_one_save(trainer: Any, checkpoint: str | bool | None) -> None:
    """With a disk for each node, Trainer takes whatever is the latest on each."""
    if (peers := job.all_ranks()).are_all_here:
        with peers.together():
            found = _describe(
                get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
            )
        peers.require_same(found)


def _states_in(checkpoint: Path) -> list[Path]:
    return [path for path in (checkpoint / _STATE_FILE, checkpoint / _STATE_FOLDER) if path.exists()]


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
    if (folder / _STATE_FILE).is_file():
        return f"{found} ({digest_of(folder / _STATE_FILE)})"
    if (folder / _STATE_FOLDER).exists():
        stamp = read_stamp(_latest_part(folder), MANIFEST)
        return f"{found} (job {stamp.job or stamp.fingerprint})"
    return f"{found} without {_STATE_FILE}"
