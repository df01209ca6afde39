"""`booster.save_optimizer` and `load_optimizer`: each rank streams its own part, and nothing is gathered."""

from functools import partial
from pathlib import Path
from typing import Any

from colossalai.booster.plugin.gemini_plugin import GeminiCheckpointIO

from offloadctl.checkpoint.digests import digest_of
from offloadctl.checkpoint.load import load_checkpoint
from offloadctl.checkpoint.reading import MANIFEST
from offloadctl.checkpoint.roll_call import everyone
from offloadctl.checkpoint.save import save_checkpoint
from offloadctl.errors import CheckpointError
from offloadctl.integrations.colossalai.optimizer import OffloadGeminiOptimizer
from offloadctl.integrations.colossalai.redividing import as_divided_here


def _require_boosted(optimizer: object) -> None:
    if not isinstance(optimizer, OffloadGeminiOptimizer):
        raise TypeError(f"Pass the optimizer that booster.boost returned, not {type(optimizer).__name__}.")


class OffloadCheckpointIO(GeminiCheckpointIO):
    def save_optimizer(self, optimizer: OffloadGeminiOptimizer, checkpoint: str, *_: Any, **__: Any) -> None:
        _require_boosted(optimizer)
        wrapper = optimizer.optim
        save_checkpoint(wrapper._loader, wrapper.state_dict, Path(checkpoint), True, everyone())

    def load_optimizer(
        self, optimizer: OffloadGeminiOptimizer, checkpoint: str, *args: Any, **kwargs: Any
    ) -> None:
        _require_boosted(optimizer)
        folder, peers = Path(checkpoint), everyone()
        with peers.together():
            if not folder.exists():
                raise CheckpointError(f"There is no checkpoint at {checkpoint}.")
            is_ours = (folder / MANIFEST).exists() or any(folder.glob("rank-*-of-*"))
            found = "one of offloadctl" if is_ours else f"one of stock Gemini ({digest_of(folder)})"
        peers.require_same(found)
        if is_ours:
            wrapper, open_saved = optimizer.optim, partial(as_divided_here, optimizer)
            load_checkpoint(wrapper._loader, wrapper.load_state_dict, folder, False, open_saved, peers)
            return
        with peers.together():
            super().load_optimizer(optimizer, str(checkpoint), *args, **kwargs)
