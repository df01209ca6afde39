"""Keeps optimizer state out of forked children, where it would soon take its RAM twice.

A child keeps the pages that it was forked with, while the parent's next step replaces every one of them.
"""

import os
import sys
import traceback

from offloadctl.policy.placement import Kind
from offloadctl.tensors.registry import every_storage
from offloadctl.tensors.storage import State
from offloadctl.tiers.tiers import HOST


def _drop_state() -> None:
    # Other children keep what the optimizer itself allocated, as they would without offloadctl.
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())}
    is_loader_worker = "torch.utils.data.dataloader" in callers
    for storage in every_storage():
        is_state = (storage.kind, storage.state, storage.device) == (Kind.OPTIMIZER, State.RESIDENT, HOST)
        if is_state and storage.store.has_controller and (storage.has_our_memory or is_loader_worker):
            storage.drop_in_forked_child()


os.register_at_fork(after_in_child=_drop_state)
