"""Puts the updates of large, offloaded parameters off until the next forward pass needs them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

import torch

from offloadctl.tensors.predicates import is_ordinary
from offloadctl.tiers.tiers import Geometry
from offloadctl.transfer.store import Store
from offloadctl.update import native_adam
from offloadctl.update.calls import Calls
from offloadctl.update.config import MASTER, UpdateConfig, proxy
from offloadctl.update.slices import SlicedParam


def least_deferred_bytes(geometry: Geometry) -> int:
    """Of state. Guarding a weight and its gradient takes about half as long as moving this much."""
    return geometry.slot_bytes // 4


def defer(
    params: Sequence[SlicedParam], order: Mapping[int, int], calls: Calls, config: UpdateConfig, store: Store
) -> list[SlicedParam]:
    """`order` has the position of each weight that may wait, by its id. Returns those that do, in order."""
    least_bytes = least_deferred_bytes(store.tiers.geometry)
    large = (
        whole
        for whole in params
        if id(whole.param) in order
        and whole.can_wait
        and is_ordinary(whole.param)
        and config.stepped_bytes(whole.param) * len(whole.state_keys) >= least_bytes
    )
    later, deferred = calls.for_later(calls.optimizer.param_groups), []
    for whole in sorted(large, key=lambda whole: order[id(whole.param)]):
        if update := store.unfinished.add(whole.param):
            whole.defer(update, later)
            deferred.append(whole)
    _count_at_end(deferred, calls, config)
    return deferred


def _count_at_end(deferred: Sequence[SlicedParam], calls: Calls, config: UpdateConfig) -> None:
    """Not now, or a step whose first read fails could not be repeated."""
    alike: dict[Hashable, list[SlicedParam]] = defaultdict(list)
    for whole in deferred:
        alike[whole.kind, config.dtype(whole.param), *whole.state_keys].append(whole)
    for run in alike.values():
        first = run[0]
        dtypes = {key: first.tensors[key].dtype for key in first.state_keys if key != MASTER}
        calls.last.append(partial(_advance_counters, run, config.dtype(first.param), dtypes, calls))


def _advance_counters(
    run: Sequence[SlicedParam], dtype: torch.dtype, of_state: Mapping[Hashable, torch.dtype], calls: Calls
) -> None:
    """They depend on no element, so a step on one made-up element leaves them as the real one will."""
    first, params = run[0], [whole.param for whole in run]
    states = [calls.optimizer.state[param] for param in params]
    calls.progress.has_begun = True
    if first.is_native:
        native_adam.count_step(params, states)
        return
    dtypes = dtype, dtype, *of_state.values()
    columns = (torch.ones(len(run), 1, dtype=each, device=first.device).unbind() for each in dtypes)
    tensors = []
    for state, (weight, gradient, *elements) in zip(states, zip(*columns, strict=True), strict=True):
        real = {key: value for key, value in state.items() if key != MASTER}
        tensors.append((proxy(weight, gradient), real | dict(zip(of_state, elements, strict=True))))
    for state, stepped in zip(states, calls.step(first.group, tensors), strict=True):
        state.update({key: value for key, value in stepped.items() if key not in of_state})
    if not first.group.get("fused"):
        torch.autograd.graph.increment_version(params)
