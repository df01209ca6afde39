"""`offloaded_init`: the builder, with transformers' loader made to feed it one weight at a time."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
import wrapt

from offloadctl.checkpoint.builder import building
from offloadctl.policy.loader import PolicySource, load_policy


@functools.cache
def _hook_transformers() -> None:
    """It imports its loader at the first use, which may be inside the block."""
    wrapt.register_post_import_hook(
        lambda _: import_module("offloadctl.integrations.pretrained").patch_loader(),
        "transformers.modeling_utils",
    )


@contextmanager
def offloaded_init(
    policy: PolicySource = None, device: torch.device | str | None = None, parameter_bytes: int | None = None
) -> Iterator[None]:
    """Create or load a model in this block, and its parameters go to the tiers that have room for them.

    `device` is where they will compute. Then pass the model to `AdaptiveOffload` as `model=`.
    Knowing the model's `parameter_bytes` keeps the staging buffers small for a small model.
    """
    _hook_transformers()
    with building(load_policy(policy), device, parameter_bytes):
        yield
