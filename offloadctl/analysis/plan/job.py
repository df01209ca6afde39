"""What is to be trained, and how. It imports no torch, because the command's options are made of it."""

from dataclasses import dataclass
from enum import StrEnum

from offloadctl.analysis.recipe import OptimizerName, Precision
from offloadctl.errors import OffloadError


class Engine(StrEnum):
    NONE = "none"
    """Plain PyTorch, which on several ranks is DistributedDataParallel."""
    ZERO1 = "zero1"
    ZERO2 = "zero2"
    ZERO3 = "zero3"
    GEMINI = "gemini"

    @property
    def shards_weights(self) -> bool:
        return self in (Engine.ZERO3, Engine.GEMINI)


class Attention(StrEnum):
    SDPA = "sdpa"
    EAGER = "eager"


@dataclass(frozen=True)
class Job:
    precision: Precision = Precision.FP32
    optimizer: OptimizerName = OptimizerName.ADAMW
    batch: int = 1
    """On each rank."""
    sequence: int = 1024
    accumulate: int = 1
    checkpointing: bool = False
    attention: Attention = Attention.SDPA
    engine: Engine = Engine.NONE
    ranks: int = 1
    nodes: int = 1

    def __post_init__(self) -> None:
        if self.ranks % self.nodes:
            raise OffloadError(
                f"--ranks counts the ranks of all nodes, so {self.ranks} cannot run on {self.nodes} nodes; "
                f"give a multiple of {self.nodes}"
            )
        if self.engine != Engine.NONE and self.precision == Precision.PURE_BF16:
            raise OffloadError("ZeRO and Gemini keep fp32 masters; use --precision bf16")
        if self.engine == Engine.GEMINI and not self.precision.has_masters:
            raise OffloadError("Gemini trains in 16 bits; use --precision bf16 or fp16")
        if self.engine != Engine.NONE and self.optimizer == OptimizerName.ADAFACTOR:
            raise OffloadError("Adafactor needs whole matrices, which ZeRO and Gemini flatten; use another")

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes
