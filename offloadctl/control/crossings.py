"""Notices that a pass went over `cpu.limit` in one allocation, which no hook could see coming."""

from offloadctl.memory.headroom import Headroom
from offloadctl.tiers.tiers import HOST


class Crossings:
    """Tracks how far iterations went over the limit.

    A peak between iterations is ignored: the program loads and saves there, which is no reason to end its
    training.
    """

    def __init__(self, headroom: Headroom) -> None:
        self._headroom = headroom
        self._is_in_iteration = False
        self._earlier_bytes = 0

    @property
    def excess_bytes(self) -> int:
        """How far the highest peak that is not yet reported went over, or 0 if that is within noise."""
        nbytes = max(self._earlier_bytes, self._headroom.excess_bytes * self._is_in_iteration)
        return nbytes if nbytes > self._headroom.latest[HOST].reserve_bytes // 4 else 0

    def begin_iteration(self) -> None:
        if not self._is_in_iteration and self._headroom.has_own_ram_limit:
            self._headroom.read(HOST)  # A sensor still has the peaks that fell between samples.
            self._headroom.excess_bytes, self._is_in_iteration = 0, True

    def end_iteration(self) -> None:
        if self._is_in_iteration:
            self._headroom.read(HOST)
            self._earlier_bytes, self._is_in_iteration = self.excess_bytes, False

    def forget(self) -> None:
        """Forget the excess after any refusal, since the next pass may be smaller."""
        self._earlier_bytes, self._is_in_iteration = 0, False
