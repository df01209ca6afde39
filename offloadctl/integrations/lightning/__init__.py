"""Lightning's Trainer: `OffloadCallback` for a program that wraps by itself, and the launcher's hook."""

from typing import Any

from offloadctl.integrations.lightning.prefix import hook

__all__ = ["OffloadCallback", "hook"]


def __getattr__(name: str) -> Any:
    # On first use, because the hook also serves programs that have only pytorch_lightning.
    if name != "OffloadCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from offloadctl.integrations.lightning.callback import OffloadCallback

    return OffloadCallback
