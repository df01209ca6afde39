"""`offloadctl plan`."""

from offloadctl.errors import OffloadError


def plan() -> None:
    """Estimate whether a job fits, before renting the machine."""
    raise OffloadError("plan is not available yet")
