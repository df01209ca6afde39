"""One forward pre-hook on every module in the process, which torch.compile never gets to see.

The compiler would trace it, compile again whenever it comes or goes, and warn about it.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from offloadctl.tensors.compiler import untraced

Listener = Callable[[nn.Module, tuple[object, ...], Iterable[Tensor | None]], None]
"""Takes a module that is about to run, its inputs, and the weights that no later call will be told of."""


class _GlobalHook:
    def __init__(self) -> None:
        self._listeners: dict[Listener, None] = {}
        self._handle: RemovableHandle | None = None
        self._hiders = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        # Reentrant, because the collector may end a listener at any moment.
        self._lock = threading.RLock()

    def add(self, listener: Listener) -> None:
        _keep_torch_from_warning()
        with self._lock:
            self._listeners[listener] = None
            self._update()

    def remove(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.pop(listener, None)
            self._update()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        self._add_hiders(1)
        try:
            yield
        finally:
            self._add_hiders(-1)

    def _add_hiders(self, count: int) -> None:
        with self._lock:
            self._hiders += count
            self._update()

    def _update(self) -> None:
        is_wanted = bool(self._listeners) and not self._hiders
        if is_wanted and self._handle is None:
            self._handle = modules.register_module_forward_pre_hook(self._before_module)
        elif not is_wanted and self._handle is not None:
            handle, self._handle = self._handle, None
            handle.remove()

    def _before_module(self, module: nn.Module, inputs: tuple[object, ...]) -> None:
        # A tracer would record every question that is put to a tensor.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
            self.announce(module, inputs, module._parameters.values())

    def announce(
        self, module: nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]
    ) -> None:
        for listener in list(self._listeners):
            listener(module, inputs, weights)


global_hook = _GlobalHook()


@cache
def _keep_torch_from_warning() -> None:
    """A compiled module warns that global hooks run once more for it, which does this one no harm."""
    namespace: Any = modules
    has_any = namespace._has_any_global_hook

    @untraced
    def has_others() -> object:
        if torch.compiler.is_compiling():
            return has_any()
        with global_hook.hidden():
            return bool(has_any())

    namespace._has_any_global_hook = has_others
