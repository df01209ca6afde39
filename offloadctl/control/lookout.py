"""Far from a limit on RAM, looks at the size of each pass's input.

The monitor sees memory grow in time to start the hooks, but one operator can take all that is left at once.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from offloadctl.memory.headroom import NEAR_LIMIT_BYTES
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
    def __init__(self, on_pass: Callable[[], None], on_large_input: Listener) -> None:
        self._on_pass, self._on_large_input = on_pass, on_large_input
        self._weight_ids: set[int] = set()
        self._widest = 0
        """The most features that any layer can put out."""
        self._is_on = False
        self._after_backward: RemovableHandle | None = None
        """Where it looks only at the first module of a pass, this brings it back for the next."""

    def look_after(self, weights: Sequence[Tensor]) -> None:
        """In place of any earlier ones. With none, it leaves no trace."""
        self.stop()
        weights = [weight for weight in weights if weight.is_cpu and is_dense_and_real(weight)]
        self._weight_ids = set(map(id, weights))
        self._widest = max((max(weight.shape) for weight in weights), default=0)
        if self._after_backward:
            self._after_backward.remove()
        trained = next((weight for weight in weights if weight.requires_grad and weight.is_leaf), None)
        are_small = sum(weight.nbytes for weight in weights) < len(weights) * _SMALL_WEIGHT_BYTES
        self._after_backward = None
        if are_small and trained is not None:
            self._after_backward = trained.register_post_accumulate_grad_hook(self._resume)

    def start(self) -> None:
        self._is_on = bool(self._weight_ids)
        self._resume()

    def stop(self) -> None:
        self._is_on = False
        global_hook.remove(self._look)

    @untraced
    def _resume(self, _param: Tensor | None = None) -> None:
        if not torch.compiler.is_compiling() and self._is_on:
            global_hook.add(self._look)

    def _look(self, module: nn.Module, inputs: tuple[object, ...], weights: Iterable[Tensor | None]) -> None:
        if self._weight_ids.isdisjoint(map(id, weights)) or (first := next(tensors_in(inputs), None)) is None:
            return
        # Integers are tokens, and other inputs have their features last.
        rows = first.numel() // (
            first.size(-1) if first.is_floating_point() and is_dense_and_real(first) else 1
        )
        if MOST_COPIES * rows * self._widest * torch.float32.itemsize > NEAR_LIMIT_BYTES:
            self._on_large_input(module, inputs, weights)
        elif torch.is_grad_enabled():
            self._on_pass()
            if self._after_backward:
                global_hook.remove(self._look)
