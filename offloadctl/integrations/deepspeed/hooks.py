"""Makes `deepspeed.initialize` and `zero.Init` offloadctl's, for a program that is not edited."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import wrapt

from offloadctl.errors import OffloadError
from offloadctl.integrations.deepspeed import (
    checkpoints,
    configs,
    cpu_optimizers,
    optimizers,
    start,
    zero_init,
)
from offloadctl.integrations.deepspeed.engines import take_over
from offloadctl.integrations.deepspeed.seams import Around, surrounding
from offloadctl.integrations.launcher.launch import Launch, warn
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import PolicySource, load_policy
from offloadctl.policy.schema import Policy
from offloadctl.update.inner import replaced

_INIT = "runtime.zero.partition_parameters.Init"
_ACCELERATOR, _SWAP = "accelerate.accelerator", "map_pytorch_optim_to_deepspeed"
_for_good = ExitStack()
_launches: list[Launch] = []
_policies: list[Policy | None] = []
"""Those of the `taken_over` blocks that are open."""


def hook(launch: Launch) -> None:
    try:
        _for_good.enter_context(_patched())
    except OffloadError as error:
        # The program may only import this release, and train without it.
        warn(f"what deepspeed trains is NOT offloaded: {error}")
        return
    _launches.append(launch)
    wrapt.register_post_import_hook(lambda module: _for_good.enter_context(_unswapped(module)), _ACCELERATOR)


@contextmanager
def taken_over(policy: PolicySource = None) -> Iterator[None]:
    """In this block, DeepSpeed behaves as under `offloadctl run`. Its policy comes before that of the run."""
    with ExitStack() as patches:
        if not (_launches or _policies):
            patches.enter_context(_patched())
            patches.enter_context(_unswapped(sys.modules.get(_ACCELERATOR)))
        _policies.append(None if policy is None else load_policy(policy))
        try:
            yield
        finally:
            _policies.pop()


@contextmanager
def _patched() -> Iterator[None]:
    arounds: dict[str, Around] = {
        "initialize": _initialize,
        f"{_INIT}.__init__": _make_zero_init,
        f"{_INIT}._zero_init_param": _partition,
    }
    with surrounding(arounds), cpu_optimizers.ops_deferred():
        yield


def _unswapped(accelerator: object) -> AbstractContextManager[None]:
    """On seeing `offload_optimizer`, accelerate would put DeepSpeedCPUAdam in the optimizer's place."""
    has_swap = hasattr(accelerator, _SWAP)
    return replaced(accelerator, **{_SWAP: lambda optimizer: optimizer}) if has_swap else nullcontext()


def _policy() -> Policy | None:
    given = [*(launch.policy for launch in _launches), *_policies]
    return next(filter(None, reversed(given)), None)


def _initialize(stock: Callable[..., start.Started], *args: Any, **kwargs: Any) -> start.Started:
    arguments = start.by_name(args, kwargs)
    if start.is_starting.get() or not configs.given_configs(arguments):
        return stock(*args, **kwargs)
    # Of two that are given, DeepSpeed takes `config`.
    config = configs.read_config(configs.given_configs(arguments)[0])
    offloads_state = configs.offloads_state(config)
    offloads = offloads_state or configs.offloads_parameters(config)
    # DeepSpeed's own offloading would refuse the wrapper, or miss what zero.Init has not offloaded for it.
    own = given.policy if isinstance(given := arguments.get("optimizer"), AdaptiveOffload) else None
    if (own and not offloads) or not start.has_optimizer(arguments, config):
        with start.starting(arguments, own or _policy() or Policy()):
            started = stock(*args, **kwargs)
        zero_init.keep_placing(started[0])
        return started
    translation = configs.translate_adaptively(config)
    policy = configs.merged_policy(translation, _policy())
    with optimizers.as_if_offloading() if offloads_state else nullcontext():
        engine, _, loader, scheduler = start.set_up(arguments, translation.config, policy)
    is_wrapped = isinstance(engine.basic_optimizer, AdaptiveOffload)
    # DeepSpeed's own offloading has masters apart too, and needs no room for a whole sub-group.
    take_over(engine, engine.basic_optimizer.policy if is_wrapped else policy, has_masters_apart=offloads)
    for launch in () if is_wrapped else _launches:
        launch.wrapped(engine.basic_optimizer, f"DeepSpeed under ZeRO-{engine.zero_optimization_stage():d}")
    if offloads_state:
        optimizers.make_loadable_by_cpu_adam(engine.basic_optimizer)
    if configs.swaps_state(config) and engine.zero_optimization_partition_weights():
        checkpoints.save_as_with_nvme(engine)
    return engine, engine.optimizer, loader, scheduler


def _make_zero_init(make: Callable[..., None], init: Any, *args: Any, **kwargs: Any) -> None:
    """Its partitions are made on the device, and leave only when that fills."""
    if start.is_starting.get():
        return make(init, *args, **kwargs)
    arguments = inspect.signature(make).bind(init, *args, **kwargs).arguments
    given = arguments.pop("config", None) or arguments.get("config_dict_or_path")
    translation = configs.translate_adaptively(configs.read_config(given or {}))
    init._offloadctl_policy = configs.merged_policy(translation, _policy())
    ours = {"config_dict_or_path": given and translation.config, "remote_device": None, "pin_memory": False}
    return make(**arguments | ours)


def _partition(partition: Callable[..., None], init: Any, param: Any) -> None:
    partition(init, param)
    if not start.is_starting.get() and (policy := getattr(init, "_offloadctl_policy", None)):
        zero_init.admit(param.ds_tensor, policy)
