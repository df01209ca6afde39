"""Evicts tensors, and intercepts access to them."""

from offloadctl.tensors.self_check import require_torch_internals

# Before the modules here use any, so that one that has moved is named.
require_torch_internals()
