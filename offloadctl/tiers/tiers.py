"""The three tiers behind one allocator, with the staging rings that moves pass through."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from offloadctl import _native
from offloadctl.policy.placement import PLACED, Kind, Tier, Use
from offloadctl.tiers.blocks import Block, MemoryBlock
from offloadctl.tiers.disk import DiskTier
from offloadctl.tiers.gpu import GpuLink
from offloadctl.tiers.gpu_pool import lasting
from offloadctl.tiers.overlap import Overlap
from offloadctl.units import KiB, MiB

HOST = torch.device("cpu")
HOST_SLOTS = 6
GPU_SLOTS = 3
# Two slices of Adam's state, or one with its weight and gradient. Optimizers with more tensors widen it.
_SLOT_EXTENTS = 4
MOST_SLOT_EXTENTS = 8
SMALLEST_EXTENT_BYTES = 64 * KiB
# A slot must take much longer to move than Python needs to schedule it, and PCIe outruns disks tenfold.
LARGEST_EXTENT_BYTES = {"cpu": 2 * MiB, "gpu": 128 * MiB}
_SHARES_OF_A_MODEL = {"cpu": 128, "gpu": 64}


@dataclass
class Geometry:
    extent_bytes: int
    slot_bytes: int

    @classmethod
    def choose(cls, tier: Tier, parameter_bytes: int, room_bytes: int) -> "Geometry":
        """Keep the rings small beside both the model and the memory that they are meant to relieve."""
        return cls._up_to(tier, min(parameter_bytes // _SHARES_OF_A_MODEL[tier], room_bytes // 256))

    @classmethod
    def for_activations(cls, tier: Tier, nbytes: int, reserve_bytes: int) -> "Geometry":
        """A slot takes one of this size whole, if the ring is then at most a quarter of the reserve."""
        return cls._up_to(tier, min(2 * nbytes, reserve_bytes // (4 * HOST_SLOTS)) // _SLOT_EXTENTS)

    @classmethod
    def _up_to(cls, tier: Tier, most_bytes: int) -> "Geometry":
        most_bytes = max(min(most_bytes, LARGEST_EXTENT_BYTES[tier]), SMALLEST_EXTENT_BYTES)
        extent_bytes = 1 << (most_bytes.bit_length() - 1)
        return cls(extent_bytes, extent_bytes * _SLOT_EXTENTS)

    def ring_bytes(self, device: torch.device) -> int:
        return self.slot_bytes * (HOST_SLOTS if device == HOST else GPU_SLOTS)

    def extent_elements(self, itemsize: int) -> int:
        """The same for 16-bit weights as for their fp32 state, so that their extents line up."""
        return self.extent_bytes // max(itemsize, 4)

    def extents(self, nbytes: int, itemsize: int) -> list[slice]:
        step = self.extent_elements(itemsize) * itemsize
        return [slice(at, min(at + step, nbytes)) for at in range(0, nbytes, step)]


class Tiers:
    def __init__(self, geometry: Geometry, reserve: Callable[[torch.device, Use, int], object]) -> None:
        """`reserve` is the ledger's. What it returns lives as long as the memory does."""
        self.geometry = geometry
        self._reserve = reserve
        self.disk = DiskTier(geometry.extent_bytes)
        self.stopwatch = self.disk.stopwatch
        self.overlap = Overlap(self.disk, self.return_slot, partial(reserve, HOST, Kind.OPTIMIZER))
        self._slabs = _native.SlabPool()
        self._links: dict[torch.device, GpuLink] = {}
        self._idle_slots: dict[torch.device, list[MemoryBlock]] = {}

    def allocate(self, tier: Tier, nbytes: int, gpu: torch.device, use: Use) -> Block:
        if tier == "nvme":
            return self.disk.allocate(nbytes)
        return self.allocate_memory(HOST if tier == "cpu" else gpu, nbytes, use)

    def allocate_memory(self, device: torch.device, nbytes: int, use: Use) -> MemoryBlock:
        reservation = self._reserve(device, use, nbytes)
        if device != HOST:
            empty = partial(torch.empty, nbytes, dtype=torch.uint8, device=device)
            whole = lasting(device, empty) if use in PLACED else empty()
            return MemoryBlock(whole, 0, nbytes, None, reservation)
        slab = self._slabs.take(nbytes)
        return MemoryBlock(
            torch.frombuffer(slab, dtype=torch.uint8, count=nbytes), 0, nbytes, slab, reservation
        )

    def _new_slot(self, device: torch.device) -> MemoryBlock:
        return self.allocate_memory(device, self.geometry.slot_bytes, "staging")

    def link(self, gpu: torch.device) -> GpuLink:
        if gpu not in self._links:
            self._links[gpu] = GpuLink(gpu)
        return self._links[gpu]

    def follow_streams(self) -> None:
        """Before the program uses a tensor that may still be arriving. See Note [The host runs ahead]."""
        for link in self._links.values():
            link.follow_stream()

    def wait_for_gpus(self) -> None:
        """Before the host touches a block in RAM, which a copy that was left running may be using."""
        for link in self._links.values():
            link.wait_for_running()

    def take_slot(self, device: torch.device) -> MemoryBlock:
        if device == HOST and not self._idle_slots.get(HOST):
            self.overlap.drop_reads(most=1)
        idle = self._idle_slots.get(device)
        return idle.pop() if idle else self._new_slot(device)

    def return_slot(self, slot: MemoryBlock) -> None:
        device = slot.device
        is_wanted = self.missing_ring_bytes(device) > 0
        if is_wanted and slot.nbytes == self.geometry.slot_bytes:
            self._idle_slots.setdefault(device, []).append(slot)

    def read_ahead(self) -> None:
        self.overlap.read_ahead(self._idle_slots.setdefault(HOST, []))

    def widen_slots(self, extents: int) -> None:
        """While no slot is in use."""
        if extents * self.geometry.extent_bytes > self.geometry.slot_bytes:
            self.geometry.slot_bytes = extents * self.geometry.extent_bytes
            self._idle_slots.clear()
            self.overlap.drop_reads()

    def prepare_ring(self, device: torch.device) -> None:
        """Allocate the whole ring now, so that a step cannot fail for it halfway."""
        while self.missing_ring_bytes(device) > 0:
            self.return_slot(self._new_slot(device))

    def staging_bytes(self, device: torch.device) -> int:
        slots = len(self._idle_slots.get(device, ())) + (self.overlap.slots if device == HOST else 0)
        return slots * self.geometry.slot_bytes

    def missing_ring_bytes(self, device: torch.device) -> int:
        return self.geometry.ring_bytes(device) - self.staging_bytes(device)

    def drop_ring(self, device: torch.device) -> None:
        if device == HOST:
            self.overlap.land_writes()
            self.overlap.expect([])
        self._idle_slots.pop(device, None)

    def rest(self) -> None:
        """Free the rings, threads and streams. Blocks stay valid, and the tiers wake when used."""
        self.drop_ring(HOST)
        self._idle_slots.clear()
        self.disk.rest()
        while self._links:
            self._links.popitem()[1].close()
