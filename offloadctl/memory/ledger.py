"""Counts every byte of RAM and GPU memory that offloadctl holds or has promised.

Note [Reservations]
    Memory is entered before it is allocated, and the entry lives exactly as long as the block or storage
    that holds it. So the totals are right at every moment, and nothing is ever recounted. Whoever allocates
    has asked first: a plan is checked against the limits as a whole, and anything else calls `has_room`
    or `require_room`.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import torch

from offloadctl.errors import CapacityError
from offloadctl.memory.headroom import Gauge, Headroom
from offloadctl.policy.placement import PLACED, Kind, Tier, Use
from offloadctl.tensors.storage import ManagedStorage, State
from offloadctl.tiers.tiers import HOST
from offloadctl.units import format_bytes

Bytes = Counter[torch.device]
_Change = tuple[torch.device, Use | Tier, int]
_HELD: tuple[Use, ...] = (*PLACED, "staging")
_LASTING = (Kind.PARAMETER, Kind.OPTIMIZER)
NAMES: dict[Use, str] = {
    Kind.PARAMETER: "parameters",
    Kind.GRADIENT: "gradients",
    Kind.OPTIMIZER: "optimizer state",
    Kind.ACTIVATION: "activations",
    "staging": "staging",
    "fetched": "offloaded tensors in use",
}


def home_tier(device: torch.device) -> Tier:
    """Return the tier that a device's resident tensors are in."""
    return "cpu" if device == HOST else "gpu"


def in_use(contents: dict[str, int]) -> str:
    """Format what fills a tier as a sentence for an error."""
    return "In use: " + ", ".join(f"{name} {format_bytes(n)}" for name, n in contents.items() if n > 0) + "."


class Reservation:
    """An entry in the ledger, which ends when this object is freed."""

    __slots__ = ("_changes", "_undoing")

    def __init__(self, changes: deque[_Change], device: torch.device, use: Use | Tier, nbytes: int) -> None:
        self._changes, self._undoing = changes, (device, use, -nbytes)
        changes.append((device, use, nbytes))

    def __del__(self) -> None:
        # The collector may run this on any thread, also inside the ledger: only leave a message.
        self._changes.append(self._undoing)


class Ledger:
    def __init__(self, headroom: Headroom) -> None:
        self.gradient_quota: Bytes = Counter()
        """The room that the plan keeps for gradients, which backward allocates without asking."""
        self._headroom = headroom
        self._totals: dict[torch.device, dict[Use | Tier, int]] = defaultdict(lambda: defaultdict(int))
        self._changes: deque[_Change] = deque()
        self._generation = 0
        self._lock = threading.RLock()

    def reserve(self, device: torch.device, use: Use | Tier, nbytes: int) -> Reservation:
        """Enter bytes until the result is freed. See Note [Reservations].

        With a tier as `use`, they are activations that have left the device for that tier.
        """
        return Reservation(self._changes, device, use, nbytes)

    def tallied_bytes(self, tier: Tier) -> Bytes:
        """Return the activations that this tier holds, by the device that they came from."""
        return Counter({device: self._totals_of(device)[tier] for device in self._headroom.devices})

    def record(self, storage: ManagedStorage, is_staged: bool = False) -> None:
        """Enter the memory that the storage has in its present state. Its blocks have their own entries.

        One that `is_staged` was fetched for a step, and counts as staging until it has gone back.
        """
        is_resident, old = storage.state is State.RESIDENT, storage.reservations
        entries: list[tuple[Ledger, Use, int]] = [(self, storage.kind, storage.nbytes * is_resident)]
        if not (is_resident or storage.state is State.OFFLOADED):
            is_staged |= (self, "staging", storage.nbytes) in old
            entries.append((self, "staging" if is_staged else "fetched", storage.nbytes))
        storage.reservations = {
            key: old.get(key) or self.reserve(storage.device, *key[1:]) for key in entries
        }

    def _update(self) -> None:
        with self._lock:
            while self._changes:
                device, use, nbytes = self._changes.popleft()
                self._totals[device][use] += nbytes
                self._generation += use in _LASTING

    def _totals_of(self, device: torch.device) -> dict[Use | Tier, int]:
        self._update()
        return self._totals[device]

    @property
    def generation(self) -> int:
        """A number that changes whenever parameters or optimizer state appear, move or go."""
        self._update()
        return self._generation

    def held_bytes(self, device: torch.device, uses: Iterable[Use] = _HELD) -> int:
        """Return what offloadctl holds on the device for these uses.

        The default leaves out activations and fetched tensors, which count as a part of a pass's peak.
        """
        return sum(map(self._totals_of(device).__getitem__, uses))

    def promised_bytes(self, device: torch.device) -> int:
        """Return the part of the gradients' quota that no entered gradient takes yet."""
        return max(self.gradient_quota[device] - self._totals_of(device)[Kind.GRADIENT], 0)

    def committed_bytes(self, device: torch.device, uses: Iterable[Use] = _HELD) -> int:
        """Return what is held and what is promised together."""
        return self.held_bytes(device, uses) + self.promised_bytes(device)

    def program_bytes(self, device: torch.device, gauge: Gauge) -> int:
        """Return what the rest of the program used at this reading."""
        return gauge.used_bytes - self.held_bytes(device)

    def room_bytes(self, device: torch.device) -> int:
        """Return the largest allocation that leaves half of the reserve free."""
        gauge = self._headroom.read(device)
        return gauge.spare_bytes + gauge.reserve_bytes // 2

    def has_room(self, device: torch.device, nbytes: int) -> bool:
        return nbytes <= self.room_bytes(device)

    def missing_bytes(self, device: torch.device, nbytes: int) -> int:
        """Return by how much an allocation would break a limit, after releasing caches if need be."""
        if self._headroom.read(device).hard_bytes >= nbytes:
            return 0
        self._headroom.release_caches(device)
        return max(nbytes - self._headroom.read(device).hard_bytes, 0)

    def require_room(self, device: torch.device, nbytes: int, purpose: str, remedy: str) -> None:
        """Raise `refusal` if an allocation would break a limit."""
        if self.missing_bytes(device, nbytes):
            raise self.refusal(device, nbytes, purpose, remedy)

    def refusal(self, device: torch.device, nbytes: int, purpose: str, remedy: str) -> CapacityError:
        """Return the error for an allocation of offloadctl's own that does not fit."""
        gauge = self._headroom.read(device)
        contents = {name: self.held_bytes(device, [use]) for use, name in NAMES.items()}
        contents["the rest of the program"] = gauge.binding.used_bytes - sum(contents.values())
        return CapacityError(
            f"{home_tier(device)}: {purpose} needs {format_bytes(nbytes)}, but only "
            f"{format_bytes(max(gauge.hard_bytes, 0))} is free under {gauge.binding.source}. "
            f"{in_use(contents)} {remedy}"
        )
