"""What differs under an engine, such as ZeRO or Gemini, that calls the optimizer for the user."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offloadctl.update.config import UpdateConfig

Tensors = Callable[[], Iterable[Tensor]]


class EngineAdapter:
    """An engine's tensors, where its iterations end, and its gradient scale. Without one, it does nothing."""

    def __init__(self) -> None:
        self.masters: Tensors | None = None
        self.parameters: Tensors | None = None
        self.gradients: Tensors | None = None
        """All are asked at every survey, and yield whole buffers, not views of them."""
        self._stepped_ids: set[int] = set()
        self._last_stepped: weakref.ref[Tensor] | None = None

    @property
    def has_tensors(self) -> bool:
        return bool(self.masters or self.parameters)

    def continues_iteration(self, params: list[Tensor]) -> bool:
        """At each call of `step`. ZeRO makes several in one iteration, each on other parameters."""
        ids = set(map(id, params))
        # Parameters that are gone were replaced, and not just swapped out for this call.
        is_swapped = self._last_stepped is not None and self._last_stepped() is not None
        continues = is_swapped and ids.isdisjoint(self._stepped_ids)
        self._stepped_ids = ids | self._stepped_ids if continues else ids
        self._last_stepped = weakref.ref(params[0]) if params else self._last_stepped
        return continues

    @contextmanager
    def scaling(
        self, config: UpdateConfig, params: Iterable[Tensor], kwargs: dict[str, Any]
    ) -> Iterator[UpdateConfig]:
        """Takes Gemini's `div_scale` out of `kwargs`. As a loss scale, it needs the masters' precision."""
        divisor = float(kwargs.pop("div_scale", -1)) if config.master_weights else -1
        if not divisor > 0:
            yield config
            return
        undivided = [(p, p.grad) for p in params if p.grad is not None and not config.has_master(p)]
        try:
            for param, grad in undivided:
                param.grad = grad / divisor  # Not in place, or a step that is repeated would divide twice.
            yield replace(config, gradient_divisor=divisor)
        finally:
            for param, grad in undivided:
                param.grad = grad


def drop_abandoned_state(optimizer: Optimizer) -> None:
    """Adagrad is born with state for the model's parameters, which ZeRO then takes out of its groups."""
    if isinstance(optimizer, torch.optim.Adagrad):
        for param in optimizer.state.keys() - {
            p for group in optimizer.param_groups for p in group["params"]
        }:
            if isinstance(param, torch.nn.Parameter) and not optimizer.state[param].get("step"):
                del optimizer.state[param]
