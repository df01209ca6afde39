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


def _with_own_weights(trainer: Any) -> dict[nn.Module, list[nn.Parameter]]:
    """Each with the weights that the trained model does not have."""
    trained = set(map(id, trainer.model.parameters()))
    models = (module for value in vars(trainer).values() for module in _modules_in(value))
    own = {model: [param for param in model.parameters() if id(param) not in trained] for model in models}
    return {model: params for model, params in own.items() if params}


def _are_partitioned(params: list[nn.Parameter]) -> bool:
    return any(hasattr(param, "ds_id") for param in params)


def other_models(trainer: Any) -> list[nn.Module]:
    """Those whose weights can be paged. FSDP2 and ZeRO-3 gather and free theirs by themselves."""
    if engine_of(trainer.accelerator) == "FSDP2":
        return []
    return [
        model
        for model, own in _with_own_weights(trainer).items()
        if any(map(is_manageable, own)) and not (_are_partitioned(own) or needs_all_weights(model))
    ]


def take_partitions_along(trainer: Any) -> None:
    """Ahead of the trained model's engine, which then places ZeRO-3's partitions of the others too."""
    for model, own in _with_own_weights(trainer).items():
        if _are_partitioned(own) and hasattr(model, "zero_optimization_partition_weights"):
            from offloadctl.integrations.deepspeed.zero_init import take_along

            take_along(model)


def manage_other_models(trainer: Any) -> None:
    """For a wrapper that was there before them, or that an engine has made."""
    wrappers = map(wrapper_in, (trainer.optimizer, *trainer.accelerator._optimizers))
    if opt := next(filter(None, wrappers), None):
        for model in other_models(trainer):
            with suppress(PolicyError):  # It keeps weights in place.
                opt.manage(model)
