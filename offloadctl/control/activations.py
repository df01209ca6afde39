"""Decides when tensors that are saved for backward are taken over, and how much room they must leave.

To *take over* a saved tensor is to put hooks on it, so that it can be offloaded. That costs time, so it
starts only once memory gets tight. The *margin* is what they leave free for the next operators.

Note [Wrappers share activations]
    The first wrapper to find a saved tensor takes it over, whichever model it comes from. So each counts
    the others' as activations too, and has them sent away before it pages its own weights.
"""

import os
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import nn

from offloadctl.control.idle_blocks import IdleBlocks
from offloadctl.control.layer_outputs import describe_output, output_bytes
from offloadctl.control.planner import Plan, margin_bytes
from offloadctl.control.planning import Planning
from offloadctl.control.sender import Sender
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.tensors.operators import tensors_in_inputs
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.activations import ActivationPager
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import LIVE_COPIES, Inventory

_instances: "set[weakref.ref[Activations]]" = set()
os.register_at_fork(after_in_child=_instances.clear)


def _others(own: "Activations | None") -> "list[Activations]":
    """Return the other wrappers that would evict activations. See Note [Wrappers share activations]."""
    every = (reference() for reference in list(_instances))
    return [each for each in every if each and each is not own and each._evicts_on_demand]


def _others_bytes(own: "weakref.ref[Activations]", device: torch.device) -> int:
    return sum(other.movable_bytes(device) for other in _others(own()))


