"""DeepSpeed keeps sharding and communication. offloadctl places each rank's state, masters and partitions.

DeepSpeed sets itself up as usual, except that its masters and ZeRO-3's flat buffer are made on the meta
device. They are then given real tensors, where the policy wants them.
"""

import inspect
import logging
import os
import pkgutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from offloadctl import units
from offloadctl.checkpoint.mapped_loading import MappedLoading
from offloadctl.checkpoint.masters import copy_into, create_masters, pieces
from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed_saves import load_one_save, save_marked
from offloadctl.optimizer import AdaptiveOffload, under_engine
from offloadctl.policy.from_deepspeed import translate
from offloadctl.policy.loader import PolicySource, load_policy
from offloadctl.policy.schema import Policy
from offloadctl.update.inner import replaced
from offloadctl.update.inventory import is_paged
from offloadctl.update.units import register_optimizer

try:
    import deepspeed
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}. Run: pip install 'offloadctl[deepspeed]'", name=error.name
    ) from error

_logger = logging.getLogger("offloadctl")
_TESTED_VERSION = "0.20.4"
_CONFIG_OPTIONS = ("deepspeed_config", "deepscale_config")
_STAGE_2 = "runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer"
_STAGE_3 = "runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3"
_GATHER_STREAM = "_PartitionedParameterCoordinator__allgather_stream"
_UNSUPPORTED = {
    "DeepSpeedCPUAdam": "works only under DeepSpeed's own offloading; pass torch.optim.AdamW",
    "DeepSpeedCPUAdagrad": "works only under DeepSpeed's own offloading; pass torch.optim.Adagrad",
    "DeepSpeedCPULion": "works only under DeepSpeed's own offloading; pass FusedLion",
    "MuonWithAuxAdam": "is partly computed by ZeRO itself, which would not know it once it is wrapped",
}


def initialize(*args: Any, policy: PolicySource = None, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with the same arguments and results, under a policy.

    The config's offload blocks are read as the policy, and the keys that `policy` sets replace theirs.
    `engine.basic_optimizer` is the `AdaptiveOffload`.
    """
    arguments = inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments
    translation = translate(_take_config(arguments))
    if policy is None and isinstance(arguments.get("optimizer"), AdaptiveOffload):
        policy = arguments["optimizer"].policy
    merged = _merged(translation.policy, load_policy(policy).to_mapping(), translation.notes)
    _require_supported(arguments, translation.config)
    if os.environ.get("RANK", "0") == "0":
        for note in translation.notes:
            _logger.warning("ds_config: %s", note)
    in_args = [place for place in _CONFIG_OPTIONS if hasattr(arguments.get("args"), place)]
    with _large_tensors_deferred(), replaced(cast(Any, arguments.get("args")), **dict.fromkeys(in_args)):
        engine, _, loader, scheduler = deepspeed.initialize(**arguments, config=translation.config)
    _take_over(engine, merged)
    return engine, engine.optimizer, loader, scheduler


def _take_config(arguments: dict[str, Any]) -> Any:
    """DeepSpeed takes its config from any one of four places."""
    given = [arguments.pop("config", None), arguments.pop("config_params", None)]
    given += [getattr(arguments.get("args"), place, None) for place in _CONFIG_OPTIONS]
    given = [config for config in given if config is not None]
    if len(given) != 1:
        raise OffloadError(
            f"initialize needs one ds_config, as config= or --deepspeed_config, not {len(given)}"
        )
    # Launchers pass a whole config in base64, where '{"' becomes "ey".
    if isinstance(given[0], str) and given[0].startswith("ey") and "." not in given[0]:
        return _seam("runtime.tensor_parallel.init_utils.load_ds_config")(given[0])
    return given[0]


def _merged(from_config: dict[str, Any], given: dict[str, Any], notes: list[str]) -> Policy:
    shares = from_config.get("placement")
    if deepspeed.get_accelerator().device_name() == "cpu" and isinstance(shares, dict) and "gpu" in shares:
        # What a ratio leaves on the accelerator is in RAM here.
        on_disk = units.parse_share(str(shares.get("nvme", 0)))
        from_config["placement"] = {"cpu": float(1 - on_disk), "nvme": float(on_disk)}
    if "nvme" in given and "path" in from_config.get("nvme", ()):
        given["nvme"] = from_config["nvme"] | given["nvme"]
    if "placement" in given and "path" not in from_config.get("nvme", ()):
        from_config.pop("nvme", None)  # The disk was off only as part of the placement that is replaced.
    for key, value in from_config.items():
        if given.get(key, value) != value:
            notes.append(f"the policy's `{key}` replaces that of the offload blocks.")
    return load_policy(from_config | given)


def _require_supported(arguments: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    if arguments.get("optimizer") is None and not config.get("optimizer"):
        raise OffloadError(
            'offloadctl needs an optimizer: pass optimizer=, or add "optimizer" to the ds_config'
        )
    _require_supported_optimizer(arguments.get("optimizer"))
    for param in arguments["model"].parameters() if arguments.get("model") is not None else ():
        if getattr(getattr(param, "ds_tensor", None), "final_location", None) == "nvme":
            raise OffloadError(
                "zero.Init has put this model into DeepSpeed's own swap files. Give zero.Init a ds_config "
                "without offload_param, or with its device set to cpu."
            )


def _require_supported_optimizer(optimizer: object) -> None:
    inner = optimizer.optimizer if isinstance(optimizer, AdaptiveOffload) else optimizer
    for cls in type(inner).__mro__:
        if cls.__name__ in _UNSUPPORTED:
            raise OffloadError(f"{cls.__name__} {_UNSUPPORTED[cls.__name__]}.")


def _moved(what: str) -> OffloadError:
    return OffloadError(
        f"DeepSpeed {deepspeed.__version__} differs from what offloadctl was tested with: {what}. Install "
        f"deepspeed=={_TESTED_VERSION}, or pass AdaptiveOffload(optimizer) to deepspeed.initialize, which "
        "offloads the optimizer's state alone."
    )


def _seam(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"deepspeed.{name}")
    except (ImportError, AttributeError):
        raise _moved(f"it has no deepspeed.{name}") from None


def _member(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _moved(f"{type(owner).__name__} has no {name}")
    return getattr(owner, name)


@contextmanager
def _large_tensors_deferred() -> Iterator[None]:
    """ZeRO allocates masters, and throw-away gradients for them, on whatever its `device` is."""
    devices = []

    def go_to_meta(method: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        devices.append(_member(zero, "device"))
        zero.device = "meta"
        return method(zero, *args, **kwargs)

    def come_back(method: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        zero.device = devices.pop() if devices else zero.device
        return method(zero, *args, **kwargs)

    def on_meta(method: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(zero, device="meta"):
            return method(zero, *args, **kwargs)

    def no_flat_buffer(_: object, parts: Sequence[Tensor]) -> Tensor:
        return parts[0].new_empty(sum(map(len, parts)), device="meta")

    arounds: dict[str, Callable[..., Any]] = {
        # ZeRO 1 and 2 make each master in their constructor, between these two calls.
        f"{_STAGE_2}.get_data_parallel_partitions": go_to_meta,
        f"{_STAGE_2}.get_partition_info": come_back,
        f"{_STAGE_2}.initialize_optimizer_states": on_meta,
        f"{_STAGE_3}._create_fp32_partitions": on_meta,
        f"{_STAGE_3}.initialize_optimizer_states": on_meta,
        "runtime.zero.stage3.defragment": no_flat_buffer,
    }
    with ExitStack() as patches:
        for name, around in arounds.items():
            owner, _, member = name.rpartition(".")
            patches.enter_context(replaced(_seam(owner), **{member: _surrounded(_seam(name), around)}))
        yield


def _surrounded(function: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs))


class _Scattered:
    """Stands for ZeRO-3's flat buffer of a sub-group, so that each partition can visit the device alone."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = parts

    @property
    def data(self) -> "_Scattered":
        return self

    def copy_(self, flat: Tensor) -> None:
        for part, piece in pieces(flat, self.parts):
            part.copy_(piece)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: object, args: Any = (), _kwargs: object = None
    ) -> Tensor:
        """ZeRO-3 assembles the weights of a universal checkpoint in the buffer's like."""
        if function is not torch.zeros_like:
            raise _moved(f"it passes a flat buffer to {function.__name__}")
        parts: Sequence[Tensor] = args[0].parts
        return parts[0].new_zeros(sum(map(len, parts)))

    def __getattr__(self, name: str) -> Any:
        raise _moved(f"it asks a flat buffer for {name}")


