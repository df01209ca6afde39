"""What the frameworks' hooks share in one process. It imports no torch."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offloadctl.optimizer import AdaptiveOffload
    from offloadctl.policy.schema import Policy


class Launch:
    def __init__(self, policy: "Policy | None" = None) -> None:
        self.policy = policy
        """None if the user gave none. `enable` may replace it, so read it when wrapping."""

    def wrapped(self, opt: "AdaptiveOffload", where: str) -> None:
        """Call it once for each optimizer that a hook wraps. `where` is like "Trainer under DDP"."""
        print(f"offloadctl: wrapped {type(opt.optimizer).__name__} in {where}", file=sys.stderr, flush=True)

    def left_unwrapped(self, what: str, why: str) -> None:
        """Say loudly that a hook lets `what` train as it would without offloadctl."""
        print(f"offloadctl: WARNING: {what} is NOT offloaded: {why}", file=sys.stderr, flush=True)
