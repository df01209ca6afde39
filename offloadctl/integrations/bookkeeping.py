"""What a trainer's failed pass has changed besides the model, which `opt.run` does not put back."""

from collections import deque
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

# TRL keeps its metrics in lists, two dicts deep. A longer dict is data, and would take long to copy.
_DEEPEST, _LONGEST_DICT = 3, 1000


class Bookkeeping:
    """What a trainer has counted and collected so far. A pass that failed must not add to it."""

    def __init__(self, *namespaces: object) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        for namespace in namespaces:
            self._note(namespace, _DEEPEST)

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


def versions(inputs: object) -> list[int]:
    values = dict(inputs) if hasattr(inputs, "keys") else inputs  # type: ignore[call-overload]
    return [
        leaf._version for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_inference()
    ]
