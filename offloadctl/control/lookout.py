"""Looks at the size of each pass's input, under a limit on RAM that the policy sets.

Far from it, the monitor sees memory grow in time to start the hooks. But one operator can take all that is
left at once, and so can code that calls no module.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from offloadctl.control.layer_outputs import output_bytes
from offloadctl.control.own_modules import OwnModules
from offloadctl.memory.headroom import NEAR_LIMIT_BYTES
from offloadctl.tensors.aliases import is_in_backward
from offloadctl.tensors.global_hook import Listener, global_hook
from offloadctl.tensors.operators import tensors_in
from offloadctl.tensors.predicates import is_dense_and_real
from offloadctl.update.inventory import LIVE_COPIES

MOST_COPIES = 2 * LIVE_COPIES
"""Of the logits, that a loss is expected to hold at once. Smoothing and distillation add some."""


def _count_elements(inputs: Iterable[object]) -> int:
    count = 0
    for each in inputs:
        if isinstance(each, Tensor):
            count += each.numel()
        elif isinstance(each, list | tuple | dict):
            count += sum(map(Tensor.numel, tensors_in(each.values() if isinstance(each, dict) else each)))
    return count


class Lookout:
    def __init__(
        self,
        own: OwnModules,
        on_pass: Callable[[], None],
        on_record: Callable[[], None],
        on_large_input: Listener,
    ) -> None:
        self._own = own
        self._on_pass, self._on_record, self._on_large_input = on_pass, on_record, on_large_input
        self._has_weights = False
        self._most_elements: dict[type, int] = {}
        """In the positional inputs of any of the model's modules of each class."""
        self._other_ids: set[int] = set()
        """Of modules that have no weights, or another model's."""

    def look_after(self, weights: Sequence[Tensor] | None) -> None:
        """In place of any earlier ones. With None, it leaves no trace."""
        self.stop()
        self._other_ids.clear()
        self._own.measure(weights or ())
        self._has_weights = weights is not None and self._own.widest > 0

    def start(self) -> None:
        if self._has_weights:
            global_hook.add(self._look)

    def stop(self) -> None:
        global_hook.remove(self._look)

    def note_input(
        self, module: nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]
    ) -> None:
        """Nothing is known of a pass on more than ever before, not even that hooks will come in time."""
        if not (self._has_weights and torch.is_grad_enabled()) or id(module) in self._other_ids:
            return
        count, most = _count_elements(inputs), self._most_elements
        # Hooks see no keyword arguments, so any pass of a model that takes no others may be the largest.
        if count > most.get(type(module), 0) or not (count or any(most.values())):
            if self._own.includes(module, weights) or self._own.has_any(module.parameters()):
                most[type(module)] = count
                self._on_record()
            else:
                self._other_ids.add(id(module))

    def forget_inputs(self) -> None:
        """After a refusal, which may have been of the largest."""
        self._most_elements.clear()

    def _look(self, module: nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]) -> None:
        self.note_input(module, inputs, weights)
        if not self._own.includes(module, weights) or (first := next(tensors_in(inputs), None)) is None:
            return
        # Integers are tokens, and other inputs have their features last.
        rows = first.numel() // (
            first.size(-1) if first.is_floating_point() and is_dense_and_real(first) else 1
        )
        logit_bytes = rows * self._own.widest * torch.float32.itemsize
        if MOST_COPIES * max(logit_bytes, output_bytes(module, first)) > NEAR_LIMIT_BYTES:
            self._on_large_input(module, inputs, weights)
        elif torch.is_grad_enabled() and not is_in_backward():
            self._on_pass()
