"""What `doctor` finds."""

from dataclasses import dataclass, field
from typing import Literal

from offloadctl.policy.placement import Tier

Status = Literal["ok", "note", "warning", "problem"]
"""A note is advice. A warning costs speed or room. With a problem training can fail."""


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Status
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class TierRoom:
    tier: Tier
    name: str
    capacity_bytes: int
    limit_source: str
    limit_bytes: int
    """The most that one more process could use now."""
    reserve_bytes: int | None
    """None where it depends on the job."""


@dataclass
class Diagnosis:
    tiers: list[TierRoom] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    versions: dict[str, str | None] = field(default_factory=dict)

    def add(self, topic: str, status: Status, detail: str, fix: str | None = None) -> None:
        self.findings.append(Finding(topic, status, detail, fix))

    def count(self, status: Status) -> int:
        return sum(finding.status == status for finding in self.findings)
