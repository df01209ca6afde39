"""What the optimizers of other libraries need beyond `torch.optim`'s conventions. It imports none of them."""

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from offloadctl.tensors.compiler import compiler_fuses
from offloadctl.update.config import original
from offloadctl.update.inner import Group, State, replaced
from offloadctl.update.units import full_name

# A projection is renewed only now and then, and most of what that takes is LAPACK's own workspace.
_SVD_TEMPORARIES = 8


class Library:
    """This one keeps to the conventions."""

    skips_load_hooks = False
    """Whether its `load_state_dict` does not call torch's, and copies all state where it is."""
    modes: tuple[str, ...] = ()
    """Methods that change the weights between steps."""
    uses_step_hooks = False

    def before_step(self, optimizer: Any) -> None:
        """Once a step, however it is divided, with `uses_step_hooks`. So is `after_step`."""

    def after_step(self, optimizer: Any) -> None:
        pass

    def for_part(self, optimizer: Any, part: Group, states: State) -> AbstractContextManager[None]:
        """Makes the optimizer, which has its own groups on entry, see this part alone."""
        return replaced(optimizer, param_groups=[part], state=states)

    def overrides(self, optimizer: Any, params: list[Any]) -> list[dict[str, Any]]:
        """Each parameter's options that are not in its group."""
        return [{} for _ in params]

    def temporaries(self, optimizer: Any, group: Group, device: torch.device) -> int | None:
        """In fp32 copies of the parameter, if the probe cannot measure them."""
        return None

    def unpacked(self, state: State) -> State:
        """A parameter's entry in a state dict, as its state."""
        return state


class _Bitsandbytes(Library):
    """Its global manager has options for single parameters, by id and by position.

    Trainer uses those to keep an embedding's state in 32 bits.
    """

    skips_load_hooks = uses_step_hooks = True

    def after_step(self, optimizer: Any) -> None:
        if not optimizer.initialized:
            optimizer.check_overrides()
            optimizer.initialized = True

    def overrides(self, optimizer: Any, params: list[Any]) -> list[dict[str, Any]]:
        manager, groups = optimizer.mng, optimizer.param_groups
        if not optimizer.initialized:
            # More may be registered until the first step, so a probe must leave no trace.
            manager = _manager_with(manager, dict(manager.index2config), dict(manager.pid2config))
            with replaced(optimizer, mng=manager):
                optimizer.check_overrides()
        by_position = {
            id(groups[group]["params"][index]): options
            for (group, index), options in manager.index2config.items()
            if group < len(groups) and index < len(groups[group]["params"])
        }
        keys = [id(original(param)) for param in params]
        return [by_position.get(key, {}) | manager.pid2config.get(key, {}) for key in keys]

    def for_part(self, optimizer: Any, part: Group, states: State) -> AbstractContextManager[None]:
        options = self.overrides(optimizer, part["params"])
        manager = _manager_with(optimizer.mng, {(0, at): each for at, each in enumerate(options)}, {})
        manager.module_weight_config_triple = []
        # Paged state would lie in CUDA's unified memory, and not where the plan has reserved its place.
        own = {"mng": manager, "initialized": optimizer.initialized, "is_paged": False}
        return replaced(optimizer, param_groups=[part], state=states, **own)

    def temporaries(self, optimizer: Any, group: Group, device: torch.device) -> int:
        """They are made within its operators, which on a GPU need none."""
        return 0 if device.type != "cpu" else 10 if optimizer.optimizer_name == "ademamix" else 6

    def unpacked(self, state: State) -> State:
        state = dict(state)
        packed = state.pop("__bnb_optimizer_quant_state__", {})
        return {**state, **packed}


def _manager_with(manager: Any, by_position: dict[Any, Any], by_id: dict[int, Any]) -> Any:
    manager = copy.copy(manager)
    manager.index2config, manager.pid2config = by_position, by_id
    return manager


class _Torchao(Library):
    _unfused_temporaries: int | None = None

    def temporaries(self, optimizer: Any, group: Group, device: torch.device) -> int | None:
        """Fused, its step keeps only the two moments."""
        return 2 if compiler_fuses() else self._unfused_temporaries


class _TorchaoWithCodes(_Torchao):
    """It searches for each code with 64-bit indices. The probe's parameter is too small to be quantised."""

    _unfused_temporaries = 15


class _Apollo(Library):
    def temporaries(self, optimizer: Any, group: Group, device: torch.device) -> int:
        """The scaled gradient, twice. The probe's parameter is smaller than its projection."""
        return _SVD_TEMPORARIES if group.get("proj") == "svd" else 2


class _GaLore(Library):
    def temporaries(self, optimizer: Any, group: Group, device: torch.device) -> int | None:
        return _SVD_TEMPORARIES if "rank" in group else None


class _ScheduleFree(Library):
    modes = ("train", "eval")


class _GrokAdamW(Library):
    """It keeps state in its groups, where a load loses it, and decays `beta1` by a parameter's position."""

    uses_step_hooks = True

    def before_step(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            kept = group.get("state", {})
            optimizer.state.update({param: kept[param] for param in group["params"] if param in kept})
            group["state"] = optimizer.state

    def after_step(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group.pop("state", None)

    def for_part(self, optimizer: Any, part: Group, states: State) -> AbstractContextManager[None]:
        stepping = ([p for p in group["params"] if p.grad is not None] for group in optimizer.param_groups)
        positions = {id(param): at for params in stepping for at, param in enumerate(params)}
        decay = _DecayByPosition(part["gamma"], [positions.get(id(original(p)), 0) for p in part["params"]])
        return replaced(optimizer, param_groups=[part | {"state": states, "gamma": decay}], state=states)


@dataclass(frozen=True)
class _DecayByPosition:
    """Stands for `gamma` in `(1 - gamma) ** index`, and turns an index in the part into that in the group."""

    value: float
    positions: list[int]

    def __rsub__(self, other: float) -> "_DecayByPosition":
        return _DecayByPosition(other - self.value, self.positions)

    def __pow__(self, index: int) -> float:
        return self.value ** self.positions[index]


_CONVENTIONAL = Library()
_BY_BASE_CLASS: dict[str, Library] = {
    "apollo_torch.apollo.AdamW": _Apollo(),
    "bitsandbytes.optim.optimizer.Optimizer8bit": _Bitsandbytes(),
    "galore_torch.adafactor.Adafactor": _GaLore(),
    "galore_torch.adamw.AdamW": _GaLore(),
    "grokadamw.grokadamw.GrokAdamW": _GrokAdamW(),
    "schedulefree.adamw_schedulefree.AdamWScheduleFree": _ScheduleFree(),
    "schedulefree.radam_schedulefree.RAdamScheduleFree": _ScheduleFree(),
    "schedulefree.sgd_schedulefree.SGDScheduleFree": _ScheduleFree(),
    "torchao.optim.adam._AdamBase": _Torchao(),
    **{f"torchao.optim.adam.Adam{kind}bit": _TorchaoWithCodes() for kind in ("4", "8", "W4", "W8")},
}


def library_of(optimizer: object) -> Library:
    known = (_BY_BASE_CLASS.get(full_name(cls)) for cls in type(optimizer).__mro__)
    return next(filter(None, known), _CONVENTIONAL)
