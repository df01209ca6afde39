"""Decides how much RAM the holes in malloc's heap may keep.

A trim costs page faults in every pass, which is slower than having a little more state on disk.
"""

from offloadctl.control.controller import Controller
from offloadctl.policy.placement import Kind
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store


def tolerated_bytes(store: Store, controller: Controller, spike_bytes: int) -> int:
    """In the next iteration. `spike_bytes` is what backward can take between two hooks."""
    if controller.paged_devices:
        return 0
    room = store.forecast.room(HOST, store.headroom.latest[HOST])
    unused_bytes = room.peak_bytes - store.ledger.committed_bytes(HOST)
    if not controller.is_saving_ram:
        return max(unused_bytes, 0) + store.forecast.kept_for_holes_bytes
    # Until a peak has shown them, they come on top of the planned one, so the reserve must hold them.
    most_bytes = unused_bytes + room.reserve_bytes * 3 // 4
    most_bytes = min(most_bytes, spike_bytes, controller.plan.managed[HOST] // 2)
    return max(most_bytes + store.forecast.kept_for_holes_bytes, 0)


def weigh_trims(store: Store, controller: Controller) -> None:
    """After a step: if trims come again and again, have a little more state make way for the holes."""
    forecast, reserve_bytes = store.forecast, store.headroom.latest[HOST].reserve_bytes
    if store.headroom.heap.has_trimmed_in_vain() and controller.is_saving_ram:
        has_state = store.ledger.held_bytes(HOST, [Kind.OPTIMIZER]) > reserve_bytes // 8
        may_grow = controller.policy.is_adaptive and forecast.kept_for_holes_bytes < reserve_bytes // 2
        if has_state and may_grow:
            forecast.keep_for_holes(reserve_bytes // 8)
