"""DeepSpeed's own optimizers: which can be wrapped, and how finely they can be stepped."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer
from torch.optim.adam import adam

from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed.seams import ENGINE, seam, surrounding
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.inner import replaced
from offloadctl.update.units import register_optimizer

_UNSUPPORTED = {
    "DeepSpeedCPUAdam": "works only under DeepSpeed's own offloading; pass torch.optim.AdamW",
    "DeepSpeedCPUAdagrad": "works only under DeepSpeed's own offloading; pass torch.optim.Adagrad",
    "DeepSpeedCPULion": "works only under DeepSpeed's own offloading; pass FusedLion",
    "MuonWithAuxAdam": "is partly computed by ZeRO itself, which would not know it once it is wrapped",
}
_MOMENTS = ("exp_avg", "exp_avg_sq")


class DeepSpeedCPUAdam(seam("ops.adam.cpu_adam.DeepSpeedCPUAdam")):  # type: ignore[misc]
    """With the same options, state and checkpoints. It compiles nothing, and steps on any device."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        Optimizer.__init__(self, model_params, options | {"bias_correction": bias_correction})
        self.adam_w_mode, self.fp32_optimizer_states = adamw_mode, fp32_optimizer_states

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        self._update(param, param.grad, group)
        return loss

    def _update(self, param: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[param]):
            dtype = torch.float32 if self.fp32_optimizer_states else param.dtype
            state.update(step=0, **{key: torch.zeros_like(param, dtype=dtype) for key in _MOMENTS})
        first, second = (state[key] for key in _MOMENTS)
        weight = param.to(first.dtype)
        # After endless steps there is no bias left to correct.
        steps = float(state["step"]) if group["bias_correction"] else math.inf
        adam(
            [weight],
            [gradient.to(first.dtype)],
            [first],
            [second],
            [],
            [torch.full((), steps, dtype=torch.float32, device=param.device)],
            fused=True,
            decoupled_weight_decay=self.adam_w_mode,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )
        if weight is not param:
            param.copy_(weight)
        state["step"] += 1


register_optimizer(DeepSpeedCPUAdam, "slice")


def require_supported(optimizer: object) -> None:
    inner = optimizer.optimizer if isinstance(optimizer, AdaptiveOffload) else optimizer
    for cls in () if isinstance(inner, DeepSpeedCPUAdam) else type(inner).__mro__:
        if cls.__name__ in _UNSUPPORTED:
            raise OffloadError(f"{cls.__name__} {_UNSUPPORTED[cls.__name__]}.")


def slice_if_fused(optimizer: Optimizer) -> None:
    """They count steps on a call's last tensor alone, so slices are exact only with one tensor a group."""
    cls = type(optimizer)
    is_fused = cls in (seam("ops.adam.FusedAdam"), seam("ops.lion.FusedLion"))
    if is_fused and all(len(group["params"]) <= 1 for group in optimizer.param_groups):
        optimizer.__class__ = type(cls.__name__, (cls,), {})
        register_optimizer(type(optimizer), "slice")


def as_if_offloading() -> AbstractContextManager[None]:
    """Have the engine choose the Adam, and the kind of ZeRO, that it would with `offload_optimizer`."""

    def answering_yes(question: str) -> Callable[..., Any]:
        def around(method: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
            with replaced(engine, **{question: lambda: True}):
                return method(engine, *args, **kwargs)

        return around

    return surrounding(
        {
            f"{ENGINE}.get_optimizer_configuration": answering_yes("zero_use_cpu_optimizer"),
            f"{ENGINE}._do_optimizer_sanity_check": answering_yes("zero_cpu_offload"),
        }
    )


def make_loadable_by_cpu_adam(opt: AdaptiveOffload) -> None:
    """Without offloadctl, accelerate puts that in place of torch's Adam. It reads one more option."""
    for group in opt.param_groups if isinstance(opt.optimizer, Adam) else ():
        group.setdefault("bias_correction", True)
