"""DeepSpeed's CPU optimizers. In an engine they compile nothing, and step with torch on any device.

Their options, state and checkpoints stay DeepSpeed's. Outside an engine, so do their kernels.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from offloadctl.integrations.deepspeed.seams import member, seam
from offloadctl.update.inner import Group, State, replaced
from offloadctl.update.units import register_optimizer, without_hooks


def _adam(optimizer: Any, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    # After endless steps there is no bias left to correct.
    steps = float(state["step"]) if group["bias_correction"] else math.inf
    adam(
        [weight],
        [gradient],
        [state["exp_avg"]],
        [state["exp_avg_sq"]],
        [],
        [torch.full((), steps, dtype=torch.float32, device=weight.device)],
        fused=True,
        decoupled_weight_decay=optimizer.adam_w_mode,
        amsgrad=False,
        maximize=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{key: group[key] for key in ("lr", "weight_decay", "eps")},
    )


def _lion(_: object, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    momentum, (blending, keeping) = state["exp_avg"], group["betas"]
    blend = momentum.mul(blending).add_(gradient, alpha=1 - blending)
    # Not `sign`: DeepSpeed takes a step for a zero too.
    change = torch.full_like(blend, group["lr"]).copysign_(blend)
    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(change)
    momentum.mul_(keeping).add_(gradient, alpha=1 - keeping)


def _adagrad(_: object, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    gradient = gradient.add(weight, alpha=group["weight_decay"]) if group["weight_decay"] else gradient
    squares = state["exp_avg_sq"].addcmul_(gradient, gradient)
    weight.addcdiv_(gradient, squares.sqrt().add_(group["eps"]), value=-group["lr"])


@cache
def _with_torch(stock: type, update: Callable[..., None], moments: tuple[str, ...]) -> type[Optimizer]:
    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        step_one(self, param, group)
        return loss

    def step_one(self: Any, param: Any, group: Group) -> None:
        if not (state := self.state[param]):
            dtype = torch.float32 if self.fp32_optimizer_states else param.dtype
            state.update(step=0, **{key: torch.zeros_like(param, dtype=dtype) for key in moments})
        weight = param.to(state[moments[0]].dtype)
        update(self, weight, param.grad.to(weight.dtype), state, group)
        if weight is not param:
            param.copy_(weight)
        state["step"] += 1

    cls = type(stock.__name__, (stock,), {"step": step})
    register_optimizer(cls, "slice")
    return cls


_KINDS = {
    "Adam": (_adam, ("exp_avg", "exp_avg_sq")),
    "Lion": (_lion, ("exp_avg",)),
    "Adagrad": (_adagrad, ("exp_avg_sq",)),
}


def _module_of(kind: str) -> Any:
    return seam(f"ops.{kind.lower()}.cpu_{kind.lower()}")


def step_with_torch(optimizer: Any) -> None:
    """If it is one of them. It stays the same object, since schedulers and the program hold it."""
    for kind, (update, moments) in _KINDS.items():
        cls, stock = type(optimizer), member(_module_of(kind), f"DeepSpeedCPU{kind}")
        if not isinstance(optimizer, stock) or hasattr(cls, "_steps_with_torch"):
            continue
        ours = _with_torch(stock, update, moments)
        # A subclass's own step goes first, and reaches ours through `super`.
        bases = (ours, cls) if without_hooks(cls.step) is without_hooks(stock.step) else (cls, ours)
        optimizer.__class__ = type(cls.__name__, bases, {"_steps_with_torch": True})
        if hasattr(optimizer.step, "_wrapped_by_lr_sched"):  # That wrapper would call the old class's.
            step = type(optimizer).step
            optimizer.step = wraps(step)(partial(step, weakref.proxy(optimizer)))
            optimizer.step._wrapped_by_lr_sched = True


class _DeferredOp:
    """Stands for an op's builder, and for the op, which is built only when a kernel is asked for."""

    def __init__(self, builder: Callable[[], Any]) -> None:
        self._builder = builder
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    def load(self) -> "_DeferredOp":
        return self

    @cached_property
    def _op(self) -> Any:
        op = self._builder().load()
        for name, arguments in self._calls:
            getattr(op, name)(*arguments)
        return op

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.startswith(("create_", "destroy_")) and "_op" not in vars(self):
            return lambda *arguments: self._calls.append((name, arguments))
        return getattr(self._op, name)


@contextmanager
def ops_deferred() -> Iterator[None]:
    """Their constructors would compile an op, before it is known whether an engine will take them."""
    with ExitStack() as patches:
        for kind in _KINDS:
            module, name = _module_of(kind), f"CPU{kind}Builder"
            patches.enter_context(replaced(module, **{name: partial(_DeferredOp, member(module, name))}))
        yield
