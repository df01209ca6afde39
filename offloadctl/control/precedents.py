"""What earlier calls of `step` found out, so that a call like them need not look at every tensor again."""

import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from offloadctl.control.controller import Controller
from offloadctl.control.planner import Plan
from offloadctl.transfer.mover import Mover
from offloadctl.update.inventory import Inventory
from offloadctl.update.plan import Shortcuts, Workspace

_MOST_SETTLED_CALLS = 256
# A survey then finds what no total shows, such as a tensor that the user has let go of.
_ROUTINE_USES = 7
# A plan is large, and a model that routes its input may never give the same parameters gradients again.
_ROUTINE_IDLE_ITERATIONS = 4


@dataclass
class Settled:
    """A call that found everything resident."""

    workspaces: dict[torch.device, Workspace]
    is_native: bool = False
    trusted_until: float = 0.0
    """Memory cannot run short before then, so there is no need to read it."""


@dataclass
class Routine:
    """A streamed call that paged nothing."""

    plan: Plan
    workspaces: dict[torch.device, Workspace]
    shortcuts: Shortcuts
    disk_bytes: dict[Path, int]
    uses_left: int = _ROUTINE_USES
    idle_iterations: int = 0


class Precedents:
    def __init__(self, inventory: Inventory, mover: Mover, controller: Controller) -> None:
        self.settled: dict[int, Settled] = {}
        self._routines: dict[int, Routine] = {}
        self._inventory = inventory
        self._mover = mover
        self._controller = controller
        self._stepped_in_iteration: set[int] = set()
        self._last_stepped: weakref.ref[Tensor] | None = None

    def begin_call(self) -> bool:
        """Whether it continues an iteration. ZeRO calls `step` several times in one, on other parameters."""
        present, earlier = set(map(id, self._inventory.grouped())), self._stepped_in_iteration
        # Parameters that are gone were replaced, and not just swapped out for this call.
        continues = bool(self._last_stepped and self._last_stepped() is not None) and present.isdisjoint(
            earlier
        )
        self._stepped_in_iteration = present | earlier if continues else present
        if present:
            self._last_stepped = weakref.ref(next(self._inventory.grouped()))
        for signature, routine in [] if continues else list(self._routines.items()):
            routine.idle_iterations += 1
            if routine.idle_iterations > _ROUTINE_IDLE_ITERATIONS:
                del self._routines[signature]
        return continues

    def signature(self) -> int:
        """The same for calls that step the same parameters in the same way, with nothing moved between."""
        optimizer, config = self._inventory.optimizer, self._inventory.config
        groups = [tuple([id(p) for p in g["params"] if p.grad is not None]) for g in optimizer.param_groups]
        has_proxies = config.master_weights or config.on_cpu
        kinds = tuple([(p.dtype, p.is_cpu) for p in self._inventory.grouped()]) if has_proxies else ()
        # Gradients that do not exist yet can be placed away without a byte moving.
        placement = self._mover.moved_bytes, bool(self._controller.paged_devices)
        return hash((*groups, kinds, len(optimizer.state), placement))

    def settle(self, settled: Settled) -> None:
        if len(self.settled) >= _MOST_SETTLED_CALLS:
            self.settled.clear()
        self.settled[self.signature()] = settled

    def take_routine(self) -> Routine | None:
        routine = self._routines.pop(self.signature(), None)
        return routine if routine and routine.uses_left else None

    def keep_routine(self, routine: Routine) -> None:
        routine.idle_iterations = 0
        self._routines[self.signature()] = routine

    def forget(self) -> None:
        self.settled.clear()
        self._routines.clear()
