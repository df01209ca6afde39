"""Sorts the parameters of a step: which are sliced, and which go to the native kernel."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.shards import local
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.transfer.store import Store
from offloadctl.update import native_adam
from offloadctl.update.inner import Group, State
from offloadctl.update.inventory import Inventory, PlannedTensor
from offloadctl.update.resident_adam import is_for_kernel
from offloadctl.update.slicing import can_slice, copies_per_slice, form_of, hosts_of
from offloadctl.update.state_tensors import leaves
from offloadctl.update.units import unit_of


@dataclass(eq=False, slots=True)
class WorkItem:
    """Each container that lives through a step brings Python's next full collection nearer, so it has few."""

    group: Group
    param: Tensor
    planned: Sequence[PlannedTensor]
    repeats: int
    tie: int | None
    """Equal for items that share memory."""
    hosts: tuple[ManagedStorage, ...]
    is_sliced: bool
    is_native: bool
    state_bytes: int
    writes_gradient: bool
    """Whether the optimizer is known to, which matters only for a gradient that is offloaded."""


def work_items(
    stepping: Sequence[tuple[Group, Tensor]],
    planned: Sequence[PlannedTensor],
    ties: Mapping[int, int],
    inventory: Inventory,
    store: Store,
    kwargs: dict[str, Any],
) -> list[WorkItem]:
    """One for each parameter. Also widens the staging slots for their slices."""
    planned_by_param: dict[int, list[PlannedTensor]] = defaultdict(list)
    for tensor in planned:
        planned_by_param[id(tensor.param)].append(tensor)
    repeats, states = Counter(id(param) for _, param in stepping), inventory.optimizer.state
    is_elementwise = unit_of(inventory.optimizer) == "slice"

    def handle(group: Group, param: Tensor, state: State, may_slice: bool) -> tuple[bool, bool, int, bool]:
        """A work item's last four fields. Whatever this asks of a tensor has to be part of `form_of`."""
        likes = {tensor.key: tensor.like for tensor in planned_by_param.get(id(param), ())}
        if is_sliced := may_slice and can_slice(param, state, likes, inventory.config):
            store.tiers.widen_slots(copies_per_slice(param, state, len(likes), inventory.config))
        if is_native := is_for_kernel(inventory, group, param):
            native_adam.require_suited(group, state | likes)
        state_bytes = sum(tensor.nbytes for _, tensor in (*leaves(state), *likes.items()))
        is_managed = is_sliced and _gradient_storage(param) is not None
        writes_gradient = is_managed and inventory.writes_gradient(group, param, kwargs)
        return is_sliced, is_native, state_bytes, writes_gradient

    # Layers repeat, so a model has few different forms however many tensors it has.
    by_form: dict[Hashable, tuple[bool, bool, int, bool]] = {}
    items = []
    for key, (group, param) in {id(pair[1]): pair for pair in stepping}.items():
        state, coming = states.get(param, {}), planned_by_param.get(key, ())
        may_slice = is_elementwise and key not in ties
        forms = map(form_of, (param, param.grad, *state.values()))
        form = key if coming else (id(group), may_slice, *state, *forms)
        handling = by_form.get(form) or by_form.setdefault(form, handle(group, param, state, may_slice))
        item = WorkItem(group, param, coming, repeats[key], ties.get(key), hosts_of(param, store), *handling)
        if (gradient := _gradient_storage(param)) and _needs_edits_made(gradient, item, inventory):
            item.hosts += (gradient,)
        items.append(item)
    return _with_ties_together(items) if ties else items


def _gradient_storage(param: Tensor) -> ManagedStorage | None:
    return None if param.grad is None else managed_storage(local(param.grad))


def _needs_edits_made(gradient: ManagedStorage, item: WorkItem, inventory: Inventory) -> bool:
    """Whether they cannot be left to the slices. See Note [Edits wait for the bytes]."""
    if not (item.is_sliced and gradient.waiting_edits):
        return False
    is_elsewhere = inventory.config.device(item.param) != gradient.device
    may_differ = is_elsewhere and not all(edit.is_alike_on_any_device for edit in gradient.waiting_edits)
    return item.writes_gradient or may_differ


def _with_ties_together(items: list[WorkItem]) -> list[WorkItem]:
    """Tied items keep their order, and need the same storages fetched."""
    runs: dict[object, list[WorkItem]] = defaultdict(list)
    for item in items:
        runs[item if item.tie is None else item.tie].append(item)
    for run in runs.values():
        hosts = tuple(dict.fromkeys(host for item in run for host in item.hosts))
        for item in run:
            item.hosts = hosts
    return [item for run in runs.values() for item in run]
