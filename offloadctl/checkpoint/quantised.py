"""The scales of bitsandbytes' quantised weights, which its layers save and cannot be trusted to load.

A 4-bit layer ignores them, and an 8-bit one raises once it has run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from offloadctl.errors import CheckpointError


@dataclass(frozen=True)
class FourBitScales:
    weight_key: str
    keys: list[str]
    state: Any
    """The `QuantState` that the weight and its layer share."""

    def _parsed(self, entries: Mapping[str, Tensor]) -> Any:
        own = {key.removeprefix(f"{self.weight_key}."): entries[key] for key in self.keys}
        return type(self.state).from_dict(own, self.state.absmax.device)

    def require_loadable(self, entries: Mapping[str, Tensor]) -> None:
        try:
            shape = self._parsed(entries).shape
        except Exception as error:
            raise CheckpointError(
                f"bitsandbytes cannot read the scales of {self.weight_key} ({error!r:.200})."
            ) from error
        # The packed weight is flat, so only its scales tell its shape.
        if shape != self.state.shape:
            raise CheckpointError(
                f"It was saved for another model: {self.weight_key} is {list(shape)} in the checkpoint, and "
                f"{list(self.state.shape)} here."
            )

    def load(self, entries: Mapping[str, Tensor]) -> None:
        vars(self.state).update(vars(self._parsed(entries)))


def four_bit_scales(entries: Mapping[str, Any]) -> list[FourBitScales]:
    weights = (key for key in entries if f"{key}.absmax" in entries)
    states: dict[str, Any] = {key: getattr(entries[key], "quant_state", None) for key in weights}
    return [
        FourBitScales(key, [f"{key}.{name}" for name in state.as_dict(packed=True)], state)
        for key, state in states.items()
        if hasattr(state, "from_dict")
    ]


def keys_of_eight_bit_scales(entries: Mapping[str, Any]) -> set[str]:
    weights = (key for key, value in entries.items() if isinstance(value, Tensor) and hasattr(value, "SCB"))
    return {key.removesuffix("weight") + "SCB" for key in weights} & entries.keys()
