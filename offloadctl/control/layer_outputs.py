"""Predicts the size of a layer's output from its input, so that room can be made before the layer runs."""

import math

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd


def output_bytes(module: nn.Module, first_input: Tensor) -> int:
    """Return the size to expect of a module's output, or 0 if there is no need to know.

    Embeddings and linear, convolutional and recurrent layers can put out far more than they take in. Their
    size is in fp32, to which losses convert. Other modules are taken to keep the size of their input. That
    matters only in evaluation, since in training the tensors that autograd saves show it.
    """
    if not (widths := _widths(module)):
        is_needed = first_input.is_floating_point() and not torch.is_grad_enabled()
        return int(first_input.numel()) * first_input.element_size() * is_needed
    elements = int(first_input.numel()) // widths[0] * widths[1]
    if isinstance(module, _ConvNd):
        stride = math.prod(module.stride)
        elements = elements * stride if module.transposed else elements // stride
    elif isinstance(module, nn.RNNBase):
        # No hook runs between its layers, and each puts out a hidden state and a cell's or gate's values.
        elements *= 2 * module.num_layers * (1 + module.bidirectional)
    return elements * torch.float32.itemsize


def describe_output(module: nn.Module) -> str:
    """Say for an error what `output_bytes` is the size of, as in "the output of Linear(16, 32768)"."""
    name, widths = type(module).__name__, _widths(module)
    return f"the output of {name}{widths}" if widths else f"the input of {name}"


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Return the numbers of input and output features. A lazy layer has none before its first call."""
    if isinstance(module, _ConvNd):
        ins, outs = module.in_channels, module.out_channels
    elif isinstance(module, nn.RNNBase):
        ins, outs = module.input_size, module.hidden_size
    elif type(module) is nn.Embedding:  # Subclasses for positions take other inputs than indices.
        ins, outs = 1, module.embedding_dim
    else:  # Quantised linear layers and adapters have these attributes too, without the class.
        ins, outs = vars(module).get("in_features", 0), vars(module).get("out_features", 0)
    return (ins, outs) if isinstance(ins, int) and isinstance(outs, int) and ins else None
