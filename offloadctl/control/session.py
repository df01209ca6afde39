"""Everything that one wrapped optimizer owns, from wrapping to `close()`."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from offloadctl.control import closing, compiled
from offloadctl.control.controller import Controller, Reason
from offloadctl.control.pressure import Pressure
from offloadctl.control.rescue import IN_THE_STEP, Rescuer, invites_a_retry
from offloadctl.control.sleep import Sleep
from offloadctl.control.stats import Reporter
from offloadctl.control.stepper import Stepper
from offloadctl.errors import CapacityError, OffloadError, PolicyError, StorageError
from offloadctl.policy.placement import PLACED, Kind
from offloadctl.policy.schema import Policy
from offloadctl.tensors import module_hooks
from offloadctl.tensors.aliases import has_process_group
from offloadctl.tensors.patches import patch_grad_scaler
from offloadctl.tensors.registry import managed_storages
from offloadctl.tensors.storage import BackingStore
from offloadctl.tiers.compute_threads import stop_threads
from offloadctl.tiers.disk import DiskRefused
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.status import interrupts_deferred
from offloadctl.transfer.store import Store
from offloadctl.transfer.store_setup import adopt_orphans, new_store, orphaned_store
from offloadctl.update import fused_sgd, loss_scaling
from offloadctl.update.config import UpdateConfig
from offloadctl.update.engine import Tensors, drop_abandoned_state
from offloadctl.update.inner import replaced
from offloadctl.update.inventory import Inventory, bytes_by_device
from offloadctl.update.units import unit_of

T = TypeVar("T")
_TAKES_SPARSE_GRADIENTS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
_ARITHMETIC_KEYS = {"master_weights", "update_on"}


def _config(policy: Policy) -> UpdateConfig:
    return UpdateConfig(policy.master_weights, policy.update_on == "cpu")


class Session:
    """The wrapper, checkpoints and integrations all come in through here."""

    def __init__(
        self,
        optimizer: Optimizer,
        policy: Policy,
        model: torch.nn.Module | None,
        store: Store | None = None,
        others: Sequence[torch.nn.Module] = (),
    ) -> None:
        fused_sgd.refuse_in_advance(optimizer, optimizer.param_groups, _config(policy))
        patch_grad_scaler()
        self.model = model
        model_params = [param for each in (model, *others) if each is not None for param in each.parameters()]
        sizes = bytes_by_device(chain(model_params, *(group["params"] for group in optimizer.param_groups)))
        self.store = store or orphaned_store(model_params) or new_store(policy, sizes, sizes.total())
        compiled.install()
        self.status = self.store.status
        self.inventory = Inventory(optimizer, model, self.store, _config(policy))
        self._add_models(others, policy)
        self.controller = Controller(self.inventory, self.store, policy)
        self.stepper = Stepper(self.inventory, self.store, self.controller)
        self.rescuer = Rescuer(self.inventory, self.store, self.controller)
        self.reporter = Reporter(self.inventory, self.store, self.controller, self.stepper, self.rescuer)
        self.totals = self.reporter.totals
        self._sleep = Sleep(self.inventory, self.store, self.controller)
        self._are_models_hooked: bool | None = None
        self._other_stores: weakref.WeakSet[BackingStore] = weakref.WeakSet()
        """Those of wrappers that were given some of these weights first."""

    def start(self, prepare: Callable[[], None]) -> None:
        """Place what exists once `prepare` has run, or refuse a job whose first step is sure not to fit."""
        try:
            self.reporter.log_to(Reporter.open_log(self.policy.log))
            with self.store.logging_errors(), self.store.exclusive():
                self._adopt(self.inventory.model_params())
                prepare()
                self._place_at_start()
        except BaseException:
            self.status.is_closed, self.store.controller = True, lambda: None
            self.reporter.log_to(None)
            raise
        self.reporter.note_moves("when wrapping")
        self._pressure = Pressure(
            self.inventory, self.store, self.controller, self.stepper.deferral, self.reporter.record_eviction
        )
        self._pressure.on_sample = self._sleep.drop_pinned_ram_if_short
        self.stepper.before_unplanned_work = self._pressure.refusals.before_unplanned_work
        self._hook_model()
        weakref.finalize(self, stop_threads).atexit = False

    @property
    def policy(self) -> Policy:
        return self.controller.policy

    @property
    def is_paging(self) -> bool:
        return bool(self.controller.paged_devices) and not self.status.is_closed

    def _place_at_start(self) -> None:
        inventory, controller = self.inventory, self.controller
        # An engine may yet shard the model, and a sparse gradient takes next to nothing.
        is_alone = not has_process_group()
        may_be_sparse = isinstance(inventory.optimizer, _TAKES_SPARSE_GRADIENTS)
        is_foreseen = is_alone and not may_be_sparse and unit_of(inventory.optimizer) != "everything"
        survey = inventory.survey_all() if is_alone else inventory.survey()
        self.store.end_loans()
        reason = Reason.ALLOCATING if is_foreseen else Reason.WRAPPING
        controller.replan(reason, survey, extra=inventory.unplanned_gradient_bytes())
        controller.tune_malloc()
        controller.free_staging()
        self.store.forecast.restart_iteration()

    def _adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take over those whose store has no wrapper, and note the stores that still have one."""
        stores = {storage.store for storage in managed_storages(self.inventory.model_params())}
        self._other_stores = weakref.WeakSet(s for s in stores if s is not self.store and s.has_controller)
        adopt_orphans(self.store, tensors)

    def _inherit_weights(self) -> None:
        """From a wrapper that has gone since, as the old one does in `opt = AdaptiveOffload(...)`."""
        if all(store.has_controller for store in self._other_stores):
            return
        self._are_models_hooked = None
        gradients = [param.grad for param in self.inventory.all_params() if param.grad is not None]
        with self.store.exclusive():
            self.controller.configure(self.policy)
            # The old store goes on serving what finds no room here, and raising for what it has lost.
            with suppress(CapacityError, StorageError):
                self._adopt((*self.inventory.model_params(), *gradients))

    def _hook_model(self) -> None:
        are_needed = self.is_paging and Kind.PARAMETER in self.inventory.movable_kinds
        if are_needed != self._are_models_hooked:
            models = (model for model in (self.model, *self.inventory.other_models) if model is not None)
            modules = chain.from_iterable(model.modules() for model in models)
            (module_hooks.add_hooks if are_needed else module_hooks.remove_hooks)(modules)
            self._are_models_hooked = are_needed

    def _add_models(self, models: Sequence[torch.nn.Module], policy: Policy) -> None:
        known = self.inventory.other_models
        known.update(dict.fromkeys(models))
        if models and Kind.PARAMETER not in self.inventory.kinds_of(policy):
            for model in models:
                known.pop(model, None)
            raise PolicyError(
                "A managed model's weights must be free to move: add parameters to the policy's `offload`, "
                "or leave that key out. Beside a model that FSDP2 has sharded, no weights move."
            )

    def manage(self, model: torch.nn.Module, prepare: Callable[[], None]) -> None:
        """Place another model's weights too, once `prepare` has run."""
        self.status.require_usable()
        self.status.require_own_process()
        if model is self.model or model in self.inventory.other_models:
            return
        self._add_models([model], self.policy)
        self._are_models_hooked = None
        with self.store.logging_errors(), self.store.exclusive():
            self._inherit_weights()
            # What was forecast took these weights for the program's own.
            self.controller.configure(self.policy)
            self._adopt(model.parameters())
            prepare()
        self.place_arrivals()
        self.reporter.note_moves("between steps")

    def sleep(self, free_bytes: int | None, kinds: Collection[Kind] = PLACED) -> int:
        with self._placing_anew("the program called sleep()"):
            self.controller.activations.idle_blocks.make_way_for_sleep()
            return self._sleep.begin(free_bytes, kinds)

    def wake(self) -> None:
        self.status.require_open()
        if self.controller.is_asleep:
            with self._placing_anew("the program called wake()"):
                self._sleep.end(brings_back=True)

    @contextmanager
    def _placing_anew(self, reason: str) -> Iterator[None]:
        self.status.require_usable()
        self.status.require_own_process()
        self.status.require_whole()
        compiled.require_guard()
        self.reporter.note_moves("between steps")
        try:
            with interrupts_deferred(), self.store.logging_errors(), self.store.exclusive():
                self._inherit_weights()
                yield
        finally:
            self._pressure.after_step()
            self._hook_model()
            self.reporter.note_moves("between steps", reason)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step and its hooks. Only a step that has changed nothing may invite a retry."""
        self.status.has_step_begun = False
        with self.store.logging_errors():
            try:
                yield
            except Exception as error:
                if self.status.has_step_begun and invites_a_retry(error):
                    raise self.rescuer.incomplete_step(error) from error
                raise

    @contextmanager
    def unscaling(self) -> Iterator[None]:
        """Around `GradScaler.unscale_`."""
        self._widen_gradients()
        try:
            yield
        except Exception as error:
            if self.status.damage or not invites_a_retry(error):
                raise
            # Calling the scaler again would unscale some of them twice.
            for param in self.inventory.grouped():
                param.grad = None
            raise OffloadError(
                f"{error} Unscaling stopped halfway, so the gradients were dropped. Repeat the whole pass."
            ) from error

    def _widen_gradients(self) -> None:
        """Each is placed as one that backward has just made. No value changes, so it can be repeated."""
        for param in self.inventory.grouped():
            if loss_scaling.needs_widening(param, self.inventory.config):
                self.status.require_usable()
                self.status.require_own_process()
                needed = Counter({param.device: self.inventory.config.stepped_bytes(param)})
                self._pressure.reserve(needed, "in backward")
                loss_scaling.widen_gradient(param)
                self._pressure.after_gradient(param)

    def add_param_group(self, group: dict[str, Any]) -> None:
        self.status.require_usable()
        optimizer = self.inventory.optimizer
        # Only then has it the optimizer's defaults, and a list of parameters.
        optimizer.add_param_group(group)
        try:
            fused_sgd.refuse_in_advance(optimizer, optimizer.param_groups[-1:], self.inventory.config)
        except OffloadError:
            optimizer.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        self.status.require_usable()
        self.status.require_own_process()
        compiled.require_guard()
        inventory, config = self.inventory, self.inventory.config
        if not self.stepper.steps:
            drop_abandoned_state(inventory.optimizer)
        is_divisible = unit_of(inventory.optimizer) != "everything"
        with torch.enable_grad():
            loss = closure() if closure is not None and is_divisible else None
        if closure is not None and not is_divisible:
            self._pressure.refusals.before_undivided_closure()
        fused_sgd.refuse_at_step(inventory.optimizer, config)
        with (
            interrupts_deferred(),
            inventory.engine.scaling(config, inventory.grouped(), kwargs) as scaled,
            replaced(inventory, config=scaled),
        ):
            self.reporter.begin_step()
            self._inherit_weights()
            self._wake_for_step()
            with self.rescuer.explaining(IN_THE_STEP, unless=lambda: self.status.has_step_begun):
                result = self.stepper.step(None if is_divisible else closure, kwargs, is_divisible)
            self._pressure.after_step()
            self._hook_model()
            self.reporter.record_step()
        return result if loss is None else loss

    def _wake_for_step(self) -> None:
        """The step's own plan brings back what has room."""
        if self.controller.is_asleep:
            with self.store.exclusive():
                self._sleep.end(brings_back=False)

    def run(self, function: Callable[[], T]) -> T:
        self.status.require_usable()
        self.status.require_own_process()
        retries = self.rescuer.retries
        with self.store.logging_errors():
            result = self.rescuer.run(function, self.model, lambda: self.stepper.steps)
        if self.rescuer.retries > retries:
            self.reporter.record_retry()
        return result

    @contextmanager
    def explaining_passes(self) -> Iterator[None]:
        """For trainers: running out of memory in this block says what has filled it."""
        with self.store.logging_errors(), self.rescuer.explaining("It happened in forward or backward."):
            yield

    def reserve(self, needed: Mapping[torch.device, int]) -> None:
        """For an engine that is about to allocate these bytes."""
        self.status.require_usable()
        with self.store.logging_errors():
            self._pressure.reserve(Counter(needed), "before the engine's step")
            self._pressure.refusals.watch_operators_unless_fit(needed.get(HOST, 0))

    def before_backward(self, device: torch.device, most_bytes: int) -> None:
        """For an engine whose backward pass may allocate this much for gradients."""
        if not self.status.is_closed:
            self.status.require_usable()
            self._pressure.before_backward(device, most_bytes)

    def recognise(self, model: torch.nn.Module) -> None:
        """For an engine: this model's passes are to be kept within the limits."""
        self._pressure.recognise(model)

    def flush(self) -> None:
        self.status.require_own_process()
        self.store.drain()

    def release_freed_ram(self) -> None:
        """For an engine that has just freed large buffers. That costs page faults, so RAM must be short."""
        if self.store.tiers.disk.engine_in_use:
            self.store.headroom.release_caches(HOST)

    def before_inner_step(self) -> None:
        """The user steps the inner optimizer directly, whose kernels may take bare addresses."""
        if any(map(self.inventory.config.needs_proxy, self.inventory.grouped())):
            raise OffloadError(
                "With master_weights or update_on: cpu, step the wrapper and not its optimizer."
            )
        fused_sgd.refuse_at_step(self.inventory.optimizer, self.inventory.config)
        self._wake_for_step()
        self.stepper.fetch_everything()

    def set_policy(self, policy: Policy) -> None:
        self.status.require_open()
        kept = {key: getattr(self.policy, key) for key in _ARITHMETIC_KEYS - policy.model_fields_set}
        policy = policy.model_copy(update=kept)
        if _config(policy) != self.inventory.config and any(self.inventory.optimizer.state.values()):
            raise PolicyError(
                "master_weights and update_on change the arithmetic, so they cannot change once the "
                "optimizer has state; set them when wrapping, and leave them out here"
            )
        log = Reporter.open_log(policy.log)
        with self.store.exclusive():
            self._sleep.drop_pinned_ram()
            self.controller.configure(policy)
            self.inventory.config = _config(policy)
            self.inventory.survey()
            self.store.forecast.restart_iteration()
        self.reporter.log_to(log)

    def hold(
        self, masters: Tensors | None, parameters: Tensors | None, gradients: Tensors | None = None
    ) -> None:
        """Place an engine's own tensors too. Its masters count as state."""
        engine = self.inventory.engine
        engine.masters, engine.parameters, engine.gradients = masters, parameters, gradients
        self.set_policy(self.policy)

    def place_arrivals(self) -> None:
        """After tensors have come outside a step. They may have filled a GPU that the next pass needs."""
        with self.store.exclusive():
            self.store.headroom.release_caches()
            with suppress(CapacityError, DiskRefused):  # The next step raises it, if it lasts.
                self.controller.replan(Reason.PRESSURE, self.inventory.survey())
            self._sleep.resume()
            self.store.forecast.restart_iteration()
        self._pressure.after_step()
        self._hook_model()

    def close(self, discard: bool) -> None:
        if self.status.is_closed or self.status.is_forked:
            return
        if not discard:
            self._inherit_weights()
            with self.store.logging_errors(), self.store.exclusive():
                closing.require_room_for_weights(self.inventory, self.store)
        self.store.cancel_transfers()
        try:
            self.store.drain()  # The last step may yet fail, and leave the weights half stepped.
        finally:
            self._release(discard)

    def _release(self, discard: bool) -> None:
        self.status.is_closed = True
        self._pressure.stop()
        self._hook_model()
        self.reporter.log_to(None)
        with self.store.exclusive():
            self._sleep.drop_pinned_ram()
            self.controller.gradients.close()
            self.controller.activations.idle_blocks.close()
            closing.release(self.inventory, self.store, discard)
        stop_threads()
        self.rescuer.close()
        self.store.headroom.release_caches()
        self.store.headroom.close()
