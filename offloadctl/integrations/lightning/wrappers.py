"""Finds the wrapper of an optimizer that Lightning holds.

Under the launcher, Lightning keeps the program's own optimizer, and gets the wrapper only for a step, a save
or a load. So schedulers, callbacks and the names in the logs stay as they are.
"""

import weakref
from typing import Any

from offloadctl.integrations.trainers import wrapper_in
from offloadctl.optimizer import AdaptiveOffload

unseen: "weakref.WeakValueDictionary[int, AdaptiveOffload]" = weakref.WeakValueDictionary()
"""The launcher's, by the id of the optimizer within."""


def own(optimizer: Any) -> Any:
    """Without a `LightningOptimizer` around it. By name, since two packages have the class."""
    is_lightnings = any(cls.__name__ == "LightningOptimizer" for cls in type(optimizer).__mro__)
    return optimizer._optimizer if is_lightnings else optimizer


def for_lightning(optimizer: Any) -> Any:
    """What Lightning is to use in its place."""
    return unseen.get(id(own(optimizer)), optimizer)


def for_the_program(optimizer: Any) -> Any:
    """The reverse: the optimizer that its hooks know."""
    is_unseen = isinstance(optimizer, AdaptiveOffload) and id(optimizer.optimizer) in unseen
    return optimizer.optimizer if is_unseen else optimizer


def wrapper_of(optimizer: Any) -> AdaptiveOffload | None:
    """Whoever has made it: the launcher, the program, or the hook on DeepSpeed."""
    return wrapper_in(own(for_lightning(optimizer)))


def wrappers_of(strategy: Any) -> list[AdaptiveOffload]:
    return [opt for opt in map(wrapper_of, strategy.optimizers) if opt is not None]
