"""Places the partitions that `zero.Init` makes, until an engine with an optimizer takes them over.

That engine takes those of all models, so that a reference model, which has no optimizer, makes way too.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from offloadctl.checkpoint.builder import Builder
from offloadctl.checkpoint.mapped_loading import MappedLoading
from offloadctl.integrations.deepspeed import streams
from offloadctl.integrations.deepspeed.seams import member
from offloadctl.integrations.trainers import _lies_in as lies_in
from offloadctl.policy.schema import Policy
from offloadctl.sensors.process import unchanged_files
from offloadctl.update.inner import replaced

Partitions = weakref.WeakValueDictionary[int, Tensor]

_builder: Builder | None = None
_waiting: Partitions = weakref.WeakValueDictionary()


def admit(partition: Tensor, policy: Policy) -> None:
    global _builder
    if _builder is None or _builder.session.policy != policy:
        _finish()
        _builder = Builder(policy, partition.device, None)
        streams.watch(_builder.session)
    _waiting[id(partition)] = partition
    _builder.on_copy(partition)


def _finish() -> None:
    global _builder
    builder, _builder = _builder, None
    if builder is not None:
        builder.finish()
        builder.session.reporter.log_to(None)


@contextmanager
def files_read_once(modeling_utils: Any) -> Iterator[None]:
    """Around transformers' loading under ZeRO-3, whose first rank maps every file, and keeps it resident."""
    if _builder is None:
        yield
        return
    read = modeling_utils.load_state_dict

    def read_mapped(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        weights, files = read(*args, **kwargs), unchanged_files()
        return {name: mapped.take(w) if lies_in(files, w) else w for name, w in weights.items()}

    with MappedLoading(_builder.session) as mapped, replaced(modeling_utils, load_state_dict=read_mapped):
        yield


def hand_over() -> Partitions:
    """All that no engine holds yet."""
    _finish()
    partitions = _waiting.copy()
    _waiting.clear()
    return partitions


def order_gathers(engine: Any) -> None:
    """For an engine that offloadctl otherwise leaves alone, since its partitions may move all the same."""
    if engine.zero_optimization_partition_weights():
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        streams.order_gathers(member(offload, "get_param_coordinator")())
