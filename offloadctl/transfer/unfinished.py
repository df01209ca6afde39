"""The part of a step that ends under the next forward pass.

Note [An unfinished step is never seen]
    Counters and versions have advanced when `step` returns, so only bytes are behind: those of offloaded
    state, which is guarded anyway, and of the weights. These are guarded meanwhile, with the gradients that
    they still need. Whoever touches one of them has the step go on as far as that weight. On a GPU this only
    queues work, and the reader's stream waits for it.
"""

import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from offloadctl._native import CudaEvent
from offloadctl.errors import CapacityError, IncompleteStepError, OffloadError
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.tensors import registry
from offloadctl.tensors.aliases import storage_of
from offloadctl.tensors.compiler import untraced
from offloadctl.tensors.eviction import start_guarding, stop_guarding
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.storage import BackingStore, ManagedStorage
from offloadctl.tiers.tiers import HOST, Tiers
from offloadctl.transfer.scheduler import Update
from offloadctl.transfer.status import interrupts_deferred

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

    def end(self, event: CudaEvent | None) -> None:
        self.has_ended, self.event = True, event
        for storage in (self.weight, self.gradient):
            storage.awaits_update = False
            storage.update_seal()


class UnfinishedStep:
    """Its methods need `Store.lock`. See Note [An unfinished step is never seen]."""

    def __init__(self, store: BackingStore, tiers: Tiers) -> None:
        self._store = weakref.ref(store)
        self._tiers = tiers
        self._awaited: dict[ManagedStorage, AwaitedUpdate] = {}
        """In the order in which they end."""
        self._work: Update | None = None
        self._gradients: list[tuple[Tensor, Tensor]] = []
        """All of the step's, each with its weight. They go together: the activations that would settle in the
        holes of single ones would keep the allocator's large segments from the logits."""
        self._on_failure: Callable[[BaseException], None] | None = None
        self._failure: BaseException | None = None
        """Until it has been raised to the program."""
        self._streams: list[torch.Stream] = []
        self._is_running = False

    def __bool__(self) -> bool:
        """Whether anything is left to do, if only to lift guards."""
        return bool(self._awaited or self._work) and not self._is_running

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
        is_suited = storage.store is store and not storage.blocks and storage.is_all_of(tensor)
        if is_suited and storage.storage.resizable() and start_guarding(storage):
            return storage
        if storage.store is store:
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
        self, work: Update, params: Iterable[Tensor], on_failure: Callable[[BaseException], None]
    ) -> None:
        """As `step` returns."""
        self._gradients = [(p, p.grad) for p in params if p.grad is not None and is_manageable(p.grad)]
        self._work, self._on_failure = work, on_failure
        gpus = {storage.device for storage in self._awaited} - {HOST}
        self._streams = [torch.get_device_module(gpu).current_stream(gpu) for gpu in gpus]
        for storage, update in self._awaited.items():
            storage.awaits_update = not update.has_ended
            storage.update_seal()
        _begun.add(self)
        work.transfer.leave_copies_running()

    def dropped_gradient_bytes(self) -> Bytes:
        """Of those that the program has let go of."""
        dropped = Bytes()
        for param, gradient in self._gradients:
            dropped[gradient.device] += 0 if param.grad is gradient else gradient.nbytes
        return dropped

    @untraced
    def _run(self, until: Callable[[], bool] = bool) -> None:
        """It keeps an error for `_raise_failure`."""
        if (work := self._work) is None or self._is_running or until():
            return
        self._is_running = True
        try:
            with interrupts_deferred(), ExitStack() as as_in_the_step:
                as_in_the_step.enter_context(torch._C._DisableAutocast())
                as_in_the_step.enter_context(torch._C.DisableTorchFunction())
                for stream in self._streams:
                    as_in_the_step.enter_context(torch.get_device_module(stream.device).stream(stream))
                try:
                    work.run(until)
                except BaseException as error:
                    self._fail(error)
                if work.transfer.has_ended:
                    self._work, self._on_failure, self._gradients = None, None, []
                    self._tiers.overlap.expect(work.transfer.first_layouts)
                    for stream in self._streams:
                        self._tiers.drop_ring(stream.device)
        finally:
            self._is_running = False

    def _fail(self, error: BaseException) -> None:
        # Nobody may take it for a lack of memory in the pass, and repeat that.
        if isinstance(error, CapacityError) or not isinstance(error, OffloadError | KeyboardInterrupt):
            cause, error = (
                error,
                IncompleteStepError(f"The last step failed after it had returned: {error!r}."),
            )
            error.__cause__ = cause
        assert self._on_failure is not None
        self._on_failure(error)
        self._failure = error

    def _raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self.abandon()
            raise failure

    def abandon(self) -> None:
        """After a failure. The weights stay as they are, like those of any step that stopped halfway."""
        for update in self._awaited.values():
            update.end(update.event)
        self._lift_guards()

    def before_use(self, storages: Iterable[ManagedStorage]) -> None:
        """Go on until the current stream can use these, and further as long as that takes no waiting."""
        for storage in storages:
            if update := self._awaited.get(storage):
                self._run(until=partial(attrgetter("has_ended"), update))
                if update.event is not None:
                    self._tiers.link(storage.device).kernels_wait_for(update.event)
            elif storage.blocks:
                self._run()
        if work := self._work:
            self._run(until=lambda: work.transfer.would_wait)
        self._raise_failure()
        self._lift_guards()

    def finish_quietly(self) -> None:
        """For other threads than the program's. The guards stay, so that its next reader meets any error."""
        self._run()

    def end_work(self) -> None:
        self._run()
        self._raise_failure()

    def finish_for_another(self) -> None:
        """An error is kept for whoever uses its own weights."""
        self._run()
        if self._failure is None:
            self.finish()

    def finish(self) -> None:
        self.end_work()
        for storage, update in self._awaited.items():
            if update.event is not None:
                self._tiers.link(storage.device).leave_running(update.event)
                update.event = None
        self._lift_guards()

    def _lift_guards(self) -> None:
        """A GPU has to be through with them too, since a reader may be on any stream."""
        for storage, update in list(self._awaited.items()):
            if not update.has_ended or (update.event is not None and not update.event.done()):
                break
            if not storage.leases:
                del self._awaited[storage]
                _let_go(storage)


def _let_go(storage: ManagedStorage) -> None:
    is_temporary = not storage.reservations
    if storage.owners() and not storage.blocks:
        stop_guarding(storage, for_good=is_temporary)
        if is_temporary:
            registry.unregister(storage)


def _for_each_begun(finish: Callable[[UnfinishedStep], None]) -> None:
    for step in list(_begun):
        if step and (store := step._store()):
            with store.lock:
                finish(step)


def finish_all() -> None:
    """Before weights are used in a way that may pass the guard by, whichever wrapper steps them."""
    _for_each_begun(UnfinishedStep.finish_for_another)


os.register_at_fork(
    before=lambda: _for_each_begun(UnfinishedStep.finish_quietly), after_in_child=_begun.clear
)
