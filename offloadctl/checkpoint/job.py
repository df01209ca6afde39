"""What a rank knows of the others while it saves or loads.

Only an optimizer of DTensors uses collectives. Any other may be saved on some ranks alone, as under DDP.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torch import distributed

from offloadctl.errors import CheckpointError
from offloadctl.runtime.inventory import Inventory
from offloadctl.tensors.shards import is_sharded

T = TypeVar("T")


def size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if size() > 1 else 0


def acts_jointly(inventory: Inventory) -> bool:
    return size() > 1 and any(map(is_sharded, inventory.all_params()))


def gathered(value: T) -> list[T]:
    values: list[Any] = [None] * size()
    try:
        distributed.all_gather_object(values, value)
    except RuntimeError as error:
        raise CheckpointError(f"Another rank has ended, or does not answer: {error}") from error
    return values


def identity(is_joint: bool) -> str | None:
    """Equal on all ranks, and new in each job. Ranks that act jointly get a new one for each save."""
    proposal = secrets.token_hex(8)
    if is_joint:
        return gathered(proposal)[0]
    if size() > 1:
        # The rank that serves the store may have ended already.
        with suppress(RuntimeError):
            store = distributed.distributed_c10d._get_default_store()
            return store.compare_set("offloadctl/job", "", proposal).decode()
    return None


@contextmanager
def together(is_joint: bool) -> Iterator[None]:
    """With `is_joint`, the block ends on all ranks at once, and raises on all if it does on one."""
    try:
        yield
    except Exception as error:
        if is_joint:
            with suppress(CheckpointError):
                gathered(f"{type(error).__name__}: {error}")
        raise
    for other, failure in enumerate(gathered("") if is_joint else ()):
        if failure:
            raise CheckpointError(f"Rank {other} failed with {failure}")
