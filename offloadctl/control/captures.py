"""Holds in place whatever a CUDA graph may have the address of, for as long as the graph lives."""

import weakref
from collections.abc import Iterator

from offloadctl.policy.placement import Kind
from offloadctl.tensors import cuda_graphs
from offloadctl.tensors.eviction import manage
from offloadctl.tensors.patches import patch_graph_capture
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory


class _OpenCapture:
    """Stands for a graph until its capture ends, which is when torch tells which one it is."""


class Captures:
    """Listens for CUDA graph captures, and pins the wrapper's resident GPU tensors for each graph."""

    def __init__(self, inventory: Inventory, store: Store) -> None:
        self._inventory = inventory
        self._store = store
        self._of_step: _OpenCapture | None = None
        self._graphs: weakref.WeakSet[object] = weakref.WeakSet()
        patch_graph_capture()
        cuda_graphs.listeners.add(self)
        # Nothing tells what an earlier graph has captured.
        for graph in cuda_graphs.live_graphs() if len(store.headroom.devices) > 1 else ():
            self._hold(graph, with_state=True)

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def _storages(self, with_state: bool) -> Iterator[ManagedStorage]:
        """Yield the wrapper's storages, also of kinds that only a later policy might let move."""
        for param in self._inventory.model_params():
            for tensor, kind in ((param, Kind.PARAMETER), (param.grad, Kind.GRADIENT)):
                if tensor is not None and is_manageable(tensor):
                    yield manage(tensor, self._store, kind)
        yield from (s for s in self._inventory.survey().storages if with_state or s.kind != Kind.OPTIMIZER)

    def _hold(self, graph: object, with_state: bool) -> None:
        self._graphs.add(graph)
        with self._store.lock:
            for storage in self._storages(with_state):
                # The guard has kept what is offloaded out of the graph.
                if storage.device.type != "cpu" and not storage.blocks:
                    storage.hold(graph)

    def before_step(self) -> None:
        """If the step is being captured, hold its state in place too, or refuse if anything is offloaded."""
        if cuda_graphs.is_capturing(self._store.headroom.devices):
            if any(storage.blocks for storage in self._storages(with_state=True)):
                raise cuda_graphs.refusal()
            self._of_step = self._of_step or _OpenCapture()
            self._hold(self._of_step, with_state=True)

    def before_capture(self) -> None:
        """Finish all transfers, since a capture forbids copies and waits."""
        if not (self._store.status.is_closed or self._store.status.is_forked):
            self._store.drain()
            self._store.tiers.wait_for_gpus()

    def after_capture(self, graph: object) -> None:
        if not (self._store.status.is_closed or self._store.status.is_forked):
            self._hold(graph, with_state=self._of_step is not None)
        self._of_step = None
