"""Counts the backward passes of an iteration, and so foresees which one is the last."""

from collections import Counter

from torch import Tensor

from offloadctl.tensors.aliases import is_in_backward


class Passes:
    """Counts each weight's gradients, since a reentrant checkpoint runs one backward pass within another."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        """The number of gradients in this iteration, by the id of each weight."""
        self._last_count = 0

    def note(self, param: Tensor) -> None:
        # A scaler's widening makes gradients too.
        self._counts[id(param)] += is_in_backward()

    def end_iteration(self) -> None:
        # Most weights have the true number. A shared one may have more, and an expert fewer.
        usual = Counter(self._counts.values()).most_common(1)
        self._last_count, self._counts = usual[0][0] if usual else 0, Counter()

    @property
    def have_begun(self) -> bool:
        return bool(self._counts)

    @property
    def are_accumulated(self) -> bool:
        return self._last_count > 1

    def is_last(self, param: Tensor) -> bool:
        """Whether the gradient that this weight has just got is final, if this iteration is like the last."""
        return self._counts[id(param)] == self._last_count
