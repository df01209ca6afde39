"""Puts the updates of large, offloaded parameters off until the next forward pass needs them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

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
    _advance_counters(deferred, calls, config)
    return deferred


def _advance_counters(deferred: Sequence[SlicedParam], calls: Calls, config: UpdateConfig) -> None:
    """They depend on no element, so a step on one made-up element leaves them as the real one will."""
    states, natives = calls.optimizer.state, [whole.param for whole in deferred if whole.is_native]
    calls.has_begun |= bool(deferred)
    native_adam.count_step(natives, map(states.__getitem__, natives))
    alike: dict[Hashable, list[SlicedParam]] = defaultdict(list)
    for whole in deferred:
        if not whole.is_native:
            alike[whole.kind, config.dtype(whole.param), *whole.state_keys].append(whole)
    for run in alike.values():
        first, keys = run[0], [key for key in run[0].state_keys if key != MASTER]
        dtypes = [config.dtype(first.param)] * 2 + [first.tensors[key].dtype for key in keys]
        columns = (torch.ones(len(run), 1, dtype=dtype, device=first.device).unbind() for dtype in dtypes)
        tensors = []
        for whole, (weight, gradient, *elements) in zip(run, zip(*columns, strict=True), strict=True):
            state = {key: value for key, value in states[whole.param].items() if key != MASTER}
            tensors.append((proxy(weight, gradient), state | dict(zip(keys, elements, strict=True))))
        for whole, state in zip(run, calls.step(first.group, tensors), strict=True):
            states[whole.param].update({key: value for key, value in state.items() if key not in keys})
        if not first.group.get("fused"):
            torch.autograd.graph.increment_version([whole.param for whole in run])
