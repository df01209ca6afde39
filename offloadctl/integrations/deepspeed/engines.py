"""Takes over the tensors of an engine that DeepSpeed has set up.

DeepSpeed does that as usual, except that its masters and ZeRO-3's flat buffers are made on the meta device.
They are then given real tensors, where the policy wants them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adagrad

from offloadctl.checkpoint.masters import adopt_weights, create_masters
from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed import checkpoints, optimizers, partitions, streams, zero_init
from offloadctl.integrations.deepspeed.gradients import (
    AccumulatedApart,
    Gradients,
    Stage2Gradients,
    Stage3Gradients,
)
from offloadctl.integrations.deepspeed.seams import (
    STAGE_2,
    STAGE_3,
    member,
    moved,
    override,
    seam,
    surrounding,
)
from offloadctl.optimizer import AdaptiveOffload, under_engine
from offloadctl.policy.schema import Policy
from offloadctl.update.inner import replaced


def large_tensors_deferred() -> AbstractContextManager[None]:
    """ZeRO allocates masters and gradients on whatever its `device` is."""
    devices = []

    def go_to_meta(method: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        devices.append(member(zero, "device"))
        zero.device = "meta"
        return method(zero, *args, **kwargs)

    def come_back(method: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        zero.device = devices.pop() if devices else zero.device
        return method(zero, *args, **kwargs)

    def on_meta(method: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(zero, device="meta"):
            return method(zero, *args, **kwargs)

    def no_flat_buffer(_: object, parts: Sequence[Tensor]) -> Tensor:
        return torch.empty(sum(map(len, parts)), dtype=parts[0].dtype, device="meta")

    return surrounding(
        {
            # ZeRO 1 and 2 make each master in their constructor, between these two calls.
            f"{STAGE_2}.get_data_parallel_partitions": go_to_meta,
            f"{STAGE_2}.get_partition_info": come_back,
            f"{STAGE_2}.initialize_optimizer_states": on_meta,
            f"{STAGE_3}._setup_for_real_optimizer": on_meta,
            "runtime.zero.stage3.defragment": no_flat_buffer,
        }
    )


def take_over(engine: Any, policy: Policy) -> None:
    zero = engine.optimizer
    holder = zero if zero is not engine.basic_optimizer else engine
    optimizers.require_supported(holder.optimizer)
    if isinstance(zero, (seam(STAGE_2), seam(STAGE_3))):
        opt, masters = _take_over_zero(zero, policy)
    else:
        weights = set(map(id, engine.module.parameters()))
        params = [param for group in holder.optimizer.param_groups for param in group["params"]]
        masters = [param for param in params if id(param) not in weights]
        opt = under_engine(holder.optimizer, policy, lambda: masters, None)
        if masters:
            zero.step = partial(_step_masters, opt, zero.step)
    if engine.zero_optimization():
        _keep_from_autograd(zero, masters, engine.module)
    engine.basic_optimizer = holder.optimizer = opt
    if holder is zero:
        optimizers.slice_if_fused(opt.optimizer)
        zero.offload_states = _refuse_offload_states
    checkpoints.take_over(engine, opt)
    opt._session.place_arrivals()


def _take_over_zero(zero: Any, policy: Policy) -> tuple[AdaptiveOffload, list[Tensor]]:
    """Returns the wrapper and the masters."""
    is_stage_3 = isinstance(zero, seam(STAGE_3))
    others = zero_init.hand_over()
    kind: type[Gradients]
    if is_stage_3:
        masters = member(zero, "fp32_partitioned_groups_flat")
        weights = member(zero, "fp16_partitioned_groups")
        kind, groups, own = Stage3Gradients, zero.fp16_groups, partitions.scatter(zero)
        for param in zero.module.parameters():
            others.pop(id(param.ds_tensor), None)
        streams.order_gathers(member(zero, "_get_param_coordinator")())
    else:
        masters = member(zero, "single_partition_of_fp32_groups")
        weights = [member(zero, "get_bit16_param_group")(index) for index in range(len(masters))]
        kind = AccumulatedApart if member(zero, "use_separate_grad_accum") else Stage2Gradients
        groups, own = zero.bit16_groups, []
    if zero.device == "meta" or list(map(len, masters)) != [sum(map(len, parts)) for parts in weights]:
        raise moved("it makes its masters in another way")

    device = torch.empty(0, device=zero.device).device
    opt = _wrap(zero.optimizer, policy, masters, device)
    session, created = opt._session, list[Tensor]()
    gradients = kind(session, zero, masters, list(chain.from_iterable(groups)))

    def paged_in_passes() -> list[Tensor]:
        return [*own, *others.values(), *gradients.parts.values()]

    adopt_weights(session, paged_in_passes())
    session.hold(
        masters=lambda: [*created, *gradients.offloaded_flats.values()],
        parameters=lambda: [*own, *others.values()],
        gradients=gradients.movable_parts,
    )
    gradients.take_over()
    missing = [index for index, master in enumerate(masters) if master.is_meta]
    sources, spared = [weights[index] for index in missing], {device: gradients.backward_bytes()}
    created += create_masters(session, sources, masters[0].dtype, device, spared)
    for index, master in zip(missing, created, strict=True):
        vars(master).update(vars(masters[index]))
        masters[index] = master
    if isinstance(opt.optimizer, Adagrad):
        opt.state.update(Adagrad(masters, **opt.defaults).state)
    if not is_stage_3:
        for group, master in zip(opt.param_groups, masters, strict=True):
            group["params"] = [master]
    streams.watch(session, paged_in_passes())
    stock_step, stock_prologue = zero.step, member(zero, "backward_prologue")

    def step(*args: Any, **kwargs: Any) -> Any:
        gradients.before_step()
        result = stock_step(*args, **kwargs)
        gradients.after_step()
        opt.flush()  # ZeRO has written the weights since the optimizer's step.
        streams.watch(session, paged_in_passes())
        return result

    def first_prologue() -> Any:
        """No reading has seen a backward pass yet, and ZeRO's have no hooks of ours."""
        session.reserve({device: gradients.backward_bytes()})
        del zero.backward_prologue
        return stock_prologue()

    override(zero, step=step, backward_prologue=first_prologue)
    return opt, masters


