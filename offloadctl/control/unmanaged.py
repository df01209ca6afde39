"""Finds the models that fill a device without being managed, for an error that points to them."""

import gc
import time
import weakref
from functools import lru_cache

import torch
from torch import nn

from offloadctl.tensors.predicates import is_manageable
from offloadctl.update.inventory import Inventory, bytes_by_device

# The search walks every object, and a hook may make the same error at every module of a pass.
_REMEMBERED_SECONDS = 10


@lru_cache(maxsize=1)
def _outermost_modules(_asker: object, _period: int) -> "list[weakref.ref[nn.Module]]":
    """Return the process's modules that are no other's child. The arguments are only the cache's key."""
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    modules = [module for module in found if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    return [weakref.ref(module) for module in modules if id(module) not in inner]


def unmanaged_models(inventory: Inventory, device: torch.device) -> list[tuple[int, str]]:
    """Return the resident bytes and the class name of each such model, the largest first."""
    known, models = {*map(id, inventory.all_params()), *map(id, inventory.other_params())}, []
    references = _outermost_modules(weakref.ref(inventory), int(time.monotonic() / _REMEMBERED_SECONDS))
    for model in (reference() for reference in references):
        params = [] if model is None else list(model.parameters())
        # One that shares a weight with ours is the trained model, or a wrapper of it.
        if known.isdisjoint(map(id, params)):
            nbytes = bytes_by_device(filter(is_manageable, params), resident_only=True)[device]
            models += [(nbytes, type(model).__name__)] if nbytes else []
    return sorted(models, reverse=True)
