"""Decides how much RAM the holes in malloc's heap may keep.

A trim costs page faults in every pass, which is slower than having a little more state on disk.
"""

from offloadctl.control.controller import Controller
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store


def tolerated_bytes(store: Store, controller: Controller, spike_bytes: int) -> int:
    """In the next iteration. `spike_bytes` is what backward can take between two hooks."""
    if controller.paged_devices:
        return 0
    room = store.forecast.room(HOST, store.headroom.latest[HOST])
    unused_bytes = room.peak_bytes - store.ledger.committed_bytes(HOST)
    if not controller.is_saving_ram:
        return max(unused_bytes, 0)
    # Until a peak has shown them, they come on top of the planned one, so the reserve must hold them.
    most_bytes = unused_bytes + room.reserve_bytes * 3 // 4
    most_bytes = min(most_bytes, spike_bytes, controller.plan.managed[HOST] // 2)
    return max(most_bytes, 0)
