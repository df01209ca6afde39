"""Corrects the guess of how much a pass allocates between two readings, by what past passes did."""

from collections import deque

_KEPT_ITERATIONS = 32
# An iteration may have failed before its loss, so one or two prove nothing.
_LEAST_ITERATIONS = 3


class MarginEstimate:
    """Compares, on one GPU, each iteration's guess with its largest growth between two readings."""

    def __init__(self) -> None:
        self._used_bytes: int | None = None
        self._guessed_bytes = self._growth_bytes = 0
        """The largest guess and the largest growth in this iteration."""
        self._past: deque[tuple[int, int]] = deque(maxlen=_KEPT_ITERATIONS)

    def note(self, used_bytes: int, missed_bytes: int, is_programs: bool) -> None:
        """Take a reading. Growth counts only if it `is_programs`, and not offloadctl's own."""
        if is_programs and self._used_bytes is not None:
            self._growth_bytes = max(self._growth_bytes, used_bytes + missed_bytes - self._used_bytes)
        self._used_bytes = used_bytes

    def expect(self, guessed_bytes: int) -> int:
        """Note a guess, and scale it down as far as recent iterations of a similar size justify."""
        self._guessed_bytes = max(self._guessed_bytes, guessed_bytes)
        alike = [grew * guessed_bytes // guess for guess, grew in self._past if guessed_bytes <= 2 * guess]
        return min(max(alike), guessed_bytes) if len(alike) >= _LEAST_ITERATIONS else guessed_bytes

    def end_iteration(self) -> None:
        if self._guessed_bytes:
            self._past.append((self._guessed_bytes, self._growth_bytes))
        self._guessed_bytes = self._growth_bytes = 0
