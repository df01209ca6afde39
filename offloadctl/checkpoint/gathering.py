"""Lets one rank write a whole state dict of DTensors without holding it in RAM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from offloadctl.control.session import Session
from offloadctl.policy.placement import Split
from offloadctl.tensors.eviction import manage
from offloadctl.tensors.guarded_class import copy_if_evicted
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.shards import is_sharded
from offloadctl.tiers.tiers import HOST
from offloadctl.update.inner import replaced
from offloadctl.update.inventory import is_paged

_WORTH_A_FILE_BYTES = 64 * 1024


@contextmanager
def gathering_to_disk(session: Session) -> Iterator[None]:
    """Meanwhile, the tensors of a `full_state_dict` go to scratch files one by one if RAM is short."""
    module: Any = import_module("torch.distributed.checkpoint.state_dict")
    with replaced(module, _gather_state_dict=partial(_gather, session, module._gather_state_dict)):
        yield


def _gather(session: Session, gather: Callable[..., Any], state_dict: dict[str, Any], **options: Any) -> Any:
    def whole(value: object) -> object:
        if not is_sharded(value):
            return value
        # A rank that keeps nothing gets an empty dict.
        gathered = gather({"": value}, **options).get("")
        return (
            _set_aside(session, gathered) if is_manageable(gathered) and not is_paged(gathered) else gathered
        )

    return gather(tree_map(whole, state_dict), **options)


def _set_aside(session: Session, tensor: Tensor) -> Tensor | None:
    store = session.store
    # Room for the next one to arrive, which takes twice its size on the way.
    has_room = store.headroom.read(HOST).spare_bytes >= 2 * tensor.nbytes
    saves_ram = tensor.nbytes >= _WORTH_A_FILE_BYTES and store.tiers.disk.bytes_by_folder()
    if (has_room and not saves_ram) or not session.controller.planning.disk_budget.folders:
        return tensor
    tensor = tensor.cpu().contiguous()
    with store.exclusive():
        on_disk = store.empty(tensor, HOST, Split(0, 0, tensor.nbytes))
        store.mover.fill({manage(on_disk, store): tensor.view(-1).view(torch.uint8)})
    # What stays of each tensor is small, but lies between the holes that the gathered ones leave.
    store.headroom.heap.trim_holes(store.batch_bytes)
    return copy_if_evicted(on_disk)