def _take_over(engine: Any, policy: Policy) -> None:
    zero = engine.optimizer
    holder = zero if zero is not engine.basic_optimizer else engine
    _require_supported_optimizer(holder.optimizer)
    if isinstance(zero, _seam(_STAGE_3)):
        opt = _take_over_stage_3(zero, policy)
    elif isinstance(zero, _seam(_STAGE_2)):
        opt = _take_over_stage_2(zero, policy)
    else:
        weights = set(map(id, engine.module.parameters()))
        params = [param for group in holder.optimizer.param_groups for param in group["params"]]
        masters = [param for param in params if id(param) not in weights]
        opt = under_engine(holder.optimizer, policy, lambda: masters, None)
        if masters:
            zero.step = partial(_step, opt, zero.step, {})
    engine.basic_optimizer = holder.optimizer = opt
    if holder is zero:
        _slice_fused_optimizer(opt.optimizer)
        zero.offload_states = _refuse_offload_states
    if engine.zero_optimization_stage() in (1, 2):
        zero.state_dict = partial(_untracked, zero.state_dict, opt)
        link = partial(_untracked, _member(zero, "_link_all_hp_params"), opt)
        zero._link_all_hp_params = partial(_link_detached, link, engine.module)
        zero._link_all_hp_params()
    if engine.zero_optimization() and not engine.zero_elastic_checkpoint():
        engine._load_zero_checkpoint = partial(
            _load_mapped, engine, opt, _member(engine, "_load_zero_checkpoint")
        )
    engine.save_checkpoint = partial(save_marked, engine, engine.save_checkpoint)
    engine.load_checkpoint = partial(load_one_save, engine, partial(_load, opt, engine.load_checkpoint))
    opt._session.place_arrivals()


def _take_over_stage_2(zero: Any, policy: Policy) -> AdaptiveOffload:
    masters = _member(zero, "single_partition_of_fp32_groups")
    weights = [_member(zero, "get_bit16_param_group")(index) for index in range(len(masters))]
    # The first backward pass makes gradients of the whole model, and no reading has seen them yet.
    gradient_bytes = sum(flat.nbytes for flat in _member(zero, "bit16_groups_flat"))
    opt = _give_masters(zero, policy, masters, weights, gradient_bytes)
    for group, master in zip(opt.param_groups, masters, strict=True):
        group["params"] = [master]
    return opt


def _take_over_stage_3(zero: Any, policy: Policy) -> AdaptiveOffload:
    masters = _member(zero, "fp32_partitioned_groups_flat")
    flats = _member(zero, "fp16_partitioned_groups_flat")
    weights = _member(zero, "fp16_partitioned_groups")
    for index, parts in enumerate(weights):
        if flats[index] is masters[index]:
            # In fp32 the weights are their own master, which has to be flat.
            flats[index] = masters[index] = _flattened(parts, zero.device)
        elif flats[index].is_meta:
            flats[index] = _Scattered(parts)
    unflatten = _member(zero, "unflatten")
    zero.unflatten = lambda flat, parts: parts if isinstance(flat, _Scattered) else unflatten(flat, parts)
    _member(zero, "_restore_from_bit16_weights")
    zero._restore_from_bit16_weights = partial(_refresh_masters, masters, flats, weights)
    opt = _give_masters(zero, policy, masters, weights, 0)
    if not _member(zero, "offload_param"):
        whole = [index for index, flat in enumerate(flats) if not isinstance(flat, _Scattered)]
        views = {id(part) for index in whole for part in weights[index]}
        own = [param.ds_tensor for param in zero.module.parameters() if id(param.ds_tensor) not in views]
        partitions = [*own, *(flats[index] for index in whole)]
        under_engine(opt, None, lambda: masters, lambda: partitions)
        _order_gathers(opt, _member(zero, "_get_param_coordinator")(), partitions)
    return opt


def _order_gathers(opt: AdaptiveOffload, coordinator: object, partitions: list[Tensor]) -> None:
    """While partitions come and go, ZeRO-3 must not gather on a stream of its own.

    Nothing would order the reuse of their memory after the other stream's kernels. The collectives stay
    asynchronous.
    """
    if (own_stream := _member(coordinator, _GATHER_STREAM)) is None:
        return
    accelerator, session = deepspeed.get_accelerator(), opt._session
    some_are_away = False

    def after_step(*_: object) -> None:
        nonlocal some_are_away
        some_are_away = any(map(is_paged, partitions))
        own_stream.wait_stream(accelerator.current_stream())  # For those that have just come home.

    def stream(_: object) -> Any:
        return accelerator.current_stream() if some_are_away or session.is_paging else own_stream

    opt.register_step_post_hook(after_step)
    cls = type(coordinator)
    coordinator.__class__ = type(cls.__name__, (cls,), {_GATHER_STREAM: property(stream)})


