"""Places the partitions that `zero.Init` makes, until an engine with an optimizer takes them over.

That engine takes those of all models, so that a reference model, which has no optimizer, makes way too.
"""

import weakref
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import SGD

from offloadctl.checkpoint.builder import Builder
from offloadctl.checkpoint.mapped_loading import MappedLoading
from offloadctl.checkpoint.masters import adopt_weights
from offloadctl.integrations.deepspeed import streams
from offloadctl.integrations.deepspeed.seams import member
from offloadctl.integrations.trainers import lies_in
from offloadctl.optimizer import AdaptiveOffload, under_engine
from offloadctl.policy.schema import Policy
from offloadctl.sensors.process import unchanged_files
from offloadctl.update.inner import replaced

Partitions = weakref.WeakValueDictionary[int, Tensor]

_policy: Policy | None = None
_builder: Builder | None = None
"""Places them as they are made."""
_keeper: AdaptiveOffload | None = None
"""Places them while an engine without an optimizer runs."""
_waiting: Partitions = weakref.WeakValueDictionary()


def admit(partition: Tensor, policy: Policy) -> None:
    global _builder, _policy
    if _builder is None or policy != _policy:
        _finish()
        # Fixed shares and the log wait for the engine, which will move the partitions again.
        limits = policy.model_copy(update={"placement": "adaptive", "log": None})
        _builder = Builder(limits, partition.device, None)
        _policy = policy
        streams.watch(_builder.session)
    _waiting[id(partition)] = partition
    _builder.on_copy(partition)


def _finish() -> None:
    global _builder
    builder, _builder = _builder, None
    if builder is not None:
        builder.finish()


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


def _partitioner(engine: Any) -> Any:
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer)


def _order_gathers(engine: Any) -> None:
    streams.order_gathers(member(_partitioner(engine), "get_param_coordinator")())


def take_along(engine: Any) -> None:
    """Have the next engine with an optimizer take the partitions of this one, however they were made."""
    # Under `offload_param`, they are DeepSpeed's to place.
    if not member(_partitioner(engine), "offload_device"):
        _order_gathers(engine)
        _waiting.update({id(param.ds_tensor): param.ds_tensor for param in engine.module.parameters()})


def keep_placing(engine: Any) -> None:
    """For an engine that is otherwise left alone: its passes may need the room that partitions have."""
    global _keeper
    if not (engine.zero_optimization_partition_weights() and _policy):
        return
    _order_gathers(engine)
    for param in getattr(engine.optimizer, "param_dict", {}).values():
        _waiting.pop(id(param.ds_tensor), None)  # ZeRO-3 has put those that it trains into its flat buffer.
    if _builder is None or not (partitions := list(_waiting.values())):
        return
    _let_go()
    # It never steps. Its hooks and its monitor are what is wanted.
    _keeper = under_engine(SGD([partitions[0].new_empty(0)]), _policy, None, _waiting.values)
    adopt_weights(_keeper._session, partitions)
    _keeper._session.place_arrivals()
    streams.watch(_keeper._session, partitions)


def _let_go() -> None:
    global _keeper
    _finish()
    keeper, _keeper = _keeper, None
    if keeper is not None:
        keeper._session.hold(None, tuple)  # Or closing would bring them home.
        keeper.close()


def hand_over(but: Container[int]) -> Partitions:
    """Has nothing place the partitions any more. Returns them, but for those with these ids."""
    _let_go()
    others = Partitions({key: partition for key, partition in _waiting.items() if key not in but})
    _waiting.clear()
    return others
