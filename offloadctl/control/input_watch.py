"""Watches the size of each module's input, so that a large batch is seen before it allocates anything.

It is used only under `cpu.limit` or `cpu.node_limit`. Far from those, the monitor normally sees memory grow
in time to start the hooks. But one operator can take all that is left at once, and so can code that calls no
module.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from offloadctl.control.layer_outputs import output_bytes
from offloadctl.control.own_modules import OwnModules
from offloadctl.memory.headroom import NEAR_LIMIT_BYTES
from offloadctl.tensors.aliases import is_in_backward
from offloadctl.tensors.global_hook import Listener, global_hook
from offloadctl.tensors.operators import tensors_in, tensors_in_inputs
from offloadctl.tensors.predicates import is_dense_and_real
from offloadctl.update.inventory import LIVE_COPIES

MOST_COPIES = 2 * LIVE_COPIES
"""How many copies of the logits a loss may hold at once. Smoothing and distillation add some."""


def _count_elements(inputs: Iterable[object]) -> int:
    count = 0
    for each in inputs:
        if isinstance(each, Tensor):
            count += each.numel()
        elif isinstance(each, list | tuple | dict):
            count += sum(map(Tensor.numel, tensors_in_inputs([each])))
    return count


class InputWatch:
    """A light global hook, which calls one of three functions.

    `on_largest_input` is called for an input larger than any before, `on_near_limit` for one that could bring
    RAM near its limit at once, and `on_pass` for any other module of a training pass.
    """

    def __init__(
        self,
        own: OwnModules,
        on_pass: Callable[[], None],
        on_largest_input: Callable[[], None],
        on_near_limit: Listener,
    ) -> None:
        self._own = own
        self._on_pass = on_pass
        self._on_largest_input = on_largest_input
        self._on_near_limit = on_near_limit
        self._has_weights = False
        self._most_elements: dict[type, int] = {}
        """For each class of the model's modules, the most elements that its positional inputs have had."""
        self._other_ids: set[int] = set()
        """The ids of modules that have no weights, or another model's."""

    def track_weights(self, weights: Sequence[Tensor] | None) -> None:
        """Watch the modules of these weights from now on. With None, watch none."""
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
        """Call `on_largest_input` if this input is the largest so far, since no peak is known for it."""
        if not (self._has_weights and torch.is_grad_enabled()) or id(module) in self._other_ids:
            return
        count, most = _count_elements(inputs), self._most_elements
        # Hooks see no keyword arguments, so any pass of a model that takes no others may be the largest.
        if count > most.get(type(module), 0) or not (count or any(most.values())):
            if self._own.includes(module, weights) or self._own.has_any(module.parameters()):
                most[type(module)] = count
                self._on_largest_input()
            else:
                self._other_ids.add(id(module))

    def forget_inputs(self) -> None:
        """Forget the sizes after a refusal, which may have been of the largest input."""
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
            self._on_near_limit(module, inputs, weights)
        elif torch.is_grad_enabled() and not is_in_backward():
            self._on_pass()
