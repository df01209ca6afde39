"""The launcher's hook, for `lightning.pytorch` and `pytorch_lightning`. DeepSpeed has a hook of its own."""

import gc
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from torch.optim import Optimizer

from offloadctl.checkpoint.builder import move_if_short
from offloadctl.errors import OffloadError
from offloadctl.integrations.launcher.launch import Launch
from offloadctl.integrations.lightning import files, sharded_files
from offloadctl.integrations.lightning.wrappers import for_lightning, for_the_program, own, unseen, wrapper_of
from offloadctl.integrations.trainers import suited, surround
from offloadctl.optimizer import AdaptiveOffload
from offloadctl.policy.loader import load_policy
from offloadctl.policy.schema import Policy
from offloadctl.tiers.gpu import DRIVER_LIBRARIES

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_ENGINES = {
    "SingleDeviceStrategy": "Lightning",
    "DDPStrategy": "Lightning under DDP",
    "ModelParallelStrategy": "Lightning under FSDP2",
}
_hooked: set[str] = set()


def hook(launch: Launch) -> None:
    for package in _PACKAGES:
        if package not in _hooked and hasattr(sys.modules.get(package), "Trainer"):
            _hooked.add(package)
            _hook_package(launch, package)


def _hook_package(launch: Launch, package: str) -> None:
    passes = import_module("offloadctl.integrations.lightning.passes")  # It needs what Lightning brings.
    arounds: dict[str, tuple[Callable[..., Any], ...]] = {
        "strategies:Strategy": (
            *files.OF_STRATEGY,
            partial(setup_optimizers, launch),
            partial(optimizer_step, launch),
        ),
        "strategies:SingleDeviceStrategy": (partial(model_to_device, launch),),
        "strategies:ModelParallelStrategy": sharded_files.OF_STRATEGY,
        "plugins:Precision": (_after_closure,),
        "plugins.precision.amp": (_optimizer_handles_unscaling,),
        "trainer.connectors.checkpoint_connector:_CheckpointConnector": (
            files.resume_start,
            files.resume_end,
        ),
        "loops.optimization.automatic:_AutomaticOptimization": (passes._make_closure,),
        "loops.optimization.automatic:Closure": (passes.closure,),
        "loops.optimization.manual:_ManualOptimization": (passes.advance,),
    }
    seams = [
        (pkgutil.resolve_name(f"{package}.{owner}"), getattr(around, "func", around).__name__, around)
        for owner, each in arounds.items()
        for around in each
    ]
    for cls, name, _ in seams:
        getattr(cls, name)  # A release that lacks one is left whole, and the launcher says so.
    for cls, name, around in seams:
        surround(cls, name, around)


def _policy(launch: Launch, module: Any) -> Policy:
    return suited(load_policy(launch.policy), module, module._compiler_ctx is not None)


def model_to_device(launch: Launch, method: Callable[[], None], strategy: Any) -> None:
    move_if_short(_policy(launch, strategy.lightning_module), strategy.model, strategy.root_device)
    method()


def setup_optimizers(launch: Launch, method: Callable[..., None], strategy: Any, trainer: Any) -> None:
    method(trainer)
    _wrap_all(launch, strategy)


def _wrap_all(launch: Launch, strategy: Any) -> None:
    strategy.offloadctl_met = list(strategy.optimizers)
    optimizers = [own(each) for each in strategy.optimizers if type(each).__name__ != "_MockOptimizer"]
    # The strategy keeps the wrappers alive. Those of an earlier fit have to let go of the weights first.
    strategy.offloadctl_wrappers = [unseen[id(each)] for each in optimizers if id(each) in unseen]
    if unseen:
        gc.collect()
    for optimizer in optimizers:
        if wrapper_of(optimizer) is None:
            try:
                strategy.offloadctl_wrappers.append(_wrap(launch, optimizer, strategy))
            except OffloadError as error:
                # Its subclasses say that the policy or the machine is at fault, which the user must hear.
                if type(error) is not OffloadError:
                    raise
                launch.left_unwrapped(f"{type(optimizer).__name__} in Lightning", str(error))


def _wrap(launch: Launch, optimizer: object, strategy: Any) -> AdaptiveOffload:
    engine = next(
        (_ENGINES[cls.__name__] for cls in type(strategy).__mro__ if cls.__name__ in _ENGINES), None
    )
    if engine is None or strategy.root_device.type not in ("cpu", *DRIVER_LIBRARIES):
        raise OffloadError(
            f"offloadctl cannot offload under {type(strategy).__name__} on {strategy.root_device.type}. "
            "It can on the CPU and CUDA: on one device, and with DDP, DeepSpeed and ModelParallelStrategy."
        )
    if not isinstance(optimizer, Optimizer):
        raise OffloadError("It is no torch.optim.Optimizer. Derive it from that class.")
    if hasattr(optimizer, "consolidate_state_dict"):
        raise OffloadError("It keeps its state in another optimizer. Use DeepSpeed's stage 1 in its place.")
    module = strategy.lightning_module
    opt = unseen[id(optimizer)] = AdaptiveOffload(optimizer, _policy(launch, module), module)
    launch.wrapped(opt, engine)
    optimizer.register_step_pre_hook(_DirectSteps(launch, optimizer))
    return opt


class _DirectSteps:
    """Warns once if the program steps its optimizer past Lightning. The wrapper calls this hook too."""

    def __init__(self, launch: Launch, optimizer: Optimizer) -> None:
        self._launch, self._id = launch, id(optimizer)

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) == self._id and self._id in unseen:
            self._id = 0
            why = "the program steps it directly, which fetches all of its state. Step self.optimizers()."
            self._launch.left_unwrapped(f"{type(optimizer).__name__} in Lightning", why)


def optimizer_step(
    launch: Launch, method: Callable[..., Any], strategy: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    # The program may assign `trainer.optimizers` at any time. Under DeepSpeed none was met.
    if strategy.optimizers != getattr(strategy, "offloadctl_met", strategy.optimizers):
        _wrap_all(launch, strategy)
    stepped = for_lightning(optimizer)
    # A scaler notes by id whose gradients it has unscaled, and the program may unscale by itself.
    notes = getattr(getattr(strategy.precision_plugin, "scaler", None), "_per_optimizer_states", None)
    if notes is not None and stepped is not optimizer:
        notes[id(stepped)] = notes[id(optimizer)]
    return method(stepped, *args, **kwargs)


def _after_closure(method: Callable[..., None], _precision: Any, model: Any, optimizer: Any) -> None:
    method(model, for_the_program(optimizer))


def _optimizer_handles_unscaling(method: Callable[[Any], bool], _none: None, optimizer: Any) -> bool:
    """With a fused optimizer, the program's hooks expect gradients that are still scaled."""
    return method(for_the_program(optimizer))