def _flattened(parts: Sequence[Tensor], device: str) -> Tensor:
    flat = parts[0].new_empty(sum(map(len, parts)), device=device)
    copy_into(flat, parts)
    for part, piece in pieces(flat, parts):
        part.data = piece
    return flat.requires_grad_()


def _refresh_masters(masters: list[Tensor], flats: list[Any], weights: list[list[Tensor]]) -> None:
    for master, flat, parts in zip(masters, flats, weights, strict=True):
        if master is not flat:
            copy_into(master, parts)


def _give_masters(
    zero: Any, policy: Policy, masters: list[Tensor], weights: list[list[Tensor]], gradient_bytes: int
) -> AdaptiveOffload:
    """Wraps ZeRO's optimizer, and replaces the masters that are on the meta device."""
    if zero.device == "meta" or list(map(len, masters)) != [sum(map(len, parts)) for parts in weights]:
        raise _moved("it makes its masters in another way")
    device, inner = torch.empty(0, device=zero.device).device, zero.optimizer
    inner.state.clear()  # Adagrad's, which is for tensors that are gone.
    # The wrapper sizes its buffers by the parameters that it finds, so it is shown their like.
    likes = [torch.empty(1, dtype=master.dtype, device=device).expand(len(master)) for master in masters]
    with replaced(inner, param_groups=[inner.param_groups[0] | {"params": likes}]):
        opt = under_engine(inner, policy, tuple, None)
    # Each step flattens the gradient of one master at a time, and converts it.
    step_bytes = max(
        len(master) * sum(dtype.itemsize for dtype in {master.dtype, parts[0].dtype})
        for master, parts in zip(masters, weights, strict=True)
    )
    missing = [index for index, master in enumerate(masters) if master.is_meta]
    sources, spared = [weights[index] for index in missing], {device: step_bytes + gradient_bytes}
    created = create_masters(opt._session, sources, masters[0].dtype, device, spared)
    for index, master in zip(missing, created, strict=True):
        vars(master).update(vars(masters[index]))
        masters[index] = master.requires_grad_()
    if isinstance(opt.optimizer, Adagrad):
        opt.state.update(Adagrad(masters, **opt.defaults).state)
    under_engine(opt, None, lambda: created, None)
    zero.step = partial(_step, opt, zero.step, {device: step_bytes})
    return opt


def _step(
    opt: AdaptiveOffload, step: Callable[..., Any], needed: dict[torch.device, int], *args: Any, **kwargs: Any
) -> Any:
    """ZeRO allocates before it calls the optimizer, and writes the weights afterwards."""
    opt._session.reserve(needed)
    result = step(*args, **kwargs)
    opt.flush()
    return result


def _untracked(method: Callable[[], Any], opt: Optimizer) -> Any:
    """ZeRO 1 and 2 cut views of the masters. Under autograd, that would fetch each one whole."""
    masters = [master.requires_grad_(False) for group in opt.param_groups for master in group["params"]]
    try:
        return method()
    finally:
        for master in masters:
            master.requires_grad_()


def _link_detached(link: Callable[[], None], module: torch.nn.Module) -> None:
    """A view that autograd follows would hold its master in place."""
    link()
    for param in module.parameters():
        if mapping := getattr(param, "_hp_mapping", None):
            mapping.hp_fragment = mapping.hp_fragment.detach()


def _slice_fused_optimizer(optimizer: Optimizer) -> None:
    """They count steps on a call's last tensor alone, so slices are exact only with one tensor a group."""
    cls = type(optimizer)
    is_fused = cls in (_seam("ops.adam.FusedAdam"), _seam("ops.lion.FusedLion"))
    if is_fused and all(len(group["params"]) <= 1 for group in optimizer.param_groups):
        optimizer.__class__ = type(cls.__name__, (cls,), {})
        register_optimizer(type(optimizer), "slice")


def _load_mapped(
    engine: Any, opt: AdaptiveOffload, load: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """DeepSpeed would read a rank's whole state and masters into RAM first."""
    read_whole = engine.checkpoint_engine.load

    def read(path: str, **options: Any) -> Any:
        return mapped.load(path) if zipfile.is_zipfile(path) else read_whole(path, **options)

    with (
        MappedLoading(opt._session) as mapped,
        replaced(engine.checkpoint_engine, load=read),
    ):
        return load(*args, **kwargs)


def _load(opt: AdaptiveOffload, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = load(*args, **kwargs)
    opt._session.place_arrivals()
    return result


def _refuse_offload_states(*_: object, **__: object) -> None:
    raise OffloadError(
        "offload_states cannot move what offloadctl places. Use engine.basic_optimizer.set_policy()."
    )
