"""While tensors come and go, ZeRO must not gather or reduce on a stream of its own.

Nothing would order the reuse of their memory after the other stream's kernels.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from offloadctl.control.session import Session
from offloadctl.integrations.deepspeed.seams import deepspeed, member
from offloadctl.update.inventory import is_paged

_sessions: weakref.WeakKeyDictionary[Session, bool] = weakref.WeakKeyDictionary()
"""Each with whether tensors were away when last seen. They may be, even after a plan has wanted them home."""


def watch(session: Session, tensors: Iterable[Tensor] = ()) -> None:
    _sessions[session] = any(map(is_paged, tensors))


def order_gathers(coordinator: object) -> None:
    order(coordinator, "_PartitionedParameterCoordinator__allgather_stream")


def order(owner: object, name: str) -> None:
    """Have the owner's attribute be the current stream while anything is paged."""
    cls = type(owner)
    if member(owner, name) is not None and not hasattr(cls, name):
        stream = property(_chooser(getattr(owner, name)))
        owner.__class__ = type(cls.__name__, (cls,), {name: stream})


def _chooser(own_stream: Any) -> Callable[[object], Any]:
    accelerator, latest = deepspeed.get_accelerator(), own_stream

    def choose(_: object) -> Any:
        nonlocal latest
        is_paging = any(are_away or session.is_paging for session, are_away in _sessions.items())
        stream = accelerator.current_stream() if is_paging else own_stream
        if stream != latest:
            stream.wait_stream(latest)
        latest = stream
        return stream

    return choose
