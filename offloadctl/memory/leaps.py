"""Learns how much a pass takes between two readings, of which the size of its logits gives only a guess."""

from collections import deque

_KEPT_ITERATIONS = 32
# One of them may have failed before its loss.
_LEAST_ITERATIONS = 3


class Leaps:
    """Of one device."""

    def __init__(self) -> None:
        self._used_bytes: int | None = None
        self._guessed_bytes = self._leap_bytes = 0
        """The most of each in this iteration."""
        self._past: deque[tuple[int, int]] = deque(maxlen=_KEPT_ITERATIONS)

    def note(self, used_bytes: int, missed_bytes: int, is_programs: bool) -> None:
        """At every reading."""
        if is_programs and self._used_bytes is not None:
            self._leap_bytes = max(self._leap_bytes, used_bytes + missed_bytes - self._used_bytes)
        self._used_bytes = used_bytes

    def expect(self, guessed_bytes: int) -> int:
        """The guess, or as much of it as has ever come true lately, in iterations of a like size."""
        self._guessed_bytes = max(self._guessed_bytes, guessed_bytes)
        alike = [leap * guessed_bytes // guess for guess, leap in self._past if guessed_bytes <= 2 * guess]
        return min(max(alike), guessed_bytes) if len(alike) >= _LEAST_ITERATIONS else guessed_bytes

    def end_iteration(self) -> None:
        if self._guessed_bytes:
            self._past.append((self._guessed_bytes, self._leap_bytes))
        self._guessed_bytes = self._leap_bytes = 0
