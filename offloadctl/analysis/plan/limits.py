"""What one rank may use of each tier, under the machine's sizes and a policy's limits."""

from dataclasses import dataclass

from offloadctl.analysis.plan.machine import Machine
from offloadctl.memory.headroom import DEFAULT_RESERVE
from offloadctl.policy.placement import TIERS, Tier
from offloadctl.policy.schema import Policy


@dataclass(frozen=True)
class Limits:
    most_bytes: dict[Tier, int]
    reserve_bytes: dict[Tier, int]
    """The part of that which is used only when nothing else fits."""
    set_by_policy: tuple[Tier, ...]


def sharers(tier: Tier, ranks_per_node: int) -> int:
    return 1 if tier == "gpu" else ranks_per_node


def limits_of(machine: Machine, policy: Policy, ranks_per_node: int, checkpoint_bytes: int) -> Limits:
    most: dict[Tier, int] = {}
    reserves: dict[Tier, int] = {}
    set_by_policy = []
    for tier in TIERS:
        section, whole_bytes = getattr(policy, tier), machine.capacity_bytes[tier]
        own_bytes = whole_bytes // sharers(tier, ranks_per_node)
        limits = [
            limit.of(whole_bytes) // (ranks_per_node if key == "node_limit" else 1)
            for key, limit in section.limits().items()
            if limit is not None
        ]
        most[tier] = min([own_bytes, *limits])
        reserves[tier] = (section.reserve or DEFAULT_RESERVE).of(most[tier])
        if most[tier] < own_bytes:
            set_by_policy.append(tier)
        if tier == "nvme":
            # The disk's reserve is never used. By default it is room for a checkpoint, beside any limit.
            room_bytes = most[tier] - reserves[tier] if section.reserve else own_bytes - checkpoint_bytes
            most[tier], reserves[tier] = max(min(most[tier], room_bytes), 0), 0
    return Limits(most, reserves, tuple(set_by_policy))
