"""Freed tensors leave holes in malloc's heap that stay resident, while later ones take new pages.

Trimming gives the holes back, and they cost page faults when they are used again, so it is done sparingly.
"""

from offloadctl import _native
from offloadctl.sensors.process import read_process_memory


def _resident_bytes() -> int:
    return read_process_memory("/proc/self").resident_bytes


class Heap:
    def __init__(self) -> None:
        self._least_bytes = 0
        self._trimmed_peak_bytes = 0
        self._holds_top = False

    def hold_top(self, holds: bool) -> None:
        """Resident state lies above the gradients. Without it, each `zero_grad` would shrink the heap."""
        if holds != self._holds_top:
            _native.hold_heap_top(holds)
            self._holds_top = holds

    def trim(self) -> None:
        _native.trim_heap()
        self._least_bytes = _resident_bytes()

    def trim_if_grown(self, by_bytes: int) -> None:
        self._least_bytes = min(self._least_bytes, resident_bytes := _resident_bytes())
        if resident_bytes > self._least_bytes + by_bytes:
            self.trim()

    def trim_at_a_new_peak(self, by_bytes: int) -> None:
        """Keeps holes out of the peak, and leaves them alone below it."""
        if _resident_bytes() > self._trimmed_peak_bytes + by_bytes:
            self.trim()
            self._trimmed_peak_bytes = max(self._trimmed_peak_bytes, self._least_bytes)

    def forget_peak(self) -> None:
        self._trimmed_peak_bytes = 0
