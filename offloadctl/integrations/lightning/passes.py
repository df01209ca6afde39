"""Repeats a `training_step`, with its backward, that has run out of memory, as `opt.run` does."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from offloadctl.integrations.bookkeeping import Bookkeeping
from offloadctl.integrations.lightning.wrappers import wrappers_of
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.tensors.shards import is_sharded
from offloadctl.update.inner import replaced

# Copying a larger state of a metric before every pass would cost more than counting one batch twice.
_MOST_METRIC_ELEMENTS = 1 << 16
_DEEPEST_IN_A_BATCH = 6


def _make_closure(method: Callable[..., Any], loop: Any, kwargs: Mapping[str, Any], *args: Any) -> Any:
    closure = method(kwargs, *args)
    for opt in wrappers_of(loop.trainer.strategy)[:1]:
        closure.offloadctl_pass = partial(_run_pass, opt, loop, kwargs)
    return closure


def closure(method: Callable[..., Any], closure: Any, *args: Any, **kwargs: Any) -> Any:
    step = partial(method, *args, **kwargs)
    return closure.offloadctl_pass(closure, step) if hasattr(closure, "offloadctl_pass") else step()


def advance(method: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    """With manual optimization a `training_step` also steps, so it is never repeated."""
    if not (wrappers := wrappers_of(loop.trainer.strategy)):
        method(*args, **kwargs)
        return
    with wrappers[0]._session.explaining_passes():
        method(*args, **kwargs)


def _tensors_in(batch: object, depth: int = _DEEPEST_IN_A_BATCH) -> Iterator[Tensor]:
    """Lightning takes any object for a batch."""
    if isinstance(batch, Tensor):
        yield batch
    elif depth and not isinstance(batch, type | nn.Module):
        named = batch if isinstance(batch, dict) else getattr(batch, "__dict__", {})
        for part in batch if isinstance(batch, list | tuple) else named.values():
            yield from _tensors_in(part, depth - 1)


def _marks(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    return sorted((id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors)


class _Counts:
    """What a pass adds to: logged values, metrics, the loop's progress, and the module's own attributes."""

    def __init__(self, loop: Any, inputs: Mapping[str, Any]) -> None:
        module, results = loop.trainer.lightning_module, loop.trainer._results
        metrics = [each for each in (*module.modules(), *results.values()) if isinstance(each, Metric)]
        progress = loop.optim_progress.optimizer.zero_grad
        owners = (module, *metrics, progress.total, progress.current)
        batch = getattr(inputs.get("batch"), "__dict__", {})
        self._bookkeeping = Bookkeeping(results, inputs, batch, *map(vars, owners))
        states = (vars(metric).get(name) for metric in metrics for name in metric._defaults)
        self._states = [
            (state, state.clone())
            for state in states
            if isinstance(state, Tensor) and state.numel() <= _MOST_METRIC_ELEMENTS
        ]

    def restore(self) -> None:
        self._bookkeeping.restore()
        with torch.inference_mode():  # Validation may have made them.
            for state, values in self._states:
                state.copy_(values)


def _run_pass(
    opt: AdaptiveOffload, loop: Any, inputs: Mapping[str, Any], closure: Any, step: Callable[[], Any]
) -> Any:
    model = loop.trainer.strategy.model
    zero_stage = model.zero_optimization_stage() if hasattr(type(model), "zero_optimization_stage") else None
    # These engines follow a pass module by module, and could not begin it again. Nor can an iterator.
    is_under_fsdp = any(is_sharded(param) for group in opt.param_groups for param in group["params"])
    if is_under_fsdp or zero_stage == 3 or "dataloader_iter" in inputs:
        with opt._session.explaining_passes():
            return step()
    counts, backward = _Counts(loop, inputs), closure._backward_fn
    tensors = list(_tensors_in(inputs))  # Held, so that their ids stay theirs.
    before = _marks(tensors)
    zero_has_gradients = False

    def noted_backward(loss: Tensor) -> None:
        nonlocal zero_has_gradients
        zero_has_gradients = zero_stage is not None
        backward(loss)

    def attempt() -> Any:
        try:
            return step()
        except (RuntimeError, MemoryError):
            counts.restore()
            if zero_has_gradients or _marks(_tensors_in(inputs)) != before:
                with opt._session.explaining_passes():  # `run` lets an explained error through.
                    raise
            raise

    with replaced(closure, _backward_fn=backward and noted_backward):
        return opt.run(attempt)
