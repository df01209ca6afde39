"""The norms of a gradient, taken just before it leaves its device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offloadctl.tensors.streams import QueuedResult

# Clipping asks for one, and logging for another.
_MOST_NORMS = 4


class Norm(NamedTuple):
    """One way to ask for a norm, with all that its rounding depends on."""

    function: Callable[..., Any]
    takes_lists: bool
    args: tuple[object, ...]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    threads: int

    def of(self, data: Tensor) -> Tensor:
        values = data.view(self.dtype).as_strided(self.shape, self.strides)
        norm = self.function([values] if self.takes_lists else values, *self.args)
        return norm[0] if self.takes_lists else norm  # type: ignore[no-any-return]


def threads_for(tensor: Tensor) -> int:
    return torch.get_num_threads() if tensor.is_cpu else 0


class Norms:
    """It takes those that the program asked of this gradient, or of the parameter's last one."""

    def __init__(self, expected: Sequence[Norm]) -> None:
        self.asked: list[Norm] = []
        self._expected = expected
        self._values: dict[Norm, QueuedResult] = {}

    def note(self, norm: Norm) -> None:
        if norm not in self.asked:
            self.asked[:] = [norm, *self.asked][:_MOST_NORMS]

    def take(self, data: Tensor) -> None:
        """From all the gradient's bytes."""
        for norm in (*self.asked, *self._expected):
            is_possible = norm.threads == threads_for(data) and _nbytes(norm) == len(data)
            if is_possible and norm not in self._values:
                self._values[norm] = QueuedResult(norm.of(data))

    def answer(self, norm: Norm) -> Tensor | None:
        value = self._values.get(norm)
        return None if value is None else value.get().clone()

    def forget(self) -> None:
        """The gradient changes."""
        self._values.clear()


def _nbytes(norm: Norm) -> int:
    return torch.Size(norm.shape).numel() * norm.dtype.itemsize
