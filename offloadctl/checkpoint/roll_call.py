"""Finds the peers of a call without a collective, so also of a load that only some ranks make.

Note [The roll call]
    A collective would hang a rank that loads alone, so the ranks meet in the job's store. Each adds itself to
    the open round, which ends in one verdict for all: the last to come declares it met, or the first to tire
    calls it off. Those with patience left join the next round, so a lone load puts no later one out of step.

    A rank that gives up cannot tell whether the others are late or will never come. It loads, and leaves
    what it found in the store. A late rank compares with that, and takes the same save or raises.
"""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from offloadctl.checkpoint import job
from offloadctl.checkpoint.job_store import job_id, job_store, settled

PATIENCE_SECONDS = 20.0

_logger = logging.getLogger("offloadctl")
_lone_loads: Counter[str | None] = Counter()
"""By job: this rank's, since all ranks last met."""
_last_meeting: dict[str | None, int] = {}


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """The store's own wait would be deaf to Ctrl-C, and logs a timeout as an error."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) >= seconds:
            return False
        time.sleep(min(0.001 + waited / 10, 0.25))
    return True


class _Meeting(job.Peers):
    """Through the store, since a collective of objects needs a current GPU, which DDP does without."""

    are_all_here = True

    def __init__(self, number: int) -> None:
        self._keys = (f"round/{number}/{turn}" for turn in count())

    def gathered(self, value: Any) -> dict[int, Any]:
        return self._exchange(value, job_store().timeout.total_seconds())

    def _report_failure(self, cause: str) -> None:
        # The others may be held in an engine's collective until this rank has ended.
        self._exchange(cause, PATIENCE_SECONDS)

    def _exchange(self, value: Any, seconds: float) -> dict[int, Any]:
        store, key = job_store(), next(self._keys)

        def all_have(done: str) -> bool:
            return bool(store.add(f"{key}/{done}", 0) == job.size())

        try:
            store.append(key, json.dumps([job.rank(), value]) + "\n")
            store.add(f"{key}/written", 1)
            if not _comes_true(lambda: all_have("written"), seconds):
                raise job.no_answer(f"{seconds:.0f} seconds have passed.")
            values = dict(sorted(map(json.loads, store.get(key).splitlines())))
        except RuntimeError as error:
            raise job.no_answer(error) from error
        # Rank 0 may be serving the store, and about to end.
        with suppress(RuntimeError):
            store.add(f"{key}/read", 1)
            if job.rank() == 0 and _comes_true(lambda: all_have("read"), PATIENCE_SECONDS):
                store.delete_key(key)
        return values


class _Apart(job.Peers):
    """Hears only from the first rank that came this far without the others."""

    def __init__(self) -> None:
        own_job = job_id()
        name = f"apart/{_last_meeting.get(own_job)}/{_lone_loads[own_job]}"
        self._keys = (f"{name}/{turn}" for turn in count())
        _lone_loads[own_job] += 1

    def gathered(self, value: Any) -> dict[int, Any]:
        values = {job.rank(): value}
        with suppress(RuntimeError):
            first, theirs = json.loads(settled(next(self._keys), json.dumps([job.rank(), value])))
            values.setdefault(first, theirs)
        return values


def _attend(seconds: float) -> int | None:
    """The number of the open round, if all ranks come to it."""
    store, verdict = job_store(), "off"
    number = int(settled("round", "0"))
    key = f"round/{number}/verdict"
    try:
        if store.add(f"round/{number}/present", 1) == job.size():
            verdict = "met"
        else:
            _comes_true(lambda: store.check([key]), seconds)
    finally:
        verdict = settled(key, verdict)
        store.compare_set("round", str(number), str(number + 1))
    return number if verdict == "met" else None


def _meet(seconds: float) -> _Meeting | None:
    deadline = time.monotonic() + seconds
    with suppress(RuntimeError):  # The rank that serves the store has ended, so it will not come.
        while (seconds := deadline - time.monotonic()) > 0:
            if (number := _attend(seconds)) is not None:
                own_job = job_id()
                _last_meeting[own_job], _lone_loads[own_job] = number, 0
                return _Meeting(number)
    return None


def everyone() -> job.Peers:
    """As `job.all_ranks`, for an engine whose process group should carry nothing for a checkpoint."""
    if job.size() == 1:
        return job.Peers()
    if meeting := _meet(job_store().timeout.total_seconds()):
        return meeting
    raise job.no_answer("every rank must make this call.")


def whoever_comes() -> job.Peers:
    """See Note [The roll call]."""
    if job.size() == 1:
        return job.Peers()
    if meeting := _meet(PATIENCE_SECONDS):
        return meeting
    _logger.warning(
        "Not all ranks are loading a checkpoint now, so rank %d goes on without them.", job.rank()
    )
    return _Apart()
