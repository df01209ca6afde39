"""Decides whether a step may end under the next forward pass.

That keeps the gradients and the staging ring until the pass has come to its last weight. So the pass must be
known to fit beside them that far, which it does under activation checkpointing: its peak comes with the
logits.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from offloadctl.control.captures import Captures
from offloadctl.control.controller import Controller
from offloadctl.control.planning import Workspaces
from offloadctl.memory.ledger import Bytes
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store

# A forward pass hides up to a quarter of a step's transfers, which is worth this much more of them.
WORTHWHILE_SHARE = 1 / 12


class Deferral:
    """Learns the order in which a forward pass uses the weights, and how much memory it takes."""

    def __init__(self, store: Store, controller: Controller, captures: Captures) -> None:
        self._store = store
        self._controller = controller
        self._captures = captures
        self._order: dict[int, int] = {}
        """The position of each trained weight whose module was called since the last step, by its id."""
        self._last_order: dict[int, int] = {}
        """The same for the iteration before."""
        self._rise_bytes: Bytes | None = None
        """The most that any forward pass has taken before its last weight, without the step's temporaries."""
        self._first_program_bytes: dict[torch.device, int] = {}
        """The program bytes at the last weight, in the first pass that ran over an unfinished step."""
        self._has_fragmented = False
        """Whether deferring has fragmented a GPU's memory, after which no step is deferred."""

    def before_use(self, weights: Iterable[Tensor | None]) -> None:
        """Wait for these weights' updates before their module runs. It needs `Store.lock`.

        The guard is not enough, since the module may hand them to a kernel that bypasses it.
        """
        trained = [weight for weight in weights if weight is not None and weight.requires_grad]
        had_work = self._store.unfinished.has_work
        self._store.await_updates(trained)
        for weight in trained:
            if id(weight) not in self._order:
                self._order[id(weight)] = len(self._order)
                position = self._last_order.get(id(weight))
                if position is None:
                    self._store.end_step()  # Nothing is known of this way through the model.
                elif position == len(self._last_order) - 1:
                    self._at_the_last_weight(had_work)
                elif self._store.unfinished.has_work:
                    self._keep_pace(position)

    def _keep_pace(self, position: int) -> None:
        """Advance the unfinished step, so that it is done by the pass's last weight."""
        # By the second weight the old gradients have been counted. Freed later, their segments would not
        # be reusable in time.
        if len(self._order) > 1 and self._controller.gradients.are_lasting:
            self._store.unfinished.let_gradients_go()
        with self._store.paging():
            self._store.unfinished.keep_pace(len(self._last_order) - position)

    def _at_the_last_weight(self, had_work: bool) -> None:
        """Measure what the forward pass has taken, and finish the step."""
        store = self._store
        if self._controller.plan.streaming and torch.is_grad_enabled():
            temporary_bytes = store.unfinished.temporary_bytes if had_work else Bytes()
            self._rise_bytes = (store.forecast.forward_rise_bytes() - temporary_bytes) | (
                self._rise_bytes or Bytes()
            )
        store.end_step()
        if store.forecast.are_fragments_passing:
            self._check_fragmentation()

    def _check_fragmentation(self) -> None:
        """Stop deferring if it leaves large fragments on a GPU.

        Activations of changing sizes settle between the old gradients, in more and more large segments.
        """
        store = self._store
        for device, gauge in store.headroom.read_all().items():
            program_bytes = store.ledger.program_bytes(device, gauge)
            change_bytes = abs(program_bytes - self._first_program_bytes.setdefault(device, program_bytes))
            is_costly = gauge.fragment_bytes > max(self._worthwhile_bytes(device), gauge.reserve_bytes // 2)
            self._has_fragmented |= is_costly and change_bytes > gauge.reserve_bytes // 64
        store.forecast.are_fragments_passing = self._has_fragmented

    def _worthwhile_bytes(self, device: torch.device) -> float:
        """Return how much more state is worth offloading so that steps can be deferred."""
        plan = self._controller.plan
        return WORTHWHILE_SHARE * (plan.managed[device] - plan.totals[device])

    def end_step(self) -> None:
        self._last_order, self._order = self._order, {}
        self._store.forecast.are_fragments_passing = self._store.unfinished.has_work

    def order(self, workspaces: Workspaces) -> Mapping[int, int]:
        """Return the position, by id, of each weight whose update the coming step may defer."""
        store, kinds = self._store, self._controller.policy.offload
        # A paged weight would go down before it came up again, and a graph replays past every guard.
        is_pointless = self._controller.paged_devices or self._has_fragmented
        may_guard = (kinds is None or "parameters" in kinds) and not self._captures.has_graphs
        if is_pointless or not may_guard or torch.__future__.get_swap_module_params_on_conversion():
            store.forecast.after_step_bytes.clear()
            return {}
        if self._rise_bytes is None or not self._order:
            return {}
        store.unfinished.temporary_bytes = Bytes(
            {d: space.temporary_bytes for d, space in workspaces.items()}
        )
        fitting = [self._fits(device, self._rise_bytes[device]) for device in store.headroom.devices]
        return self._order if all(fitting) else {}

    def _fits(self, device: torch.device, rise_bytes: int) -> bool:
        """Whether the forward pass fits beside an unfinished step. If nearly, the next plan makes room."""
        store, gauge = self._store, self._store.headroom.read(device)
        if device == HOST and self._controller.plan.managed[HOST]:
            # malloc keeps the pages that activations took beside the gradients, so the peak has them too.
            unused_bytes = store.forecast.room(HOST, gauge).peak_bytes - store.ledger.committed_bytes(HOST)
            return rise_bytes + store.unfinished.temporary_bytes[HOST] <= min(unused_bytes, gauge.spare_bytes)
        missing_bytes = rise_bytes + store.unfinished.temporary_bytes[device] - gauge.spare_bytes
        if missing_bytes <= 0:
            return True
        is_worthwhile = missing_bytes <= self._worthwhile_bytes(device)
        store.forecast.after_step_bytes[device] = is_worthwhile * (rise_bytes + gauge.reserve_bytes // 16)
        # A hook that finds memory short ends the step.
        return is_worthwhile and missing_bytes <= gauge.reserve_bytes // 4
