"""What the frameworks' hooks share in one process, and the lines that it prints. It imports no torch."""

import sys
import time
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING

from offloadctl.sensors.launcher import current_rank, world_size
from offloadctl.units import format_bytes

if TYPE_CHECKING:
    from offloadctl.control.stats import Totals
    from offloadctl.optimizer import AdaptiveOffload
    from offloadctl.policy.schema import Policy


class Launch:
    """Of several ranks, only the first prints."""

    def __init__(self, policy: "Policy | None" = None) -> None:
        self.policy = policy
        """None if the user gave none. `enable` may replace it, so read it when wrapping."""
        self.has_reported = False
        """Whether the user has been told what became of an optimizer."""

    def wrapped(self, opt: "AdaptiveOffload", where: str) -> None:
        """Call it once for each optimizer that a hook wraps. `where` is like "Trainer under DDP"."""
        self.has_reported = True
        if current_rank() != 0:
            return
        name, ranks = type(opt.optimizer).__name__, world_size()
        _say(f"wrapped {name} in {where}" + f", on each of {ranks} ranks" * (ranks > 1))
        subject = name + " on rank 0" * (ranks > 1)
        # When the wrapper is dropped, or else at exit. Unlike an exit handler, this also runs in the workers
        # of multiprocessing, and never in a child that has only inherited it.
        Finalize(opt, _sum_up, (subject, opt._session.totals, time.monotonic()), exitpriority=0)

    def left_unwrapped(self, what: str, why: str) -> None:
        """Say loudly that `what` trains as it would without offloadctl."""
        self.has_reported = True
        warn(f"{what} is NOT offloaded: {why}")


def warn(message: str) -> None:
    if current_rank() == 0:
        _say(f"WARNING: {message}")


def _say(message: str) -> None:
    # The stream may be missing or closed, or the collector may have come here from inside a write to it.
    with suppress(AttributeError, OSError, RuntimeError, ValueError):
        sys.stderr.write(f"offloadctl: {message}\n")
        sys.stderr.flush()


def _sum_up(subject: str, totals: "Totals", began: float) -> None:
    parts = [f"{subject} took {totals.steps:,} step{'s' * (totals.steps != 1)}"]
    places = {"in RAM": totals.most_ram_bytes, "on disk": totals.most_disk_bytes}
    traffic = {
        "moved between tiers": totals.moved_bytes,
        "written to disk": totals.disk_written_bytes,
        "read back": totals.disk_read_bytes,
    }
    if any(places.values()):
        parts.append("offloaded up to " + _listed(places, " and "))
    if any(traffic.values()):
        parts.append(_listed(traffic, ", "))
    if len(parts) > 1:
        seconds = time.monotonic() - began
        parts.append(f"moving and waiting cost {totals.stalled_seconds:.1f} s of {seconds:.1f} s")
    elif totals.steps:
        parts.append("nothing was moved")
    if totals.retries:
        parts.append(f"passes repeated after running out of memory: {totals.retries:,}")
    _say("; ".join(parts))


def _listed(sizes: dict[str, int], separator: str) -> str:
    return separator.join(f"{format_bytes(nbytes)} {what}" for what, nbytes in sizes.items() if nbytes)
