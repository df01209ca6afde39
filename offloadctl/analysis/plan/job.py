"""What is to be trained, and how. It imports no torch, because the command's options are made of it."""

from dataclasses import dataclass
from enum import StrEnum

from offloadctl.analysis.recipe import OptimizerName, Precision
from offloadctl.errors import OffloadError

LOSS_CHUNK_TOKENS = 1024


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


ZERO_STAGES = (Engine.NONE, Engine.ZERO1, Engine.ZERO2, Engine.ZERO3)


class Attention(StrEnum):
    SDPA = "sdpa"
    EAGER = "eager"


class UpdateOn(StrEnum):
    COMPUTE = "compute"
    CPU = "cpu"


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...] = ()
    """The last parts of linear layers' names. None stands for all but the one that makes the logits."""
    is_quantized: bool = False
    """Whether the frozen linear layers have 4 bits, as in QLoRA."""


@dataclass(frozen=True)
class ZeroSizes:
    """In elements, under a ds_config's names and with DeepSpeed's defaults."""

    reduce_bucket_size: int = 500_000_000
    sub_group_size: int = 1_000_000_000
    stage3_max_live_parameters: int = 1_000_000_000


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
    lora: Lora | None = None
    reference: bool = False
    """Whether a frozen copy of the model sees every batch too, or the model with its adapters off."""
    averaged: bool = False
    """Whether a copy of the model is updated after every step."""
    chunked_loss: bool = False
    update_on: UpdateOn = UpdateOn.COMPUTE
    zero: ZeroSizes = ZeroSizes()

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
        if self.engine == Engine.GEMINI and self.lora and self.lora.is_quantized:
            raise OffloadError("Gemini takes no quantized weights; use --lora")
        if self.engine != Engine.NONE and self.optimizer in (OptimizerName.ADAFACTOR, OptimizerName.MUON):
            raise OffloadError(
                f"{self.optimizer} needs whole matrices, which ZeRO and Gemini flatten; use another"
            )

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes

    @property
    def tokens(self) -> int:
        """Of one rank's iteration."""
        return self.batch * self.sequence * self.accumulate
