"""Has some offloaded state on its GPU from the last backward pass of an iteration to the first of the next.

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
    """Its methods need `Store.lock`."""

    def __init__(self, inventory: Inventory, store: Store, passes: Passes) -> None:
        self._inventory = inventory
        self._store = store
        self._passes = passes
        self._visitors: deque[weakref.ref[ManagedStorage]] = deque()
        """Those that have come, and not been told to leave."""
        self._leases = ExitStack()
        self._allowed_bytes = Bytes()
        self._flushes: dict[torch.device, int] = {}
        """Of torch's cache, as of the last visit."""
        self._brought_bytes: Bytes | None = None
        """From the last pass's first gradient until the next iteration's, while the room is measured."""
        self._is_wanted = self._has_stepped = False
        self._may_be_here = False
        """Whether some of it may be on a GPU, or still leaving."""

    def after_gradient(self, param: Tensor) -> None:
        if self._has_stepped:
            self._learn_room()
        if self._is_wanted and self._passes.are_accumulated and self._passes.is_last(param):
            self._bring(param)
        elif self._brought_bytes is None and self._may_be_here:
            self._send_one_away()

    def before_module(self) -> None:
        """From the second forward pass on, the gradients have the room."""
        is_due = self._may_be_here and self._passes.have_begun and not is_in_backward()
        if is_due and not is_capturing(self._store.headroom.devices):
            self._may_be_here = False
            self._visitors.clear()
            with self._store.paging():
                self._store.pager.drain()

    @contextmanager
    def held(self, is_adaptive: bool) -> Iterator[None]:
        """Around a step, which sends away all else that is fetched."""
        self._is_wanted, self._has_stepped = is_adaptive, True
        with self._leases:
            here = [s for visitor in self._visitors if (s := visitor()) and s.state is not State.OFFLOADED]
            self._leases.enter_context(leased(here))
            yield

    def let_go(self) -> None:
        """Within `held`, before a new plan. That can move only what is in its place."""
        self._leases.close()
        self.call_off()  # Some steps need one every time.

    def call_off(self) -> None:
        """Nothing more comes until a step has run by its plan, which a sleep or a new policy ends."""
        self._is_wanted = False

    def _learn_room(self) -> None:
        brought, self._brought_bytes, self._has_stepped = self._brought_bytes, None, False
        self._allowed_bytes = Bytes({gpu: self._room_on(gpu, n) for gpu, n in (brought or {}).items()})

    def _room_on(self, gpu: torch.device, brought_bytes: int) -> int:
        """Between visits torch keeps the memory cached. A GPU that is too full for that would be stopped."""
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
                    self._visitors.append(weakref.ref(storage))
                store.scheduler.poll()

    def _can_come(self, storage: ManagedStorage) -> bool:
        is_ours = storage.store is self._store and not self._store.is_lost(storage)
        is_in_ram = storage.state is State.OFFLOADED and split_of(storage).cpu == storage.nbytes
        return is_ours and is_in_ram and storage.device != HOST

    def _send_one_away(self) -> None:
        """All at once, they would fill the pager's window, and the pass would wait for the link."""
        with self._store.paging():
            storage = self._visitors.popleft()() if self._visitors else None
            if storage and storage.state is State.FETCHED and (_alive := storage.owners()):
                self._store.pager.release(storage)
            self._store.scheduler.poll()
