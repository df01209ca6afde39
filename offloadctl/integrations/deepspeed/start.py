"""Starts an engine under a policy."""

import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from offloadctl.control.engine_set_up import kept_within
from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed import configs, optimizers
from offloadctl.integrations.deepspeed.engines import large_tensors_deferred, take_over
from offloadctl.integrations.deepspeed.seams import deepspeed
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.from_deepspeed import translate
from offloadctl.policy.loader import PolicySource
from offloadctl.policy.schema import Policy
from offloadctl.update.inner import replaced

Started = tuple[Any, Any, Any, Any]
"""The engine, its optimizer, its data loader and its scheduler."""

_FOR_LESS_AT_SET_UP = "use ZeRO-3 and zero.Init, which take room for only one weight at a time"
_logger = logging.getLogger("offloadctl")
is_starting = ContextVar("is_starting", default=False)
"""Within `deepspeed.initialize`, where the hooks have nothing left to do."""


def initialize(*args: Any, policy: PolicySource = None, **kwargs: Any) -> Started:
    """`deepspeed.initialize`, with the same arguments and results, under a policy.

    The config's offload blocks are read as the policy, and the keys that `policy` sets replace theirs.
    `engine.basic_optimizer` is the `AdaptiveOffload`.
    """
    arguments = by_name(args, kwargs)
    translation = translate(configs.find_config(arguments))
    if policy is None and isinstance(arguments.get("optimizer"), AdaptiveOffload):
        policy = arguments["optimizer"].policy
    merged = configs.merged_policy(translation, policy)
    if not has_optimizer(arguments, translation.config):
        raise OffloadError(
            'offloadctl needs an optimizer: pass optimizer=, or add "optimizer" to the ds_config'
        )
    if os.environ.get("RANK", "0") == "0":
        for note in translation.notes:
            _logger.warning("ds_config: %s", note)
    engine, _, loader, scheduler = set_up(arguments, translation.config, merged)
    take_over(engine, merged)
    return engine, engine.optimizer, loader, scheduler


def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments


def has_optimizer(arguments: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    return arguments.get("optimizer") is not None or bool(config.get("optimizer"))


@contextmanager
def starting(arguments: Mapping[str, Any], policy: Policy) -> Iterator[None]:
    token = is_starting.set(True)
    try:
        with kept_within(policy, arguments.get("model"), "DeepSpeed", _FOR_LESS_AT_SET_UP):
            yield
    finally:
        is_starting.reset(token)


def set_up(arguments: Mapping[str, Any], config: dict[str, Any], policy: Policy) -> Started:
    """DeepSpeed's part, with this config in place of the one among the arguments."""
    optimizers.require_supported(arguments.get("optimizer"))
    for param in arguments["model"].parameters() if arguments.get("model") is not None else ():
        if getattr(getattr(param, "ds_tensor", None), "final_location", None) == "nvme":
            raise OffloadError(
                "zero.Init has put this model into DeepSpeed's own swap files. Give zero.Init a ds_config "
                "without offload_param, or call offloadctl.enable() before it."
            )
    args = cast(Any, arguments.get("args"))
    in_args = [place for place in configs.CONFIG_OPTIONS if hasattr(args, place)]
    with starting(arguments, policy), large_tensors_deferred(), replaced(args, **dict.fromkeys(in_args)):
        return cast(Started, deepspeed.initialize(**{**arguments, "config": config, "config_params": None}))
