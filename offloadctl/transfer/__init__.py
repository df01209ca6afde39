"""Moves the bytes of offloaded tensors between tiers."""
