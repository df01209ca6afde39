"""LoRA adapters and a 4-bit base, which keep for backward what those of PEFT and bitsandbytes keep."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offloadctl.analysis.plan.job import Lora
from offloadctl.errors import OffloadError
from offloadctl.policy.mistakes import describe, shorten

# bitsandbytes keeps an fp32 scale for each block of this many 4-bit weights.
_BLOCK_WEIGHTS = 64


def quantized_bytes(weight: Tensor) -> int:
    return -(-weight.numel() // 2) + 4 * -(-weight.numel() // _BLOCK_WEIGHTS)


def _matrix(layer: nn.Module) -> Tensor:
    """Outputs by inputs. GPT-2's `Conv1D` is a linear layer with its weight transposed."""
    weight = layer.get_parameter("weight")
    return weight if isinstance(layer, nn.Linear) else weight.T


class _Adapter(nn.Module):
    def __init__(self, layer: nn.Module, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        outputs, inputs = _matrix(layer).shape
        self.down = nn.Parameter(torch.empty(rank, inputs, dtype=dtype))
        self.up = nn.Parameter(torch.empty(outputs, rank, dtype=dtype))

    def add_to(self, _: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> Tensor:
        change = functional.linear(functional.linear(args[0].to(self.down.dtype), self.down), self.up) * 2
        return (result + change).to(result.dtype)


class _Dequantizing(torch.autograd.Function):
    """Forward and backward each make a wide copy of the weight, and drop it."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        return functional.linear(values, matrix.to(values.dtype, copy=True))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.matrix.to(gradient.dtype, copy=True), None


def _quantized_forward(layer: nn.Module, values: Tensor) -> Any:
    return _Dequantizing.apply(values, _matrix(layer))  # type: ignore[no-untyped-call]


def linear_layers(model: nn.Module, head: nn.Module | None) -> dict[str, nn.Module]:
    """By name, and without the one that makes the logits."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D") and layer is not head
    }


def adapt(model: nn.Module, layers: dict[str, nn.Module], lora: Lora, dtype: torch.dtype) -> None:
    """Freezes all that the model has, and adds adapters of this dtype to the targets among `layers`."""
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in layers):
            names = shorten(", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers)), 200)
            raise OffloadError(
                f"--lora-targets: no linear layer is called {describe(target)}; it has {names}"
            )
    model.requires_grad_(False)
    endings = tuple(f".{target}" for target in lora.targets)
    for name, layer in layers.items():
        if lora.is_quantized:
            layer.forward = partial(_quantized_forward, layer)
        if not endings or name.endswith(endings):
            layer.adapter = adapter = _Adapter(layer, lora.rank, dtype)
            layer.register_forward_hook(adapter.add_to)
