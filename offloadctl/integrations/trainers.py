"""What the integrations of Hugging Face's and Lightning's trainers have in common."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from offloadctl.checkpoint.mapped_loading import MappedLoading, outside_the_data_limit
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Policy
from offloadctl.sensors.process import unchanged_files
from offloadctl.tensors.aliases import storage_id, storage_of
from offloadctl.tensors.composites import tensors_among, with_tensors_replaced
from offloadctl.tensors.mapped_sources import dropping_sources
from offloadctl.update.inventory import bytes_by_device, is_paged

# Trainers print whatever is logged, and all of the statistics would fill the screen.
_LOGGED = ("/bytes/", "/offload_fraction", "/headroom_bytes", "/step_seconds", "/moved_bytes")


def surround(cls: type, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the bound method, its object, and the arguments."""
    wrapt.wrap_function_wrapper(
        cls, name, lambda method, self, args, kwargs: around(method, self, *args, **kwargs)
    )


def wrapper_in(optimizer: Any) -> AdaptiveOffload | None:
    """However many wrappers of accelerate and DeepSpeed are around it."""
    while optimizer is not None and not isinstance(optimizer, AdaptiveOffload):
        optimizer = getattr(optimizer, "optimizer", None)
    return optimizer


def _is_compiled(module: nn.Module) -> bool:
    if "_orig_mod" in module._modules or module._compiled_call_impl:
        return True
    # Accelerate's autocast may be around a `forward` that the program has compiled.
    forward = getattr(module, "_original_forward", None) or getattr(module, "forward", None)
    return hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(forward, "_torchdynamo_disable")


def needs_all_weights(model: nn.Module) -> bool:
    """DataParallel copies them past the guard. Paging gains nothing if most are compiled as one."""
    half_bytes = bytes_by_device(model.parameters()).total() // 2
    return any(
        isinstance(module, nn.DataParallel)
        or (_is_compiled(module) and bytes_by_device(module.parameters()).total() > half_bytes)
        for module in model.modules()
    )


def suited(policy: Policy, model: nn.Module | None, is_compiled: bool) -> Policy:
    """Without the kinds that cannot move here, where the user has no call of their own to adapt."""
    if model is None:
        fixed = {"gradients", "parameters", "activations"}
    else:
        stays_whole = is_compiled or needs_all_weights(model)
        fixed = {"parameters"} if stays_whole and not has_offloaded_weights(model) else set()
    if not fixed or (policy.offload is None and model is None):
        return policy
    kinds = (
        load_policy(policy.to_mapping() | {"offload": "all"}).offload
        if policy.offload is None
        else policy.offload
    )
    return policy.model_copy(update={"offload": tuple(kind for kind in kinds or () if kind not in fixed)})


def logged_scalars(opt: AdaptiveOffload) -> dict[str, float]:
    return {name: value for name, value in opt.stats().scalars().items() if any(p in name for p in _LOGGED)}


def has_offloaded_weights(model: nn.Module) -> bool:
    return any(map(is_paged, model.parameters()))


def taken_by(mapped: MappedLoading, contents: Any) -> Any:
    """`contents`, with its large tensors left in their mapped files, and the others copied out."""
    files = unchanged_files()
    in_file = [tensor for tensor in tensors_among(contents) if lies_in(files, tensor)]
    large = {storage_id(tensor): tensor for tensor in in_file if tensor.numel() > 1}
    # The optimizer keeps its counters as they come. One deep copy of all leaves those that were tied so.
    counters = copy.deepcopy({id(tensor): tensor for tensor in in_file if storage_id(tensor) not in large})
    for tensor in large.values():
        mapped.take(tensor)
    return with_tensors_replaced(contents, lambda tensor: counters.get(id(tensor), tensor))


def load_mapped_state(opt: AdaptiveOffload, state_dict: dict[str, Any]) -> None:
    """In bounded memory, as far as `state_dict` is what `torch.load(mmap=True)` gave."""
    with MappedLoading(opt._session) as mapped:
        opt.load_state_dict(taken_by(mapped, state_dict))


@contextmanager
def weights_read_once(model: nn.Module) -> Iterator[None]:
    """Around a framework's loader, which maps the files itself, perhaps before the model is wrapped."""
    with outside_the_data_limit(), dropping_sources(model):
        yield


def lies_in(files: list[range], tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return any(storage_of(tensor).data_ptr() in file for file in files)
