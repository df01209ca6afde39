"""In-place operators that an offloaded gradient has been given, and that its blocks have not had.

Note [Edits wait for the bytes]
    Clipping changes every element alike, so it need not fetch the gradient and write it back. The storage
    keeps the operator instead, with a copy of its operand. Its value is then its blocks with the edits made.
    They are made on its memory whenever that is leased or stays, and on each slice that a step reads. They
    are forgotten once that memory is written back. Nothing else may read the blocks of a storage with edits.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors import streams
from offloadctl.tensors.streams import QueuedResult

MULTIPLYING = (Tensor.mul_, torch._foreach_mul_)
Operand = Tensor | float | None


class Edit:
    """An element-wise, in-place function with its scalar operands, as they were when it was called."""

    def __init__(
        self, function: Callable[..., Any], takes_lists: bool, dtype: torch.dtype, operands: Sequence[Operand]
    ) -> None:
        self.dtype = dtype
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        self.is_alike_on_any_device = all(tensor.dtype == dtype for tensor in tensors)
        """A GPU rounds an operand of another dtype before it multiplies, and a CPU does not."""
        self._function, self._takes_lists = function, takes_lists
        self._operands = [QueuedResult(o.clone()) if isinstance(o, Tensor) else o for o in operands]

    def _own_operands(self) -> list[Operand]:
        return [each.get() if isinstance(each, QueuedResult) else each for each in self._operands]

    @cached_property
    def _operands_on_host(self) -> list[Operand]:
        return [each.cpu() if isinstance(each, Tensor) else each for each in self._own_operands()]

    @cached_property
    def factor(self) -> float | None:
        """If it multiplies by a number of its own dtype."""
        if self._function not in MULTIPLYING or not self.is_alike_on_any_device:
            return None
        (operand,) = self._operands_on_host
        return float(operand) if isinstance(operand, Tensor) else None

    def bound_to(self, data: Tensor) -> Callable[[], object]:
        """The call that makes it on these flat bytes."""
        values = data.view(self.dtype)
        operands = self._operands_on_host if data.is_cpu else self._own_operands()
        return partial(self._function, [values] if self._takes_lists else values, *operands)


class Edits:
    """Those of one storage. See Note [Edits wait for the bytes]."""

    def __init__(self) -> None:
        self.waiting: tuple[Edit, ...] = ()
        self.made_count = 0
        """How many of them its memory has had."""
        self._stream: torch.Stream | None = None

    def make(self, data: Tensor) -> None:
        """Bring the storage's memory up to date, for the current stream."""
        self._stream = streams.follow(self._stream) or streams.current_stream(data.device)
        for edit in self.waiting[self.made_count :]:
            call = edit.bound_to(data)
            # No Python runs between these two, so an interrupt cannot have it made twice.
            self.made_count += 1
            call()

    def wait(self) -> None:
        """Before the guard is lifted, after which nothing would order another stream's reads."""
        if self._stream is not None:
            self._stream.synchronize()