def _wrap(inner: Any, policy: Policy, masters: list[Tensor], device: torch.device) -> AdaptiveOffload:
    inner.state.clear()  # Adagrad's, which is for tensors that are gone.
    # The wrapper sizes its buffers by the parameters that it finds, so it is shown their like.
    likes = [torch.empty(1, dtype=master.dtype, device=device).expand(len(master)) for master in masters]
    with replaced(inner, param_groups=[inner.param_groups[0] | {"params": likes}]):
        return under_engine(inner, policy, tuple, None)


def _keep_from_autograd(zero: Any, masters: Sequence[Tensor], module: torch.nn.Module) -> None:
    """ZeRO cuts views of its masters. If autograd followed those, each would be held whole and in place."""

    def require_gradients(do: bool) -> None:
        for master in masters:
            master.requires_grad_(do)

    def step(*args: Any, **kwargs: Any) -> Any:
        require_gradients(True)  # An optimizer may skip those that do not.
        try:
            return stock_step(*args, **kwargs)
        finally:
            require_gradients(False)

    def link() -> None:
        stock_link()
        for param in module.parameters():
            if mapping := getattr(param, "_hp_mapping", None):
                mapping.hp_fragment = mapping.hp_fragment.detach()

    stock_step, stock_link = zero.step, member(zero, "_link_all_hp_params")
    override(zero, step=step, _link_all_hp_params=link)
    require_gradients(False)
    link()


def _step_masters(opt: AdaptiveOffload, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed allocates before it calls the optimizer, and writes the weights afterwards."""
    opt._session.reserve({})
    result = step(*args, **kwargs)
    opt.flush()
    return result


def _refuse_offload_states(*_: object, **__: object) -> None:
    raise OffloadError(
        "offload_states cannot move what offloadctl places. Use engine.basic_optimizer.set_policy()."
    )
