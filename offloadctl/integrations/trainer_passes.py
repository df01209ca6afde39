"""Repeats a `training_step` of Hugging Face's Trainer that has run out of memory, as `opt.run` does."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from offloadctl.integrations.accelerate import engine_of
from offloadctl.integrations.bookkeeping import Bookkeeping, watch_for_edits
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
    is_followed = engine == "FSDP2" or (
        engine == "DeepSpeed" and trainer.model_wrapped.zero_optimization_stage() == 3
    )
    # Trainer has its own answer then. Repeating would keep a batch that the bare command gives up.
    will_shrink = trainer.args.auto_find_batch_size and trainer._train_batch_size > 1
    if is_followed or will_shrink:
        with opt._session.explaining_passes():
            return step(model, inputs, *args, **kwargs)
    # The batch too, since a loss may pop its labels.
    bookkeeping = Bookkeeping(vars(trainer), vars(trainer.state), inputs)
    is_batch_edited = watch_for_edits(inputs)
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
            return step(model, inputs, *args, **kwargs)
        except (RuntimeError, MemoryError):
            has_failed = True
            if zero_has_gradients or is_batch_edited():
                with opt._session.explaining_passes():  # `run` lets an explained error through.
                    raise
            raise

    with ExitStack() as patches:
        if engine == "DeepSpeed":
            backward = trainer.model_wrapped.backward
            patches.enter_context(replaced(trainer.model_wrapped, backward=zero_backward))
        return opt.run(attempt)
