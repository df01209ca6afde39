"""The classes, other than Python's and torch's, whose objects a checkpoint may hold. No load imports one."""

import sys
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from offloadctl.tensors.composites import is_record_class
from offloadctl.update.units import full_name

_PROJECTORS = (
    "apollo_torch.random_projector.GradientProjector",
    "apollo_torch.svd_projector.GaLoreProjector",
    "galore_torch.galore_projector.GaLoreProjector",
)


def _projector_classes() -> list[type]:
    """Those of GaLore and APOLLO, which do not tell torch that they are safe to load."""
    names = (name.rpartition(".") for name in _PROJECTORS)
    return [cls for module, _, name in names if (cls := getattr(sys.modules.get(module), name, None))]


def trusting_projectors() -> AbstractContextManager[object]:
    """Meanwhile, `torch.load` takes them with `weights_only`. Those that it trusted already stay so."""
    trusted = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([cls for cls in _projector_classes() if cls not in trusted])


def state_classes() -> dict[str, type]:
    """By name. The others are those that `torch.load` has been told to trust, as torchao's are."""
    return {
        full_name(cls): cls
        for cls in (*_projector_classes(), *torch.serialization.get_safe_globals())
        if isinstance(cls, type) and not cls.__module__.startswith("torch.")
        if (hasattr(cls, "__tensor_unflatten__") if issubclass(cls, Tensor) else is_record_class(cls))
    }
