"""What the guard must know of an operator: which arguments it changes, and whether it can be divided."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors.aliases import is_dense

# These read no bytes themselves: when they copy, they call an operator that is intercepted.
PASS_THROUGH = (
    *("to.device", "to.dtype", "to.dtype_layout", "to.other", "type_as", "contiguous", "requires_grad_"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones"),
)
# Normalisation and fake quantisation update these without saying so in their schemas.
_WRITTEN_UNDECLARED = ("running_mean", "running_var", "running_min", "running_max", "scale", "zero_point")
_COMPOSITES_THAT_READ = ("aten::ctc_loss.Tensor", "aten::tensor_split.tensor_indices_or_sections")
# `resolve_neg` is the last thing that `Tensor.numpy(x)` and `Tensor.tolist(x)` dispatch.
_LEAD_TO_RAW_MEMORY = ("aten::set_", "aten::resolve_neg")
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)


def by_name(name: str) -> Any:
    """Not cached, because a notebook may define its operator again."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def names_in(packet: Any) -> list[str]:
    """Of the overloads that the dispatcher knows. Those of TorchScript alone are left out."""
    names = (
        f"{packet._qualified_op_name}.{overload}".removesuffix(".default") for overload in packet.overloads()
    )
    return list(filter(torch._C._dispatch_has_kernel, names))


def only_decomposes(name: str) -> bool:
    """Whether it leaves all access to other operators, on every device."""
    if name in _COMPOSITES_THAT_READ:
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA")))


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def tensors_in_inputs(values: Iterable[object], seen: set[int] | None = None) -> Iterator[Tensor]:
    """For a module's arguments, which may be dicts too. `seen` has containers, since one may hold itself."""
    seen = seen or set()
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            yield from tensors_in_inputs(value.values() if isinstance(value, dict) else value, seen)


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


@functools.cache
def _tensor_positions(operator: Any) -> list[int]:
    return [at for at, formal in enumerate(operator._schema.arguments) if str(formal.type) == "Tensor"]


def has_a_number_for_a_tensor(operator: Any, args: tuple[Any, ...]) -> bool:
    """As in `x * 2`, which can be called again but not redispatched."""
    return any(at < len(args) and isinstance(args[at], _NUMBERS) for at in _tensor_positions(operator))


def for_numbers(operator: Any) -> Any:
    """Only a few take a number for a tensor from Python. The others have an overload for it."""
    packet = operator.overloadpacket
    return operator if torch._C._should_allow_numbers_as_tensors(packet.__name__) else packet


def hides_an_alias(operator: Any, result: object) -> bool:
    """Whether something that has no guard may now share the memory of the operator's arguments."""
    if isinstance(result, Tensor) and (result.layout != torch.strided or result.is_nested):
        return True
    # A collective may go on after it returns, and packed weights keep their bias.
    is_opaque = operator.namespace == "c10d" or isinstance(result, torch.ScriptObject)
    return is_opaque or operator._schema.name in _LEAD_TO_RAW_MEMORY


@functools.cache
def is_per_tensor(operator: Any) -> bool:
    """Whether it treats the tensors of its lists one by one, as in clipping, unscaling and averaging."""
    name = operator.name()
    takes_a_tensor_of_scalars = "_foreach_addc" in name and name.endswith(".Tensor")
    return "_foreach_" in name and not (takes_a_tensor_of_scalars or name.endswith("out"))


def are_laid_out_alike(tensors: Sequence[Any]) -> bool:
    """Whether they are dense, and their elements pair up by address."""
    first = tensors[0]
    if any(tensor.layout != torch.strided for tensor in tensors) or not is_dense(first):
        return False
    return all(
        tensor.shape == first.shape
        and (
            tensor.stride() == first.stride()
            or all(
                a == b or size == 1
                for a, b, size in zip(tensor.stride(), first.stride(), first.shape, strict=True)
            )
        )
        for tensor in tensors[1:]
    )


def are_regular(rows: Sequence[tuple[Any, ...]]) -> bool:
    """A GPU takes other kernels for all tensors if one is not, and those may round differently."""
    tensors = [list(tensors_in(row)) for row in rows]
    kinds = {(tensor.dtype, tensor.device) for row in tensors for tensor in row[:1]}
    is_on_host = all(device.type == "cpu" for _, device in kinds)
    return is_on_host or (len(kinds) == 1 and all(map(are_laid_out_alike, tensors)))


def in_parts(
    call: Callable[..., Any], args: tuple[Any, ...], size: Callable[[Iterable[object]], int], most_bytes: int
) -> Any:
    """Call a per-tensor operator on runs of its lists, each with about `most_bytes` by `size`."""
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    if len({len(each) for each in lists}) != 1:
        return call(*args)  # Torch is about to say what is wrong.
    rows, starts, used = list(zip(*lists, strict=True)), [0], 0
    for index, row in enumerate(rows if are_regular(rows) else ()):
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
