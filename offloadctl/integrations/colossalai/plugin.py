"""The plugin for `Booster`."""

from typing import Any

from colossalai.booster.plugin.gemini_plugin import GeminiPlugin, get_param_info
from colossalai.interface import ModelWrapper, OptimizerWrapper
from torch import nn

from offloadctl.control.engine_set_up import kept_within
from offloadctl.errors import OffloadError, PolicyError
from offloadctl.integrations.colossalai.adam import optimizer_for_pieces
from offloadctl.integrations.colossalai.checkpoints import OffloadCheckpointIO
from offloadctl.integrations.colossalai.optimizer import OffloadGeminiOptimizer
from offloadctl.integrations.colossalai.shards import PLACEMENT_POLICY, Placement
from offloadctl.policy.loader import PolicySource, load_policy

_PLACEMENT_DEFAULTS = {
    "placement_policy": "static",
    "offload_optim_frac": 0,
    "offload_param_frac": 0,
    "gpu_margin_mem_ratio": 0,
}


def _require_own(model: ModelWrapper) -> None:
    if not isinstance(getattr(getattr(model, "gemini_manager", None), "placement_policy", None), Placement):
        raise OffloadError("This model was boosted by another plugin. Boost it with OffloadGeminiPlugin.")
    if model.gemini_manager.placement_policy.has_optimizer:
        raise OffloadError("This model already has a boosted optimizer. Give that one all the groups.")


class OffloadGeminiPlugin(GeminiPlugin):
    """`GeminiPlugin`, with masters, moments, 16-bit shards and their gradients placed by `policy`."""

    def __init__(self, policy: PolicySource = None, **gemini_options: Any) -> None:
        for name, default in _PLACEMENT_DEFAULTS.items():
            if gemini_options.get(name, default) != default:
                raise PolicyError(
                    f"{name}: leave it out. Under OffloadGeminiPlugin, `policy` decides placement."
                )
        loaded = load_policy(policy)
        refuses_masters = "master_weights" in loaded.model_fields_set and not loaded.master_weights
        if refuses_masters or not gemini_options.get("master_weights", True):
            raise PolicyError("master_weights: OffloadGeminiPlugin always keeps fp32 masters. Leave it out.")
        self.policy = loaded.model_copy(update={"master_weights": True})
        # Gemini would warn that it turns pinning on, for copies of every shard that are not needed here.
        super().__init__(**gemini_options | {"pin_memory": True})
        self.gemini_config.update(placement_policy=PLACEMENT_POLICY, master_weights=False, pin_memory=False)

    def __del__(self) -> None:
        if hasattr(self, "pg_mesh"):  # Not if the options were refused.
            super().__del__()

    def configure(
        self,
        model: nn.Module,
        optimizer: Any = None,
        criterion: Any = None,
        dataloader: Any = None,
        lr_scheduler: Any = None,
    ) -> tuple[Any, ...]:
        if optimizer is None or isinstance(optimizer, OffloadGeminiOptimizer):
            return super().configure(model, optimizer, criterion, dataloader, lr_scheduler)  # type: ignore[no-any-return]
        if isinstance(optimizer, OptimizerWrapper):
            raise OffloadError("This optimizer was boosted by another plugin. Pass a plain one.")
        optimizer = optimizer_for_pieces(optimizer)
        params_info = get_param_info(optimizer)
        with kept_within(self.policy, model, "Gemini"):
            model = super().configure(model)[0]
        _require_own(model)
        boosted = OffloadGeminiOptimizer(
            optimizer,
            model,
            self.policy,
            **self.optim_kwargs,
            tp_group=self.tp_group,
            params_info=params_info,
            verbose=self.verbose,
        )
        return model, boosted, criterion, dataloader, lr_scheduler

    def get_checkpoint_io(self) -> OffloadCheckpointIO:
        return OffloadCheckpointIO()
