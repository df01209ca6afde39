"""The places where offloadctl steps in around torch.compile. Plain calls see no change.

Note [One way in]
    A module, its `forward` or a function may be compiled, before the wrapper exists or after. All of them
    are called through one closure of Dynamo's, which exists many times over and cannot be patched. It does
    ask its context for hooks to enter, and its last act is to put back the handler of frames. So the first
    of those opens a region, and the second ends it: the hooks' own exits are skipped by some errors.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import FrameType
from typing import Any, TypeVar

import torch

from offloadctl.tensors.aliases import is_in_backward

F = TypeVar("F", bound=Callable[..., Any])
AroundCall = Callable[[Callable[..., Any], tuple[Any, ...]], AbstractContextManager[object]]
"""Takes the function that was compiled, and all arguments of this call."""
AroundBackward = Callable[[Sequence[Any]], AbstractContextManager[object]]
"""Takes the saved tensors and the gradients. It must keep none that the graph would free on its way."""

_HOOKS = "enter_exit_hooks"


@dataclass
class _Region:
    frame: FrameType
    exits: ExitStack
    has_begun: bool = False


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.regions: list[_Region] = []


_thread = _ThisThread()


def untraced(function: F) -> F:
    """For what torch calls back between two graphs: the compiler leaves it alone, with all that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def compiler_fuses() -> bool:
    """Whether a function given to `torch.compile` now would run as Inductor's fused kernels."""
    dynamo: Any = import_module("torch._dynamo")
    stance = dynamo.eval_frame._stance
    is_on = stance.stance in ("default", "fail_on_recompile") and not dynamo.config.disable
    return is_on and stance.backend in (None, "inductor") and _leads_to_inductor(torch.compile)


@cache
def _leads_to_inductor(compile_: Callable[..., Any]) -> bool:
    """The environment may disable it, and programs replace it. Only Inductor has a configuration to show."""
    return getattr(compile_(lambda: None), "get_compiler_config", lambda: None)() is not None


def _open_region(around: AroundCall) -> Callable[[], None]:
    frame = sys._getframe(1)
    if frame.f_code.co_name == "<listcomp>" and frame.f_back:  # Before Python 3.12.
        frame = frame.f_back
    # An export's graph is not run here, and calls operators when it is.
    if frame.f_code.co_name == "compile_wrapper" and not (names := frame.f_locals)["self"].export:
        exits = ExitStack()
        exits.enter_context(around(names["fn"], (*names["args"], *names["kwargs"].values())))
        _thread.regions.append(_Region(frame, exits))
    return lambda: None


def _set_handler(set_handler: Callable[[object], object], handler: object) -> object:
    """The closure calls this twice: just before the compiled function, and last of all."""
    if (regions := _thread.regions) and regions[-1].frame is sys._getframe(1):
        if regions[-1].has_begun:
            regions.pop().exits.close()
        else:
            regions[-1].has_begun = True
    return set_handler(handler)


def _hooks_with(first: Callable[[], object]) -> property:
    """On the class, it also reaches the contexts that exist already."""

    def get(context: object) -> object:
        # First, since no other hook would be undone if it raised.
        if first not in (hooks := vars(context)[_HOOKS]):
            hooks.insert(0, first)
        return hooks

    return property(get, lambda context, hooks: vars(context).update({_HOOKS: hooks}))


def _call_graph(
    around: AroundBackward,
    call: Callable[..., Any],
    f: object,
    args: Sequence[Any],
    *more: Any,
    **kwargs: Any,
) -> Any:
    # A forward graph's region has seen to it.
    with around(args) if is_in_backward() else nullcontext():
        return call(f, args, *more, **kwargs)


@cache
def surround_compiled_code(around_call: AroundCall, around_backward: AroundBackward) -> None:
    """For good. See Note [One way in]."""
    frames: Any = import_module("torch._dynamo.eval_frame")
    frames._maybe_set_eval_frame = partial(_set_handler, frames._maybe_set_eval_frame)
    setattr(frames.OptimizeContext, _HOOKS, _hooks_with(partial(_open_region, around_call)))
    runtime: Any = import_module("torch._functorch._aot_autograd.runtime_wrappers")
    runtime.call_func_at_runtime_with_args = partial(
        untraced(_call_graph), around_backward, runtime.call_func_at_runtime_with_args
    )
