"""`AdaptiveOffload`: the `torch.optim.Optimizer` face of offloadctl."""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from offloadctl import stock_engines
from offloadctl.checkpoint.load import load_checkpoint
from offloadctl.checkpoint.mapped_weights import MappedWeights
from offloadctl.checkpoint.save import save_checkpoint
from offloadctl.checkpoint.state_loader import StateLoader
from offloadctl.control.session import Session
from offloadctl.control.stats import Stats
from offloadctl.errors import CapacityError, OffloadError
from offloadctl.inner_hooks import InnerHooks
from offloadctl.policy.loader import PolicySource, load_policy
from offloadctl.policy.schema import Policy
from offloadctl.units import parse_size
from offloadctl.update.engine import Tensors, drop_abandoned_state
from offloadctl.update.inner import replaced

T = TypeVar("T")


def _forwarded(name: str) -> Any:
    """Loading replaces these and engines rebind them, so the wrapper keeps no copy."""

    def get(self: "AdaptiveOffload") -> Any:
        if torch.compiler.is_compiling():
            return getattr(self.optimizer, name)
        stock_engines.meet(sys._getframe(1), self._session)
        with self._session.store.between_steps():
            # ColossalAI's loader rebinds it through `__dict__`, past the setter.
            if name in self.__dict__:
                setattr(self.optimizer, name, self.__dict__.pop(name))
            return getattr(self.optimizer, name)

    return property(get, lambda self, value: setattr(self.optimizer, name, value))


