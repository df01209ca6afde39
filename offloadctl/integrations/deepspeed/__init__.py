"""DeepSpeed keeps sharding and communication. offloadctl places each rank's share of the tensors."""

from offloadctl.integrations.deepspeed.hooks import hook, taken_over
from offloadctl.integrations.deepspeed.start import initialize

__all__ = ["hook", "initialize", "taken_over"]
