"""Builds a model that does not fit: each parameter may leave as soon as the next one exists."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from offloadctl.checkpoint.mapped_weights import MappedWeights
from offloadctl.control.controller import Reason
from offloadctl.control.session import Session
from offloadctl.control.stats import Reporter
from offloadctl.memory.headroom import Gauge, Headroom
from offloadctl.policy.loader import PolicySource, load_policy
from offloadctl.policy.placement import Kind
from offloadctl.policy.schema import Policy
from offloadctl.tensors.eviction import start_guarding
from offloadctl.tensors.guarded_class import copy_listeners
from offloadctl.tensors.module_hooks import add_hooks
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.registry import managed_storage
from offloadctl.tiers.gpu import DRIVER_LIBRARIES
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store_setup import new_store


def _move(param: Tensor, device: torch.device) -> None:
    """Keeps the object, which the caller holds and may tie to another module."""
    if storage := managed_storage(param):
        # Torch does not swap a tensor that is managed. A guarded one takes data from any device.
        start_guarding(storage)
        param.data = param.detach().to(device)
        return
    moved = nn.Parameter(param.detach().to(device), param.requires_grad)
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

    def _admit(self, params: Iterable[Tensor]) -> None:
        if threading.get_ident() != self._thread:
            return
        for param in params:
            if id(param) in self._params or not is_manageable(param):
                continue
            device = self._device or param.device
            self._store.headroom.watch(device)
            # Room for it to be filled, and for one more like it to be created before the next turn.
            self._make_room(device, 2 * param.nbytes + self._store.tiers.geometry.ring_bytes(device))
            if param.device != device:
                self._mapped_weights.retire(param)
                _move(param, device)
            # Not before the next turn, because the loader still has a tensor of its own on it.
            self._maybe_mapped.append(param)
            self._params[id(param)] = param

    def _make_room(self, device: torch.device, nbytes: int) -> None:
        headroom = self._store.headroom
        with self._store.paging(), self._store.forecast.paused():
            self._maybe_mapped = self._mapped_weights.take_out(self._maybe_mapped)
        gauge = headroom.read(device)
        if gauge.spare_bytes >= nbytes and self._controller.policy.is_adaptive:
            return
        with self._store.logging_errors(), self._store.exclusive():
            headroom.release_caches()
            survey, extra = self._inventory.survey(), Counter({device: nbytes + gauge.reserve_bytes // 2})
            self._store.end_loans()
            if (plan := self._controller.replan(Reason.PRESSURE, survey, extra=extra)).overfills_disk:
                raise self._controller.planning.refusal(plan, extra)

    def finish(self) -> None:
        for device in self._store.headroom.devices:
            self._make_room(device, 0)
        with self._store.exclusive():
            self._inventory.survey()
            self._store.controller = lambda: None
            self._store.tiers.rest()
        if self._controller.paged_devices:
            add_hooks(list(self._modules))


@contextmanager
def building(policy: Policy, device: torch.device | None, parameter_bytes: int | None) -> Iterator[Builder]:
    builder = Builder(policy, device, parameter_bytes)
    with ExitStack() as log, ExitStack() as hooks:
        log.callback(builder.session.reporter.log_to, None)
        hooks.enter_context(modules.register_module_parameter_registration_hook(builder.on_parameter))
        hooks.enter_context(modules.register_module_module_registration_hook(builder.on_module))
        copy_listeners.append(builder.on_copy)
        hooks.callback(copy_listeners.remove, builder.on_copy)
        yield builder
        hooks.close()
        builder.finish()


@contextmanager
def offloaded_init(
    policy: PolicySource = None, device: torch.device | str | None = None, parameter_bytes: int | None = None
) -> Iterator[None]:
    """Create or load a model in this block, and its parameters go to the tiers that have room for them.

    `device` is where they will compute. Then pass the model to `AdaptiveOffload` as `model=`.
    Knowing the model's `parameter_bytes` keeps the staging buffers small for a small model.
    """
    with building(load_policy(policy), None if device is None else _indexed(device), parameter_bytes):
        yield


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
    policy: Policy, parameter_bytes: int, allocated_bytes: int, mapped_bytes: int
) -> AbstractContextManager[Builder | None]:
    """For a loader that would allocate these bytes of RAM, and map these. If they fit, it does nothing."""
    if not _may_overflow(policy):
        return nullcontext()
    gauge = _read(policy, HOST)
    # The kernel drops a file's pages when it needs them, and ranks share them. Only set limits count them.
    counts_files = gauge.binding.counts_address_space or any(policy.cpu.limits().values())
    if allocated_bytes + mapped_bytes * counts_files <= max(gauge.spare_bytes, 0):
        return nullcontext()
    return building(_limits_of(policy), None, parameter_bytes)


def move_if_short(policy: Policy, model: nn.Module, device: torch.device) -> None:
    """Ahead of `model.to(device)`: if the parameters do not fit there, move them and place the overflow."""
    if device.type not in DRIVER_LIBRARIES or not _may_overflow(policy):
        return
    device = _indexed(device)
    nbytes = sum(p.nbytes for p in model.parameters() if p.device != device and is_manageable(p))
    if nbytes and _read(policy, device).spare_bytes < nbytes:
        with building(_limits_of(policy), device, nbytes) as builder:
            builder.admit_all(model)
