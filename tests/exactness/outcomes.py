"""What an operation gave, in a form that later operations cannot change."""

import numpy as np
import torch

# A program may provoke these, and must then get them with and without the wrapper. Others fail the test.
TORCHS_REFUSALS = (
    "modified by an inplace operation",
    "backward through the graph a second time",
)


def leaves(value, where=""):
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{where}[{key!r}]")
    else:
        yield where, value


def _record(leaf):
    if isinstance(leaf, np.ndarray):
        return leaf.tobytes()
    if not isinstance(leaf, torch.Tensor):
        return leaf
    # From a copy, since an export would itself keep the tensor in place.
    copy = leaf.detach().to("cpu", copy=True)
    return leaf.dtype, tuple(leaf.shape), leaf.device, copy.reshape(-1).view(torch.uint8).numpy().tobytes()


def record(value):
    return {where: _record(leaf) for where, leaf in leaves(value)}


def outcome_of(operation, *args):
    try:
        return record(operation(*args))
    except RuntimeError as error:
        for refusal in TORCHS_REFUSALS:
            if refusal in str(error):
                return {f"raises {refusal!r}": type(error)}
        raise


def differences(actual, expected):
    """The places where two outcomes differ, or that only one of them has."""
    shared = actual.keys() & expected.keys()
    return sorted(
        where for where in actual | expected if where not in shared or actual[where] != expected[where]
    )
