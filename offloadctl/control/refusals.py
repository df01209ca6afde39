"""Refuses a pass or an operator that would cross a limit on resident RAM, which no allocator enforces."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from offloadctl.control import shortfall
from offloadctl.control.controller import Controller
from offloadctl.control.crossings import Crossings
from offloadctl.control.input_watch import MOST_COPIES
from offloadctl.control.watch import Watch
from offloadctl.errors import CapacityError
from offloadctl.memory.headroom import DEFAULT_RESERVE, NEAR_LIMIT_BYTES, Gauge
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.tensors import compiled_buffers, operator_hook
from offloadctl.tensors.aliases import is_in_backward
from offloadctl.tensors.registry import leased, managed_storages
from offloadctl.tensors.storage import OWN_MAPPING_BYTES, State
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store
from offloadctl.units import MiB, format_bytes
from offloadctl.update.inventory import LIVE_COPIES, TIED_GRADIENTS, Inventory

# Beside its result, an operator's code is paged in, and BLAS takes buffers for a product's panels.
_CODE_BYTES, _MOST_PANEL_BYTES = 8 * MiB, 16 * MiB
# More than an optimizer makes between two closures, in state and temporaries of twice the weights' precision.
_MOST_COPIES_IN_A_STEP = 16


def code_bytes(gauge: Gauge) -> int:
    """Return the RAM to allow for an operator's code, which is paged in at its first call."""
    return min(_CODE_BYTES, gauge.reserve_bytes // 4)


def _operator_bytes(result_bytes: int, gauge: Gauge, is_product: bool) -> int:
    return result_bytes + code_bytes(gauge) + is_product * min(result_bytes // 2, _MOST_PANEL_BYTES)


class Refusals:
    """Raises `CapacityError` for what cannot fit. Callers make room first, or pass the means to make it."""

    def __init__(self, inventory: Inventory, store: Store, controller: Controller, watch: Watch) -> None:
        self.crossings = Crossings(store.headroom)
        self._inventory = inventory
        self._store = store
        self._headroom, self._forecast = store.headroom, store.forecast
        self._controller = controller
        self._watch = watch
        self._checks_every_operator = False
        self._unhooked_bytes = 0
        """The bytes that watched operators have taken since the last hook."""
        self._has_stopped_backward = False

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Log errors, and after a refusal forget what this pass took, since the next may be smaller."""
        try:
            with self._store.logging_errors():
                yield
        except CapacityError:
            self._forecast.forget_swings()
            self._forecast.forget_peak()
            self.crossings.forget()
            self._watch.input_watch.forget_inputs()
            self._has_stopped_backward |= is_in_backward()
            raise

    def release_refused_graph(self) -> None:
        """Free the graph of a backward pass that was refused, by running a trivial one.

        Autograd's queue keeps what a failed pass had yet to run, until the thread's next backward pass.
        """
        if self._has_stopped_backward and not is_in_backward():
            self._has_stopped_backward = False
            # `torch.func` may forbid it.
            with suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
                leaf = torch.zeros((), device=HOST, requires_grad=True)
                torch.autograd.grad(leaf.neg(), leaf)

    def before_pass(self, swing_bytes: int | None, spike_bytes: int) -> None:
        """Refuse a pass that is expected not to fit, and watch the operators of one that barely does.

        Recent passes took `swing_bytes` more than is used now, which is None if there were none. Gradients
        take up to `spike_bytes` between two hooks.
        """
        controller, gauge = self._controller, self._headroom.latest[HOST]
        if not gauge.is_resident_size:
            return
        margin_bytes = min(gauge.reserve_bytes, DEFAULT_RESERVE.of(gauge.binding.limit_bytes)) // 4
        if swing_bytes is None or not controller.activations.were_counted:
            if not (swing_bytes := self._inventory.backward_bytes(HOST)):
                self._watch_unforeseen_backward()
                return
            # The first pass also loads code, and starts threads and buffers.
            margin_bytes *= 1 if self._forecast.is_measured else 3
        elif controller.paged_devices:
            # Samples may miss the peak of the largest weight's gradients.
            swing_bytes = max(swing_bytes, self._inventory.backward_bytes(HOST))
            # No swing includes the ring, and the first one includes no prefetching.
            swing_bytes += self._store.tiers.missing_ring_bytes(HOST)
            margin_bytes *= 1 if controller.planning.paged_in_peak else 2
            # What travels in the background has only as much of the reserve as the pass leaves.
            left_bytes = gauge.hard_bytes - swing_bytes - margin_bytes
            reserves = (self._headroom.latest[d].reserve_bytes for d in controller.paged_devices)
            self._store.pager.fit_window(min(left_bytes, gauge.reserve_bytes, *reserves))
        controller.require_room(HOST, swing_bytes + margin_bytes)
        if hole_bytes := self._most_hole_bytes(spike_bytes):
            self.watch_operators_unless_fit(swing_bytes + margin_bytes + hole_bytes)

    def _most_hole_bytes(self, spike_bytes: int) -> int:
        """Return how far holes in malloc's heap may lift this pass's peak above those of the last ones.

        They appear between two hooks, so only a trim before each large operator keeps them out.
        """
        controller = self._controller
        # Each temporary of an attention layer or a loss may leave one that the next does not fill.
        nbytes = LIVE_COPIES * controller.activations.last_largest_ram_bytes
        if HOST in controller.paged_devices:
            return max(nbytes, spike_bytes)  # Gradients that have left are holes when the largest are made.
        if HOST in controller.plan.exhausted:
            return max(nbytes, min(spike_bytes, OWN_MAPPING_BYTES))  # A gradient may find no hole to fill.
        return nbytes

    def before_unwatched_pass(self) -> None:
        """Start looking for a crossing in a pass that has no hooks."""
        if not (self._store.status.is_forked or self._store.is_in_own_work):
            self.crossings.begin_iteration()

    def before_module(self) -> None:
        """Report a crossing, and start watching compiled code and operators if they may not fit."""
        self.after_hook()
        if torch.is_grad_enabled():
            self.crossings.begin_iteration()
        gauge = self._headroom.latest[HOST]
        if gauge.is_resident_size and (
            self._headroom.has_own_ram_limit or gauge.hard_bytes < NEAR_LIMIT_BYTES
        ):
            self._watch.watch_compiled_code()
        # Only the operators themselves show how many copies a loss makes, and in which precision.
        if (nbytes := self._controller.activations.output_bytes[HOST]) >= operator_hook.LEAST_BYTES:
            self.watch_operators_unless_fit(MOST_COPIES * nbytes)
        if self._watch.own.are_replaced and torch.is_grad_enabled():
            self._watch_unforeseen_backward()

    def _watch_unforeseen_backward(self) -> None:
        """Watch the operators of a first pass whose backward cannot be predicted.

        Without a model, tied weights are unknown, and an engine has buffers of its own.
        """
        if not self._forecast.is_measured:
            self.watch_operators_unless_fit((TIED_GRADIENTS + 1) * self._watch.own.weight_bytes)

    def before_unplanned_work(self, weight_bytes: int) -> None:
        """Watch the operators of an undivided step near the limit, since no plan knows what they take."""
        most_bytes = _MOST_COPIES_IN_A_STEP * weight_bytes
        if not self._headroom.latest[HOST].is_still_far(most_bytes):
            self._headroom.read(HOST)
        self.watch_operators_unless_fit(most_bytes)

    def watch_operators_unless_fit(self, most_bytes: int) -> None:
        """Check every large operator until the next step, unless these bytes are free."""
        gauge = self._headroom.latest[HOST]
        if gauge.is_resident_size and most_bytes > max(gauge.hard_bytes, 0):
            self._checks_every_operator = True
            self._watch.watch_operators()

    def before_operator(self, name: str, nbytes: int) -> None:
        """Refuse an operator whose result of `nbytes` would not fit.

        Nothing can be evicted here, since a kernel that has called this operator may hold bare addresses.
        """
        self._unhooked_bytes += nbytes
        gauge = self._headroom.latest[HOST]
        is_far_from_a_hook = self._unhooked_bytes > gauge.reserve_bytes // 4
        if not ((self._checks_every_operator or is_far_from_a_hook) and self._is_in_user_code):
            return
        if nbytes > self._inventory.largest_activation[0]:
            self._inventory.largest_activation = nbytes, f"the result of {name}"
        needed_bytes = _operator_bytes(nbytes, gauge, is_product=name in operator_hook.PRODUCTS)
        if not self._headroom.is_surely_spare(needed_bytes):
            with self.raising(), self._store.lock:
                self._headroom.trim_for(nbytes)
                self._controller.require_room(HOST, needed_bytes)

    def before_compiled_buffer(self, nbytes: int, reserve: Callable[[Bytes, str], None]) -> None:
        """Make room for a buffer that compiled code is about to allocate, or refuse it.

        No kernel is running, so state can leave. The operands stay, and so do the weights, for later graphs.
        """
        store, gauge = self._store, self._headroom.latest[HOST]
        if not self._is_in_user_code or store.status.damage:
            return
        with self.raising(), store.lock:
            # Any buffer may be for a product.
            if not store.ledger.missing_bytes(HOST, _operator_bytes(nbytes, gauge, is_product=True)):
                return
            if store.status.is_in_undivided_step:
                self._controller.require_room(HOST, nbytes + code_bytes(gauge))
                return
            # The survey comes first, since it may meet the gradients among the operands for the first time.
            staying = [s for s in self._inventory.survey().storages if s.kind == Kind.PARAMETER]
            staying += managed_storages(compiled_buffers.operands())
            try:
                with leased(storage for storage in staying if storage.state is State.RESIDENT):
                    reserve(Counter({HOST: nbytes}), "in compiled code")
                self._controller.require_room(HOST, nbytes + code_bytes(gauge))
            except CapacityError as error:
                error.args = (
                    f"{error} Compiled code was about to take {format_bytes(nbytes)}. Its weights and "
                    "activations cannot leave while it runs, so compiling smaller parts may help.",
                )
                raise
            finally:
                self._controller.invalidate()  # Later hooks may move what this plan could not.

    @property
    def _is_in_user_code(self) -> bool:
        """Whether an allocation on this thread is the program's, and not offloadctl's own."""
        store = self._store
        return not (store.is_busy or store.lock._is_owned() or store.status.is_forked)  # type: ignore[attr-defined]

    def end_iteration(self) -> None:
        self._checks_every_operator = False
        self.crossings.end_iteration()

    def after_hook(self) -> None:
        """Report a crossing since the last hook, unless that would interrupt a step."""
        self._unhooked_bytes = 0
        if not self._store.status.is_in_undivided_step:
            self._report_crossing()

    def before_undivided_closure(self) -> None:
        """Report the last step's crossing now, since an error in a closure would leave a step half made."""
        if self.crossings.excess_bytes:
            self._headroom.release_caches(HOST)  # Or malloc's holes would fail a smaller pass too.
            with self.raising():
                self._report_crossing()
        self.before_unwatched_pass()

    def _report_crossing(self) -> None:
        if excess_bytes := self.crossings.excess_bytes:
            with self._store.lock:
                raise shortfall.of_crossing(shortfall.Usage(HOST, self._inventory, self._store), excess_bytes)
