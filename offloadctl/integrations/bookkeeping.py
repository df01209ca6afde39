"""What a trainer's failed pass has changed besides the model, which `opt.run` does not put back."""

from collections import UserDict, deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

# TRL keeps its metrics in lists, two dicts deep. A longer dict or list is data, and would take long to copy.
_DEEPEST, _LONGEST = 3, 1000


class Bookkeeping:
    """What a trainer has counted and collected so far. A pass that failed must not add to it."""

    def __init__(self, *namespaces: object) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._counters: list[tuple[Tensor, int, Tensor]] = []
        for namespace in namespaces:
            self._note(namespace, _DEEPEST)

    def _note(self, value: Any, depth: int) -> None:
        if isinstance(value, UserDict):  # Such as a tokenizer's batch.
            value = value.data
        if isinstance(value, list) and len(value) > _LONGEST:
            self._lengths.append((value, len(value)))
        elif isinstance(value, list | deque):
            self._copies.append((value, list(value)))
        elif isinstance(value, dict) and len(value) <= _LONGEST:
            self._copies.append((value, dict(value)))
            for child in value.values() if depth else ():
                self._note(child, depth - 1)
        elif type(value) is Tensor and value.numel() == 1 and not value.is_inference():
            self._counters.append((value, value._version, value.detach().clone()))

    def restore(self) -> None:
        for items, length in self._lengths:
            del items[length:]
        for container, contents in self._copies:
            if _identities(container) != _identities(contents):
                container.clear()
                container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for counter, version, count in self._counters:
            if counter._version != version:
                counter.detach().copy_(count)


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


def watch_for_edits(inputs: object) -> Callable[[], bool]:
    """The result says whether a tensor that the batch holds now has been changed in place since."""
    values = dict(inputs) if hasattr(inputs, "keys") else inputs  # type: ignore[call-overload]
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_inference()]
    versions = [tensor._version for tensor in tensors]
    return lambda: [tensor._version for tensor in tensors] != versions
