"""Everything that one wrapped optimizer owns, from wrapping to `close()`."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from offloadctl.control import closing, module_hooks
from offloadctl.control.controller import Controller
from offloadctl.control.mapped_weights import MappedWeights
from offloadctl.control.pressure import Pressure
from offloadctl.control.replay import Replay, Zeroed
from offloadctl.control.rescue import IN_THE_STEP, Rescuer, invites_a_retry, is_out_of_memory
from offloadctl.control.state_loader import Loader
from offloadctl.control.stats import Reporter
from offloadctl.control.stepper import Stepper
from offloadctl.errors import OffloadError, PolicyError
from offloadctl.policy.placement import Kind
from offloadctl.policy.schema import Policy
from offloadctl.tensors.aliases import has_process_group
from offloadctl.tensors.patches import patch_grad_scaler
from offloadctl.tensors.shards import local
from offloadctl.tiers.compute_threads import stop_threads
from offloadctl.transfer.status import interrupts_deferred
from offloadctl.transfer.store_setup import adopt_orphans, new_store, orphaned_store
from offloadctl.update import fused_sgd, loss_scaling
from offloadctl.update.config import UpdateConfig
from offloadctl.update.inventory import Inventory, Tensors, bytes_by_device, leaves
from offloadctl.update.units import unit_of

T = TypeVar("T")
_TAKES_SPARSE_GRADIENTS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
_ARITHMETIC_KEYS = {"master_weights", "update_on"}


def _config(policy: Policy) -> UpdateConfig:
    return UpdateConfig(policy.master_weights, policy.update_on == "cpu")


class Session:
    def __init__(self, optimizer: Optimizer, policy: Policy, model: torch.nn.Module | None) -> None:
        fused_sgd.refuse_in_advance(optimizer, optimizer.param_groups, _config(policy))
        patch_grad_scaler()
        self.model = model
        model_params = [] if model is None else list(model.parameters())
        sizes = bytes_by_device(
            [*model_params, *(p for group in optimizer.param_groups for p in group["params"])]
        )
        self.store = orphaned_store(model_params) or new_store(policy, sizes, sizes.total())
        self.status = self.store.status
        self.inventory = Inventory(
            optimizer, None if model is None else model.parameters, self.store, _config(policy)
        )
        self.controller = Controller(self.inventory, self.store, policy)
        self.loader = Loader(self.inventory, self.store, self.controller)
        self.stepper = Stepper(self.inventory, self.store, self.controller)
        self._rescuer = Rescuer(self.inventory, self.store, self.controller)
        self.reporter = Reporter(self.inventory, self.store, self.controller, self.stepper, self._rescuer)
        self._zeroed = Zeroed()
        self._is_model_hooked: bool | None = None
        self._foresee_first_step()
        self.reporter.log_to(Reporter.open_log(policy.log))
        self.store.control(self.controller.make_room)
        self._pressure = Pressure(self.inventory, self.store, self.controller, self.reporter.record_relief)
        self._hook_model()
        weakref.finalize(self, stop_threads).atexit = False

    @property
    def policy(self) -> Policy:
        return self.controller.policy

    def _foresee_first_step(self) -> None:
        inventory, controller = self.inventory, self.controller
        gradient_bytes = bytes_by_device(param for param in inventory.trainable() if param.grad is None)
        extra_bytes = {} if Kind.GRADIENT in inventory.movable_kinds else gradient_bytes
        # An engine may yet shard the model, and a sparse gradient takes next to nothing.
        is_alone = not has_process_group()
        is_dense = unit_of(inventory.optimizer) != "everything" and not isinstance(
            inventory.optimizer, _TAKES_SPARSE_GRADIENTS
        )
        with self.store.working():
            adopt_orphans(self.store, inventory.model_params())
            self.loader.conform()
            controller.release_caches()
            mapped = MappedWeights(inventory, self.store, controller.planner)
            mapped.unshare(mapped.take_out(inventory.all_params()))
            del mapped
            survey = inventory.survey_all() if is_alone else inventory.survey()
            self.store.end_loans()
            plan = controller.planner.plan(survey, extra_bytes=extra_bytes)
            if plan.shortfall and is_alone and is_dense:
                raise plan.shortfall
            controller.carry_out(plan)
            controller.rest_rings(plan)
            # Until the survey, managed tensors passed for the program's own memory.
            self.store.headroom.take_lows({})
        controller.outlook.expect_swing(extra_bytes)

    def _hook_model(self) -> None:
        is_paging = bool(self.controller.paged_devices) and not self.status.is_closed
        if self.model is not None and is_paging != self._is_model_hooked:
            (module_hooks.add_hooks if is_paging else module_hooks.remove_hooks)(self.model.modules())
            self._is_model_hooked = is_paging

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step and its hooks. Only a step that has changed nothing may invite a retry."""
        self.status.has_step_begun = False
        try:
            yield
        except Exception as error:
            if self.status.has_step_begun and invites_a_retry(error):
                raise self._rescuer.incomplete_step(error) from error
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
                self._pressure.before_allocating(param.device, local(param).numel() * torch.float32.itemsize)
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
        if not self.stepper.steps:
            self.drop_abandoned_state()
        is_divisible = unit_of(self.inventory.optimizer) != "everything"
        with torch.enable_grad():
            loss = closure() if closure is not None and is_divisible else None
        fused_sgd.refuse_at_step(self.inventory.optimizer, self.inventory.config)
        with interrupts_deferred(), self._dividing_gradients(kwargs):
            result = self._step(is_divisible, None if is_divisible else closure, kwargs)
        return result if loss is None else loss

    def drop_abandoned_state(self) -> None:
        """Adagrad is born with state for the model's parameters, which ZeRO then takes out of its groups."""
        if isinstance(optimizer := self.inventory.optimizer, torch.optim.Adagrad):
            for param in optimizer.state.keys() - set(self.inventory.grouped()):
                if isinstance(param, torch.nn.Parameter) and not optimizer.state[param].get("step"):
                    del optimizer.state[param]

    @contextmanager
    def _dividing_gradients(self, kwargs: dict[str, Any]) -> Iterator[None]:
        """Gemini's `div_scale` carries the loss scale, so it has to apply in the masters' precision."""
        config, undivided = self.inventory.config, []
        if config.master_weights and (divisor := float(kwargs.pop("div_scale", -1))) > 0:
            for _, param in self.inventory.with_gradients():
                if param.grad is not None and not config.has_master(param):
                    # Not in place, or a step that is refused and repeated would divide twice.
                    undivided.append((param, param.grad))
                    param.grad = param.grad / divisor
            self.inventory.config = replace(config, gradient_divisor=divisor)
        try:
            yield
        finally:
            self.inventory.config = config
            for param, grad in undivided:
                param.grad = grad

    def _step(self, is_divisible: bool, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        self.reporter.begin_step()
        if self.inventory.config.on_cpu and self._has_state_on_a_gpu():
            # Lightning moves loaded state to the model's device.
            with self.store.working():
                self.loader.conform()
                self.stepper.unsettle()
        try:
            result = self.stepper.step(closure, kwargs, is_divisible)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and not self.status.has_step_begun:
                raise self._rescuer.explain(error, IN_THE_STEP) from error
            raise
        self._pressure.after_step()
        self._hook_model()
        self.reporter.record_step()
        return result

    def _has_state_on_a_gpu(self) -> bool:
        states = self.inventory.optimizer.state.values() if len(self.store.headroom.devices) > 1 else ()
        return not all(tensor.is_cpu for state in states for _, tensor in leaves(state))

    def run(self, function: Callable[[], T]) -> T:
        self.status.require_usable()
        self.status.require_own_process()
        replay = Replay(self.inventory.trainable(), self._zeroed, self.model)
        retries = self._rescuer.retries
        result = self._rescuer.run(function, replay, lambda: self.stepper.steps)
        if self._rescuer.retries > retries:
            self.reporter.record_relief("retried after running out of memory")
        return result

    def after_zero_grad(self) -> None:
        self._zeroed.note(self.inventory.grouped())

    def before_inner_step(self) -> None:
        """The user steps the inner optimizer directly, whose kernels may take bare addresses."""
        if any(map(self.inventory.config.needs_proxy, self.inventory.grouped())):
            raise OffloadError(
                "With master_weights or update_on: cpu, step the wrapper and not its optimizer."
            )
        fused_sgd.refuse_at_step(self.inventory.optimizer, self.inventory.config)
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
        with self.store.working():
            self.controller.planner.configure(policy)
            self.inventory.config = _config(policy)
            self.store.headroom.recount_after(self.inventory.survey)
            self.stepper.unsettle()
        self.reporter.log_to(log)

    def hold(self, masters: Tensors | None = None, parameters: Tensors | None = None) -> None:
        """Place an engine's own tensors too: its masters as state, and its parameters as a model's weights.

        The callables are asked at every survey. They should yield whole buffers, and not views of them.
        """
        self.inventory.engine_masters, self.inventory.engine_params = masters, parameters
        self.set_policy(self.policy)

    def before_load(self, state_dict: dict[str, Any]) -> dict[str, Any] | None:
        self.status.require_own_process()
        self.stepper.unsettle()
        with self.store.working():
            return self.loader.before_load(state_dict)

    def after_load(self) -> None:
        with self.store.working():
            self.loader.after_load()
        self.place_arrivals()

    def place_arrivals(self) -> None:
        """After tensors have come outside a step. They may have filled a GPU that the next pass needs."""
        with self.store.working():
            self.loader.place_loaded()
        self._pressure.after_step()

    def close(self, discard: bool) -> None:
        if self.status.is_closed or self.status.is_forked:
            return
        if not discard:
            with self.store.working():
                closing.require_room_for_weights(self.inventory, self.store)
        self.status.is_closed = True
        self._pressure.stop()
        self._hook_model()
        self.reporter.log_to(None)
        with self.store.working():
            self.controller.gradients.place({})
            closing.release(self.inventory, self.store, discard)
        stop_threads()
        self.controller.release_caches()
        self.store.headroom.close()
