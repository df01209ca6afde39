"""Hooks on the user's own optimizer, so that calling it directly works or raises, as the wrapper does."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from offloadctl.checkpoint.state_loader import StateLoader
from offloadctl.errors import OffloadError
from offloadctl.tensors.patches import patch_async_save
from offloadctl.transfer.status import interrupts_deferred
from offloadctl.update.libraries import library_of
from offloadctl.update.whole import switch_mode


class InnerHooks:
    """Outlives its session. Once that is dropped unclosed, the guard alone serves the offloaded state."""

    def __init__(self, optimizer: Optimizer, loader: StateLoader) -> None:
        self._loader = weakref.ref(loader)
        self._status = loader.session.status
        self._pre_load = optimizer.register_load_state_dict_pre_hook(self._before_load)
        self._post_load = optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True)
        self._inner = weakref.ref(optimizer)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_state_dict_pre_hook(self._before_state_dict)
        self._library = library = library_of(optimizer)
        if library.uses_step_hooks:
            optimizer.register_step_pre_hook(partial(self._tell, library.before_step))
            optimizer.register_step_post_hook(partial(self._tell, library.after_step))
        for name in library.modes:
            setattr(optimizer, name, partial(self._switch_mode, name))

    @staticmethod
    def require_unwrapped(optimizer: Optimizer) -> None:
        for hook in optimizer._optimizer_step_pre_hooks.values():
            hooks = getattr(hook, "__self__", None)
            if isinstance(hooks, InnerHooks):
                hooks._status.require_usable()
                if hooks._loader() is not None:
                    raise OffloadError(
                        "This optimizer is already wrapped. Change its policy with set_policy()."
                    )

    def load_state_dict(self, optimizer: Optimizer, state_dict: dict[str, Any], **options: Any) -> None:
        if self._library.skips_load_hooks:
            optimizer.load_state_dict(self._before_load(optimizer, state_dict) or state_dict, **options)
            self._after_load(optimizer)
        else:
            self.surround_torchs_loader()
            optimizer.load_state_dict(state_dict, **options)

    def surround_torchs_loader(self) -> None:
        """The user's hooks must see the state dict that they passed, and the state as it ends up."""
        self._pre_load.hooks_dict_ref().move_to_end(self._pre_load.id)  # type: ignore[union-attr]
        self._post_load.hooks_dict_ref().move_to_end(self._post_load.id, last=False)  # type: ignore[union-attr]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._status.require_usable()
        # The wrapper shares these hooks.
        if optimizer is self._inner() and (loader := self._loader()) is not None:
            loader.session.before_inner_step()

    def _tell(self, method: Callable[[Optimizer], None], *_: Any) -> None:
        if (optimizer := self._inner()) is not None:
            method(optimizer)

    def _switch_mode(self, name: str) -> None:
        optimizer, loader, is_training = self._inner(), self._loader(), name == "train"
        if optimizer is None or all(group["train_mode"] == is_training for group in optimizer.param_groups):
            return
        self._status.require_usable()
        method = getattr(type(optimizer), name)
        try:
            with interrupts_deferred():
                switch_mode(loader.session.inventory, method, is_training) if loader else method(optimizer)
        except BaseException as error:
            if any(group["train_mode"] != is_training for group in optimizer.param_groups):
                self._status.damage = f"{name}() stopped halfway ({type(error).__name__}: {error})"
            raise

    def _before_state_dict(self, _optimizer: Optimizer) -> None:
        self._status.require_whole()
        self._status.require_usable()
        patch_async_save()

    def _before_load(self, _optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        self._status.require_open()
        loader = self._loader()
        return loader.before_load(state_dict) if loader is not None else None

    def _after_load(self, _optimizer: Optimizer) -> None:
        self._status.damage = None
        if (loader := self._loader()) is not None:
            loader.after_load()
