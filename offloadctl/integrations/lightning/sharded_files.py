"""As `files`, for `ModelParallelStrategy`, which goes through `torch.distributed.checkpoint`."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from offloadctl.checkpoint.gathering import gathering_to_disk
from offloadctl.checkpoint.mapped_loading import MappedLoading
from offloadctl.integrations.lightning import files
from offloadctl.integrations.lightning.wrappers import for_lightning, wrapper_of, wrappers_of
from offloadctl.integrations.trainers import taken_by
from offloadctl.update.inner import replaced


def optimizer_state(method: Callable[..., Any], _strategy: Any, optimizer: Any) -> Any:
    with ExitStack() as bounds:
        if (opt := wrapper_of(optimizer)) is not None:
            bounds.enter_context(gathering_to_disk(opt._session))
            # Lightning asks for a copy of each shard in RAM, which the writer does not need.
            dcp = import_module("torch.distributed.checkpoint.state_dict")
            bounds.enter_context(replaced(dcp, _offload_state_dict_to_cpu=lambda state, **_: state))
        return method(for_lightning(optimizer))


def lightning_module_state_dict(method: Callable[[], Any], strategy: Any) -> Any:
    with ExitStack() as bounds:
        for opt in wrappers_of(strategy)[:1]:
            bounds.enter_context(gathering_to_disk(opt._session))
        return method()


def load_checkpoint(method: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if not (wrappers := wrappers_of(strategy)):
        return method(*args, **kwargs)
    load = torch.load

    def read(*args: Any, **kwargs: Any) -> Any:
        contents = load(*args, **kwargs)
        return (
            taken_by(mapped, files.without_small_parts_mapped(contents)) if kwargs.get("mmap") else contents
        )

    with (
        replaced(strategy, _optimizers=list(map(for_lightning, strategy.optimizers))),
        MappedLoading(wrappers[0]._session) as mapped,
        replaced(torch, load=read),
    ):
        rest = method(*args, **kwargs)
        # It is loaded, but left among the rest, where it would keep the file mapped.
        rest.pop("optimizer_states", None)
        return rest


OF_STRATEGY = (optimizer_state, lightning_module_state_dict, load_checkpoint)
