"""`booster.save_optimizer` and `load_optimizer`: each rank streams its own part, and nothing is gathered."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster.plugin.gemini_plugin import GeminiCheckpointIO
from torch import distributed

from offloadctl.checkpoint.load import load_checkpoint
from offloadctl.checkpoint.reading import MANIFEST
from offloadctl.errors import CheckpointError
from offloadctl.integrations.colossalai.optimizer import OffloadGeminiOptimizer
from offloadctl.integrations.colossalai.redividing import as_divided_here


@contextmanager
def _on_every_rank(work: str) -> Iterator[None]:
    """No rank goes on until all have finished, and if one failed, all raise."""

    def last_failed_rank(own: int) -> int:
        rank = torch.tensor([own], device=get_accelerator().get_current_device())
        distributed.all_reduce(rank, distributed.ReduceOp.MAX)
        return int(rank.item())

    try:
        yield
    except Exception:
        last_failed_rank(distributed.get_rank())
        raise
    if (rank := last_failed_rank(-1)) >= 0:
        raise CheckpointError(f"Rank {rank} could not {work}. Its own error says why.")


def _require_boosted(optimizer: object) -> None:
    if not isinstance(optimizer, OffloadGeminiOptimizer):
        raise TypeError(f"Pass the optimizer that booster.boost returned, not {type(optimizer).__name__}.")


class OffloadCheckpointIO(GeminiCheckpointIO):
    def save_optimizer(self, optimizer: OffloadGeminiOptimizer, checkpoint: str, *_: Any, **__: Any) -> None:
        _require_boosted(optimizer)
        with _on_every_rank(f"save its part of {checkpoint}"):
            optimizer.optim.save(checkpoint)

    def load_optimizer(
        self, optimizer: OffloadGeminiOptimizer, checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        _require_boosted(optimizer)
        folder = Path(checkpoint)
        with _on_every_rank(f"load its part of {checkpoint}"):
            if not folder.exists():
                raise CheckpointError(f"There is no checkpoint at {checkpoint}.")
            if (folder / MANIFEST).exists() or any(folder.glob("rank-*-of-*")):
                wrapper, open_saved = optimizer.optim, partial(as_divided_here, optimizer)
                load_checkpoint(wrapper._session, wrapper.load_state_dict, folder, False, open_saved)
            else:
                super().load_optimizer(optimizer, str(checkpoint), *args, **kwargs)
