"""Tells the modules of the trained model from all others, since one hook sees every module in the process.

Weights alone do not tell. An engine has the optimizer step masters or shards in their place, and FSDP2 puts
gathered ones into the modules for a pass.
"""

from collections.abc import Iterable, Sequence

from torch import Size, Tensor, nn
from torch.nn.parameter import is_lazy

from offloadctl.tensors.shards import sharded_among


def _layouts(weights: Sequence[Tensor]) -> list[tuple[Size, int]]:
    """Return the shape and element size of each weight on the CPU. ZeRO-3 keeps the shape in `ds_shape`."""
    on_cpu = (weight for weight in weights if weight.is_cpu and not is_lazy(weight))
    return [(Size(vars(weight).get("ds_shape", weight.shape)), weight.itemsize) for weight in on_cpu]


class OwnModules:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.widest = 0
        """The most features that any layer on the CPU can put out."""
        self.weight_bytes = 0
        """The size of all weights that the modules hold on the CPU."""
        self.are_replaced = False
        """Whether a module was seen with other tensors than the wrapper's as its weights."""
        self._present_ids: set[int] = set()
        self._lasting_ids: set[int] = set()
        """The ids of all weights ever added, and of the modules whose weights come and go."""
        self._are_sharded = False
        self.add(weights)

    def add(self, weights: Sequence[Tensor]) -> None:
        """Count the modules of these weights as ours for good, whatever the optimizer is given later."""
        self._lasting_ids.update(map(id, weights))
        self.measure(weights)
        self.weight_bytes = sum(shape.numel() * itemsize for shape, itemsize in _layouts(weights))

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Record the weights that the wrapper has now."""
        self._present_ids = set(map(id, weights))
        self._are_sharded = bool(sharded_among(weights))

    def measure(self, weights: Sequence[Tensor]) -> None:
        """Raise `widest` to the largest dimension of these weights."""
        widths = (max(shape) if len(shape) > 1 else 1 for shape, _ in _layouts(weights))  # Masters are flat.
        self.widest = max([self.widest, *widths])

    def has_any(self, weights: Iterable[Tensor | None]) -> bool:
        """Whether the wrapper has one of these very tensors."""
        return not self._present_ids.isdisjoint(map(id, weights))

    def includes(self, module: nn.Module, weights: Iterable[Tensor | None]) -> bool:
        """Whether a module that is being called has weights, and belongs to the trained model."""
        if self._are_sharded and id(module) not in self._lasting_ids and hasattr(module, "unshard"):
            # FSDP2 gathers only after the global hooks.
            self._lasting_ids.update(map(id, module.modules() if self.has_any(module.parameters()) else ()))
        if self.has_any(weights):
            return True
        held = [weight for weight in weights if weight is not None]
        if is_known := bool(held) and not self._lasting_ids.isdisjoint(map(id, (module, *held))):
            self.are_replaced = True
        return is_known
