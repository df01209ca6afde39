"""Tells of CUDA graphs, which replay their kernels on the addresses that they had at the capture."""

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from offloadctl.errors import OffloadError
from offloadctl.tiers.gpu import DRIVER_LIBRARIES


class CaptureListener(Protocol):
    def before_capture(self) -> None: ...

    def after_capture(self, graph: object) -> None: ...


listeners: weakref.WeakSet[CaptureListener] = weakref.WeakSet()


def graph_classes() -> tuple[type, ...]:
    found = [getattr(getattr(torch, kind), "CUDAGraph", None) for kind in DRIVER_LIBRARIES]
    return tuple(filter(None, (*found, getattr(torch.accelerator, "Graph", None))))


def begin_capture(begin: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    for listener in list(listeners):
        listener.before_capture()
    begin(*args, **kwargs)


def end_capture(end: Callable[[object], Any], graph: object) -> None:
    end(graph)
    for listener in list(listeners):
        listener.after_capture(graph)


def live_graphs() -> list[object]:
    """Walks every object of the process."""
    classes = graph_classes()
    return [found for found in gc.get_objects() if issubclass(type(found), classes)]


def refusal() -> OffloadError:
    return OffloadError(
        "An offloaded tensor cannot be captured in a CUDA graph, which would keep its address. Run this "
        "without a graph, or allow enough GPU memory for all that the graph uses."
    )


def is_capturing(devices: Iterable[torch.device]) -> bool:
    return any(d.type != "cpu" and torch.get_device_module(d).is_current_stream_capturing() for d in devices)
