"""Learns the order in which a model touches its tensors."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from offloadctl.tensors.storage import ManagedStorage

_LONGEST_LOOK_AHEAD = 32
# A fixed model needs a few: forward, recomputation, backward and clipping. Routed experts keep adding.
_MOST_LINKS_PER_STORAGE = 16


class Timeline:
    """Predicts from the last two tensors, which tells a forward pass from a backward one."""

    def __init__(self) -> None:
        self._last_two: tuple[Hashable, Hashable] = (None, None)
        self._next: OrderedDict[tuple[Hashable, Hashable], Hashable] = OrderedDict()
        """The least recently followed first."""
        self._storages: weakref.WeakValueDictionary[Hashable, ManagedStorage] = weakref.WeakValueDictionary()

    def note(self, storage: ManagedStorage) -> None:
        self._storages[storage.role] = storage
        if storage.role != self._last_two[1]:
            self._next[self._last_two] = storage.role
            self._next.move_to_end(self._last_two)
            self._last_two = (self._last_two[1], storage.role)
            if len(self._next) > _MOST_LINKS_PER_STORAGE * len(self._storages):
                self._next.popitem(last=False)

    def succeed(self, storage: ManagedStorage) -> None:
        """A new storage takes over its role's place in the order."""
        self._storages[storage.role] = storage

    def ahead(self) -> Iterator[ManagedStorage]:
        last_two = self._last_two
        for _ in range(_LONGEST_LOOK_AHEAD):
            if (role := self._next.get(last_two)) is None:
                return
            last_two = (last_two[1], role)
            if (storage := self._storages.get(role)) is not None:
                yield storage
