"""What is trained, and the modes that it is trained in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from offloadctl.analysis.recipe import BENCHED_OPTIMIZERS, OptimizerName, Precision
from offloadctl.errors import OffloadError
from offloadctl.policy.schema import Engine
from offloadctl.sensors.disk import check_swap_folder, default_swap_folder
from offloadctl.units import spell_size

MODE_NAMES = ("none", "cpu", "nvme", "nvme-all", "adaptive")
ENGINES = tuple(name for name in get_args(Engine) if name != "auto")


@dataclass(frozen=True)
class Workload:
    model: str
    swap_folder: Path
    steps: int
    """Timed ones, after a first that creates the state."""
    batch: int
    sequence: int
    precision: Precision = Precision.FP32
    optimizer: OptimizerName = OptimizerName.ADAMW
    device: str = "auto"
    engine: str = "auto"
    random_weights: bool = False
    trust_remote_code: bool = False
    deterministic: bool = True

    def __post_init__(self) -> None:
        if self.optimizer not in BENCHED_OPTIMIZERS:
            raise OffloadError(f"bench does not run {self.optimizer}; use {', '.join(BENCHED_OPTIMIZERS)}")


@dataclass(frozen=True)
class Mode:
    name: str
    cpu_limit_bytes: int | None = None
    gpu_limit_bytes: int | None = None
    """Only `adaptive` has limits."""

    @property
    def moves_the_model(self) -> bool:
        return self.name in ("nvme-all", "adaptive")

    def policy(self, workload: Workload) -> dict[str, Any] | None:
        """None is the optimizer without a wrapper."""
        masters = {"master_weights": True} if workload.precision.has_masters else {}
        if self.name == "none":
            return {"offload": "none"} | masters if masters else None
        if self.name == "cpu":
            return {"placement": {"cpu": "100%"}} | masters
        engine = {} if workload.engine == "auto" else {"engine": workload.engine}
        # In a policy's paths, a single $ starts a variable.
        disk = {"nvme": {"path": str(workload.swap_folder).replace("$", "$$")} | engine}
        if self.name != "adaptive":
            # Naming the state keeps its step from ending under the next pass, which spends RAM on speed.
            kinds = {} if self.moves_the_model else {"offload": "optimizer"}
            return {"placement": {"nvme": "100%"}} | kinds | disk | masters
        limits = {"gpu": self.gpu_limit_bytes, "cpu": self.cpu_limit_bytes}
        return {tier: {"limit": spell_size(n)} for tier, n in limits.items() if n} | disk | masters


def choose_folder(named: Path | None) -> Path:
    """One that exists, so that measuring leaves no new folder behind."""
    if named is None:
        if (default := default_swap_folder()) is None:
            raise OffloadError("no local disk was found for swap files; name a folder on one")
        return next(folder for folder in (default, *default.parents) if folder.exists())
    if not named.is_dir():
        raise OffloadError(f"{named}: {'not a folder' if named.exists() else 'no such folder'}")
    check_swap_folder(named)
    return named.absolute()
