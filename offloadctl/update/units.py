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
_TORCHS = frozenset(_units)
# By name, since importing their libraries takes seconds.
_BY_PARAMETER = {
    "apollo_torch.apollo.AdamW",
    "bitsandbytes.optim.ademamix.AdEMAMix",
    "bitsandbytes.optim.optimizer.Optimizer1State",
    "bitsandbytes.optim.optimizer.Optimizer2State",
    "galore_torch.adafactor.Adafactor",
    "galore_torch.adamw.AdamW",
    "grokadamw.grokadamw.GrokAdamW",
    "optimi.stableadamw.StableAdamW",
    "schedulefree.adamw_schedulefree.AdamWScheduleFree",
    "schedulefree.radam_schedulefree.RAdamScheduleFree",
    "schedulefree.sgd_schedulefree.SGDScheduleFree",
    *(f"torchao.optim.adam.{name}{bits}" for name in ("Adam", "AdamW") for bits in ("4bit", "8bit", "Fp8")),
    "torchao.optim.adam._AdamW",
    "transformers.optimization.Adafactor",
}
_SIZE_DEPENDENT = ("bitsandbytes.", "galore_torch.", "torchao.")


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def state_depends_on_size(cls: type) -> bool:
    """Whether a parameter's size decides which state it gets, as where only large ones are quantised."""
    return any(base.__module__.startswith(_SIZE_DEPENDENT) for base in cls.__mro__)


def register_optimizer(cls: type[optim.Optimizer], unit: Unit) -> None:
    """Declare the smallest part of a model that `cls` can step alone with the same result.

    `"slice"`: any run of elements, flattened. `"parameter"`: any whole parameter. `"everything"`: nothing
    smaller, which is what offloadctl assumes of a class that it does not know.
    """
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise TypeError(f"register_optimizer takes a subclass of torch.optim.Optimizer, not {cls!r}")
    if unit not in get_args(Unit):
        raise ValueError(f"unit must be one of {', '.join(map(repr, get_args(Unit)))}, not {unit!r}")
    _units[cls] = "parameter" if unit == "slice" and state_depends_on_size(cls) else unit


def has_patched_step(optimizer: optim.Optimizer) -> bool:
    """Whether something other than a scheduler, which only counts calls, replaced the instance's `step`."""
    step = vars(optimizer).get("step")
    if hasattr(step, "_wrapped_by_lr_sched"):
        return without_hooks(getattr(step, "__wrapped__", None)) is not without_hooks(type(optimizer).step)
    return step is not None


def _known_base(cls: type) -> type | None:
    """The class with a unit whose step this one inherits unchanged."""
    lineage = cls.__mro__
    for depth, base in enumerate(lineage):
        if base in _units or full_name(base) in _BY_PARAMETER:
            return base
        if any(_overrides(base, name, lineage[depth + 1 :]) for name in vars(base)):
            break
    return None


def unit_of(optimizer: optim.Optimizer) -> Unit:
    if has_patched_step(optimizer) or optimizer.defaults.get("differentiable"):
        return "everything"
    base = _known_base(type(optimizer))
    return "everything" if base is None else _units.get(base, "parameter")


def is_torchs(optimizer: optim.Optimizer) -> bool:
    """Whether its step is torch's own, which only calls operators, and counts in its state alone."""
    return _known_base(type(optimizer)) in _TORCHS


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
