"""Ways to put two tensors of one shape into other memory."""

import torch


def _windows(first, second, gap):
    flat = first.new_zeros(gap + second.numel())
    windows = flat[: first.numel()].view(first.shape), flat[gap:].view(second.shape)
    return windows[0].copy_(first), windows[1].copy_(second)


def _strided(tensor):
    return tensor.new_zeros(*tensor.shape, 2)[..., 0].copy_(tensor)


LAYOUTS = {
    "same": lambda first, second: (first, first),
    "adjacent": lambda first, second: _windows(first, second, first.numel()),
    "overlapping": lambda first, second: _windows(first, second, first.numel() // 3),
    "swapped": lambda first, second: (second, first),
    "fresh": lambda first, second: (first * 0.75, second),
    "strided": lambda first, second: (_strided(first), second),
    "transposed": lambda first, second: (first.t().contiguous().t(), second),
}


def is_defined(layout, optimizer, device):
    """Whether torch itself promises a result for a step over this layout."""
    # Fused kernels pair elements by address, as if every tensor were contiguous.
    if layout in ("strided", "transposed"):
        return "fused" not in optimizer
    # CUDA's multi-tensor kernels work on all tensors at once, so they race on shared bytes.
    if layout in ("same", "overlapping") and device.type == "cuda":
        return "fused" not in optimizer and "foreach" not in optimizer
    return True


def as_array(tensor):
    """In torch's memory: BLAS may round by alignment, and that of NumPy's memory varies."""
    return torch.empty(tensor.shape).copy_(tensor).numpy()
