"""Repeats a `training_step` of Hugging Face's Trainer that has run out of memory, as `opt.run` does."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from offloadctl.integrations.accelerate import engine_of
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.inner import replaced

# TRL keeps its metrics in lists, two dicts deep. A longer dict is data, and would take long to copy.
_DEEPEST, _LONGEST_DICT = 3, 1000


class _Bookkeeping:
    """What a trainer has counted and collected so far. A pass that failed must not add to it."""

    def __init__(self, trainer: Any) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._note(vars(trainer), _DEEPEST)
        self._note(vars(trainer.state), _DEEPEST)

    def _note(self, value: object, depth: int) -> None:
        if isinstance(value, list):
            self._lengths.append((value, len(value)))
        elif isinstance(value, deque):
            self._copies.append((value, list(value)))
        elif isinstance(value, dict) and len(value) <= _LONGEST_DICT:
            self._copies.append((value, dict(value)))
            for child in value.values() if depth else ():
                self._note(child, depth - 1)

    def restore(self) -> None:
        for items, length in self._lengths:
            del items[length:]
        for container, contents in self._copies:
            if _identities(container) != _identities(contents):
                container.clear()
                container.extend(contents) if isinstance(container, deque) else container.update(contents)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _versions(inputs: object) -> list[int]:
    values = dict(inputs) if hasattr(inputs, "keys") else inputs  # type: ignore[call-overload]
    return [
        leaf._version for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_inference()
    ]


def run_pass(
    opt: AdaptiveOffload,
    step: Callable[..., Any],
    trainer: Any,
    model: Any,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    engine = engine_of(trainer.accelerator)
    # These engines follow a pass module by module, and could not begin it again.
    if engine == "FSDP2" or (engine == "DeepSpeed" and trainer.model_wrapped.zero_optimization_stage() == 3):
        with opt._session.explaining_passes():
            return step(model, inputs, *args, **kwargs)
    bookkeeping, versions = _Bookkeeping(trainer), _versions(inputs)
    has_failed = zero_has_gradients = False

    def zero_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal zero_has_gradients
        zero_has_gradients = True
        return backward(*args, **kwargs)

    def attempt() -> Any:
        nonlocal has_failed
        if has_failed:
            bookkeeping.restore()
        try:
            return step(model, copy.copy(inputs), *args, **kwargs)  # A loss may pop the labels.
        except (RuntimeError, MemoryError):
            has_failed = True
            if zero_has_gradients or _versions(inputs) != versions:
                with opt._session.explaining_passes():  # `run` lets an explained error through.
                    raise
            raise

    with ExitStack() as patches:
        if engine == "DeepSpeed":
            backward = trainer.model_wrapped.backward
            patches.enter_context(replaced(trainer.model_wrapped, backward=zero_backward))
        return opt.run(attempt)
