"""Tells how much RAM Inductor's code is about to take, since no module or operator is called inside it.

That code allocates every buffer through one global name, and between its kernels. The name is bound to a
function of this file while somebody listens, which the compiler has no check on. So sizes are exact, also
dynamic ones and backward's, and nothing is compiled again.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors.aliases import touch_pages
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.operator_hook import LEAST_BYTES
from offloadctl.tensors.operators import tensors_in

Listener = Callable[[int], None]

_guards: Any = torch._C._dynamo.guards
_allocate = _guards._empty_strided_cpu
_NAME = "empty_strided_cpu"

_listeners: dict[Listener, int] = {}
"""Each with its thread."""
_untold_bytes = 0
"""Small buffers are told of only as they add up."""
os.register_at_fork(after_in_child=_listeners.clear)


@untraced
def _allocate_and_tell(*args: Any) -> Tensor:
    global _untold_bytes
    buffer: Tensor = _allocate(*args)
    _untold_bytes += (nbytes := buffer.nbytes)
    if _untold_bytes >= LEAST_BYTES:
        _untold_bytes = 0
        for listener, thread in list(_listeners.items()):
            if thread == threading.get_ident():
                listener(nbytes)
        # One kernel may fill several, and the next reading has to show this one.
        touch_pages(buffer)
    return buffer


def operands() -> list[Tensor]:
    """From a listener: the tensors that the running code has yet to hand to its kernels, unguarded."""
    tensors: list[Tensor] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _NAME in frame.f_globals and frame.f_code.co_name != "<module>":
            tensors += tensors_in((names := frame.f_locals).values())
            if isinstance(names, dict):  # Before Python 3.13 it is a copy, which would keep buffers alive.
                names.clear()
    return tensors


def _bind(allocate: Callable[..., Tensor]) -> None:
    """In the code that is loaded, and for code that is yet to be."""
    _guards._empty_strided_cpu = allocate
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    for module in list(cache.modules) if cache else ():
        if _NAME in vars(module):
            setattr(module, _NAME, allocate)


def add(listener: Listener, thread: int) -> None:
    """For the buffers of that thread."""
    if not _listeners:
        _bind(_allocate_and_tell)
    _listeners[listener] = thread


def remove(listener: Listener) -> None:
    if _listeners.pop(listener, None) and not _listeners:
        _bind(_allocate)
