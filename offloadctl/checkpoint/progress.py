"""Tells a rank whether a save has ended on ranks whose folders it cannot see, and waits for none of them.

Nodes may give one checkpoint different paths, so a save is known by its step. It counts as ended once every
rank has saved as often at that step, and none has left a save of that step unfinished.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offloadctl.checkpoint import job
from offloadctl.checkpoint.job_store import job_store, settled
from offloadctl.checkpoint.manifest import Stamp


def _key(stamp: Stamp) -> str:
    return f"saves/{stamp.job}/{stamp.steps}"


@contextmanager
def reported(folder: Path, stamp: Stamp) -> Iterator[None]:
    """This rank saves its part in the block."""

    def report(has_ended: bool) -> None:
        if job.size() > 1 and not stamp.is_joint:
            with suppress(RuntimeError):
                job_store().append(_key(stamp), json.dumps([job.rank(), str(folder), has_ended]) + "\n")

    report(False)
    yield
    report(True)


def _reports(stamp: Stamp) -> list[tuple[int, str, bool]]:
    store, key = job_store(), _key(stamp)
    return list(map(json.loads, store.get(key).splitlines())) if store.check([key]) else []


def has_ended_everywhere(stamp: Stamp) -> bool:
    with suppress(RuntimeError):
        reports, repeat = _reports(stamp), stamp.repeats[0]
        latest = {(rank, folder): has_ended for rank, folder, has_ended in reports}
        ended = Counter(rank for rank, _, has_ended in reports if has_ended)
        is_complete = all(latest.values()) and all(ended[rank] > repeat for rank in range(job.size()))
        # A rank that asked too soon gives its part up, so the first answer holds for all.
        return settled(f"{_key(stamp)}/ended/{repeat}", str(is_complete)) == "True" and is_complete
    return False


def was_saved_alone(stamp: Stamp) -> bool:
    """Whether this rank saved it in this job, and no other has begun to."""
    with suppress(RuntimeError):
        return {rank for rank, *_ in _reports(stamp)} == {job.rank()}
    return False
