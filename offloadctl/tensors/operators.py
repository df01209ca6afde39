"""What the guard must know of an operator: which arguments it changes, and whether it can be divided."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# These read no bytes themselves: when they copy, they call an operator that is intercepted.
PASS_THROUGH = (
    *("to.device", "to.dtype", "to.dtype_layout", "to.other", "type_as", "contiguous", "requires_grad_"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones"),
    "record_stream",
)
# Normalisation and fake quantisation update these without saying so in their schemas.
_WRITTEN_UNDECLARED = ("running_mean", "running_var", "running_min", "running_max", "scale", "zero_point")


@functools.cache
def by_name(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _may_write(namespace: str, argument: Any) -> bool:
    if namespace == "aten":
        return bool(argument.is_write or argument.name in _WRITTEN_UNDECLARED)
    return not (namespace == "c10d" and argument.name.startswith("input"))


@functools.cache
def _written_parameters(operator: Any) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if _may_write(operator.namespace, argument)
    ]


def written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[object]:
    """The arguments that the operator may change."""
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_parameters(operator)]


def has_a_number_for_a_tensor(operator: Any, args: tuple[Any, ...]) -> bool:
    """As in `x * 2`, which can be called again but not redispatched."""
    pairs = zip(args, operator._schema.arguments, strict=False)
    return any(
        isinstance(arg, int | float | complex) and str(formal.type) == "Tensor" for arg, formal in pairs
    )


def hides_an_alias(operator: Any, result: object) -> bool:
    """Whether something that has no guard may now share the memory of the operator's arguments."""
    if isinstance(result, Tensor) and (result.layout != torch.strided or result.is_nested):
        return True
    # A collective may go on after it returns, and packed weights keep their bias.
    is_opaque = operator.namespace == "c10d" or isinstance(result, torch.ScriptObject)
    return is_opaque or operator is torch.ops.aten.set_.source_Tensor


@functools.cache
def is_per_tensor(operator: Any) -> bool:
    """Whether it treats the tensors of its lists one by one, as in clipping, unscaling and averaging."""
    name = operator.name()
    takes_a_tensor_of_scalars = "_foreach_addc" in name and name.endswith(".Tensor")
    return "_foreach_" in name and not (takes_a_tensor_of_scalars or name.endswith("out"))


def in_parts(
    call: Callable[..., Any], args: tuple[Any, ...], size: Callable[[Iterable[object]], int], most_bytes: int
) -> Any:
    """Call a per-tensor operator on runs of its lists, each with about `most_bytes` by `size`."""
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    if len({len(each) for each in lists}) != 1:
        return call(*args)  # Torch is about to say what is wrong.
    starts, used = [0], 0
    for index, row in enumerate(zip(*lists, strict=True)):
        if used and used + size(row) > most_bytes:
            starts.append(index)
            used = 0
        used += size(row)
    results = [
        call(*(arg[start:stop] if isinstance(arg, list | tuple) else arg for arg in args))
        for start, stop in zip(starts, [*starts[1:], None], strict=True)
    ]
    if len(results) == 1 or results[0] is None:
        return results[0]
    return [tensor for result in results for tensor in result]
