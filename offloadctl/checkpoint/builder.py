"""Builds a model that does not fit: each parameter may leave as soon as the next one exists."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from offloadctl.checkpoint.mapped_weights import MappedWeights
from offloadctl.control.controller import Reason
from offloadctl.control.session import Session
from offloadctl.control.stats import Reporter
from offloadctl.memory.headroom import Gauge, Headroom
from offloadctl.memory.ledger import Bytes
from offloadctl.policy.placement import Kind
from offloadctl.policy.schema import Policy
from offloadctl.tensors.aliases import storage_of, touch_pages
from offloadctl.tensors.eviction import start_guarding
from offloadctl.tensors.guarded_class import copy_listeners
from offloadctl.tensors.module_hooks import add_hooks
from offloadctl.tensors.predicates import is_manageable, plain_class
from offloadctl.tensors.registry import managed_storage
from offloadctl.tiers.gpu import DRIVER_LIBRARIES
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store_setup import new_store
from offloadctl.update.inventory import is_paged

_current: "ContextVar[Builder | None]" = ContextVar("builder", default=None)


def _move(param: Tensor, device: torch.device) -> None:
    """Keeps the object, which the caller holds and may tie to another module."""
    if storage := managed_storage(param):
        # Torch does not swap a tensor that is managed. A guarded one takes data from any device.
        start_guarding(storage)
    with torch.no_grad():
        # The parameter's own method, since a quantised one takes its scales along.
        data = param.to(device).detach()
    if storage:
        param.data = data
        return
    moved = Tensor._make_subclass(plain_class(type(param)), data, param.requires_grad)
    moved.__dict__.update(param.__dict__)
    torch.utils.swap_tensors(param, moved)


class _Admitted(nn.Module):
    """Stands for the model, which does not exist yet."""

    def __init__(self) -> None:
        super().__init__()
        self.params: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return self.params.values()


class Builder:
    """Places parameters one by one, before there is an optimizer."""

    def __init__(self, policy: Policy, device: torch.device | None, parameter_bytes: int | None) -> None:
        self._device = device
        self._maybe_mapped: list[Tensor] = []
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._thread = threading.get_ident()
        self._swing_bytes: Bytes = Counter()
        """The most that making one parameter is known to take, with its temporaries."""
        self._unplanned_bytes = 0
        """Admitted since the last plan."""
        model = _Admitted()
        self._params = model.params
        self._store = new_store(policy, {device or torch.empty(0).device}, parameter_bytes)
        # It is never started, so it has no hooks and no thread.
        self.session = Session(torch.optim.SGD([{"params": []}]), policy, model, self._store)
        self.session.reporter.log_to(Reporter.open_log(policy.log))
        self._inventory, self._controller = self.session.inventory, self.session.controller
        self._mapped_weights = MappedWeights(self._inventory, self._store, self._controller)
        self._inventory.movable_kinds &= {Kind.PARAMETER}

    def on_parameter(self, module: nn.Module, _name: str, param: nn.Parameter | None) -> None:
        self._modules.add(module)
        self._admit([] if param is None else [param])

    def on_module(self, _module: nn.Module, _name: str, child: nn.Module | None) -> None:
        # A layer that was deep-copied never registered its parameters.
        if child is not None:
            self.admit_all(child)

    def admit_all(self, model: nn.Module) -> None:
        self._modules.update(model.modules())
        self._admit(model.parameters())

    def on_copy(self, param: Tensor) -> None:
        self._admit([param])

    def expect(self, nbytes: int) -> None:
        """Keep room for a tensor of this size to be made from parts or cast, which takes as much again."""
        for device in self._store.headroom.devices:
            self._swing_bytes[device] = max(self._swing_bytes[device], 2 * nbytes)

    def _admit(self, params: Iterable[Tensor]) -> None:
        if threading.get_ident() != self._thread:
            return
        for param in params:
            if id(param) in self._params or not is_manageable(param):
                continue
            device = self._device or param.device
            self._store.headroom.watch(device)
            self.expect(param.nbytes)
            self._make_room(param.nbytes)
            if param.device != device:
                self._mapped_weights.retire(param)
                _move(param, device)
            if param.is_cpu and not is_paged(param) and storage_of(param).resizable():
                touch_pages(param)  # It may be filled only after the last layer.
            self._unplanned_bytes += param.nbytes
            # Not before the next turn, because the loader still has a tensor of its own on it.
            self._maybe_mapped.append(param)
            self._params[id(param)] = param

    def _make_room(self, coming_bytes: int) -> None:
        """For the next parameter, which is created before the builder has another turn."""
        store, geometry = self._store, self._store.tiers.geometry
        with store.paging(), store.forecast.paused():
            self._maybe_mapped = self._mapped_weights.take_out(self._maybe_mapped)
        gauges = store.headroom.read_all()
        for device, gauge in gauges.items():
            self._swing_bytes[device] = max(self._swing_bytes[device], gauge.missed_bytes)
        needed = {device: self._swing_bytes[device] + geometry.ring_bytes(device) for device in gauges}
        if self._controller.policy.is_adaptive:
            is_short = any(gauge.spare_bytes < needed[device] for device, gauge in gauges.items())
            # A plan looks at every parameter, which is too slow for each of thousands of small ones.
            if not is_short or self._unplanned_bytes + coming_bytes < geometry.slot_bytes:
                return
        with store.logging_errors(), store.exclusive():
            store.headroom.release_caches()
            survey = self._inventory.survey()
            extra = Counter({d: needed[d] + gauge.reserve_bytes // 2 for d, gauge in gauges.items()})
            store.end_loans()
            if (plan := self._controller.replan(Reason.PRESSURE, survey, extra=extra)).overfills_disk:
                raise self._controller.planning.refusal(plan, extra)
            store.headroom.read_all()  # Or the next reading would take what has left for a swing.
            self._unplanned_bytes = 0

    def finish(self) -> None:
        """It leaves room to use any one parameter, since nothing evicts until there is an optimizer."""
        self._make_room(0)
        with self._store.exclusive():
            for storage in self._inventory.survey().storages:
                if storage.device in self._controller.paged_devices:
                    start_guarding(storage)  # Or the copies that a saver makes of it would go unseen.
            self._store.controller = lambda: None
            self._store.tiers.rest()
        if self._controller.paged_devices:
            add_hooks(list(self._modules))


@contextmanager
def building(
    policy: Policy, device: torch.device | str | None, parameter_bytes: int | None
) -> Iterator[Builder]:
    builder = Builder(policy, None if device is None else _indexed(device), parameter_bytes)
    with ExitStack() as log, ExitStack() as hooks:
        log.callback(builder.session.reporter.log_to, None)
        hooks.enter_context(modules.register_module_parameter_registration_hook(builder.on_parameter))
        hooks.enter_context(modules.register_module_module_registration_hook(builder.on_module))
        copy_listeners.append(builder.on_copy)
        hooks.callback(copy_listeners.remove, builder.on_copy)
        hooks.callback(_current.reset, _current.set(builder))
        yield builder
        hooks.close()
        builder.finish()


def current_builder() -> Builder | None:
    """Of the innermost block that this thread is in."""
    return _current.get()


def _indexed(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device


def _read(policy: Policy, device: torch.device) -> Gauge:
    with closing(Headroom(policy)) as headroom:
        headroom.watch(device)
        return headroom.read(device)


def _may_overflow(policy: Policy) -> bool:
    """Whether parameters may leave, and no block of the user's own is placing them already."""
    return (policy.offload is None or "parameters" in policy.offload) and not copy_listeners


