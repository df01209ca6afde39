"""How the ranks of a node divide a limit, as pure functions.

Every rank computes the same parts from the same claims, so the parts add up to the limit. What a rank
claims does not depend on the part that it got, so nothing swings back and forth.
"""

from collections.abc import Sequence
from typing import NamedTuple


class RamClaim(NamedTuple):
    resident_bytes: int
    held_bytes: int
    """The part of that which is offloadctl's."""
    floor_bytes: int
    """The recent peak of the rest, which no offloading can lower."""
    wanted_bytes: int
    """What offloadctl would hold if RAM had room for all."""
    is_settled: bool
    """Whether it has trained long enough to know that."""

    @property
    def base_bytes(self) -> int:
        return min(self.floor_bytes, max(self.resident_bytes - self.held_bytes, 0))


def divide(total_bytes: int, wanted: Sequence[int]) -> list[int]:
    """Parts that are as equal as the wants allow: nobody goes short while another has more than it wants."""
    is_enough = sum(wanted) <= total_bytes
    bound, left_bytes = max if is_enough else min, total_bytes
    parts = [0] * len(wanted)
    for done, rank in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__, reverse=is_enough)):
        parts[rank] = bound(wanted[rank], left_bytes // (len(wanted) - done))
        left_bytes -= parts[rank]
    return parts


def planned_bytes(pool_bytes: int, claims: Sequence[RamClaim]) -> int:
    """The resident size that the first rank may plan for, even if all ranks peak at once."""
    room_bytes = pool_bytes - sum(claim.floor_bytes for claim in claims)
    equal_bytes = room_bytes // len(claims)
    wanted = [c.wanted_bytes if c.is_settled else max(c.wanted_bytes, equal_bytes) for c in claims]
    return claims[0].floor_bytes + divide(room_bytes, wanted)[0]


def utmost_bytes(pool_bytes: int, claims: Sequence[RamClaim]) -> int:
    """The resident size beyond which the first rank would take what another is entitled to and needs."""
    room_bytes = pool_bytes - sum(claim.base_bytes for claim in claims)
    parts = divide(room_bytes, [claim.wanted_bytes for claim in claims])
    others = zip(claims[1:], parts[1:], strict=True)
    return pool_bytes - sum(claim.base_bytes + min(claim.wanted_bytes, part) for claim, part in others)
