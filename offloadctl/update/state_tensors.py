"""Finds the tensors in a parameter's state."""

from collections.abc import Callable, Hashable, Iterator

from torch import Tensor

from offloadctl.tensors.composites import members
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.shards import local

Path = tuple[Hashable, ...]


def leaves(
    value: object, path: Path = (), is_wanted: Callable[[Tensor], bool] = is_manageable
) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in a state that can be offloaded, however deep they lie."""
    if isinstance(value, dict | list | tuple):
        for key, child in list(value.items() if isinstance(value, dict) else enumerate(value)):
            # Fused steps read `step` by address, and some optimizers give it a dimension.
            if key != "step":
                yield from leaves(child, (*path, key), is_wanted)
    elif getattr(value, "requires_grad", False):
        return
    elif isinstance(value, Tensor) and is_wanted(local(value)):
        yield path, local(value)
    elif within := members(value):
        yield from leaves(within, path, is_wanted)


def key_of(path: Path) -> Hashable:
    """The key in the state, for a tensor that lies right in it."""
    return path[0] if len(path) == 1 else path
