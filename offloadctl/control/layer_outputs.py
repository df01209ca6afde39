"""Predicts the size of a layer's output from its input, so that room can be made before the layer runs."""

import math

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd


def output_bytes(module: nn.Module, first_input: Tensor) -> int:
    """Return the size of a linear, convolutional or recurrent layer's output, and 0 for other modules.

    Only these can put out far more than they take in. The size is in fp32, to which losses convert.
    """
    if not (widths := _widths(module)):
        return 0
    elements = int(first_input.numel()) // widths[0] * widths[1]
    if isinstance(module, _ConvNd):
        stride = math.prod(module.stride)
        elements = elements * stride if module.transposed else elements // stride
    elif isinstance(module, nn.RNNBase):
        # No hook runs between its layers, and each puts out a hidden state and a cell's or gate's values.
        elements *= 2 * module.num_layers * (1 + module.bidirectional)
    return elements * torch.float32.itemsize


def layer_name(module: nn.Module) -> str:
    """Name a layer that has an `output_bytes` for an error message, as in `Linear(16, 32768)`."""
    return f"{type(module).__name__}{_widths(module)}"


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Return the numbers of input and output features. A lazy layer has none before its first call."""
    if isinstance(module, _ConvNd):
        ins, outs = module.in_channels, module.out_channels
    elif isinstance(module, nn.RNNBase):
        ins, outs = module.input_size, module.hidden_size
    else:  # Quantised linear layers and adapters have these attributes too, without the class.
        ins, outs = vars(module).get("in_features", 0), vars(module).get("out_features", 0)
    return (ins, outs) if isinstance(ins, int) and isinstance(outs, int) and ins else None
