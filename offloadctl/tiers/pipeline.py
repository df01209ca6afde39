"""Moves bytes between blocks, with disk I/O, GPU copies and computing overlapped.

Jobs advance in lock step, a stage a tick, so a fixed number of them hold a slot at any time:

    tick     0           1    2                 3                    4           5
    a job    read disk        copy to its       run its action,      write       confirm
                              device            copy back            disk

Actions run on the calling thread, in the order of the jobs. The host waits for a GPU's copy only if it has
to touch the bytes, as for the disk. Otherwise it has the GPU's stream wait, and runs ahead.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from offloadctl.tiers.jobs import SlotJob
from offloadctl.tiers.overlap import Layout
from offloadctl.tiers.stages import Means, Pending, Run, Stages
from offloadctl.tiers.tiers import HOST_SLOTS, Tiers


class Transfer:
    """A sequence of jobs, of which some hold a slot. It moves only when its caller drives it."""

    def __init__(
        self,
        jobs: Iterable[SlotJob],
        tiers: Tiers,
        ram_can_take: Callable[[int], bool],
        runs_ahead: bool = False,
    ) -> None:
        """`ram_can_take` says whether RAM may keep what no disk will.

        With `runs_ahead`, it ends with its GPU copies still running. See Note [The host runs ahead].
        """
        self.first_layouts: list[Layout] = []
        """What its first jobs write."""
        self._means = means = Means(tiers, ram_can_take, runs_ahead)
        self._waiting: Iterator[Run] | None = (Run(job, means) for job in jobs)
        self._running: dict[Run, tuple[Stages, Pending | None]] = {}

    @property
    def slots_in_use(self) -> int:
        return len(self._running)

    @property
    def has_ended(self) -> bool:
        return self._waiting is None and not self._running

    @property
    def would_wait(self) -> bool:
        """Whether some job's next stage depends on a copy that is still running."""
        return not all(pending is None or pending.done() for _, pending in self._running.values())

    def _start_job(self, slots: int) -> bool:
        if self._waiting is None or len(self._running) >= slots:
            return False
        if (run := next(self._waiting, None)) is None:
            self._waiting = None
            return False
        self._running[run] = run.stages(), None
        if len(self.first_layouts) < HOST_SLOTS and (layout := run.layout("target")):
            self.first_layouts.append(layout)
        return True

    def _tick(self, run: Run) -> None:
        stages = self._running[run][0]
        try:
            self._running[run] = stages, next(stages)
        except StopIteration:
            del self._running[run]

    def run_in_order(self, slots: int, leaves_writes: bool, until: Callable[[], bool] = bool) -> None:
        """Tick in lock step `until` that holds, or to the end. `leaves_writes` ends it at the last writes."""
        try:
            while not until() and (self._start_job(slots) or self._running):
                # Newest first: transfers are queued before this thread computes or waits.
                for run in list(reversed(self._running)):
                    if self._waiting is None and leaves_writes and run.writing is not None:
                        run.leave_writing()
                        self._running.pop(run)[0].close()
                    else:
                        self._tick(run)
        except BaseException:
            self.cancel()
            raise
        if self.has_ended:
            self._return_rings()

    def leave_copies_running(self) -> None:
        """Have the GPUs' streams wait for the copies that have started, as they would at the end."""
        for run in self._running:
            run.leave_copies_running()

    def advance(self, slots: int, to_the_end: bool) -> None:
        """Tick whichever job is ready, so only for jobs without actions. Waits only with `to_the_end`."""
        while True:
            while self._start_job(slots):
                pass
            ready = [run for run, (_, pending) in self._running.items() if pending is None or pending.done()]
            if not (ready or (to_the_end and self._running)):
                return
            for run in ready or [next(iter(self._running))]:
                self._tick(run)

    def cancel(self) -> None:
        self._waiting = None
        for run in list(self._running):
            self._running.pop(run)[0].close()
        self._return_rings()

    def _return_rings(self) -> None:
        means = self._means
        while means.rings:
            gpu, ring = means.rings.popitem()
            for _, last in ring.free:
                with suppress(RuntimeError):  # A broken device has raised already.
                    means.end_copy(means.tiers.link(gpu), last)
            for slot in ring.slots:
                means.tiers.return_slot(slot)
