"""Installs and removes what watches memory between steps: the monitor thread, and the hooks."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from offloadctl.control.input_watch import InputWatch
from offloadctl.control.own_modules import OwnModules
from offloadctl.errors import OffloadError
from offloadctl.memory.ledger import Bytes
from offloadctl.tensors import compiled_buffers, operator_hook
from offloadctl.tensors.aliases import is_in_backward
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.global_hook import global_hook
from offloadctl.tiers.background import BackgroundThread, is_exiting

_logger = logging.getLogger("offloadctl")


class Refusing(Protocol):
    """What `Watch` calls of `Refusals`, which imports this module."""

    def before_operator(self, name: str, nbytes: int) -> None: ...

    def before_compiled_buffer(self, nbytes: int, reserve: Callable[[Bytes, str], None]) -> None: ...

    def before_unwatched_pass(self) -> None: ...


class Watched(Protocol):
    """What `Watch` calls of `Pressure`, which imports this module."""

    @property
    def refusals(self) -> Refusing: ...

    def monitor(self) -> float:
        """Take a sample on the monitor's thread, and return the seconds until the next."""

    def before_weights(self, weights: Iterable[Tensor | None]) -> None: ...

    def before_module(self, module: torch.nn.Module, inputs: tuple[object, ...], is_ours: bool) -> None: ...

    def after_gradient(self, param: Tensor) -> None: ...

    def reserve(self, needed: Bytes, when: str) -> None: ...

    def weights(self) -> Sequence[Tensor]: ...


class Watch:
    """Forwards samples and hook calls to its subject, which it holds weakly.

    Hooks exist only while memory is near a limit, since they slow every module down.
    """

    def __init__(self, subject: Watched, on_drop: weakref.WeakMethod[Callable[[], None]]) -> None:
        """The monitor calls `on_drop` if the subject goes without being stopped. A destructor could not."""
        self._on_drop = on_drop
        self._subject = weakref.ref(subject)
        self._pid = os.getpid()
        self._training_thread = threading.get_ident()
        self._backward_hooks: dict[int, RemovableHandle] = {}
        self.own = OwnModules(subject.weights())
        self.input_watch = InputWatch(
            self.own, self._before_unwatched_pass, self._before_largest_input, self._arm_for_input
        )
        self._is_in_unwatched_pass = False
        self._hooks_lock = threading.Lock()
        self._stopped = threading.Event()
        self._monitor = BackgroundThread("offloadctl-monitor", self._run, self._stopped.set)

    def start(self) -> None:
        if not is_exiting():
            self._monitor.start()

    def _run(self) -> None:
        delay_seconds = 0.0
        while not self._stopped.wait(delay_seconds) and (subject := self._subject()) is not None:
            try:
                delay_seconds = subject.monitor()
            except (OffloadError, MemoryError, OSError, RuntimeError) as error:
                # If it matters, the training thread meets the same error, and can raise it.
                _logger.debug("The monitor could not act: %s", error)
                delay_seconds = 1.0
            del subject
        if self._subject() is None and not is_exiting() and (on_drop := self._on_drop()):
            on_drop()

    def arm(self) -> None:
        """Install the forward hook, from any thread. Backward hooks follow at the next forward pass."""
        with self._hooks_lock:
            if not self._stopped.is_set():
                global_hook.add(self._before_module)
                if self._is_in_unwatched_pass:  # If it is compiled whole, no hook will follow.
                    self.watch_compiled_code()

    def track_weights(self, weights: Sequence[Tensor] | None) -> None:
        """Have the inputs of these weights' modules watched far from a limit too. None turns that off."""
        if weights is not None:
            self.own.follow(weights)
        self.input_watch.track_weights(weights)

    def watch_operators(self) -> None:
        """Report this thread's large operators to `Refusals`, until the next step."""
        operator_hook.add(self._before_operator)

    def watch_compiled_code(self) -> None:
        """Report the buffers of compiled code to `Refusals`, until the next step."""
        compiled_buffers.add(self._before_compiled_buffer, self._training_thread)

    def _stop_watching_allocations(self) -> None:
        operator_hook.remove(self._before_operator)
        with self._hooks_lock:
            self._is_in_unwatched_pass = False
            compiled_buffers.remove(self._before_compiled_buffer)

    def after_step(self, is_near_limit: bool) -> None:
        """Install the full hooks for the next iteration if a limit is near, and else only the light one."""
        self._training_thread = threading.get_ident()
        self._stop_watching_allocations()
        if is_near_limit:
            self.input_watch.stop()
            self.arm()
            self._hook_backward()
        else:
            self._disarm()
            self.input_watch.start()

    def _hook_backward(self) -> None:
        if (subject := self._subject()) is not None:
            self.own.follow(weights := subject.weights())
            self.hook_gradients(weight for weight in weights if weight.requires_grad)

    def hook_gradients(self, trainable: Iterable[Tensor]) -> None:
        """Add a backward hook to each of these parameters that has none yet."""
        hooks = self._backward_hooks
        for param in trainable:
            if id(param) not in hooks and not is_lazy(param) and param.is_leaf:
                hooks[id(param)] = param.register_post_accumulate_grad_hook(self._after_gradient)

    def _disarm(self) -> None:
        with self._hooks_lock:
            global_hook.remove(self._before_module)
        while self._backward_hooks:
            self._backward_hooks.popitem()[1].remove()

    def _before_module(
        self, module: torch.nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]
    ) -> None:
        # On a GPU, a checkpoint is recomputed on autograd's own thread.
        if threading.get_ident() != self._training_thread and not is_in_backward():
            return
        self.input_watch.note_input(module, inputs, weights)
        if not self._backward_hooks:
            self._hook_backward()
        if (subject := self._subject()) is not None:
            # The hook sees every module in the process, and must fail no other model than this one.
            if self.own.has_any(weights):
                subject.before_weights(weights)
            subject.before_module(module, inputs, self.own.includes(module, weights))

    def _before_unwatched_pass(self) -> None:
        if threading.get_ident() == self._training_thread and (subject := self._subject()) is not None:
            self._is_in_unwatched_pass = True
            subject.refusals.before_unwatched_pass()

    def _before_largest_input(self) -> None:
        if threading.get_ident() == self._training_thread:
            self.watch_operators()

    def _arm_for_input(
        self, module: torch.nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]
    ) -> None:
        self.input_watch.stop()
        self.arm()
        self._before_module(module, inputs, weights)

    def _before_operator(self, name: str, nbytes: int) -> None:
        if (subject := self._subject()) is not None:
            subject.refusals.before_operator(name, nbytes)

    def _before_compiled_buffer(self, nbytes: int) -> None:
        if (subject := self._subject()) is not None:
            subject.refusals.before_compiled_buffer(nbytes, subject.reserve)

    @untraced
    def _after_gradient(self, param: Tensor) -> None:
        if not torch.compiler.is_compiling() and (subject := self._subject()) is not None:
            subject.after_gradient(param)

    def stop(self, wait: bool) -> None:
        if os.getpid() != self._pid:
            return  # The monitor may have held a lock at the fork, which nobody here would release.
        self._stopped.set()
        self._disarm()
        self.input_watch.track_weights(None)
        self._stop_watching_allocations()
        operator_hook.uninstall_if_idle()
        if wait:
            self.wait_for_monitor()

    def wait_for_monitor(self, most_seconds: float | None = None) -> None:
        self._monitor.wait_for_end(most_seconds)
