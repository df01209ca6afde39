"""DeepSpeed, for a process that ranks are forked from.

Accelerate imports it wherever it is installed, so each rank of a trainer would spend seconds on that.
"""

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # Every engine's set-up would.

# Shared-memory collectives are for inference, and DeepSpeed would compile them.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

__all__ = ["deepspeed"]
