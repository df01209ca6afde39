"""Adaptive, bit-exact offloading of PyTorch training state across GPU, RAM and NVMe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from offloadctl.errors import (
    CapacityError,
    CheckpointError,
    IncompleteStepError,
    OffloadError,
    PolicyError,
    StorageError,
)

if TYPE_CHECKING:
    from offloadctl.control.stats import Stats
    from offloadctl.integrations.construction import offloaded_init
    from offloadctl.integrations.launcher.enabling import enable
    from offloadctl.optimizer import AdaptiveOffload
    from offloadctl.policy.loader import load_policy
    from offloadctl.policy.schema import Policy
    from offloadctl.update.units import register_optimizer

__all__ = [
    "AdaptiveOffload",
    "CapacityError",
    "CheckpointError",
    "IncompleteStepError",
    "OffloadError",
    "Policy",
    "PolicyError",
    "Stats",
    "StorageError",
    "enable",
    "load_policy",
    "offloaded_init",
    "register_optimizer",
]

# Imported on first use, so that checking a policy does not wait for torch.
_MODULES = {
    "AdaptiveOffload": "optimizer",
    "Policy": "policy.schema",
    "Stats": "control.stats",
    "enable": "integrations.launcher.enabling",
    "load_policy": "policy.loader",
    "offloaded_init": "integrations.construction",
    "register_optimizer": "update.units",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
