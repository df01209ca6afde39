"""Makes one job and one policy of the command's options, a policy file and a ds_config. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from offloadctl.analysis.models import Model
from offloadctl.analysis.plan.job import ZERO_STAGES, Engine, Job, UpdateOn, ZeroSizes
from offloadctl.analysis.recipe import OptimizerName, Precision
from offloadctl.errors import OffloadError
from offloadctl.policy import values
from offloadctl.policy.ds_file import mistakes_in
from offloadctl.policy.from_accelerate import translate_file
from offloadctl.policy.loader import load_policy
from offloadctl.policy.mistakes import SettingError, describe
from offloadctl.policy.schema import Policy

_ZERO = "zero_optimization"
_ZERO_OPTIMIZERS = {
    **dict.fromkeys(("adam", "adamw", "fusedadam"), OptimizerName.ADAMW_FUSED),
    "adagrad": OptimizerName.ADAGRAD,
    "rmsprop": OptimizerName.RMSPROP,
    "sgd": OptimizerName.SGD,
    "muon": OptimizerName.MUON,
}
# Each changes what a rank holds, if it is switched on or above 1.
_UNPLANNED = (
    ("tensor_parallel", "autotp_size"),
    ("tensor_parallel", "tp_size"),
    ("sequence_parallel_size",),
    ("pipeline", "stages"),
    ("fp8", "enabled"),
    ("bf16", "bf16_optimizer_states"),
    ("bf16", "bf16_master_weights_and_grads"),
    (_ZERO, "zero_hpz_partition_size"),
    (_ZERO, "mics_shard_size"),
    (_ZERO, "zero_quantized_nontrainable_weights"),
    (_ZERO, "offload_param", "device"),
)
_LARGEST_NUMBER = 10**15
_BATCH_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")


@dataclass(frozen=True)
class Settings:
    job: Job
    policy: Policy | None
    """None if the files ask for nothing."""
    notes: list[str]
    """What the files leave open, or ask for and is not planned."""
    has_total_batch: bool
    """Whether a ds_config's train_batch_size decides the batch or the passes, unless options give both."""


def adaptive(policy: Policy) -> Policy:
    """With its limits, but free to move anything to any tier."""
    fixed = ("placement", "offload") if policy.nvme.enabled else ("placement", "offload", "nvme")
    return load_policy({key: value for key, value in policy.to_mapping().items() if key not in fixed})


def settle(
    model: Model,
    options: Mapping[str, Any],
    policy_file: Path | None,
    ds_file: Path | None,
    is_adaptive: bool,
    has_gpu: bool,
) -> Settings:
    """`options` has those of a job's fields that were given. They come before what the files say."""
    given, policy = dict(options), load_policy(policy_file)
    notes: list[str] = []
    has_total_batch = False
    if ds_file:
        translation = translate_file(str(ds_file))
        given = translation.launch | given
        with mistakes_in(str(ds_file)):
            config = _DsConfig(translation.config, given, notes)
            given, has_total_batch = config.options(model) | given, config.has_total_batch()
        policy = translation.merged_with(policy, has_gpu)
        if translation.policy:
            notes.append("The figures without offloadctl are with DeepSpeed's own offloading off.")
            if not is_adaptive:
                notes.append(
                    "Its offload blocks are obeyed. `offloadctl run` drops them, as --adaptive does."
                )
    if policy.master_weights:
        given.setdefault("precision", Precision.BF16)
    given.setdefault("update_on", UpdateOn(policy.update_on))
    given.setdefault("sequence", min(Job.sequence, model.longest_sequence or Job.sequence))
    job = Job(**given)
    if job.engine == Engine.NONE and not job.lora and policy_file:
        if policy.master_weights and job.precision == Precision.PURE_BF16:
            raise OffloadError(
                f"{policy_file} has master_weights, and pure-bf16 has none; use --precision bf16"
            )
        if job.precision.has_masters and not policy.master_weights:
            notes.append(
                f"{job.precision} is planned with fp32 masters, but the policy lacks master_weights: true. "
                "--precision pure-bf16 has none."
            )
    policy = adaptive(policy) if is_adaptive else policy
    if policy.placement != "adaptive" and policy.placement.gpu and not has_gpu:
        raise OffloadError(f"{policy_file}: placement.gpu needs a GPU; give --gpu")
    return Settings(job, policy if policy_file or policy != Policy() else None, notes, has_total_batch)