def _limits_of(policy: Policy) -> Policy:
    """Fixed shares wait for the wrapper, since an engine may take the model apart first."""
    return policy.model_copy(update={"placement": "adaptive"})


def building_if_short(
    policy: Policy, device: torch.device, parameter_bytes: int, allocated_bytes: int, mapped_bytes: int
) -> AbstractContextManager[Builder | None]:
    """For a loader that would allocate these bytes, and map these. If they fit, it does nothing."""
    if not (_may_overflow(policy) and (device == HOST or device.type in DRIVER_LIBRARIES)):
        return nullcontext()
    gauge = _read(policy, HOST)
    # The kernel drops a file's pages when it needs them, and ranks share them. Only set limits count them.
    counts_files = gauge.binding.counts_address_space or any(policy.cpu.limits().values())
    needed = Counter({HOST: mapped_bytes * counts_files}) + Counter({_indexed(device): allocated_bytes})
    if all(nbytes <= _read(policy, each).spare_bytes for each, nbytes in needed.items()):
        return nullcontext()
    return building(_limits_of(policy), None if device == HOST else device, parameter_bytes)


def move_if_short(policy: Policy, model: nn.Module, device: torch.device) -> None:
    """Ahead of `model.to(device)`: if the parameters do not fit there, move them and place the overflow."""
    if device.type not in DRIVER_LIBRARIES or not _may_overflow(policy):
        return
    device = _indexed(device)
    nbytes = sum(p.nbytes for p in model.parameters() if p.device != device and is_manageable(p))
    if nbytes and _read(policy, device).spare_bytes < nbytes:
        with building(_limits_of(policy), device, nbytes) as builder:
            builder.admit_all(model)
