"""Has transformers' `from_pretrained` load a model that RAM has no room for as under `offloaded_init`."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors
import transformers.modeling_utils as modeling_utils
import wrapt
from transformers.integrations.deepspeed import deepspeed_config

from offloadctl.checkpoint.builder import building_if_short
from offloadctl.integrations.launcher.launch import Launch, warn
from offloadctl.policy.loader import load_policy
from offloadctl.update.inner import replaced

_SEAM, _ARGUMENTS = "_load_pretrained_model", {"model", "checkpoint_files", "load_config"}
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def hook(launch: Launch) -> None:
    """The seam is where the model exists on the meta device, so that its size is known."""

    def load(method: Callable[..., Any], _cls: object, args: Any, kwargs: Any) -> Any:
        arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        if not arguments.keys() >= _ARGUMENTS or _is_placed_by_others(arguments["load_config"]):
            return method(*args, **kwargs)
        model = arguments["model"]
        nbytes = sum(param.numel() * param.element_size() for param in model.parameters())
        # The files are mapped, and resident beside the weights if those are cast.
        peak_bytes = nbytes + sum(Path(file).stat().st_size for file in arguments["checkpoint_files"] or ())
        with building_if_short(load_policy(launch.policy), nbytes, peak_bytes) as builder:
            if builder is None:
                return method(*args, **kwargs)
            with _one_tensor_at_a_time():
                result = method(*args, **kwargs)
            builder.admit_all(model)  # Also the modules that are yet to be tied to another's weight.
            return result

    if hasattr(modeling_utils.PreTrainedModel, _SEAM):
        wrapt.wrap_function_wrapper(modeling_utils.PreTrainedModel, _SEAM, load)
    else:
        warn(f"This transformers has no {_SEAM}, so from_pretrained ignores the limits.")


def _is_placed_by_others(config: Any) -> bool:
    is_mapped_elsewhere = any(str(device) != "cpu" for device in (config.device_map or {}).values())
    return bool(
        is_mapped_elsewhere
        or config.hf_quantizer is not None
        or config.device_mesh is not None
        or deepspeed_config() is not None
        or modeling_utils.is_fsdp_enabled()
    )


class _Unmapped(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """An open file or one of its slices. What it reads lies in a Python buffer, which could never leave."""

    def get_slice(self, name: str) -> "_Unmapped":
        return _Unmapped(self.__wrapped__.get_slice(name))

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index].clone()


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Transformers' threads read all weights ahead, and a mapped file stays resident until it is closed."""

    def open_unmapped(*args: Any, **kwargs: Any) -> Any:
        return _Unmapped(safetensors.safe_open(*args, **kwargs | {"backend": "pread"}))

    with ExitStack() as patches:
        if "backend" in inspect.signature(safetensors.safe_open).parameters:
            patches.enter_context(replaced(modeling_utils, safe_open=open_unmapped))
        if _NO_THREADS not in os.environ:
            os.environ[_NO_THREADS] = "1"
            patches.callback(os.environ.pop, _NO_THREADS)
        yield
