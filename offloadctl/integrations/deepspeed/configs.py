"""Finds the ds_config among `initialize`'s arguments, and divides it between DeepSpeed and the policy."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed.seams import deepspeed, seam
from offloadctl.policy.from_deepspeed import Translation, translate
from offloadctl.policy.loader import PolicySource
from offloadctl.policy.schema import Policy

CONFIG_OPTIONS = ("deepspeed_config", "deepscale_config")
_ZERO, _STATE, _PARAMS = "zero_optimization", "offload_optimizer", "offload_param"
_LOWER_DEVICES = ("cpu", "nvme")


def given_configs(arguments: Mapping[str, Any]) -> list[Any]:
    """DeepSpeed takes its config from any one of four places."""
    given = [arguments.get("config"), arguments.get("config_params")]
    given += [getattr(arguments.get("args"), place, None) for place in CONFIG_OPTIONS]
    return [config for config in given if config is not None]


def find_config(arguments: Mapping[str, Any]) -> Any:
    if len(given := given_configs(arguments)) != 1:
        raise OffloadError(
            f"initialize needs one ds_config, as config= or --deepspeed_config, not {len(given)}"
        )
    # Launchers pass a whole config in base64, where '{"' becomes "ey".
    is_encoded = isinstance(given[0], str) and given[0].startswith("ey") and "." not in given[0]
    return read_config(given[0]) if is_encoded else given[0]


def read_config(config: Any) -> dict[str, Any]:
    """A copy, read as DeepSpeed reads it."""
    config = os.fspath(config) if isinstance(config, os.PathLike) else config
    return dict(copy.deepcopy(seam("runtime.tensor_parallel.init_utils.load_ds_config")(config)))


def _zero_section(config: Mapping[str, Any]) -> dict[str, Any]:
    return zero if isinstance(zero := config.get(_ZERO), dict) else {}


def _offloads(config: Mapping[str, Any], name: str, old_switch: str) -> bool:
    block = (zero := _zero_section(config)).get(name)
    return zero.get(old_switch) is True or (isinstance(block, dict) and block.get("device") in _LOWER_DEVICES)


def offloads_state(config: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed alone would update on the CPU."""
    return _offloads(config, _STATE, "cpu_offload")


def swaps_state(config: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed alone would keep state in swap files, if the stage is 3."""
    return isinstance(block := _zero_section(config).get(_STATE), dict) and block.get("device") == "nvme"


def offloads_parameters(config: Mapping[str, Any]) -> bool:
    return _offloads(config, _PARAMS, "cpu_offload_param")


def translate_adaptively(config: Mapping[str, Any]) -> Translation:
    """Of all that the offload blocks say, the policy keeps only the swap folder."""
    config = copy.deepcopy(config)
    if offloads_state(config) and config[_ZERO].get("stage") in (1, 2):
        # As DeepSpeed would. Without them, gradients stay on the device until the pass has ended.
        config[_ZERO]["contiguous_gradients"] = True
    for block in map(_zero_section(config).get, (_STATE, _PARAMS)):
        # Under another device, the path is mostly a template's placeholder.
        if isinstance(block, dict) and block.get("device") in _LOWER_DEVICES:
            if block["device"] != "nvme":
                block.pop("nvme_path", None)
            block["device"] = "auto"
    translation = translate(config)
    folders = translation.policy.get("nvme", {})
    return Translation({"nvme": folders} if "path" in folders else {}, translation.config, [])


def merged_policy(translation: Translation, policy: PolicySource) -> Policy:
    return translation.merged_with(policy, has_gpu=deepspeed.get_accelerator().device_name() != "cpu")
