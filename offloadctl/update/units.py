"""How finely each optimizer's step may be divided."""

from typing import Literal, get_args

from torch import optim

from offloadctl.tensors.shards import is_spread_like, sharded_among

Unit = Literal["slice", "parameter", "everything"]

_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_NO_PART_OF_A_STEP = ("zero_grad", "add_param_group", "state_dict", "load_state_dict")
_units: dict[type, Unit] = dict.fromkeys(_ELEMENTWISE, "slice")
_units |= dict.fromkeys((optim.Adafactor, optim.Muon, optim.SparseAdam), "parameter")


def register_optimizer(cls: type[optim.Optimizer], unit: Unit) -> None:
    """Declare the smallest part of a model that `cls` can step alone with the same result.

    `"slice"`: any run of elements, flattened. `"parameter"`: any whole parameter. `"everything"`: nothing
    smaller, which is what offloadctl assumes of a class that it does not know.
    """
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise TypeError(f"register_optimizer takes a subclass of torch.optim.Optimizer, not {cls!r}")
    if unit not in get_args(Unit):
        raise ValueError(f"unit must be one of {', '.join(map(repr, get_args(Unit)))}, not {unit!r}")
    _units[cls] = unit


def has_patched_step(optimizer: optim.Optimizer) -> bool:
    """Whether something other than a scheduler, which only counts calls, replaced the instance's `step`."""
    step = vars(optimizer).get("step")
    if hasattr(step, "_wrapped_by_lr_sched"):
        return without_hooks(getattr(step, "__wrapped__", None)) is not without_hooks(type(optimizer).step)
    return step is not None


def unit_of(optimizer: optim.Optimizer) -> Unit:
    if has_patched_step(optimizer) or optimizer.defaults.get("differentiable"):
        return "everything"
    lineage = type(optimizer).__mro__
    for depth, cls in enumerate(lineage):
        if cls in _units:
            return _units[cls]
        if any(_overrides(cls, name, lineage[depth + 1 :]) for name in vars(cls)):
            break
    return "everything"


def may_communicate(optimizer: optim.Optimizer) -> bool:
    """Such a step is never divided: ranks that divided it differently would order its collectives so too."""
    sharded = [param for group in optimizer.param_groups for param in sharded_among(group["params"])]
    if sharded and unit_of(optimizer) != "slice":
        return True
    return not all(param.grad is None or is_spread_like(param.grad, param) for param in sharded)


def _overrides(cls: type, name: str, bases: tuple[type, ...]) -> bool:
    if name.startswith("__") or name in _NO_PART_OF_A_STEP:
        return False
    inherited = [vars(base)[name] for base in bases if name in vars(base)]
    # Torch copies `step` into a subclass when it adds its hooks.
    return bool(inherited) and without_hooks(vars(cls)[name]) is not without_hooks(inherited[0])


def without_hooks(method: object) -> object:
    return method.__wrapped__ if getattr(method, "hooked", False) else method  # type: ignore[attr-defined]
