"""The calls of the optimizer that one divided step is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from offloadctl.update.foreach import KernelChoice
from offloadctl.update.inner import Group, State, replace_contents
from offloadctl.update.parts import step_idle_groups, step_part


def _snapshot(options: dict[str, Any]) -> dict[str, Any]:
    """A scheduler changes a tensor or a list in place."""
    return {
        key: tree_map_only(Tensor, torch.clone, value) for key, value in options.items() if key != "params"
    }


@dataclass
class Progress:
    """Of one step, whose calls may be made now or later."""

    has_begun: bool = False
    """Whether anything has changed."""


class Calls:
    def __init__(
        self,
        optimizer: Optimizer,
        kernels: KernelChoice,
        kwargs: dict[str, Any],
        after_each: Callable[[Group], None],
    ) -> None:
        self.optimizer = optimizer
        self.last: list[Callable[[], None]] = []
        """What `end` has to do first."""
        self.progress = Progress()
        self._kernels = kernels
        self._kwargs = kwargs
        self._after_each = after_each
        self._changes: dict[int, tuple[Group, Group]] = {}
        """By the id of each group that was stepped: the group, and what the calls changed in their copies."""
        self._snapshots: dict[int, Group] = {}

    def for_later(self, groups: Sequence[Group]) -> "Calls":
        """Calls that nothing the program does from now on can disturb, and that the program cannot see."""
        twin = object.__new__(type(self.optimizer))
        vars(twin).update(vars(self.optimizer))
        later = Calls(twin, self._kernels, _snapshot(self._kwargs), self._after_each)
        later.progress = self.progress
        later._snapshots = {id(group): _snapshot(self._kernels.options(group)) for group in groups}
        return later

    def options(self, group: Group) -> Group:
        return self._snapshots.get(id(group)) or self._kernels.options(group)

    def step(self, group: Group, tensors: Sequence[tuple[Tensor, State]]) -> list[State]:
        options, decoys = self.options(group), self._kernels.decoys(group, tensors)
        self.progress.has_begun = True
        final, states = step_part(self.optimizer, options, [*tensors, *decoys], self._kwargs)
        changes = self._changes.setdefault(id(group), (group, {}))[1]
        changes |= {
            key: value for key, value in final.items() if key != "params" and value is not options.get(key)
        }
        self._after_each(options)
        return states[: len(tensors)]

    def commit(self, param: Tensor, state: State) -> None:
        if state:
            replace_contents(self.optimizer.state[param], state)

    def end(self) -> None:
        """Some optimizers count steps in the group. Each call began from the same count."""
        while self.last:
            self.last.pop()()
        for group, changes in self._changes.values():
            group.update(changes)
        step_idle_groups(self.optimizer, self._changes, self._kwargs)
