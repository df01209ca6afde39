"""The precisions and optimizers that `plan` and `bench` both offer. Their options need no torch."""

from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Precision(StrEnum):
    FP32 = "fp32"
    AUTOCAST = "autocast"
    BF16 = "bf16"
    FP16 = "fp16"
    PURE_BF16 = "pure-bf16"

    @property
    def has_masters(self) -> bool:
        return self in (Precision.BF16, Precision.FP16)

    @property
    def weight_bytes(self) -> int:
        return 4 if self in (Precision.FP32, Precision.AUTOCAST) else 2

    @property
    def update_bytes(self) -> int:
        """The width of the numbers that the optimizer sees."""
        return 2 if self == Precision.PURE_BF16 else 4


class OptimizerName(StrEnum):
    ADAMW = "adamw"
    ADAMW_FUSED = "adamw-fused"
    ADAM = "adam"
    SGD = "sgd"
    SGD_MOMENTUM = "sgd-momentum"
    ADAFACTOR = "adafactor"
    ADAGRAD = "adagrad"
    RMSPROP = "rmsprop"
    ADAMW_8BIT = "adamw-8bit"
    MUON = "muon"

    def of(self, params: Iterable["torch.Tensor"]) -> "torch.optim.Optimizer":
        import torch

        class_name, options = _TORCH_OPTIMIZERS[self]
        optimizer: torch.optim.Optimizer = getattr(torch.optim, class_name)(params, lr=1e-4, **options)
        return optimizer


PRECISION_HELP = "fp32, autocast (fp32 weights), bf16 or fp16 (with fp32 masters), or pure-bf16."
BENCHED_OPTIMIZERS = [
    name for name in OptimizerName if name not in (OptimizerName.ADAMW_8BIT, OptimizerName.MUON)
]
"""Those that are torch's own, and step a whole model."""

_TORCH_OPTIMIZERS: dict[OptimizerName, tuple[str, dict[str, Any]]] = {
    OptimizerName.ADAMW: ("AdamW", {}),
    OptimizerName.ADAMW_FUSED: ("AdamW", {"fused": True}),
    OptimizerName.ADAM: ("Adam", {}),
    OptimizerName.SGD: ("SGD", {}),
    OptimizerName.SGD_MOMENTUM: ("SGD", {"momentum": 0.9}),
    OptimizerName.ADAFACTOR: ("Adafactor", {"foreach": False}),
    OptimizerName.ADAGRAD: ("Adagrad", {}),
    OptimizerName.RMSPROP: ("RMSprop", {}),
    OptimizerName.MUON: ("Muon", {}),
}
