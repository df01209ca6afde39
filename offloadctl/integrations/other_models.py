"""The models that a trainer holds beside the one that it trains: references, teachers and reward models."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from offloadctl.errors import PolicyError
from offloadctl.integrations.accelerate import engine_of
from offloadctl.integrations.trainers import needs_all_weights, wrapper_in
from offloadctl.tensors.predicates import is_manageable


def _modules_in(value: object) -> Iterator[nn.Module]:
    values = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return (each for each in values if isinstance(each, nn.Module))


def other_models(trainer: Any) -> list[nn.Module]:
    """Those whose weights can be paged. FSDP2 and ZeRO-3 gather and free theirs by themselves."""
    if engine_of(trainer.accelerator) == "FSDP2":
        return []
    trained, found = set(map(id, trainer.model.parameters())), {}
    for model in (module for value in vars(trainer).values() for module in _modules_in(value)):
        own = [param for param in model.parameters() if id(param) not in trained]
        is_partitioned = any(hasattr(param, "ds_id") for param in own)
        if any(map(is_manageable, own)) and not (is_partitioned or needs_all_weights(model)):
            found[id(model)] = model
    return list(found.values())


def manage_other_models(trainer: Any) -> None:
    """For a wrapper that was there before them, or that an engine has made."""
    wrappers = map(wrapper_in, (trainer.optimizer, *trainer.accelerator._optimizers))
    if opt := next(filter(None, wrappers), None):
        for model in other_models(trainer):
            with suppress(PolicyError):  # It keeps weights in place.
                opt.manage(model)
