"""Keeps Lightning from gathering offloaded state when it saves, resumes and tears down.

Each public function goes around the method of its name, and gets that, its object, and the arguments.
"""

import copy
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from offloadctl.checkpoint.drafts import replacing
from offloadctl.checkpoint.mapped_loading import outside_the_data_limit
from offloadctl.errors import CapacityError
from offloadctl.integrations.lightning.wrappers import own, wrapper_of
from offloadctl.integrations.trainers import has_offloaded_weights, load_mapped_state, weights_read_once
from offloadctl.update.inner import replaced

_LARGE_PARTS = ("state_dict", "optimizer_states")
_RESUME = "_offloadctl_resume"
"""The strategy's attribute for what lasts from reading a file to the end of the resume."""


def is_local(path: Any) -> bool:
    return "://" not in str(path)


def _plugin_of(strategy: Any) -> Any:
    return strategy._checkpoint_io or strategy.checkpoint_io


def _is_stock(plugin: object) -> bool:
    """A plugin of the user's own is left to itself. By name, since two packages have the class."""
    return type(plugin).__module__.endswith("fabric.plugins.io.torch_io")


def save_checkpoint(method: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning would build the file in RAM."""
    io = _plugin_of(strategy)
    with replaced(io, **{"save_checkpoint": partial(_write, io.save_checkpoint)} if _is_stock(io) else {}):
        method(*args, **kwargs)


def _write(stock: Callable[..., None], checkpoint: object, path: Any, storage_options: Any = None) -> None:
    if not is_local(path) or storage_options is not None:
        stock(checkpoint, path, storage_options)
        return
    with replacing(Path(path).expanduser()) as file:
        torch.save(checkpoint, file)


def resume_start(method: Callable[..., None], connector: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning would read the file into RAM. Its options for `torch.load` stay, as they vary by release."""
    trainer = connector.trainer
    load: Callable[..., Any] = torch.load

    def read(file: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(getattr(file, "raw", None), FileIO) and zipfile.is_zipfile(file.name)):
            return load(file, *args, **kwargs)
        if not _may_write_to_checkpoints(trainer):
            vars(trainer.strategy).setdefault(_RESUME, ExitStack()).enter_context(outside_the_data_limit())
        return without_small_parts_mapped(load(file.name, *args, **kwargs | {"mmap": True}))

    with replaced(torch, load=read if _is_stock(_plugin_of(trainer.strategy)) else load):
        method(*args, **kwargs)


def _may_write_to_checkpoints(trainer: Any) -> bool:
    hooks = (each.on_load_checkpoint for each in (trainer.lightning_module, *trainer.callbacks))
    return not all(hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)


def without_small_parts_mapped(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Callbacks and loops keep the tensors that they are given, and one would keep the whole file mapped."""
    for name in checkpoint.keys() - _LARGE_PARTS:
        checkpoint[name] = tree_map_only(Tensor, copy.deepcopy, checkpoint[name])
    return checkpoint


def resume_end(method: Callable[[], None], connector: Any) -> None:
    with vars(connector.trainer.strategy).pop(_RESUME, ExitStack()):
        method()


def load_model_state_dict(method: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    with weights_read_once(strategy.lightning_module):
        method(*args, **kwargs)


def load_optimizer_state_dict(
    method: Callable[..., None], strategy: Any, checkpoint: Mapping[str, Any]
) -> None:
    """Lightning would go on to move the state to the model's device."""
    for optimizer, state_dict in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
        opt = wrapper_of(optimizer)
        if opt is not None and own(optimizer) in (opt, opt.optimizer):
            load_mapped_state(opt, state_dict)
        else:
            with replaced(strategy, _optimizers=[optimizer]):
                method({"optimizer_states": [state_dict]})


def teardown(method: Callable[[], None], strategy: Any) -> None:
    """Lightning would move all state and weights to RAM. It may, if they all fitted on the device."""
    with suppress(CapacityError):  # A resume has failed, and the traceback holds the checkpoint.
        vars(strategy).pop(_RESUME, ExitStack()).close()
    moving = [optimizer for optimizer in strategy.optimizers if not _stays(optimizer)]
    module = strategy.lightning_module
    with replaced(strategy, _optimizers=moving), ExitStack() as patches:
        if module is not None and has_offloaded_weights(module):
            patches.enter_context(replaced(module, cpu=lambda: module))
        method()


def _stays(optimizer: Any) -> bool:
    opt = wrapper_of(optimizer)
    return opt is not None and (opt is own(optimizer) or opt.stats().offload_fraction > 0)


OF_STRATEGY = (save_checkpoint, load_model_state_dict, load_optimizer_state_dict, teardown)
