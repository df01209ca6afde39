"""Has `torch.distributed.checkpoint.async_save` stage offloaded tensors as snapshots."""

import functools
import sys
from typing import Any

from torch import Tensor

from offloadctl.tensors.guarded_class import copy_if_evicted


@functools.cache
def _teach(stager: Any) -> None:
    stage = stager._offload_tensor

    def stage_snapshot(self: Any, tensor: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        # Another process could not open a snapshot.
        if self.share_memory or (copy := copy_if_evicted(tensor)) is None:
            return stage(self, tensor, memo, *args, **kwargs)
        memo[id(tensor)] = copy
        return copy

    stager._offload_tensor = stage_snapshot


def teach_async_save() -> None:
    """Its stager asks a tensor nothing before it copies it into RAM. Plain tensors see no change."""
    if module := sys.modules.get("torch.distributed.checkpoint._state_dict_stager"):
        _teach(module.StateDictStager)
