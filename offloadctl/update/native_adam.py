"""Adam and AdamW for `update_on: cpu`, in one native pass that also unscales and writes 16-bit weights.

Its rounding differs from torch's, but not with the CPU, the threads or how tensors are sliced.
"""

import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from offloadctl._native import ADAM_KERNELS, FloatFormat, adam_update
from offloadctl.tiers.compute_threads import thread_count
from offloadctl.update.config import MASTER
from offloadctl.update.inner import Group, State
from offloadctl.update.units import unit_of, without_hooks

FORMATS = {
    torch.float32: FloatFormat.FLOAT32,
    torch.bfloat16: FloatFormat.BFLOAT16,
    torch.float16: FloatFormat.FLOAT16,
}
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_STATE_DTYPES = (torch.float32,)


class Range(NamedTuple):
    """Of RAM. It is cheaper to describe than a view."""

    dtype: torch.dtype
    shape: tuple[int]
    address: int


Memory = Tensor | Range
"""A tensor has to be plain, contiguous and on the CPU."""


class Slice(NamedTuple):
    """Memory of one length, which overlaps no other slice's. The state is fp32."""

    weight: Memory
    grad: Memory
    master: Memory | None
    """For a 16-bit weight. It first takes over each element that the user changed in the weight."""
    exp_avg: Memory
    exp_avg_sq: Memory
    max_exp_avg_sq: Memory | None
    step: float
    """The number of this update: 1 for the first."""
    moments_are_new: bool = False
    """They count as zero, whatever their memory holds."""
    master_is_new: bool = False
    """It starts from the weight, whatever its memory holds."""
    gradient_factor: float = 1.0
    """The gradient counts as multiplied by this in its own dtype, and stays as it is."""


def slice_of(
    weight: Memory | None,
    grad: Memory | None,
    tensors: Mapping[Hashable, Memory | None],
    state: State,
    fresh: Container[Hashable] = (),
    gradient_factor: float = 1.0,
) -> Slice:
    """For the next step of `state`. `tensors` has its memory by key, and `fresh` the keys that are new."""
    memory = weight, grad, *map(tensors.get, (MASTER, *MOMENTS))
    step = float(state.get("step", 0)) + 1
    return Slice._make((*memory, step, "exp_avg" in fresh, MASTER in fresh, gradient_factor))


def count_step(params: Sequence[Tensor], states: Iterable[State]) -> None:
    """Once all slices of these parameters are updated."""
    if params:
        torch._foreach_add_([state["step"] for state in states], 1)
        torch.autograd.graph.increment_version(params)


def new_counter() -> State:
    return {"step": torch.zeros((), dtype=torch.float32)}


def takes(optimizer: Optimizer, group: Group, param: Tensor, has_master: bool = False) -> bool:
    """Whether `update` computes what the optimizer's own step would."""
    dtypes = (torch.bfloat16, torch.float16) if has_master else (torch.float32,)
    return (
        isinstance(optimizer, Adam)
        and without_hooks(type(optimizer).step) is without_hooks(Adam.step)
        and unit_of(optimizer) == "slice"
        and not (group.get("capturable") or group.get("differentiable"))
        and param.dtype in dtypes
    )


def require_suited(group: Group, state: Mapping[Hashable, object]) -> None:
    """Refuse state that `update` would. Entries that the kernel does not know are left alone."""
    if "exp_avg" not in state:
        return  # The step will create it.
    if ("max_exp_avg_sq" in state) != bool(group["amsgrad"]):
        raise ValueError("Adam's state needs max_exp_avg_sq with amsgrad, and takes none without")
    for key in (*MOMENTS[: 2 + group["amsgrad"]], *state.keys() & {MASTER}):
        if (dtype := getattr(state.get(key), "dtype", None)) != torch.float32:
            raise ValueError(f"with update_on: cpu, Adam's {key} must be a float32 tensor, not {dtype}")


def update(
    group: Group,
    slices: Iterable[Slice],
    gradient_divisor: float = 1.0,
    *,
    threads: int | None = None,
    kernel: str | None = None,
) -> None:
    """Step the slices in place. A malformed one is a ValueError, and then none has changed."""
    held = list(slices)  # The kernel has only addresses, which keep nothing alive.
    if any((piece.max_exp_avg_sq is not None) != bool(group["amsgrad"]) for piece in held):
        raise ValueError("a slice needs max_exp_avg_sq with amsgrad, and takes none without")
    adam_update(
        list(map(_record, held)),
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        decoupled=bool(group["decoupled_weight_decay"]),
        maximize=bool(group["maximize"]),
        gradient_divisor=float(gradient_divisor),
        threads=threads or thread_count(),
        kernel=kernel or ADAM_KERNELS[0],
    )


def _record(piece: Slice) -> tuple[Any, ...]:
    """As the extension takes it: the weight and the gradient each with its format."""
    length, weight, grad = math.prod(piece.weight.shape), piece.weight, piece.grad
    of_weight = _address(weight, length, FORMATS), FORMATS[weight.dtype]
    of_grad = _address(grad, length, FORMATS), FORMATS[grad.dtype]
    of_state = [0 if memory is None else _address(memory, length, _STATE_DTYPES) for memory in piece[2:6]]
    return length, *of_weight, *of_grad, *of_state, *piece[6:]


def _address(memory: Memory, length: int, dtypes: Iterable[torch.dtype]) -> int:
    is_plain = isinstance(memory, Range) or (memory.is_cpu and memory.is_contiguous())
    if not (is_plain and memory.dtype in dtypes and math.prod(memory.shape) == length):
        raise ValueError(f"expected {length} contiguous elements on the CPU, of one of {[*dtypes]}")
    if not (address := memory.address if isinstance(memory, Range) else memory.data_ptr()) and length:
        raise ValueError("a slice's tensor has no memory")
    return address