class Activations:
    """One wrapper's policy for activations. Its methods need `Store.lock`."""

    def __init__(self, inventory: Inventory, store: Store, planning: Planning) -> None:
        self.last_bytes: dict[str, int] = {"cpu": 0, "nvme": 0}
        """The most activations that each tier held in the last iteration."""
        self.are_taken_over = False
        """Whether saved tensors are being taken over in this iteration."""
        self.output_bytes: Bytes = Counter()
        """The predicted output of the module that is about to run, or 0 if it is not known."""
        self.last_largest_ram_bytes = 0
        """The largest output or saved tensor of the last iteration, if the CPU's were taken over."""
        self._inventory = inventory
        self._store = store
        self._planning = planning
        self._pager = ActivationPager(store)
        self.sender = Sender(inventory, store, planning, self._pager)
        self.idle_blocks = IdleBlocks(store, self._pager.pool)
        self._widest_bytes = self._usual_widest_bytes = 0
        """The largest predicted output in this iteration, and in any in which no activations left."""
        self._coming_bytes = self._coming_sequence = 0
        """The largest such output that backward has yet to pass, and the sequence number of its node."""
        self._highest_peak_bytes: Bytes = Counter()
        """The highest peak that `_margin_for_new_peak` has predicted. Later plans have room for it."""
        self._fragmented_highest_peak_bytes: Bytes = Counter()
        """The same, with a GPU's fragments."""
        self._has_overflowed = self._were_taken_over = False
        _instances.add(weakref.ref(self, _instances.discard))
        store.forecast.others_activation_bytes = partial(_others_bytes, weakref.ref(self))

    @property
    def may_move(self) -> bool:
        """Whether the policy lets activations move, and there is a tier to take them."""
        has_place = len(self._store.headroom.devices) > 1 or bool(self._planning.disk_budget.folders)
        return has_place and Kind.ACTIVATION in self._inventory.movable_kinds

    @property
    def will_leave(self) -> bool:
        """Whether some activations will leave in the next pass, however far any limit is."""
        return self.may_move and (self._has_overflowed or not self._planning.policy.is_adaptive)

    @property
    def were_counted(self) -> bool:
        """Whether the last peak is known to include no activations that could have left."""
        return self._were_taken_over or not self.may_move or self._store.forecast.are_activations_few(HOST)

    @property
    def _evicts_on_demand(self) -> bool:
        return self.are_taken_over and self._planning.policy.is_adaptive and not self._store.status.is_closed

    def movable_bytes(self, device: torch.device) -> int:
        """Return this wrapper's activations that are free to leave. It is safe from any thread."""
        return self._store.ledger.held_bytes(device, [Kind.ACTIVATION])

    def resident_bytes(self, device: torch.device) -> int:
        """Return all wrappers' activations that could leave, and this one's that are still leaving."""
        leaving_bytes = sum(storage.nbytes for storage in self._pager.leaving(device))
        return self._store.forecast.activation_bytes(device) + leaving_bytes

    def before_module(self, module: nn.Module, inputs: tuple[object, ...], is_due: bool) -> bool:
        """Take over what was saved so far if memory is tight, and set the margin for this module.

        Returns whether memory has to be read before the module runs, as it has anyway if that `is_due`.
        """
        first, self.output_bytes = next(tensors_in_inputs(inputs), None), Counter()
        self._inventory.activations_lack_room |= not self.may_move
        if first is None or first.device not in self._store.headroom.devices:
            return is_due
        nbytes = self.output_bytes[first.device] = output_bytes(module, first)
        if nbytes > self._widest_bytes:
            self._widest_bytes, is_due = nbytes, is_due or nbytes > self._usual_widest_bytes
            self._inventory.largest_activation = nbytes, describe_output(module)
        if not self.may_move:
            return is_due
        if nbytes > self._coming_bytes:
            self._coming_bytes, self._coming_sequence = nbytes, torch._C._autograd._get_sequence_nr()
        if not self.are_taken_over and (
            self.will_leave
            or (is_due and self._is_tight(first.device))
            or self._lacks_room_for_new_peak(first.device, nbytes)
        ):
            self.are_taken_over = True
            self._store.forecast.count_activations_apart()
        if self.are_taken_over:
            with self._store.paging():
                self._pager.take_over(tensors_in_inputs(inputs))
                self._pager.count_movable_if_due()
                self._set_margin(first.device)
                self.sender.share_out(first.device)
        return is_due or self.are_taken_over

    def room_for_new_peak(self) -> Bytes:
        """Return what state must leave free for the coming output, if activations may not move."""
        outputs = () if self.may_move else self.output_bytes.items()
        return +Counter({device: self._margin_for_new_peak(device, nbytes) for device, nbytes in outputs})

    def _margin_for_new_peak(self, device: torch.device, output_bytes: int) -> int:
        """Return the margin for this output if it makes a new peak, and otherwise 0.

        On a GPU, fragments can make a new peak of a usual batch.
        """
        headroom = self._store.headroom
        gauge = headroom.latest.get(device)
        if not (gauge and (nbytes := margin_bytes(output_bytes, gauge.reserve_bytes))):
            return 0
        gauge = headroom.read(device)
        peak_bytes = self._store.ledger.program_bytes(device, gauge) + nbytes
        is_new_peak = peak_bytes > self._highest_peak_bytes[device]
        is_fragmented = peak_bytes + gauge.fragment_bytes > self._fragmented_highest_peak_bytes[device]
        self._highest_peak_bytes |= Counter({device: peak_bytes})
        self._fragmented_highest_peak_bytes |= Counter({device: peak_bytes + gauge.fragment_bytes})
        # Fragments may have the whole reserve: evicting empties the cache, and they would then grow anew.
        return nbytes if is_new_peak else is_fragmented * max(nbytes - gauge.reserve_bytes // 2, 0)

    def _lacks_room_for_new_peak(self, device: torch.device, output_bytes: int) -> bool:
        nbytes = 0 if device == HOST else self._margin_for_new_peak(device, output_bytes)
        return nbytes > max(self._store.headroom.latest[device].spare_bytes, 0)

    def _is_tight(self, device: torch.device) -> bool:
        """Whether to take activations over now.

        The plan has room for a pass like earlier ones, so that is needed only for a larger pass, or if the
        model itself is short of room.
        """
        forecast, gauge = self._store.forecast, self._store.headroom.read(device)
        is_wider = self._widest_bytes > self._usual_widest_bytes
        spare_bytes = gauge.spare_bytes - self._pager.spared[device]
        is_half_full = (
            spare_bytes - is_wider * LIVE_COPIES * self._widest_bytes < gauge.binding.limit_bytes // 2
        )
        if is_half_full and (is_wider or forecast.is_above_usual(device, gauge)):
            return True
        is_short = spare_bytes < 0 or forecast.is_model_crowded(device, gauge)
        return is_short and not forecast.are_activations_few(device)

    def _set_margin(self, device: torch.device) -> None:
        nbytes, saver = self._pager.largest
        if nbytes > self._inventory.largest_activation[0]:
            self._inventory.largest_activation = nbytes, f"a tensor that {saver} saves"
        reserve_bytes = self._store.headroom.latest[device].reserve_bytes
        self._pager.margin[device] = margin_bytes(max(nbytes, self._coming_bytes), reserve_bytes)

    def margin(self) -> Bytes:
        """Return what the next operators may allocate at once, beyond half of the reserve."""
        # Gradients need the room that the logits had.
        if self._pager.last_sequence is not None and self._pager.last_sequence < self._coming_sequence:
            self._coming_bytes = self._coming_sequence = 0
            for device in list(self._pager.margin):
                self._set_margin(device)
        return self._pager.margin if self._planning.policy.is_adaptive else Counter()

    def relieve(self, needed: Bytes, devices: Iterable[torch.device]) -> None:
        """Offload the oldest activations of any wrapper, until these bytes fit under this one's limits."""
        owners = [self] * self._evicts_on_demand + _others(self)
        for device in {*devices, *self._pager.spared} if owners else ():
            nbytes = needed[device] + self._pager.spared[device]
            for owner in owners:
                # Waiting for another wrapper's lock could be mutual.
                if device in owner._store.headroom.devices and owner._store.lock.acquire(blocking=False):
                    try:
                        with owner._store.paging():
                            owner.sender.make_room(self._store.headroom, device, nbytes)
                    finally:
                        owner._store.lock.release()

    def spare(self, nbytes: Bytes) -> bool:
        """Leave this much more free from now on, after a failed allocation. Returns whether that can help."""
        latest = self._store.headroom.latest
        worthwhile = Counter({d: n for d, n in nbytes.items() if n > latest[d].reserve_bytes // 8})
        self._pager.spared.update(worthwhile if self._evicts_on_demand else {})
        return bool(worthwhile) and self._evicts_on_demand

    def reset_spared(self) -> None:
        self._pager.spared.clear()

    def end_passes(self) -> None:
        """Record the iteration's activation bytes for `stats()`."""
        self.last_bytes = {tier: self.sender.most_bytes[tier].total() for tier in ("cpu", "nvme")}

    def end_iteration(self, plan: Plan) -> None:
        """Report to the forecast, before it learns from this iteration, and reset for the next."""
        self.end_passes()
        most = self.sender.most_bytes
        self.sender.end_iteration()
        self.idle_blocks.end_iteration(plan)
        # With this in the forecast, state leaves in their place, which costs less.
        self._store.forecast.note_overflow(most["cpu"] + most["nvme"] | Counter({HOST: most["nvme"].total()}))
        self._has_overflowed = any(self.last_bytes.values())
        self._were_taken_over, self.are_taken_over = self.are_taken_over, False
        # A plan keeps room for a peak that it has seen, which leaves out what had to be sent away.
        if not self._has_overflowed:
            self._usual_widest_bytes = max(self._usual_widest_bytes, self._widest_bytes)
        largest_bytes = max(self._pager.largest[0], self._widest_bytes)
        self.last_largest_ram_bytes = largest_bytes if HOST in self._pager.margin else 0
        self._widest_bytes = self._coming_bytes = self._coming_sequence = 0
        self._inventory.activations_lack_room = False
        self._pager.end_iteration()
