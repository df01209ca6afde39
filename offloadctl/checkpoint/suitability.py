"""Whether a checkpoint's state suits an optimizer."""

from torch.optim import Optimizer

from offloadctl.checkpoint.manifest import Manifest
from offloadctl.checkpoint.weights import require_alike
from offloadctl.errors import CheckpointError
from offloadctl.update.inventory import Inventory


def require_same_optimizer(manifest: Manifest, inventory: Inventory) -> None:
    optimizer = inventory.optimizer
    if manifest.optimizer != (name := type(optimizer).__name__):
        raise CheckpointError(f"It was saved by another optimizer: {manifest.optimizer:.100}, not {name}.")
    saved_counts, counts = list(map(len, manifest.parameters)), _group_sizes(optimizer.param_groups)
    if saved_counts != counts:
        raise CheckpointError(
            f"It was saved for another model: its groups have {saved_counts!r:.200} parameters, and this "
            f"optimizer's have {counts}."
        )
    layouts = (layout for group in manifest.parameters for layout in group)
    for index, (layout, (_, param)) in enumerate(zip(layouts, inventory.params(), strict=True)):
        require_alike(f"parameter {index}", layout, param)
        if param.is_meta:
            raise CheckpointError(f"Parameter {index} is on the meta device, so its state has nowhere to go.")
    if manifest.master_weights and not inventory.config.master_weights:
        raise CheckpointError(
            "It holds fp32 master weights and state, whose precision this policy would lose. "
            "Set master_weights: true."
        )


def require_loadable(state_dict: object, optimizer: Optimizer) -> None:
    """Torch's loader would find this out only once the present state is gone."""
    # The wrapper has one hook of its own.
    has_hooks = len(optimizer._optimizer_load_state_dict_pre_hooks) > 1
    if has_hooks or type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return
    match state_dict:
        case {"state": dict(), "param_groups": list(groups)}:
            if _group_sizes(groups) == _group_sizes(optimizer.param_groups):
                return
    raise CheckpointError("Its state dict does not have this optimizer's groups. A hook may have changed it.")


def _group_sizes(groups: list[dict[str, object]]) -> list[int | None]:
    lists = (group.get("params") if isinstance(group, dict) else None for group in groups)
    return [len(params) if isinstance(params, list) else None for params in lists]
