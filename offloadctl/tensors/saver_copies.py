"""The copies that a saver makes of a state dict's tensors, which would not all fit.

`save_pretrained` takes fused experts apart and transposes or joins other weights, and safetensors brings a
GPU's tensors to the CPU. Neither writes one before it has made them all.
"""

from typing import Any

import torch
from torch import Tensor

from offloadctl.tensors import aliases, callers, guarded_class, operators
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.registry import managed_storage, managed_storages


def download(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """For safetensors' `to("cpu")`, which only reads the result: the snapshot that exists already."""
    if operator is not torch.ops.aten._to_copy.default or not guarded_class.is_for_export(tensor := args[0]):
        return None
    is_cast = kwargs.get("dtype") not in (None, tensor.dtype)
    if is_cast or kwargs.get("device") != torch.device("cpu") or not callers.is_safetensors():
        return None
    return guarded_class.copy_if_evicted(tensor)


def place(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
    """If the operator has made new tensors for a saver, offload them as the weights that they come from."""
    exported = filter(guarded_class.is_for_export, operators.tensors_in(args))
    original = max(managed_storages(exported), key=lambda storage: storage.nbytes, default=None)
    if original is None or operators.written(operator, args, kwargs) or not callers.is_within_a_save():
        return
    for copy in operators.tensors_in([result]):
        if is_manageable(copy) and not (
            copy.requires_grad or managed_storage(copy) or aliases.has_guard_key(copy)
        ):
            original.store.take_for_saver(copy, original)
            guarded_class.mark_for_export(copy)