def _registers_on_inner(name: str) -> Any:
    def register(self: "AdaptiveOffload", hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        wrapper = weakref.ref(self)
        return getattr(self.optimizer, name)(lambda inner, *args: hook(wrapper() or inner, *args), prepend)  # type: ignore[no-any-return]

    return register


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """As torch adds them, but within `stepping`: a hook may fail after the update is made."""
    hooked = Optimizer.profile_hook_step(step)

    @wraps(hooked)
    def whole(self: "AdaptiveOffload", *args: Any, **kwargs: Any) -> Any:
        with self._session.stepping():
            return hooked(self, *args, **kwargs)

    whole.hooked = True  # type: ignore[attr-defined]
    return whole


def _require_module(name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not {type(value).__name__}")


def _bytes_to_free(free: object) -> int:
    if isinstance(free, bool) or not isinstance(free, str | int):
        raise TypeError(f'free must be a size such as "20GiB", or an int of bytes, not {type(free).__name__}')
    try:
        return parse_size(free if isinstance(free, str) else f"{free}B")
    except ValueError as error:
        raise ValueError(f"free={free!r} {error}") from None


class _WithInnersSignature:
    """A method that passes its arguments on. Accelerate inspects it to see which it may pass."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, wrapper: "AdaptiveOffload | None", _owner: object = None) -> Callable[..., None]:
        if wrapper is None:
            return self._method
        return wraps(getattr(wrapper.optimizer, self._method.__name__))(partial(self._method, wrapper))


class AdaptiveOffload(Optimizer):
    """Wraps an optimizer, and moves its state between GPU, RAM and disk as headroom changes.

    `policy` is the path of a YAML file, a mapping or a `Policy`. Results are the unwrapped optimizer's,
    bit for bit. The models in `manage` are treated as by that method, from the start.
    """

    # Were this forwarded, GradScaler would leave unscaling to a fused kernel that never sees the scale.
    _step_supports_amp_scaling = False
    _has_overflowed = False

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")
    _optimizer_step_pre_hooks = _forwarded("_optimizer_step_pre_hooks")
    _optimizer_step_post_hooks = _forwarded("_optimizer_step_post_hooks")

    register_state_dict_pre_hook = _registers_on_inner("register_state_dict_pre_hook")
    register_state_dict_post_hook = _registers_on_inner("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _registers_on_inner("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _registers_on_inner("register_load_state_dict_post_hook")

    def __init__(
        self,
        optimizer: Optimizer,
        policy: PolicySource = None,
        model: torch.nn.Module | None = None,
        *,
        manage: Sequence[torch.nn.Module] = (),
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                "AdaptiveOffload wraps an optimizer instance, as in "
                f"AdaptiveOffload(torch.optim.AdamW(model.parameters())), not {type(optimizer).__name__}"
            )
        if model is not None:
            _require_module("model", model)
        if not isinstance(manage, list | tuple):
            raise TypeError(f"manage must be a list of models, not {type(manage).__name__}")
        for other in manage:
            _require_module("each of manage", other)
        if isinstance(optimizer, AdaptiveOffload):
            raise OffloadError("This optimizer is already wrapped. Change its policy with set_policy().")
        if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
            raise OffloadError(
                f"{type(optimizer).__name__} is itself a wrapper. Wrap the optimizer that it holds, before "
                "handing that to the framework."
            )
        if any(cls.__module__.startswith("deepspeed.runtime.zero.muon") for cls in type(optimizer).__mro__):
            raise OffloadError(
                f"{type(optimizer).__name__} is partly computed by DeepSpeed's engine, which would not know "
                "it once it is wrapped. Use it without offloadctl."
            )
        InnerHooks.require_unwrapped(optimizer)
        self.optimizer = optimizer
        self._session = Session(optimizer, load_policy(policy), model, others=manage)
        self._loader = StateLoader(self._session)
        self._session.start(self._take_over)
        self._hooks = InnerHooks(optimizer, self._loader)
        self._patch_step_function()

    def _take_over(self) -> None:
        self._take_others_out_of_files()
        self._loader.take_over()

    def _take_others_out_of_files(self) -> None:
        session = self._session
        mapped = MappedWeights(session.inventory, session.store, session.controller)
        mapped.take_out(session.inventory.other_params())

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", "_session") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = self.__dict__.get("optimizer")
        is_inners = inner is not None and name in vars(inner) and name != "step" and not name.startswith("_")
        object.__setattr__(inner if is_inners else self, name, value)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        # A scheduler made before wrapping looks for this on the inner optimizer.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]
        if self._has_overflowed:
            return None
        self._loader.before_step()
        return self._session.step(closure, kwargs)

    def _unscaling(self) -> AbstractContextManager[None]:
        """For `patch_grad_scaler`."""
        return self._session.unscaling()

    def _skip_step(self, *args: Any, **kwargs: Any) -> None:
        """For `patch_grad_scaler`: a call of `step` that changes nothing."""
        with replaced(self, _has_overflowed=True):
            self.step(*args, **kwargs)

    @_WithInnersSignature
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)
        self._session.rescuer.zeroed.note(self._session.inventory.grouped())

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a forward-and-backward function. If it runs out of memory, free more and call it again.

        Random state, module buffers and gradients are put back first, so the result is an undisturbed run's.
        """
        return self._session.run(partial(function, *args, **kwargs))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._session.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        self._session.status.require_usable()
        with self._session.store.between_steps():
            drop_abandoned_state(self.optimizer)
            return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any], **options: Any) -> None:
        self._session.status.require_open()
        self._hooks.load_state_dict(self.optimizer, state_dict, **options)

    def save(self, folder: str | os.PathLike[str], weights: bool = True) -> None:
        """Stream the state, and any model given when wrapping, to a folder. The save is atomic.

        With `weights=False` the model is left out.
        """
        save_checkpoint(self._loader, self.state_dict, Path(folder), weights)

    def load(self, folder: str | os.PathLike[str], weights: bool = True) -> None:
        """Check a saved folder in full, then stream it to where the policy wants it.

        With `weights=False` the model is left alone, and only the optimizer's state is loaded.
        """
        load_checkpoint(self._loader, self.load_state_dict, Path(folder), weights)

    @property
    def policy(self) -> Policy:
        return self._session.policy

    def set_policy(self, policy: PolicySource) -> None:
        """Replace the policy. It is in force by the end of the next step."""
        self._session.set_policy(load_policy(policy))

    def manage(self, model: torch.nn.Module) -> None:
        """Put the weights of a reference, teacher or averaged model under the same budget, while it lives.

        They count in `stats()`, and move as parameters do. `save()` leaves them out.
        """
        _require_module("model", model)
        self._session.manage(model, self._take_others_out_of_files)

    def sleep(self, free: str | int | None = None) -> int:
        """Free the compute device now, and bring nothing back until `wake()` or the next step.

        `free`, such as "20GiB", frees only that much. Returns the bytes that were freed. Every tensor stays
        usable meanwhile.
        """
        return self._session.sleep(None if free is None else _bytes_to_free(free))

    def wake(self) -> None:
        """Bring back what `sleep()` sent away, as far as there is room."""
        self._session.wake()

    def flush(self) -> None:
        """End what the last step has left for later. Any use of its tensors does that too."""
        self._session.flush()

    def stats(self) -> Stats:
        return self._session.reporter.stats()

    def close(self, discard: bool = False) -> None:
        """Bring the weights home, and release the state with all threads, buffers and files.

        Weights that do not fit are a CapacityError, which releases nothing. `discard` drops them instead,
        and also the offloaded part of any state dict that is still held.
        """
        self._session.close(discard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # Weights that do not fit are kept either way, and must not hide why the block ended.
        with suppress(CapacityError) if failure else nullcontext():
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._session.status.require_usable()
        return type(self), (self.optimizer, self.policy, self._session.model)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"


def under_engine(
    optimizer: Optimizer, policy: PolicySource, masters: Tensors | None, parameters: Tensors | None
) -> AdaptiveOffload:
    """For integrations: wrap the optimizer unless it is wrapped, and place the engine's own tensors too."""
    if not isinstance(optimizer, AdaptiveOffload):
        policy = load_policy(policy)
        # Until the engine's tensors are known, a policy that names parameters would be refused.
        optimizer = AdaptiveOffload(optimizer, policy.model_copy(update={"offload": None}))
    optimizer._session.hold(masters, parameters)
    if policy is not None:
        optimizer.set_policy(policy)
    return optimizer
