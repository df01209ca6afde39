"""Has transformers' `from_pretrained` and `from_config` feed a builder: the user's, or else the prefix's."""

import copy
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers.modeling_utils as modeling_utils
import wrapt
from torch import nn
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled

from offloadctl.checkpoint.builder import Builder, building_if_short, current_builder
from offloadctl.integrations.launcher.launch import Launch, warn
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Policy
from offloadctl.update.inner import replaced

_SEAM, _ARGUMENTS = "_load_pretrained_model", ("model", "checkpoint_files", "load_config")
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_launch: Launch | None = None


def hook(launch: Launch) -> None:
    global _launch
    _launch = launch
    wrapt.wrap_function_wrapper(modeling_utils.PreTrainedModel, "_from_config", _construct)
    if not patch_loader():
        warn(f"from_pretrained ignores the limits: this transformers has no {_SEAM}{_ARGUMENTS}")


@contextmanager
def within_limits(policy: Policy) -> Iterator[None]:
    """In this block, `from_pretrained` behaves as under the prefix."""
    patch_loader()
    with replaced(sys.modules[__name__], _launch=Launch(policy)):
        yield


@functools.cache
def patch_loader() -> bool:
    """Says if it could. The seam is where the model exists on the meta device, so that its size is known."""
    seam = getattr(modeling_utils.PreTrainedModel, _SEAM, None)
    if seam is None or not inspect.signature(seam).parameters.keys() >= set(_ARGUMENTS):
        return False
    wrapt.wrap_function_wrapper(modeling_utils.PreTrainedModel, _SEAM, _load)
    return True


def _load(method: Callable[..., Any], _cls: object, args: Any, kwargs: Any) -> Any:
    if _launch and is_deepspeed_zero3_enabled():
        from offloadctl.integrations.deepspeed.zero_init import files_read_once

        with files_read_once(modeling_utils):
            return method(*args, **kwargs)
    arguments = inspect.signature(method).bind(*args, **kwargs).arguments
    model, files, config = (arguments.get(name) for name in _ARGUMENTS)
    if not (_launch or current_builder()) or model is None or not files or _is_placed_by_others(config):
        return method(*args, **kwargs)
    stored = _stored_floats(files)
    with _building(model, files, stored, config) as builder:
        if builder is None:
            return method(*args, **kwargs)
        # A weight is read whole before it is cast or quantised.
        itemsize = max((dtype.itemsize for dtype in stored), default=0)
        builder.expect(max((p.numel() * max(p.itemsize, itemsize) for p in model.parameters()), default=0))
        with _one_tensor_at_a_time():
            result = method(*args, **kwargs)
        builder.admit_all(model)  # Also the modules that are yet to be tied to another's weight.
        return result


def _construct(method: Callable[..., Any], _cls: object, args: Any, kwargs: Any) -> Any:
    device = _device_of_new_parameters()
    if _launch is None or current_builder() or device.type == "meta" or _is_for_an_engine():
        return method(*args, **kwargs)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            nbytes = sum(param.nbytes for param in method(*copy.deepcopy(args), **kwargs).parameters())
    except Exception:  # Its constructor needs values, or is about to raise again.
        return method(*args, **kwargs)
    with building_if_short(load_policy(_launch.policy), device, nbytes, nbytes, mapped_bytes=0):
        return method(*args, **kwargs)


def _device_of_new_parameters() -> torch.device:
    """Accelerate's `init_empty_weights` moves them as they are registered."""
    probe = nn.Module()
    probe.register_parameter("empty", nn.Parameter(torch.empty(0)))
    return probe.get_parameter("empty").device


def _building(
    model: nn.Module, files: Sequence[str], stored: set[torch.dtype], config: Any
) -> AbstractContextManager[Builder | None]:
    """The user's own block; or else one under the prefix, if the model does not fit."""
    if current_builder() or _launch is None:
        return nullcontext(current_builder())
    [device], quantizer = _devices(config), config.hf_quantizer
    nbytes = sum(
        int(
            param.numel()
            * (quantizer.param_element_size(model, name, param) if quantizer else param.itemsize)
        )
        for name, param in model.named_parameters()
    )
    # Weights that need no cast and no conversion are views of the mapped files.
    is_converted = quantizer or any(hasattr(step, "operations") for step in config.weight_mapping or ())
    is_cast = stored != {param.dtype for param in model.parameters() if param.is_floating_point()}
    is_copied = is_converted or is_cast or device.type != "cpu" or getattr(config, "disable_mmap", False)
    mapped_bytes = sum(Path(file).stat().st_size for file in files)
    return building_if_short(
        load_policy(_launch.policy), device, nbytes, nbytes * bool(is_copied), mapped_bytes
    )


def _stored_floats(files: Sequence[str]) -> set[torch.dtype]:
    """The floating-point types in those of the files that are safetensors."""
    names = set()
    for file in files:
        if str(file).endswith(".safetensors"):
            with safetensors.safe_open(file, framework="np") as opened:  # For torch, it would map the file.
                names |= {opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118
    dtypes = filter(None, map(modeling_utils.str_to_torch_dtype.get, names))
    return {dtype for dtype in dtypes if dtype.is_floating_point}


def _devices(config: Any) -> set[torch.device]:
    """Those of the device map. What it sends to disk stays on the meta device."""
    places = (config.device_map or {"": "cpu"}).values()
    return {torch.device("meta" if place == "disk" else place) for place in places}


def _is_placed_by_others(config: Any) -> bool:
    devices = _devices(config)
    return bool(
        len(devices) > 1
        or torch.device("meta") in devices
        or (config.hf_quantizer and type(config.hf_quantizer).__name__ != "Bnb4BitHfQuantizer")
        or config.device_mesh is not None
        or _is_for_an_engine()
    )


def _is_for_an_engine() -> bool:
    return deepspeed_config() is not None or bool(modeling_utils.is_fsdp_enabled())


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
        # It would take the whole model's size from the GPU at once, to have that in torch's cache.
        patches.enter_context(replaced(modeling_utils, caching_allocator_warmup=lambda *_, **__: None))
        if "backend" in inspect.signature(safetensors.safe_open).parameters:
            patches.enter_context(replaced(modeling_utils, safe_open=open_unmapped))
        if _NO_THREADS not in os.environ:
            os.environ[_NO_THREADS] = "1"
            patches.callback(os.environ.pop, _NO_THREADS)
        yield
