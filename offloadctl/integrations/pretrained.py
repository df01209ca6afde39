"""Has transformers' `from_pretrained` load a model that RAM has no room for as under `offloaded_init`."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors
import transformers.modeling_utils as modeling_utils
import wrapt
from torch import nn
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

from offloadctl.checkpoint.builder import building_if_short
from offloadctl.integrations.launcher.launch import Launch, warn
from offloadctl.policy.loader import load_policy
from offloadctl.update.inner import replaced

_SEAM, _ARGUMENTS = "_load_pretrained_model", ("model", "checkpoint_files", "load_config")
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def hook(launch: Launch) -> None:
    """The seam is where the model exists on the meta device, so that its size is known."""

    def load(method: Callable[..., Any], _cls: object, args: Any, kwargs: Any) -> Any:
        if is_deepspeed_zero3_enabled():
            from offloadctl.integrations.deepspeed.zero_init import files_read_once

            with files_read_once(modeling_utils):
                return method(*args, **kwargs)
        arguments = inspect.signature(method).bind(*args, **kwargs).arguments
        model, files, config = (arguments.get(name) for name in _ARGUMENTS)
        if model is None or not files or _is_placed_by_others(config):
            return method(*args, **kwargs)
        nbytes = sum(param.numel() * param.element_size() for param in model.parameters())
        allocated_bytes = 0 if _stay_in_their_files(model, files, config) else nbytes
        mapped_bytes = sum(Path(file).stat().st_size for file in files)
        with building_if_short(load_policy(launch.policy), nbytes, allocated_bytes, mapped_bytes) as builder:
            if builder is None:
                return method(*args, **kwargs)
            with _one_tensor_at_a_time():
                result = method(*args, **kwargs)
            builder.admit_all(model)  # Also the modules that are yet to be tied to another's weight.
            return result

    seam = getattr(modeling_utils.PreTrainedModel, _SEAM, None)
    if seam is not None and inspect.signature(seam).parameters.keys() >= set(_ARGUMENTS):
        wrapt.wrap_function_wrapper(modeling_utils.PreTrainedModel, _SEAM, load)
    else:
        warn(f"from_pretrained ignores the limits: this transformers has no {_SEAM}{_ARGUMENTS}")


def _stay_in_their_files(model: nn.Module, files: Sequence[str], config: Any) -> bool:
    """Weights that need no cast and no conversion are views of the mapped files."""
    is_converted = any(hasattr(step, "operations") for step in config.weight_mapping or ())
    is_mapped = all(str(file).endswith(".safetensors") for file in files)
    if is_converted or not is_mapped or getattr(config, "disable_mmap", False):
        return False
    stored = set()
    for file in files:
        with safetensors.safe_open(file, framework="np") as opened:  # For torch, it would map the file.
            stored |= {opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118
    floats = {modeling_utils.str_to_torch_dtype.get(name) for name in stored if name.startswith(("F", "BF"))}
    return floats == {param.dtype for param in model.parameters() if param.is_floating_point()}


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
