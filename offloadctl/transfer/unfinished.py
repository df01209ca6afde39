"""The part of a step that ends under the next forward pass.

Note [An unfinished step is never seen]
    Counters and versions have advanced when `step` returns, so only bytes are behind: those of offloaded
    state, which is guarded anyway, and of the weights. These are guarded meanwhile, with the gradients that
    they still need. Whoever touches one of them has the step go on as far as that weight. On a GPU this only
    queues work, and the reader's stream waits for it.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offloadctl._native import CudaEvent
from offloadctl.errors import IncompleteStepError, OffloadError
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.tensors import registry
from offloadctl.tensors.aliases import storage_of, unobserved
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.eviction import start_guarding, stop_guarding
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.storage import BackingStore, ManagedStorage
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.transfer.scheduler import Update, keep_for_current_stream
from offloadctl.transfer.status import HALFWAY_ADVICE, interrupts_deferred

_torch: Any = torch._C
_begun: "weakref.WeakSet[UnfinishedStep]" = weakref.WeakSet()


@dataclass(eq=False)
class AwaitedUpdate:
    weight: ManagedStorage
    gradient: ManagedStorage
    has_ended: bool = False
    event: CudaEvent | None = None
    """On a GPU it has only been queued, and ends with this."""

    def memory(self) -> tuple[Tensor, Tensor]:
        """It stays when the program drops the tensors, and no guard or seal stands before it."""
        return self.weight.bytes(), self.gradient.bytes()

    def is_visible(self) -> bool:
        """To every stream."""
        return self.has_ended and (self.event is None or self.event.done())

    def end(self, event: CudaEvent | None) -> None:
        self.has_ended, self.event = True, event
        for storage in (self.weight, self.gradient):
            storage.awaits_update = False
            storage.update_seal()


class Rest(NamedTuple):
    """What a step leaves for later."""

    work: Update
    share_done: Callable[[], float]
    """Of its elements. On a GPU, that is what has been queued."""


class UnfinishedStep:
    """Its methods need `Store.lock`. See Note [An unfinished step is never seen].

    There are three ways to end it, and each does more than the one before. `finish_quietly` runs the work.
    `end_work` also raises what went wrong. `finish` also waits for the GPUs, and so leaves no guard.
    """

    def __init__(self, store: BackingStore, tiers: Tiers) -> None:
        self._store = weakref.ref(store)
        self._tiers = tiers
        self.temporary_bytes = Bytes()
        """What the optimizer's kernels allocate on each device."""
        self._awaited: dict[ManagedStorage, AwaitedUpdate] = {}
        """In the order in which they end."""
        self._work: Update | None = None
        self._share_done: Callable[[], float] = float
        self._share_due = 0.0
        self._gradients: list[tuple[Tensor, Tensor]] = []
        """All of the step's, each with its weight. They go together: the activations that would settle in the
        holes of single ones would keep the allocator's large segments from the logits."""
        self._on_failure: Callable[[BaseException], None] | None = None
        self._failure: BaseException | None = None
        """Until it has been raised to the program."""
        self._streams: list[torch.Stream] = []
        self._is_running = False

    def __bool__(self) -> bool:
        """Whether anything is left to do, if only to lift guards. This one needs no lock."""
        return bool(self._awaited or self._work)

    @property
    def has_work(self) -> bool:
        return self._work is not None

    def _guard(self, tensor: Tensor, kind: Kind) -> ManagedStorage | None:
        store, storage = self._store(), registry.managed_storage(tensor)
        assert store is not None
        if storage is None:  # Without `model=`, it is known only meanwhile, and to no plan or ledger.
            registry.register(storage := ManagedStorage(tensor, store, storage_of(tensor).nbytes()))
            storage.kind = kind
            storage.add_owner(tensor)
        if storage.store is not store or storage in self._awaited:
            return None
        is_suited = not storage.blocks and storage.is_all_of(tensor) and storage.storage.resizable()
        if is_suited and start_guarding(storage):
            return storage
        if not storage.guarded:
            _let_go(storage)
        return None

    def add(self, param: Tensor) -> AwaitedUpdate | None:
        """In the order of use. None if somebody could reach its weight or gradient past the guard."""
        assert param.grad is not None
        if (weight := self._guard(param, Kind.PARAMETER)) is None:
            return None
        if (gradient := self._guard(param.grad, Kind.GRADIENT)) is None:
            _let_go(weight)
            return None
        update = AwaitedUpdate(weight, gradient)
        self._awaited[weight] = self._awaited[gradient] = update
        return update

    def begin(
        self, rest: Rest, params: Iterable[Tensor], on_failure: Callable[[BaseException], None]
    ) -> None:
        """As `step` returns."""
        self._gradients = [(p, p.grad) for p in params if p.grad is not None and is_manageable(p.grad)]
        self._work, self._share_done, self._on_failure = rest.work, rest.share_done, on_failure
        self._share_due = rest.share_done()
        gpus = {storage.device for storage in self._awaited} - {HOST}
        self._streams = [torch.get_device_module(gpu).current_stream(gpu) for gpu in gpus]
        for storage, update in self._awaited.items():
            storage.awaits_update = not update.has_ended
            storage.update_seal()
            keep_for_current_stream(storage)
        _begun.add(self)
        rest.work.transfer.leave_copies_running()

    def dropped_gradient_bytes(self) -> Bytes:
        """Of those that the program has let go of."""
        dropped = Bytes()
        for param, gradient in self._gradients:
            dropped[gradient.device] += 0 if param.grad is gradient else gradient.nbytes
        return dropped

    @untraced
    def _run(self, until: Callable[[], bool] = bool) -> None:
        """It keeps an error for `_raise_failure`."""
        if (work := self._work) is None or until():
            return
        if self._is_running:  # As from the handler of a signal that is not deferred.
            raise OffloadError("The weights and the state cannot be used in the middle of their update.")
        # A signal's handler may save a checkpoint, and so has to find the step able to go on.
        with interrupts_deferred(), self._as_in_the_step():
            try:
                self._is_running = True
                work.run(until)
            except BaseException as error:
                self._fail(error)
                work.transfer.cancel()
            finally:
                self._is_running = False
            if work.transfer.has_ended:
                self._work, self._on_failure, self._gradients, self._share_done = None, None, [], float
                self._tiers.overlap.expect(work.transfer.first_layouts)
                for stream in self._streams:
                    self._tiers.drop_ring(stream.device)

    def _go_on(self, until: Callable[[], bool] = bool) -> None:
        """For the program, whose pass can be repeated if memory runs out here. Half an update cannot."""
        if self._work is not None and not until():
            piece_bytes = self._tiers.geometry.extent_bytes
            for gpu in (stream.device for stream in self._streams):
                if count := self.temporary_bytes[gpu] // piece_bytes:
                    with self._as_in_the_step():
                        [torch.empty(piece_bytes, dtype=torch.uint8, device=gpu) for _ in range(count)]
            self._run(until)

    @contextmanager
    def _as_in_the_step(self) -> Iterator[None]:
        with _unseen(), _torch._DisableAutocast(), ExitStack() as streams:
            for stream in self._streams:
                streams.enter_context(torch.get_device_module(stream.device).stream(stream))
            yield

    def _fail(self, error: BaseException) -> None:
        assert self._on_failure is not None
        self._failure = error
        # Nobody may take it for a fault of the pass, and repeat that.
        if isinstance(error, Exception):
            reason = f"{type(error).__name__}: {error}".removesuffix(HALFWAY_ADVICE).rstrip(". ")
            self._failure = IncompleteStepError(f"The last step failed after it had returned. {reason}.")
            self._failure.__cause__ = error
        self._on_failure(self._failure)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self.abandon()
            raise failure

    def abandon(self) -> None:
        """After a failure. The weights stay as they are, like those of any step that stopped halfway."""
        for update in self._awaited.values():
            update.end(update.event)
        self.lift_guards()

    def before_use(self, storages: Iterable[ManagedStorage]) -> None:
        """Go on until the current stream can use these, and further as long as that takes no waiting."""
        for storage in storages:
            if update := self._awaited.get(storage):
                if not update.has_ended:
                    self._go_on(until=partial(attrgetter("has_ended"), update))
                    self._share_due = self._share_done()
                if update.event is not None:
                    self._tiers.link(storage.device).kernels_wait_for(update.event)
            elif storage.blocks:
                self._go_on()
        if work := self._work:
            self._go_on(until=lambda: work.transfer.would_wait)
        self._raise_failure()
        self.lift_guards()

    def let_gradients_go(self) -> None:
        """Each as soon as its update is queued. For those that have segments of their own."""
        self._gradients = []

    def keep_pace(self, weights_left: int) -> None:
        """Spread a GPU's updates evenly, or the link would idle under layers whose state is resident."""
        if self._streams and self.has_work:
            self._share_due += (1 - self._share_due) / weights_left
            self._go_on(until=lambda: self._share_done() >= self._share_due)
            self._raise_failure()

    def finish_quietly(self) -> None:
        """For offloadctl's own threads. The guards stay, so that its next reader meets any error."""
        self._run()

    def end_work(self) -> None:
        self._go_on()
        self._raise_failure()
        self.lift_guards()

    def finish(self) -> None:
        self.end_work()
        for update in self._awaited.values():
            if update.event is not None:
                update.event.wait()
        self.lift_guards()

    def lift_guards(self) -> None:
        """A GPU has to be through with them too, since a reader may be on any stream."""
        ended = takewhile(AwaitedUpdate.is_visible, self._awaited.values())
        if idle := [s for s, _ in zip(self._awaited, ended, strict=False) if not s.leases]:
            with _unseen():
                for storage in idle:
                    if self._awaited.pop(storage, None):
                        _let_go(storage)


@contextmanager
def _unseen() -> Iterator[None]:
    """Any reader has the step go on, and a tracer would make the update a part of the model."""
    with unobserved(), _torch.DisableTorchFunction(), ExitStack() as exits:
        if tracing := _torch._get_tracing_state():
            exits.callback(_torch._set_tracing_state, tracing)
            _torch._set_tracing_state(None)
        yield


def _let_go(storage: ManagedStorage) -> None:
    """Whatever views have been made meanwhile: compiled code cannot reach a weight that stays guarded."""
    if (_alive := storage._storage()) is not None and not storage.blocks:
        stop_guarding(storage, for_good=True)
        if not storage.reservations:
            registry.unregister(storage)


def finish_all() -> None:
    """Before weights are used in a way that may pass the guard by, whichever wrapper steps them."""
    for step in list(_begun):
        if step and (store := step._store()):
            with store.lock:
                step.finish_quietly()
                if step._failure is None:  # That is kept for whoever uses the step's own weights.
                    step.finish()


os.register_at_fork(before=finish_all, after_in_child=_begun.clear)
