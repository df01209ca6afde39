"""Keeps gradients that are accumulated on a GPU out of the segments that the next pass needs.

Autograd would put them where the logits have just been, and the next logits would need segments of their
own. State has to leave for the rest of those. See Note [Lasting memory has its own segments].
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from offloadctl.tensors.aliases import has_storage
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tiers.gpu_pool import lasting


@untraced
def _moved(weight: "weakref.ref[Tensor]", gradient: Tensor | None) -> Tensor | None:
    """Copy a weight's first gradient into the pool for lasting memory. Autograd then keeps that copy."""
    param = weight()
    if torch.compiler.is_compiling() or param is None or gradient is None or param.grad is not None:
        return None
    is_plain = is_manageable(gradient) and has_storage(gradient) and not torch.is_grad_enabled()
    if is_plain and gradient.stride() == param.stride():
        with suppress(torch.OutOfMemoryError):
            return lasting(gradient.device, partial(torch.empty_like, gradient)).copy_(gradient)
    return None


def _remove(hooks: dict[int, RemovableHandle]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


class LastingGradients:
    def __init__(self) -> None:
        self._hooks: dict[int, RemovableHandle] = {}
        """The gradient hooks, by the id of each weight."""
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def keep_for(self, weights: Iterable[Tensor]) -> None:
        """Give the gradients of these weights, and of no others, their own segments from the next pass on."""
        wanted = {id(weight): weight for weight in weights}
        if wanted.keys() != self._hooks.keys():
            _remove(self._hooks)
            for key, weight in wanted.items():
                hook = unserializable_hook(partial(_moved, weakref.ref(weight)))
                self._hooks[key] = weight.register_hook(hook)
