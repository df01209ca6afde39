"""Warns when the first optimizer to step is one that nothing has wrapped."""

import traceback
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from offloadctl.integrations.launcher.launch import Launch, warn


def hook(launch: Launch) -> None:
    is_decided = False

    # Left out of compiled graphs. Unlike torch.compiler.disable, it imports the compiler only when called.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        nonlocal is_decided
        if not (is_decided or launch.has_reported or _is_within_offloadctl()):
            _report(launch, optimizer)
        is_decided = True
        # torch is iterating over its hooks, and fails if they change before it has reached the last.
        if next(reversed(optimizers._global_optimizer_pre_hooks)) == handle.id:
            handle.remove()

    handle = optimizers.register_optimizer_step_pre_hook(before_step)


def _is_within_offloadctl() -> bool:
    """The program may wrap by itself. Then this is the wrapper's step, or the probe that wrapping steps."""
    return any(
        frame.f_globals.get("__name__") == "offloadctl.optimizer" for frame, _ in traceback.walk_stack(None)
    )


def _report(launch: Launch, optimizer: torch.optim.Optimizer) -> None:
    policy = "" if launch.policy is None else f", {launch.policy.to_mapping()!r}"
    message = (
        f"{type(optimizer).__name__} is NOT offloaded: it stepped outside accelerate, DeepSpeed and the "
        "trainers of Hugging Face and Lightning. Import offloadctl, and add this line after the one that "
        f"makes the optimizer: optimizer = offloadctl.AdaptiveOffload(optimizer{policy}, model=model)"
    )
    warn(message)
    # Once more as the closing line, since the first has long scrolled away.
    Finalize(None, lambda: None if launch.has_reported else warn(message), exitpriority=0)
