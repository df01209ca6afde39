"""Sends activations to the first tier that has room for them, or to the one that fixed shares give them."""

from collections import Counter, defaultdict
from contextlib import suppress

import torch

from offloadctl.control.planner import Plan
from offloadctl.control.planning import Planning
from offloadctl.errors import CapacityError
from offloadctl.memory.headroom import Headroom
from offloadctl.memory.ledger import Bytes, home_tier
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.tensors.saved import SavedStorage
from offloadctl.tensors.storage import State
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.tiers import HOST, Geometry
from offloadctl.transfer.activations import ActivationPager
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory


class Sender:
    """Chooses the activations that leave, and their tier. Its methods need `Store.paging()`."""

    def __init__(
        self, inventory: Inventory, store: Store, planning: Planning, pager: ActivationPager
    ) -> None:
        self._inventory = inventory
        self._store = store
        self._planning = planning
        self._pager = pager
        self._plan = Plan()
        self.most_bytes: dict[Tier, Bytes] = defaultdict(Counter)
        """The most that each tier has had in this iteration, by the device that it came from."""
        self._margin: Bytes = Counter()
        """The pager's margin when room was last made."""
        self._shared_out: Counter[Tier] = Counter()
        """Under fixed shares, the bytes that each tier was given."""
        self._disk_room_bytes: int | None = None

    def make_room(self, headroom: Headroom, device: torch.device, nbytes: int) -> None:
        """Offload the oldest activations until these bytes fit.

        One window more is started, and is written while the pass goes on.
        """
        self._pager.poll()
        self._empty_cache_after_logits(device)
        missing_bytes = self._missing_bytes(headroom, device, nbytes)
        while missing_bytes is not None:
            has_freed = self._free(device, missing_bytes)
            missing_bytes = self._missing_bytes(headroom, device, nbytes)
            # What has left may have been only a part of a GPU's segment.
            if not (has_freed and (missing_bytes or 0) > 0):
                return

    def _free(self, device: torch.device, nbytes: int) -> bool:
        """Offload this many bytes, and wait for them. Returns whether any have left."""
        soon_bytes, freed_bytes = nbytes + self._ahead_bytes, self._pager.freed_bytes
        self._pager.count_movable_if_due()
        self._send_away(device, soon_bytes)
        if self._leaving_bytes(device) < nbytes:
            self._pager.count_movable()
            self._send_away(device, soon_bytes)
        self._wait(device, nbytes)
        return self._pager.freed_bytes > freed_bytes

    def _empty_cache_after_logits(self, device: torch.device) -> None:
        """Empty a GPU's cache once backward has passed the logits.

        Activations and gradients would otherwise settle in their segments, and leave fragments of gigabytes.
        """
        fall_bytes = self._margin[device] - self._pager.margin[device]
        self._margin[device] = self._pager.margin[device]
        is_crowded = device != HOST and any(most[device] for most in self.most_bytes.values())
        if is_crowded and fall_bytes > self._store.headroom.latest[device].reserve_bytes:
            self._store.headroom.release_caches(device)

    def _missing_bytes(self, headroom: Headroom, device: torch.device, nbytes: int) -> int | None:
        """Return how much more has to be free, which may be negative, or None if a window more fits too.

        It trims the heap if need be, so that the reading shows what has left.
        """
        if device == HOST and headroom.is_surely_spare(nbytes + self._pager.window_bytes):
            return None
        spare_bytes = headroom.read(device).spare_bytes
        if (
            device == HOST
            and spare_bytes < nbytes + self._store.pager.window_bytes
            and self._pager.freed_bytes
        ):
            self._trim()
            spare_bytes = headroom.read(device).spare_bytes
        return nbytes - spare_bytes if spare_bytes < nbytes + self._ahead_bytes else None

    @property
    def _ahead_bytes(self) -> int:
        """How much to offload ahead of need. In backward, too much would evict what was just prefetched."""
        is_in_forward = self._pager.last_sequence is None
        return self._pager.window_bytes if is_in_forward else self._store.pager.window_bytes

    def share_out(self, device: torch.device) -> None:
        """Under fixed shares, send each new activation to the tier that is furthest below its share."""
        if (shares := self._planning.policy.placement) == "adaptive":
            return
        for storage in self._pager.take_movable(device):
            if storage.place is None:
                total = self._shared_out.total() + storage.nbytes
                owed = {tier: getattr(shares, tier) * total - self._shared_out[tier] for tier in TIERS}
                storage.place = max(owed, key=owed.__getitem__)
                self._shared_out[storage.place] += storage.nbytes
            if storage.place not in ("gpu", home_tier(device)):
                self._offload(storage, [storage.place])
        self._wait(device, self._leaving_bytes(device) - self._store.pager.window_bytes)
        if device == HOST and self._pager.freed_bytes > self._store.pager.window_bytes:
            self._trim()

    def _trim(self) -> None:
        """Trim malloc's heap, which still holds the memory of what has left."""
        self._store.headroom.release_caches(HOST)
        self._pager.freed_bytes = 0

    def _leaving_bytes(self, device: torch.device) -> int:
        return sum(storage.nbytes for storage in self._pager.leaving(device))

    def _send_away(self, device: torch.device, nbytes: int) -> None:
        """Start offloading the oldest activations, until this many bytes are on their way."""
        nbytes -= self._leaving_bytes(device)
        for storage in self._pager.take_movable(device) if nbytes > 0 else ():
            nbytes -= storage.nbytes * self._offload(storage, ["nvme"] if device == HOST else ["cpu", "nvme"])
            if nbytes <= 0:
                break

    def _wait(self, device: torch.device, nbytes: int) -> None:
        """Wait until this many bytes have left."""
        for storage in self._pager.leaving(device):
            if nbytes > 0:
                nbytes -= storage.nbytes
                with suppress(DiskRefused):  # It stays.
                    self._store.scheduler.wait(storage)
        self._pager.poll()

    def _has_room(self, tier: Tier, storage: SavedStorage) -> bool:
        return self._ram_has_room(storage) if tier == "cpu" else self._disk_has_room(storage.nbytes)

    def _ram_has_room(self, storage: SavedStorage) -> bool:
        pool, sizes = self._pager.pool, self._pager.block_sizes(storage, "cpu")
        if (nbytes := pool.missing_bytes("cpu", sizes)) and nbytes > self._spare_ram_bytes():
            pool.free("cpu", except_sizes=sizes)
            return nbytes <= self._spare_ram_bytes()
        return True

    def _spare_ram_bytes(self) -> int:
        """Return the spare RAM, less new blocks that are not resident until their copies run."""
        leaving = self._store.scheduler.queued(State.LEAVING)
        unseen_bytes = sum(storage.nbytes for storage in leaving if storage.blocks[0].tier == "cpu")
        return self._store.headroom.read(HOST).spare_bytes - unseen_bytes

    def _disk_has_room(self, nbytes: int) -> bool:
        if self._disk_room_bytes is None:
            self._disk_room_bytes = (
                self._planning.read_disk(self._plan.items).room_bytes - self._plan.disk_bytes
            )
        free_bytes = self._disk_room_bytes - self._store.ledger.tallied_bytes("nvme").total()
        if free_bytes - self._pager.pool.idle_bytes("nvme") < nbytes:
            self._pager.pool.free("nvme")  # They may be of other sizes.
        return free_bytes >= nbytes

    def _widen_slots(self, storage: SavedStorage) -> None:
        """Enlarge the staging slots for this activation. They were sized for the model, which may be tiny."""
        store, geometry = self._store, self._store.tiers.geometry
        reserve_bytes = min(gauge.reserve_bytes for gauge in store.headroom.latest.values())
        suited = Geometry.for_activations(home_tier(storage.device), storage.nbytes, reserve_bytes)
        if suited.slot_bytes > geometry.slot_bytes:
            store.drain()
            store.tiers.widen_slots(suited.slot_bytes // geometry.extent_bytes)
            store.pager.fit_window(reserve_bytes)

    def _offload(self, storage: SavedStorage, tiers: list[Tier]) -> bool:
        """Send a storage to the first of the tiers that has room. Returns whether it is on its way."""
        for tier in tiers:
            with suppress(CapacityError, DiskRefused):
                self._widen_slots(storage)
                if self._has_room(tier, storage):
                    self._pager.offload(storage, tier)
                    self.most_bytes[tier] |= self._store.ledger.tallied_bytes(tier)
                    return bool(storage.blocks)
        storage.reservations = {}  # With nowhere to go, it is the program's memory like any other.
        self._inventory.activations_lack_room = True
        return False

    def follow(self, plan: Plan) -> None:
        """Adopt a new plan. Activations get the disk space that it leaves."""
        self._plan, self._disk_room_bytes = plan, None

    def end_iteration(self) -> None:
        self.most_bytes, self._disk_room_bytes = defaultdict(Counter), None
        self._margin.clear()
