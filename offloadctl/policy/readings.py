"""What a sensor reports."""

from typing import NamedTuple


class Reading(NamedTuple):
    """One limit on one tier, as this process meets it right now."""

    source: str
    """The limit's name as a user would look it up, such as `cpu.limit` or `RLIMIT_DATA`."""
    limit_bytes: int
    """The most that this process can reach: what others have taken is already subtracted."""
    used_bytes: int
    """What this process counts against the limit."""
    reclaimable_bytes: int = 0
    """What the system could still find before it refuses or kills. Never planned with."""
    missed_peak_bytes: int = 0
    """How far above `used_bytes` the process is known to have been since the previous reading."""
    counts_address_space: bool = False
    """Whether mapped pages count even when they are not resident."""
    ranks: int = 1
    """Between which the source is divided. The other figures are this rank's."""

    @property
    def free_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes


def divided(source: str, ranks: int) -> str:
    return f"{source} divided between {ranks} ranks" if ranks > 1 else source
