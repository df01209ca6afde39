"""Lets storages that come back to a GPU share the segments of torch's allocator.

A large tensor gets a segment of its own, or a part of one of 20 MiB. Freeing one takes about as long as
copying 10 MiB, and cannot overlap the copies, because the driver waits for them. But a segment is freed only
whole, so it is shared only by storages that leave one after another: those of one kind and size.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

import torch

from offloadctl.memory.ledger import Bytes
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.gpu_pool import lasting
from offloadctl.units import MiB, round_up

_LARGEST_SEGMENT_BYTES = 256 * MiB
_SHARES_OF_THE_RESERVE = 8
# torch keeps tensors of up to this size in a pool of their own, and rounds every size up.
_SMALL_BYTES, _ROUNDING_BYTES = MiB, 512


def _cache_a_segment(device: torch.device, nbytes: int) -> None:
    """The next allocations of lasting memory are cut out of it."""
    with suppress(torch.OutOfMemoryError):  # They may still fit one by one.
        lasting(device, lambda: torch.empty(nbytes, dtype=torch.uint8, device=device).new_empty(0))


class SharedSegments:
    def __init__(self) -> None:
        self.largest_bytes: Bytes = Counter()
        """Of those made so far. Up to this much of what leaves a GPU may stay in torch's cache."""
        self._most_bytes: Bytes = Counter()

    def begin(self, gpu: torch.device, reserve_bytes: int) -> None:
        """From now on, since this GPU is emptied again and again."""
        self._most_bytes[gpu] = min(reserve_bytes // _SHARES_OF_THE_RESERVE, _LARGEST_SEGMENT_BYTES)

    def in_turn(self, storages: Iterable[ManagedStorage]) -> Iterator[ManagedStorage]:
        """Each is to be given its memory before the next is asked for."""
        alike: dict[Hashable, list[ManagedStorage]] = defaultdict(list)
        for storage in storages:
            if _SMALL_BYTES < storage.nbytes <= self._most_bytes[storage.device] // 2:
                alike[storage.device, storage.kind, storage.is_frozen, storage.nbytes].append(storage)
            else:
                yield storage
        for run in alike.values():
            device, nbytes = run[0].device, round_up(run[0].nbytes, _ROUNDING_BYTES)
            count = self._most_bytes[device] // nbytes
            for sharing in (run[at : at + count] for at in range(0, len(run), count)):
                if len(sharing) > 1:
                    _cache_a_segment(device, len(sharing) * nbytes)
                    self.largest_bytes |= Counter({device: len(sharing) * nbytes})
                yield from sharing
