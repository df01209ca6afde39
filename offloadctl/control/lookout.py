"""Far from a limit on RAM, looks at the size of each pass's input.

The monitor sees memory grow in time to start the hooks, but one operator can take all that is left at once.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from offloadctl.control.own_modules import OwnModules
from offloadctl.memory.headroom import NEAR_LIMIT_BYTES
from offloadctl.tensors.aliases import is_in_backward
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.global_hook import Listener, global_hook
from offloadctl.tensors.operators import tensors_in
from offloadctl.tensors.predicates import is_dense_and_real
from offloadctl.units import MiB
from offloadctl.update.inventory import LIVE_COPIES

MOST_COPIES = 2 * LIVE_COPIES
"""Of the logits, that a loss is expected to hold at once. Smoothing and distillation add some."""
# With weights smaller than this on average, a look at every module would slow the pass by over a hundredth.
_SMALL_WEIGHT_BYTES = MiB


class Lookout:
    """For small weights it pauses from a pass's first module to its backward, if no second pass ever came."""

    def __init__(self, own: OwnModules, on_pass: Callable[[], None], on_large_input: Listener) -> None:
        self._own, self._on_pass, self._on_large_input = own, on_pass, on_large_input
        self._has_weights = self._is_on = False
        self._after_backward: RemovableHandle | None = None
        """Ends a pause."""
        self._first_module_id: int | None = None
        """Of the forward pass that has had no backward yet."""
        self._has_seen_pass = self._has_seen_second_pass = self._may_pause = False

    def look_after(self, weights: Sequence[Tensor] | None) -> None:
        """In place of any earlier ones. With None, it leaves no trace."""
        self.stop()
        self._own.measure(weights or ())
        self._has_weights = weights is not None and self._own.widest > 0
        if self._after_backward:
            self._after_backward.remove()
        weights = [weight for weight in weights or () if weight.is_cpu and is_dense_and_real(weight)]
        trained = next((weight for weight in weights if weight.requires_grad and weight.is_leaf), None)
        are_small = sum(weight.nbytes for weight in weights) < len(weights) * _SMALL_WEIGHT_BYTES
        self._after_backward = None
        if are_small and trained is not None:
            self._after_backward = trained.register_post_accumulate_grad_hook(self._resume)

    def start(self) -> None:
        self._is_on = self._has_weights
        self._may_pause = self._has_seen_pass and not self._has_seen_second_pass
        self._resume()

    def stop(self) -> None:
        self._is_on = False
        global_hook.remove(self._look)

    @untraced
    def _resume(self, _param: Tensor | None = None) -> None:
        if not torch.compiler.is_compiling() and self._is_on:
            self._first_module_id = None
            global_hook.add(self._look)

    def _look(self, module: nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]) -> None:
        if not self._own.includes(module, weights) or (first := next(tensors_in(inputs), None)) is None:
            return
        # Integers are tokens, and other inputs have their features last.
        rows = first.numel() // (
            first.size(-1) if first.is_floating_point() and is_dense_and_real(first) else 1
        )
        if MOST_COPIES * rows * self._own.widest * torch.float32.itemsize > NEAR_LIMIT_BYTES:
            self._on_large_input(module, inputs, weights)
        elif torch.is_grad_enabled() and not is_in_backward():
            self._on_pass()
            # Under an engine, no gradient would end the pause.
            if self._after_backward and self._own.has_any(weights):
                self._pause_if_usual(module)

    def _pause_if_usual(self, module: nn.Module) -> None:
        self._has_seen_pass = True
        self._has_seen_second_pass |= id(module) == self._first_module_id
        self._first_module_id = self._first_module_id or id(module)
        if self._may_pause:
            global_hook.remove(self._look)
