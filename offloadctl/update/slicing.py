"""Which parameters can be stepped a slice at a time, and what their slices need."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from offloadctl.tensors.operators import are_laid_out_alike
from offloadctl.tensors.predicates import is_manageable, is_ordinary
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import is_spread_like, local
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.tiers import HOST, MOST_SLOT_EXTENTS
from offloadctl.transfer.store import Store
from offloadctl.update.config import UpdateConfig
from offloadctl.update.inner import State


def is_scalar(value: object) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | str | None)


def _owns_its_storage(tensor: Tensor) -> bool:
    storage = managed_storage(tensor)
    return storage is not None and storage.is_all_of(tensor)


def form_of(value: object) -> Hashable:
    """Equal only for values that every check of how to step them finds alike."""
    if isinstance(value, int | float | str | None):
        return None
    if not (is_ordinary(value) and value.layout is torch.strided) or value.is_nested:
        return id(value)
    storage = managed_storage(value)
    flags = value.requires_grad, value.is_conj(), value.is_neg(), storage and storage.is_all_of(value)
    return value.dtype, value.device, value.shape, value.stride(), flags


def hosts_of(param: Tensor, store: Store) -> tuple[ManagedStorage, ...]:
    """Storages of its weight and gradient that must be fetched, as their extents are not its slices."""
    hosts: tuple[ManagedStorage, ...] = ()
    for tensor in (local(param), local(param.grad)):
        storage = None if tensor is None else managed_storage(tensor)
        if tensor is not None and storage and not (storage.store is store and storage.is_all_of(tensor)):
            hosts += (storage,)
    return hosts


def can_slice(param: Tensor, state: State, planned: Mapping[Hashable, Tensor], config: UpdateConfig) -> bool:
    """Whether slices of the parameter, its gradient and its state line up and give the same bits."""
    tensors = [value for value in state.values() if not is_scalar(value)]
    if not all(is_spread_like(tensor, param) for tensor in (param.grad, *tensors)):
        return False
    param, grad, tensors = local(param), local(param.grad), list(map(local, tensors))
    dtype, device = config.dtype(param), config.device(param)
    # On the CPU, 16-bit and complex kernels round differently in their vector and scalar loops.
    if dtype.is_complex or (dtype.itemsize < 4 and device == HOST):
        return False
    if grad is None or not (is_manageable(param) and is_manageable(grad)):
        return False
    if not all(is_manageable(t) and _owns_its_storage(t) and t.device == device for t in tensors):
        return False
    tensors += planned.values()
    return (
        grad.dtype in (param.dtype, dtype)
        and are_laid_out_alike([param, grad, *tensors])
        and all(max(tensor.element_size(), 4) == max(dtype.itemsize, 4) for tensor in tensors)
        and len(tensors) + 2 <= MOST_SLOT_EXTENTS
    )


def copies_per_slice(param: Tensor, state: State, planned_count: int, config: UpdateConfig) -> int:
    """How many of a sliced parameter's tensors may have to pass through a slot."""
    travels = config.device(param) != param.device
    of_model = sum(t is not None and (travels or managed_storage(t) is not None) for t in (param, param.grad))
    return of_model + planned_count + sum(not is_scalar(value) for value in state.values())
