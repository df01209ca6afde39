"""Rehearses steps on tiny parameters, and refuses an optimizer whose result depends on how it is divided."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from offloadctl.errors import OffloadError
from offloadctl.tensors.composites import tensors_among
from offloadctl.tiers.tiers import HOST
from offloadctl.update.inner import Group, State, own_step, replaced
from offloadctl.update.libraries import library_of
from offloadctl.update.parts import step_part
from offloadctl.update.units import is_torchs, unit_of

_STEPS = 2
# A warm-up's rate would hide any difference in the weights.
_LEAST_RATE = 0.01
_LARGEST_COPY = 1024


def isolated(values: dict[str, Any]) -> dict[str, Any]:
    """Options or attributes, with copies of those that a step may change in place."""

    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and value.numel() <= _LARGEST_COPY and not value.requires_grad:
            return value.clone()
        return copy.copy(value) if isinstance(value, dict | list | set) else value

    return {name: own(value) for name, value in values.items()}


@contextmanager
def rehearsing(optimizer: Optimizer, device: torch.device) -> Iterator[None]:
    """Meanwhile, a step leaves no trace on the optimizer or in torch's random numbers."""
    gpus = [] if device == HOST else [device]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"))
        stack.enter_context(torch.inference_mode(False))
        if not is_torchs(optimizer):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            attributes = vars(optimizer)
            before = dict(attributes)
            stack.callback(lambda: [attributes.pop(name) for name in attributes.keys() - before.keys()])
            stack.callback(attributes.update, before)
            attributes.update(isolated({name: value for name, value in before.items() if name != "state"}))
        yield


def _random_state(device: torch.device) -> list[Tensor]:
    on_gpu = [] if device == HOST else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_gpu]


def _bits(values: object) -> list[list[int]]:
    flat = (tensor.detach().to_dense().cpu().reshape(-1) for tensor in tensors_among(values))
    return [each.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist() for each in flat]


def _wave(like: Tensor, phase: int) -> Tensor:
    values = torch.arange(like.numel(), device=HOST).add(phase).sin().view(like.shape)
    return values.to(like.device, like.dtype)


def _step_together(optimizer: Optimizer, kwargs: dict[str, Any]) -> None:
    library_of(optimizer).before_step(optimizer)
    own_step(optimizer, **kwargs)


def _step_apart(optimizer: Optimizer, kwargs: dict[str, Any]) -> None:
    for group in optimizer.param_groups:
        changes: Group = {}
        for param in group["params"]:
            final, (state,) = step_part(optimizer, group, [(param, optimizer.state[param])], kwargs)
            optimizer.state[param] = state
            changes |= {k: v for k, v in final.items() if k != "params" and v is not group.get(k)}
        group.update(changes)


def require_divisible(
    optimizer: Optimizer, group: Group, tiny: Tensor, new_state: Callable[[], State], kwargs: dict[str, Any]
) -> bool:
    """Compares three parameters stepped in one call, and in three. Returns whether it drew random numbers.

    A declaration that passes may still be false, but one that fails certainly is.
    """
    assert tiny.grad is not None
    is_sparse, device = tiny.grad.is_sparse, tiny.device
    options = {key: value for key, value in group.items() if key not in ("params", "state")}
    if isinstance(options.get("lr"), float):
        options["lr"] = max(options["lr"], _LEAST_RATE)

    def outcome(step: Callable[[Optimizer, dict[str, Any]], None]) -> tuple[object, object, object]:
        params = [_wave(tiny, index).requires_grad_() for index in range(3)]
        lists = [params[:2], params[2:]] if len(optimizer.param_groups) > 1 else [params]
        groups = [isolated(options) | {"params": some} for some in lists]
        states: State = defaultdict(dict, {param: new_state() for param in params})
        with rehearsing(optimizer, device), replaced(optimizer, param_groups=groups, state=states):
            for count in range(_STEPS):
                for index, param in enumerate(params):
                    # Of different sizes, and large enough to be clipped.
                    grad = _wave(tiny, index + 3 * count) * (1 + index + 3 * count)
                    param.grad = grad.to_sparse(1) if is_sparse else grad
                step(optimizer, kwargs)
            counters = {name: value for name, value in vars(optimizer).items() if type(value) is int}
            return _bits([params, [states[p] for p in params]]), counters, _bits(_random_state(device))

    together, name = outcome(_step_together), type(optimizer).__name__
    draws_numbers = together[2] != _bits(_random_state(device))
    if together != outcome(_step_apart):
        raise OffloadError(
            f"{name} cannot be divided as it is registered: stepping parameters one by one gives another "
            "result than stepping them together. It may use a norm, a count or a generator across "
            f'parameters. Call offloadctl.register_optimizer({name}, unit="everything").'
        )
    if draws_numbers and unit_of(optimizer) == "slice":
        raise OffloadError(
            f'{name} is registered with unit="slice", but draws random numbers, which slices would draw in '
            'another order. Register it with unit="parameter".'
        )
    return draws_numbers
