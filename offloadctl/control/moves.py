"""Says for the log what moved between which tiers, when and why."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import permutations

import torch

from offloadctl.memory.headroom import Gauge
from offloadctl.memory.ledger import home_tier
from offloadctl.policy.placement import TIERS, Tier

Traffic = Counter[tuple[Tier, Tier]]
"""Bytes by the tier that they left and the tier that they went to."""


def explained(
    traffic: Traffic, when: str, reason: str | None, gauges: Mapping[torch.device, Gauge]
) -> Iterator[dict[str, object]]:
    """Yield a log entry for each net move between two tiers. Without a `reason`, it names the limit."""
    for source, target in permutations(TIERS, 2):
        if (nbytes := traffic[source, target] - traffic[target, source]) > 0:
            upper = min(source, target, key=TIERS.index)
            room = "short of room" if source == upper else "room returned"
            of_upper = (gauge for device, gauge in gauges.items() if home_tier(device) == upper)
            why = reason or f"{room} under {min(of_upper, key=lambda g: g.spare_bytes).binding.source}"
            yield {"source": source, "target": target, "bytes": nbytes, "when": when, "reason": why}
