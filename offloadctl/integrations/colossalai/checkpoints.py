"""`booster.save_optimizer` and `load_optimizer`: each rank streams its own part, and nothing is gathered."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster.plugin.gemini_plugin import GeminiCheckpointIO
from torch import distributed

from offloadctl.checkpoint.reading import MANIFEST
from offloadctl.errors import CheckpointError
from offloadctl.integrations.colossalai.optimizer import OffloadGeminiOptimizer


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


def _sizes_of_saving_jobs(folder: Path) -> set[str]:
    sizes = {path.parent.name.rpartition("-")[2] for path in folder.glob(f"rank-*-of-*/{MANIFEST}")}
    return sizes | ({"1"} if (folder / MANIFEST).exists() else set())


def _require_same_size(folder: Path, sizes: set[str]) -> None:
    if str(size := distributed.get_world_size()) not in sizes:
        raise CheckpointError(
            f"{folder} was saved by {max(sizes)} rank(s), and this job has {size}. To change the number, "
            "load it on as many as before, and carry optimizer.state_dict() over to load_state_dict()."
        )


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
            if sizes := _sizes_of_saving_jobs(folder):
                _require_same_size(folder, sizes)
                optimizer.optim.load(folder)
            else:
                super().load_optimizer(optimizer, str(checkpoint), *args, **kwargs)
