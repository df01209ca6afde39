"""Chooses the optimizer that steps a rank's flat pieces of the parameters."""

from typing import Any

from colossalai.nn.optimizer import CPUAdam, FusedAdam, HybridAdam
from torch.optim import Adam, AdamW, Optimizer

from offloadctl.errors import OffloadError
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.update.units import unit_of


def _torch_twin(original: Any) -> Optimizer:
    """ColossalAI's optimizers keep notes on each tensor and call, so they cannot be stepped in slices."""
    if getattr(original, "nvme_offload_fraction", 0):
        raise OffloadError("nvme_offload_fraction: leave it out. The policy decides what goes to the disk.")
    if not all(group["bias_correction"] for group in original.param_groups):
        raise OffloadError("bias_correction=False cannot be honoured: torch's Adam always corrects the bias.")
    options = {key: original.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
    twin = (AdamW if original.adamw_mode else Adam)([{"params": []}], **options, fused=True)
    for group in original.param_groups:
        group.update(twin.defaults | group)
    twin.param_groups = original.param_groups
    # A scheduler holds the original, and loading replaces the groups.
    twin.register_load_state_dict_post_hook(lambda own: setattr(original, "param_groups", own.param_groups))
    twin.register_step_post_hook(lambda *_: setattr(original, "_opt_called", True))
    return twin


def optimizer_for_pieces(optimizer: Optimizer) -> Optimizer:
    if isinstance(optimizer, AdaptiveOffload):
        raise OffloadError(
            "OffloadGeminiPlugin wraps the optimizer itself. Give it the plain one, and the policy as "
            "OffloadGeminiPlugin(policy=...)."
        )
    name = type(optimizer).__name__
    if any(optimizer.state.values()):
        raise OffloadError(
            f"This {name} already has state, which Gemini would drop. Boost a new one, and then call "
            "booster.load_optimizer."
        )
    if type(optimizer) in (HybridAdam, CPUAdam, FusedAdam):
        return _torch_twin(optimizer)
    if unit_of(optimizer) != "slice":
        raise OffloadError(
            f"Gemini flattens and splits parameters, and {name} is not known to be element-wise. Use Adam, "
            f'AdamW or HybridAdam; or if it is, call offloadctl.register_optimizer({name}, unit="slice").'
        )
    return optimizer
