"""A collective goes on after its operator returns, so its storages stay leased until it has ended."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from offloadctl.tensors.storage import ManagedStorage

_running: list[tuple[Any, Sequence[ManagedStorage]]] = []
_lock = threading.Lock()


def hold_until_it_ends(result: object, storages: Sequence[ManagedStorage]) -> bool:
    """Returns False if the operator's result does not tell when that is."""
    # Nothing else does while no storage moves, and each entry keeps its collective's tensors alive.
    release_ended()
    boxed = result[-1] if isinstance(result, tuple) else result
    work = torch.distributed.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    if work is not None:
        with _lock:
            for storage in storages:
                storage.collectives += 1
            _running.append((work, storages))
    return work is not None


def release_ended() -> None:
    with _lock:
        for entry in [entry for entry in _running if entry[0].is_completed()]:
            _running.remove(entry)
            for storage in entry[1]:
                storage.end_collective()
