"""Prefetches optimizer state to its GPU in an iteration's last backward pass, and evicts it in the next one.

The link bounds a step, and is idle under both of those passes. With accumulation there is room meanwhile:
the last pass has freed its logits, and the first makes its own before any gradient. The state is fetched,
stepped where it is, and written back, so whoever needs the room can send it away at any time.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from offloadctl.control.passes import Passes
from offloadctl.errors import CapacityError
from offloadctl.memory.ledger import Bytes
from offloadctl.tensors.aliases import is_in_backward
from offloadctl.tensors.cuda_graphs import is_capturing
from offloadctl.tensors.registry import leased, managed_storages
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.gpu_pool import cache_state
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.mover import split_of
from offloadctl.transfer.store import Store
from offloadctl.update.deferring import least_deferred_bytes
from offloadctl.update.inventory import Inventory
from offloadctl.update.state_tensors import leaves


class StateVisit:
    """Decides which state comes and when it leaves. Its methods need `Store.lock`."""

    def __init__(self, inventory: Inventory, store: Store, passes: Passes) -> None:
        self._inventory = inventory
        self._store = store
        self._passes = passes
        self._prefetched: deque[weakref.ref[ManagedStorage]] = deque()
        """The storages that have come, and have not been told to leave."""
        self._leases = ExitStack()
        self._allowed_bytes = Bytes()
        """How much may come to each GPU in this iteration."""
        self._flushes: dict[torch.device, int] = {}
        """How often torch's allocator had flushed its cache on each GPU, as of the last visit."""
        self._brought_bytes: Bytes | None = None
        """How much has come to each GPU, from the last pass until the next iteration's first gradient."""
        self._is_wanted = self._has_stepped = False
        self._may_be_here = False
        """Whether some prefetched state may be on a GPU, or still leaving."""

    def after_gradient(self, param: Tensor) -> None:
        """Prefetch this weight's state in the last pass, and evict some in the first."""
        if self._has_stepped:
            self._learn_room()
        if self._is_wanted and self._passes.are_accumulated and self._passes.is_last(param):
            self._bring(param)
        elif self._brought_bytes is None and self._may_be_here:
            self._send_one_away()

    def before_module(self) -> None:
        """Evict all prefetched state at the second forward pass, since the gradients need its room."""
        is_due = self._may_be_here and self._passes.have_begun and not is_in_backward()
        if is_due and not is_capturing(self._store.headroom.devices):
            self._may_be_here = False
            self._prefetched.clear()
            with self._store.paging():
                self._store.pager.drain()

    @contextmanager
    def held(self, is_wanted_again: bool) -> Iterator[None]:
        """Keep the prefetched state resident through a step, which evicts all else that is fetched."""
        self._is_wanted, self._has_stepped = is_wanted_again, True
        with self._leases:
            here = [
                s for reference in self._prefetched if (s := reference()) and s.state is not State.OFFLOADED
            ]
            self._leases.enter_context(leased(here))
            yield

    def let_go(self) -> None:
        """Release the state within `held`, before a new plan, which can move only what is not fetched."""
        self._leases.close()
        self.call_off()  # Some steps need one every time.

    def call_off(self) -> None:
        """Prefetch nothing more until a step has run without a new plan."""
        self._is_wanted = False

    def _learn_room(self) -> None:
        brought, self._brought_bytes, self._has_stepped = self._brought_bytes, None, False
        self._allowed_bytes = Bytes({gpu: self._room_on(gpu, n) for gpu, n in (brought or {}).items()})

    def _room_on(self, gpu: torch.device, brought_bytes: int) -> int:
        """Return how much may come next time, from the room that was left this time.

        Torch keeps that memory cached between visits. If it had to flush its cache, which stalls the GPU, the
        amount is halved.
        """
        spare_bytes = self._store.forecast.take_least_spare_bytes(gpu)
        gauge, cache = self._store.headroom.latest[gpu], cache_state(gpu)
        if cache is None:
            return 0
        flushes, self._flushes[gpu] = self._flushes.get(gpu, cache.flushes), cache.flushes
        if cache.flushes != flushes:
            return brought_bytes // 2
        more_bytes = min(spare_bytes, gauge.binding.limit_bytes - cache.reserved_bytes)
        # As with paging, a pass that is unlike the last has half of the reserve left.
        return min(brought_bytes + more_bytes - gauge.reserve_bytes // 32, gauge.reserve_bytes // 2)

    def _bring(self, param: Tensor) -> None:
        store, gpu = self._store, param.device
        if self._brought_bytes is None:
            self._brought_bytes = Bytes({device: 0 for device in store.headroom.devices if device != HOST})
            for device in self._brought_bytes:
                store.forecast.take_least_spare_bytes(device)
        least_bytes = least_deferred_bytes(store.tiers.geometry)
        if (room_bytes := self._allowed_bytes[gpu] - self._brought_bytes[gpu]) < least_bytes:
            return
        state = self._inventory.optimizer.state.get(param)
        storages = dict.fromkeys(managed_storages(tensor for _, tensor in leaves(state)))
        nbytes = sum(storage.nbytes for storage in storages)
        is_suited = least_bytes <= nbytes <= room_bytes and all(map(self._can_come, storages))
        if is_suited and nbytes <= store.headroom.read(gpu).spare_bytes:
            self._brought_bytes[gpu] += nbytes
            self._may_be_here = True
            with store.paging(), suppress(CapacityError):
                for storage in storages:
                    store.pager.stage(storage)
                    self._prefetched.append(weakref.ref(storage))
                store.scheduler.poll()

    def _can_come(self, storage: ManagedStorage) -> bool:
        is_ours = storage.store is self._store and not self._store.is_lost(storage)
        is_in_ram = storage.state is State.OFFLOADED and split_of(storage).cpu == storage.nbytes
        return is_ours and is_in_ram and storage.device != HOST

    def _send_one_away(self) -> None:
        """Start evicting one storage. All at once would fill the pager's window, and stall the pass."""
        with self._store.paging():
            storage = self._prefetched.popleft()() if self._prefetched else None
            if storage and storage.state is State.FETCHED and (_alive := storage.owners()):
                self._store.pager.release(storage)
            self._store.scheduler.poll()
