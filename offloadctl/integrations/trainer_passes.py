"""Repeats a `training_step` of Hugging Face's Trainer that has run out of memory, as `opt.run` does."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from offloadctl.integrations.accelerate import engine_of
from offloadctl.integrations.bookkeeping import Bookkeeping, versions
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.inner import replaced


def run_pass(
    opt: AdaptiveOffload,
    step: Callable[..., Any],
    trainer: Any,
    model: Any,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    engine = engine_of(trainer.accelerator)
    # These engines follow a pass module by module, and could not begin it again.
    if engine == "FSDP2" or (engine == "DeepSpeed" and trainer.model_wrapped.zero_optimization_stage() == 3):
        with opt._session.explaining_passes():
            return step(model, inputs, *args, **kwargs)
    bookkeeping, before = Bookkeeping(vars(trainer), vars(trainer.state)), versions(inputs)
    has_failed = zero_has_gradients = False

    def zero_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal zero_has_gradients
        zero_has_gradients = True
        return backward(*args, **kwargs)

    def attempt() -> Any:
        nonlocal has_failed
        if has_failed:
            bookkeeping.restore()
        try:
            return step(model, copy.copy(inputs), *args, **kwargs)  # A loss may pop the labels.
        except (RuntimeError, MemoryError):
            has_failed = True
            if zero_has_gradients or versions(inputs) != before:
                with opt._session.explaining_passes():  # `run` lets an explained error through.
                    raise
            raise

    with ExitStack() as patches:
        if engine == "DeepSpeed":
            backward = trainer.model_wrapped.backward
            patches.enter_context(replaced(trainer.model_wrapped, backward=zero_backward))
        return opt.run(attempt)
