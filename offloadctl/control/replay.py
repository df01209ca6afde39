"""Remembers what a forward and backward pass changes, so that one that failed can be run again."""

import gc
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from offloadctl.tensors.aliases import collectives_started
from offloadctl.tiers.tiers import HOST


def _random_restorers(devices: Iterable[torch.device]) -> Iterator[Callable[[], object]]:
    """Yield a function for each random generator, which puts it back to its present state."""
    yield partial(torch.set_rng_state, torch.get_rng_state())
    yield partial(random.setstate, random.getstate())
    if numpy_random := sys.modules.get("numpy.random"):
        yield partial(numpy_random.set_state, numpy_random.get_state())
    for device in set(devices) - {HOST}:
        module = torch.get_device_module(device)
        yield partial(module.set_rng_state, module.get_rng_state(device), device)


class AllModules:
    """Keeps a weak set of every module in the process.

    A pass may run any of them, also compiled or past its hooks, and train another optimizer's weights.
    """

    def __init__(self) -> None:
        self.found = found = weakref.WeakSet(o for o in gc.get_objects() if issubclass(type(o), nn.Module))
        for register in (
            register_module_buffer_registration_hook,
            register_module_parameter_registration_hook,
        ):
            weakref.finalize(self, register(lambda module, *_: found.add(module)).remove).atexit = False


def _is_packed(buffer: Tensor) -> bool:
    """Whether a buffer holds quantised weights or a mask. Copying those could double the model's memory."""
    is_narrow = buffer.element_size() == 1 or buffer.dtype in (torch.int16, torch.int32)
    return is_narrow and buffer.numel() > 1 << 16 and not buffer.is_inference()


class _Buffers:
    """A snapshot of modules' buffers. Of packed ones, only the version is kept."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            (module, name, buffer, buffer if _is_packed(buffer) else buffer.detach().clone())
            for module in modules
            for name, buffer in vars(module).get("_buffers", {}).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        self.uncopied = [
            (buffer, buffer._version) for _, _, buffer, values in self._saved if values is buffer
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._saved:
            is_fixed = values is buffer or buffer.is_meta or buffer.is_inference() or buffer.is_sparse
            if buffer.shape != values.shape:
                buffer.data = values.clone()
            elif not (is_fixed or torch.equal(buffer, values)):
                buffer.data.copy_(values)
            module._buffers[name] = buffer


class Replay:
    """A snapshot of the gradients, buffers and random state before a pass."""

    def __init__(
        self,
        params: Iterable[Tensor],
        zeroed: "Zeroed",
        model: nn.Module | None,
        all_modules: Iterable[nn.Module],
    ) -> None:
        own_params, own_modules = list(params), set(() if model is None else model.modules())
        modules = own_modules.union(all_modules)
        others = (
            p for module in modules for p in vars(module).get("_parameters", {}).values() if p is not None
        )
        self._params = list(
            {id(p): p for p in (*own_params, *others) if p.requires_grad and p.is_leaf}.values()
        )
        self._zeroed = zeroed
        self._restorers = list(_random_restorers(p.device for p in self._params if not p.is_meta))
        self._buffers = _Buffers(m for m in modules if m in own_modules or vars(m).get("training"))
        self._collectives = collectives_started()
        # Weak, because the pass may well begin by freeing these.
        grads = {id(param): param.grad for param in self._params if param.grad is not None}
        self._sums = {key: (weakref.ref(g), g._version) for key, g in grads.items() if g not in zeroed}
        self._zeros = {key: weakref.ref(grad) for key, grad in grads.items() if grad in zeroed}
        self._has_added_to_a_sum = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice whether the pass in this block adds to the gradients of earlier passes."""
        with ExitStack() as hooks:
            for param in self._params:
                if id(param) in self._sums:
                    hooks.enter_context(param.register_hook(partial(self._before_accumulating, param)))
            yield

    def _is_sum(self, param: Tensor) -> bool:
        """Whether the parameter still has the gradient that earlier passes left it."""
        entry = self._sums.get(id(param))
        if entry is None or param.grad is None or entry[0]() is not param.grad:
            return False
        if param.grad in self._zeroed:
            self._zeros[id(param)] = self._sums.pop(id(param))[0]
        return id(param) in self._sums

    def _before_accumulating(self, param: Tensor, _incoming: Tensor) -> None:
        self._has_added_to_a_sum |= self._is_sum(param)

    def obstacle(self) -> str | None:
        """Return why the pass cannot be run again, or None if it can."""
        grads = [(param, param.grad) for param in self._params if param.grad is not None]
        if self._has_added_to_a_sum:
            return "it had begun to add to the gradients of earlier passes"
        if any(self._is_sum(param) and grad._version != self._sums[id(param)][1] for param, grad in grads):
            return "it had changed the gradients of earlier passes"
        if any(buffer._version != version for buffer, version in self._buffers.uncopied):
            return "it had changed a buffer that is too large to keep a copy of"
        if self._collectives is not None:
            is_reducing = any(grad not in self._zeroed and not self._is_sum(param) for param, grad in grads)
            if is_reducing or collectives_started() != self._collectives:
                return "other ranks are waiting on its collectives"
        return None

    def rewind(self) -> None:
        """Undo what the failed pass has changed."""
        for param in self._params:
            is_sum = self._is_sum(param)
            zeros = self._zeros[id(param)]() if id(param) in self._zeros else None
            if zeros is not None and id(zeros) == id(param.grad):
                zeros.zero_()
            elif not is_sum:
                param.grad = None
        self._buffers.restore()
        for restore in self._restorers:
            restore()


class Zeroed:
    """The gradients that `zero_grad(set_to_none=False)` cleared, for as long as they stay zero."""

    def __init__(self) -> None:
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def note(self, params: Iterable[Tensor]) -> None:
        grads = (param.grad for param in params if param.grad is not None)
        self._versions = {id(grad): (weakref.ref(grad), grad._version) for grad in grads}

    def __contains__(self, grad: Tensor | None) -> bool:
        entry = self._versions.get(id(grad))
        return grad is not None and entry is not None and entry[0]() is grad and entry[1] == grad._version
