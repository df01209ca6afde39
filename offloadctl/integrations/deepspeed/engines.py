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
from offloadctl.integrations.deepspeed import (
    checkpoints,
    cpu_optimizers,
    optimizers,
    partitions,
    sleep,
    streams,
    zero_init,
)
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
from offloadctl.update.engine import Tensors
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


def take_over(engine: Any, policy: Policy, has_masters_apart: bool = False) -> None:
    """With `has_masters_apart`, ZeRO-3's fp32 weights get masters too, and then move one by one."""
    zero = engine.optimizer
    holder = zero if zero is not engine.basic_optimizer else engine
    inner = holder.optimizer.optimizer if isinstance(holder.optimizer, AdaptiveOffload) else holder.optimizer
    optimizers.require_supported(inner)
    cpu_optimizers.step_with_torch(inner)
    if isinstance(zero, (seam(STAGE_2), seam(STAGE_3))):
        opt, masters = _take_over_zero(zero, policy, has_masters_apart)
    else:
        weights = set(map(id, engine.module.parameters()))
        params = [param for group in holder.optimizer.param_groups for param in group["params"]]
        # Without an optimizer of DeepSpeed's around it, one that is not the model's is still no master.
        masters = [param for param in params if holder is zero and id(param) not in weights]
        opt = under_engine(holder.optimizer, policy, lambda: masters, None)
        if masters:
            zero.step = partial(_step_masters, opt, zero.step)
    if engine.zero_optimization():
        _keep_from_autograd(zero, masters, engine.module)
    engine.basic_optimizer = holder.optimizer = opt
    if holder is zero:
        optimizers.slice_if_fused(opt.optimizer)
        sleep.take_over(engine, opt)
    checkpoints.take_over(engine, opt)
    opt._session.recognise(engine.module)
    opt._session.place_arrivals()


def _take_over_zero(
    zero: Any, policy: Policy, has_masters_apart: bool
) -> tuple[AdaptiveOffload, list[Tensor]]:
    """Returns the wrapper and the masters."""
    kind: type[Gradients]
    if is_stage_3 := isinstance(zero, seam(STAGE_3)):
        masters = member(zero, "fp32_partitioned_groups_flat")
        sources = member(zero, "fp16_partitioned_groups")
        kind, groups, weights = Stage3Gradients, zero.fp16_groups, partitions.movable(zero)
    else:
        masters = member(zero, "single_partition_of_fp32_groups")
        sources = [member(zero, "get_bit16_param_group")(index) for index in range(len(masters))]
        kind = AccumulatedApart if member(zero, "use_separate_grad_accum") else Stage2Gradients
        groups, weights = zero.bit16_groups, {}
    if zero.device == "meta" or list(map(len, masters)) != [sum(map(len, parts)) for parts in sources]:
        raise moved("it makes its masters in another way")

    others = zero_init.hand_over(but=weights)
    opt = _wrap(zero.optimizer, policy, masters, torch.empty(0, device=zero.device).device)
    session, created = opt._session, list[Tensor]()
    gradients = kind(session, zero, masters, list(chain.from_iterable(groups)))

    def parameters() -> list[Tensor]:
        return [*weights.values(), *others.values()]

    adopt_weights(session, parameters())
    session.hold(lambda: [*created, *gradients.offloaded_flats.values()], parameters, gradients.movable_parts)
    if is_stage_3:
        partitions.scatter(zero, session, weights, has_masters_apart)
        streams.order_gathers(member(zero, "_get_param_coordinator")())
    gradients.take_over()
    created += _replace_masters(opt, masters, sources, gradients)
    if not is_stage_3:
        for group, master in zip(opt.param_groups, masters, strict=True):
            group["params"] = [master]
    _surround_passes(zero, opt, gradients, parameters)
    return opt, masters


def _replace_masters(
    opt: AdaptiveOffload, masters: list[Tensor], sources: list[list[Tensor]], gradients: Gradients
) -> list[Tensor]:
    """Those that are on the meta device. Returns the new ones."""
    missing = [index for index, master in enumerate(masters) if master.is_meta]
    device, spared = gradients.device, {gradients.device: gradients.backward_bytes()}
    created = create_masters(opt._session, [sources[i] for i in missing], masters[0].dtype, device, spared)
    for index, master in zip(missing, created, strict=True):
        vars(master).update(vars(masters[index]))
        masters[index] = master
    if isinstance(opt.optimizer, Adagrad):
        opt.state.update(Adagrad(masters, **opt.defaults).state)
    return created


def _surround_passes(zero: Any, opt: AdaptiveOffload, gradients: Gradients, parameters: Tensors) -> None:
    stock_step, stock_prologue = zero.step, member(zero, "backward_prologue")
    backward_bytes = gradients.backward_bytes()

    def note_what_is_away() -> None:
        streams.watch(opt._session, [*parameters(), *gradients.parts.values()])

    def step(*args: Any, **kwargs: Any) -> Any:
        gradients.before_step()
        result = stock_step(*args, **kwargs)
        gradients.after_step()
        opt.flush()  # ZeRO has written the weights since the optimizer's step.
        note_what_is_away()
        return result

    def prologue(*args: Any) -> Any:
        opt._session.before_backward(gradients.device, backward_bytes)
        return stock_prologue(*args)

    note_what_is_away()
    override(zero, step=step, backward_prologue=prologue)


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
