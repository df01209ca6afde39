"""`engine.offload_states()` and `engine.reload_states()`, as the wrapper's `sleep()` and `wake()`."""

from collections.abc import Container
from typing import Any

from offloadctl.integrations.deepspeed.seams import member
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.placement import Kind

# DeepSpeed's names are strings too. Masters count as state.
_KINDS = {
    "optim_states": Kind.OPTIMIZER,
    "hp_params": Kind.OPTIMIZER,
    "lp_grads": Kind.GRADIENT,
    "lp_params": Kind.PARAMETER,
}


def take_over(engine: Any, opt: AdaptiveOffload) -> None:
    # Only ZeRO-3 keeps a bucket between passes that it can set aside, and it holds none of our tensors.
    zero = engine.optimizer
    has_bucket = engine.zero_optimization_partition_weights()
    stock_offload, stock_reload = (
        has_bucket and member(zero, n) for n in ("offload_states", "reload_states")
    )
    bucket = "contiguous_grad_buffer"

    def offload_states(include: Container[str] | None = None, **options: Any) -> None:
        if has_bucket:
            stock_offload(include=[bucket] * (include is None or bucket in include), **options)
        kinds = {kind for name, kind in _KINDS.items() if include is None or name in include}
        opt._session.sleep(None, kinds)

    def reload_states(non_blocking: bool = False) -> None:
        if has_bucket:
            stock_reload(non_blocking=non_blocking)
        opt.wake()

    zero.offload_states, zero.reload_states = offload_states, reload_states
