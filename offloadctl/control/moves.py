"""Says for the log what moved between which tiers, when and why."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import torch

from offloadctl.memory.headroom import Gauge
from offloadctl.memory.ledger import home_tier
from offloadctl.policy.placement import TIERS, Tier

Traffic = Counter[tuple[Tier, Tier]]
"""Bytes by the tier that they left and the tier that they went to."""


@dataclass(frozen=True)
class Move:
    source: Tier
    target: Tier
    bytes: int
    when: str
    reason: str


def explained(
    traffic: Traffic, when: str, reason: str | None, gauges: Mapping[torch.device, Gauge]
) -> list[Move]:
    """Net moves, so that a stopover in a lower tier is none. Without a `reason`, room is the reason."""
    moves = []
    for upper, lower in combinations(TIERS, 2):
        if down_bytes := traffic[upper, lower] - traffic[lower, upper]:
            limit = _tightest_limit(upper, gauges)
            if down_bytes > 0:
                moves.append(Move(upper, lower, down_bytes, when, reason or f"short of room under {limit}"))
            else:
                moves.append(Move(lower, upper, -down_bytes, when, reason or f"room returned under {limit}"))
    return moves


def _tightest_limit(tier: Tier, gauges: Mapping[torch.device, Gauge]) -> str:
    of_tier = (gauge for device, gauge in gauges.items() if home_tier(device) == tier)
    return min(of_tier, key=lambda gauge: gauge.spare_bytes).binding.source
