"""Wraps the optimizers that accelerate prepares, which are Trainer's too, except those of DeepSpeed."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.accelerator import Accelerator
from torch import nn
from torch.optim import Optimizer

from offloadctl.checkpoint.builder import move_if_short
from offloadctl.errors import OffloadError
from offloadctl.integrations.accelerate_files import reading_state, writing_state
from offloadctl.integrations.launcher.launch import Launch
from offloadctl.integrations.trainers import (
    has_offloaded_weights,
    suited,
    surround,
    weights_read_once,
    wrapper_in,
)
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Policy
from offloadctl.tensors.patches import patch_grad_scaler
from offloadctl.update.inner import replaced

_preparing: "weakref.WeakSet[Any]" = weakref.WeakSet()
_left_unwrapped: "weakref.WeakSet[Any]" = weakref.WeakSet()
_wrapped_unseen: "weakref.WeakValueDictionary[int, AdaptiveOffload]" = weakref.WeakValueDictionary()
"""By the id of the optimizer within, which the program may still hold."""


def engine_of(accelerator: Any) -> str | None:
    kind = accelerator.distributed_type.value
    if getattr(getattr(accelerator, "parallelism_config", None), "tp_enabled", False):
        return "tensor parallelism"
    if kind == "FSDP":
        return "FSDP2" if getattr(accelerator, "is_fsdp2", False) else "FSDP1"
    if kind.startswith("MULTI_"):
        return "DDP"
    return {"NO": None, "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(kind, kind)


def require_covered(accelerator: Any, model: nn.Module | None) -> None:
    is_distributed = getattr(model, "is_distributed_loading_by_transformers", False)
    engine = "a model's distributed_config" if is_distributed else engine_of(accelerator)
    if engine not in (None, "DDP", "FSDP2", "DeepSpeed"):
        raise OffloadError(
            f"offloadctl cannot offload under {engine}. It can on one device, and under DDP, FSDP2 and ZeRO."
        )


def _require_steps(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if re.fullmatch(r"(Ada)?Lomo|\w*DummyOptimizer", name):
        raise OffloadError(
            f"{name} leaves the updates to hooks that run during backward, so offloadctl cannot place their "
            "state. Choose an optimizer that is not layerwise."
        )


@dataclass(frozen=True)
class Wrapping:
    """What to wrap with, and for whom."""

    name: str
    """Of the framework or the trainer, for messages."""
    launch: Launch | None
    own_policy: Policy | None = None
    is_explicit: bool = False
    """Whether the program itself asks for offloading. Then what cannot be wrapped is an error."""
    others: Sequence[nn.Module] = ()
    """Models that are not trained, and join the budget if weights may move."""

    @property
    def policy(self) -> Policy:
        return load_policy(self.own_policy or (self.launch.policy if self.launch else None))

    def moves_weights_of(self, model: nn.Module) -> bool:
        is_named = bool(set(self.policy.offload or ()) - {"optimizer"})
        return not self.is_explicit or is_named or has_offloaded_weights(model)

    def wrap(self, optimizer: Optimizer, accelerator: Any, model: nn.Module | None) -> AdaptiveOffload:
        require_covered(accelerator, model)
        _require_steps(optimizer)
        model = model if model is not None and self.moves_weights_of(model) else None
        policy = _suited(self.policy, accelerator, model)
        others = self.others if policy.offload is None or "parameters" in policy.offload else ()
        opt = AdaptiveOffload(optimizer, policy, model, manage=others)
        if self.launch:
            engine = engine_of(accelerator)
            self.launch.wrapped(opt, f"{self.name} under {engine}" if engine else self.name)
        return opt

    def prepare(
        self,
        models: Sequence[nn.Module] | None,
        prepare: Callable[..., Any],
        accelerator: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Around a `prepare` method. Only afterwards are the parameters final, and on their device."""
        if accelerator in _preparing:
            return prepare(*args, **kwargs)
        _preparing.add(accelerator)
        try:
            with _unwrapped_for_schedulers(accelerator, [*args, *kwargs.values()]):
                result = prepare(*args, **kwargs)
        finally:
            _preparing.discard(accelerator)
        self.wrap_prepared(accelerator, models)
        return result

    def wrap_prepared(
        self, accelerator: Any, models: Sequence[nn.Module] | None, can_wait: bool = True
    ) -> None:
        """An optimizer that is prepared ahead of its model waits for that, while it can."""
        for prepared in accelerator._optimizers if engine_of(accelerator) != "DeepSpeed" else ():
            if wrapper_in(prepared) is None and prepared not in _left_unwrapped:
                model = _trained_by(prepared, accelerator._models if models is None else models)
                if model is not None or not can_wait or models is not None:
                    self._wrap_within(prepared, accelerator, model)

    def _wrap_within(self, prepared: Any, accelerator: Any, model: nn.Module | None) -> None:
        try:
            prepared.optimizer = self.wrap(prepared.optimizer, accelerator, model)
        except OffloadError as error:
            # Its subclasses say that the policy or the machine is at fault, which the user must hear.
            if self.is_explicit or self.launch is None or type(error) is not OffloadError:
                raise
            _left_unwrapped.add(prepared)
            self.launch.left_unwrapped(f"{type(prepared.optimizer).__name__} in {self.name}", str(error))
        else:
            _wrapped_unseen[id(prepared.optimizer.optimizer)] = prepared.optimizer
            # With a scaler it keeps the optimizer's `step`. This has it take the wrapper's.
            prepared.__setstate__({})

    def prepare_model(
        self,
        prepare: Callable[..., Any],
        accelerator: Any,
        model: nn.Module,
        device_placement: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if accelerator.device_placement if device_placement is None else device_placement:
            self.make_room_for(model, accelerator, accelerator.device)
        return prepare(model, device_placement, *args, **kwargs)

    def make_room_for(self, model: nn.Module, accelerator: Any, device: torch.device) -> None:
        """Ahead of the framework's `model.to(device)`. Engines need the weights in place."""
        is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
        if engine_of(accelerator) is None and not is_placed and self.moves_weights_of(model):
            move_if_short(_suited(self.policy, accelerator, model), model, device)


def _trained_by(optimizer: Optimizer, models: Sequence[nn.Module]) -> nn.Module | None:
    stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
    owners = [model for model in models if any(id(param) in stepped for param in model.parameters())]
    return nn.ModuleList(owners) if len(owners) > 1 else next(iter(owners), None)


def _suited(policy: Policy, accelerator: Any, model: nn.Module | None) -> Policy:
    dynamo = accelerator.state.dynamo_plugin
    compiles_whole = dynamo.backend.value != "NO" and not getattr(dynamo, "use_regional_compilation", False)
    return suited(policy, model, compiles_whole)


@contextmanager
def _unwrapped_for_schedulers(accelerator: Any, arguments: Sequence[Any]) -> Iterator[None]:
    """Accelerate finds a scheduler's optimizer by identity, and the program knows the unwrapped one."""
    scheduled = [
        each.optimizer for each in arguments if isinstance(each, torch.optim.lr_scheduler.LRScheduler)
    ]
    with ExitStack() as patches:
        for prepared in accelerator._optimizers:
            if (opt := wrapper_in(prepared)) is not None and opt.optimizer in scheduled:
                patches.enter_context(replaced(prepared, optimizer=opt.optimizer))
        yield


def hook(launch: Launch) -> None:
    wrapping = Wrapping("accelerate", launch)

    def once_wrapped(method: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        wrapping.wrap_prepared(accelerator, None, can_wait=False)
        return method(*args, **kwargs)

    surround(Accelerator, "prepare_model", wrapping.prepare_model)
    surround(Accelerator, "save_state", _save_state)
    surround(Accelerator, "load_state", _load_state)
    for name in ("prepare", "prepare_model", "prepare_optimizer", "prepare_scheduler"):
        surround(Accelerator, name, partial(wrapping.prepare, None))
    for name in ("backward", "load_state"):
        surround(Accelerator, name, once_wrapped)
    patch_grad_scaler()  # First, so that its patches are given the wrapper.
    for name in ("unscale_", "step"):
        surround(torch.amp.GradScaler, name, _for_the_wrapper)


def _for_the_wrapper(
    method: Callable[..., Any], _scaler: object, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """A scaler would take an optimizer and its wrapper for two, and unscale their gradients twice."""
    return method(_wrapped_unseen.get(id(optimizer), optimizer), *args, **kwargs)


def _wrappers(accelerator: Any) -> dict[int, AdaptiveOffload]:
    """By the index that their files have. DeepSpeed reads and writes its own."""
    found = map(wrapper_in, accelerator._optimizers if engine_of(accelerator) != "DeepSpeed" else ())
    return {index: opt for index, opt in enumerate(found) if opt is not None}


def _save_state(save: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with writing_state(next(iter(_wrappers(accelerator).values()), None)):
        return save(*args, **kwargs)


def _load_state(load: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as bounds:
        if wrappers := _wrappers(accelerator):
            # With several GPUs, each would get all the weights twice.
            kwargs.setdefault("map_location", "cpu")
            bounds.enter_context(weights_read_once(nn.ModuleList(accelerator._models)))
            bounds.enter_context(reading_state(wrappers))
        return load(*args, **kwargs)
