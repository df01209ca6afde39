"""Finds out as training starts whether an optimizer's state can be saved, and not at its first checkpoint."""

import io
import logging
import pickle

from torch import Tensor
from torch.optim import Optimizer

from offloadctl.checkpoint import values
from offloadctl.checkpoint.state_classes import state_classes
from offloadctl.errors import CheckpointError

_logger = logging.getLogger("offloadctl")


class _WithoutTensors(pickle.Pickler):
    def persistent_id(self, obj: object) -> str | None:
        return "" if isinstance(obj, Tensor) else None


def _refusal(state: object) -> CheckpointError | None:
    try:
        values.encode(state, "optimizer", lambda *_: "", state_classes())
    except CheckpointError as error:
        return error
    return None


def require_saveable(optimizer: Optimizer) -> bool:
    """Raises if `torch.save` cannot take it either. Returns whether `AdaptiveOffload.save` can."""
    options = [[value for key, value in g.items() if key != "params"] for g in optimizer.param_groups]
    # Only then are the hooks run, which may replace what is at fault.
    if not _refusal([options, list(optimizer.state.values())]):
        return True
    if not (refusal := _refusal(state_dict := optimizer.state_dict())):
        return True
    name = type(optimizer).__name__
    try:
        _WithoutTensors(io.BytesIO()).dump(state_dict)
    except Exception as error:  # Each class refuses in its own way.
        raise CheckpointError(
            f"No checkpoint of {name} could be saved, so this step was not made. {refusal} "
            f"torch.save would fail too: {error}"
        ) from error
    _logger.warning("Only torch.save can save the state of %s. %s", name, refusal)
    return False
