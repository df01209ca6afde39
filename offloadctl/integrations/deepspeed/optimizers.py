"""DeepSpeed's own optimizers: which can be wrapped, and how finely they can be stepped."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Adam, Optimizer

from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed.seams import ENGINE, seam, surrounding
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.inner import replaced
from offloadctl.update.units import register_optimizer


def require_supported(optimizer: object) -> None:
    inner = optimizer.optimizer if isinstance(optimizer, AdaptiveOffload) else optimizer
    if any(cls.__name__ == "MuonWithAuxAdam" for cls in type(inner).__mro__):
        raise OffloadError(
            "MuonWithAuxAdam is partly computed by ZeRO itself, which would not know it once it is wrapped."
        )


def slice_if_fused(optimizer: Optimizer) -> None:
    """They count steps on a call's last tensor alone, so slices are exact only with one tensor a group."""
    cls = type(optimizer)
    is_fused = cls in (seam("ops.adam.FusedAdam"), seam("ops.lion.FusedLion"))
    if is_fused and all(len(group["params"]) <= 1 for group in optimizer.param_groups):
        optimizer.__class__ = type(cls.__name__, (cls,), {})
        register_optimizer(type(optimizer), "slice")


def as_if_offloading() -> AbstractContextManager[None]:
    """Have the engine choose the optimizer, and the kind of ZeRO, that it would with `offload_optimizer`."""

    def answering_yes(question: str) -> Callable[..., Any]:
        def around(method: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
            with replaced(engine, **{question: lambda: True}):
                return method(engine, *args, **kwargs)

        return around

    return surrounding(
        {
            f"{ENGINE}._configure_basic_optimizer": answering_yes("zero_use_cpu_optimizer"),
            f"{ENGINE}._do_optimizer_sanity_check": answering_yes("zero_cpu_offload"),
        }
    )


def make_loadable_by_cpu_adam(opt: AdaptiveOffload) -> None:
    """Without offloadctl, accelerate puts that in place of torch's Adam. It reads one more option."""
    for group in opt.param_groups if isinstance(opt.optimizer, Adam) else ():
        group.setdefault("bias_correction", True)