class _DsConfig:
    """Reads a job's fields. "auto" is for the trainer to fill in, and so for the options."""

    def __init__(self, config: Mapping[str, Any], given: Mapping[str, Any], notes: list[str]) -> None:
        self._config, self._given, self._notes = config, given, notes

    def options(self, model: Model) -> dict[str, Any]:
        for path in _UNPLANNED:
            value = self._at(*path)
            if value is True or value == "cpu" or (isinstance(value, int) and value > 1):
                self._notes.append(f"The ds_config's {'.'.join(path)} is not planned for.")
        readers = {"engine": self._engine, "precision": self._precision, "optimizer": self._optimizer}
        found: dict[str, Any] = {name: read() for name, read in readers.items() if name not in self._given}
        found |= self._batches() | {"zero": self._sizes(model)}
        return {name: value for name, value in found.items() if value is not None}

    def _at(self, *path: str) -> Any:
        value: Any = self._config
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def _number(self, *path: str, least: int = 1, most: int = _LARGEST_NUMBER) -> int | None:
        if (value := self._at(*path)) in (None, "auto"):
            return None
        try:
            if not isinstance(value, bool) and least <= float(value) <= most and float(value).is_integer():
                return int(float(value))
        except (TypeError, ValueError, OverflowError):
            pass
        raise SettingError(
            f'{describe(value)} is not "auto", or a whole number from {least} to {most:,}', path
        )

    def _engine(self) -> Engine:
        if self._at(_ZERO, "stage") == "auto":
            raise SettingError('"auto" is for the trainer to fill in; give --zero', (_ZERO, "stage"))
        return ZERO_STAGES[self._number(_ZERO, "stage", least=0, most=3) or int(self._at(_ZERO) is True)]

    def _precision(self) -> Precision | None:
        switches = {"bf16": Precision.BF16, "bfloat16": Precision.BF16, "fp16": Precision.FP16}
        words = {key: values.word(self._at(key, "enabled")) for key in switches}
        if chosen := [precision for key, precision in switches.items() if words[key] == "on"]:
            return chosen[0]
        if "auto" in words.values():
            self._notes.append("The ds_config leaves the precision to the trainer. Give it with --precision.")
        return Precision.AUTOCAST if values.word(self._at("torch_autocast", "enabled")) == "on" else None

    def _optimizer(self) -> OptimizerName | None:
        if (kind := self._at("optimizer", "type")) is None:
            return None
        if (name := _ZERO_OPTIMIZERS.get(str(kind).lower())) is None:
            reason = f"plan does not know {describe(kind)}; give the --optimizer that is most like it"
            raise SettingError(reason, ("optimizer", "type"))
        has_momentum = name == OptimizerName.SGD and self._at("optimizer", "params", "momentum")
        return OptimizerName.SGD_MOMENTUM if has_momentum else name

    def has_total_batch(self) -> bool:
        batch, passes, total = map(self._number, _BATCH_KEYS)
        return bool(total and not (batch and passes))

    def _batches(self) -> dict[str, int | None]:
        """Any two of the three give the third."""
        batch, passes, total = (self._number(key, most=10**7) for key in _BATCH_KEYS)
        batch, passes = self._given.get("batch", batch), self._given.get("accumulate", passes)
        if total:
            ranks = self._given.get("ranks", 1)
            batch = batch or max(total // ranks // (passes or 1), 1)
            passes = passes or max(total // ranks // batch, 1)
            if batch * passes * ranks != total:
                self._notes.append(
                    f"The ds_config's train_batch_size is {total}, but {batch * passes * ranks} is planned: "
                    f"--batch {batch} --accumulate {passes} --ranks {ranks}."
                )
        return {"batch": batch, "accumulate": passes}

    def _sizes(self, model: Model) -> ZeroSizes:
        sizes = {field.name: self._number(_ZERO, field.name, least=0) for field in fields(ZeroSizes)}
        if self._at(_ZERO, "reduce_bucket_size") == "auto" and (width := model.size("hidden_size", "n_embd")):
            sizes["reduce_bucket_size"] = width**2  # As Trainer fills it in.
        return ZeroSizes(**{name: size for name, size in sizes.items() if size is not None})
