"""Hugging Face's configs and language models, for `plan` to trace and `bench` to train."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import masking_utils
from transformers.models.auto import modeling_auto

from offloadctl.errors import OffloadError
from offloadctl.update.inner import replaced

# In transformers' own order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def silence() -> None:
    """For the rest of the process, whose own progress bar transformers' notes and bars would draw over."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def fetch_config(name: str) -> dict[str, Any]:
    try:
        with _quiet():
            config: dict[str, Any] = transformers.PreTrainedConfig.get_config_dict(name)[0]
    except (OSError, ValueError) as error:
        is_gated = "gated" in str(error)
        reason = "is gated; log in with `hf auth login`" if is_gated else "has no such model within reach"
        subject = "the model" if is_gated else "no such file or folder, and the Hugging Face Hub"
        raise OffloadError(f"{name}: {subject} {reason}") from error
    if not config:
        raise OffloadError(f"{name}: the Hugging Face Hub has no config.json for it")
    return config


def has_code_for(config: dict[str, Any]) -> bool:
    return config.get("model_type") in transformers.CONFIG_MAPPING


def _auto_class(config: Any) -> Any:
    kind = config.model_type
    if config.is_encoder_decoder and kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForSeq2SeqLM
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return transformers.AutoModelForMaskedLM
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    raise OffloadError(f"{kind} is not a language model, and plan traces no others; give a count such as 7B")


class LanguageModel(nn.Module):
    """A config's model in training, built from transformers' own code alone."""

    def __init__(self, settings: dict[str, Any], attention: str, checkpointing: bool) -> None:
        super().__init__()
        # These can name code on the Hub: a model's own, or a kernel.
        settings = {k: v for k, v in settings.items() if k != "auto_map" and "_implementation" not in k}
        with _quiet():
            config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            config.get_text_config().use_cache = False
            # None is SDPA for the models that have it.
            self.model = _auto_class(config).from_config(
                config, trust_remote_code=False, attn_implementation="eager" if attention == "eager" else None
            )
            if checkpointing:
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.origin = f"{type(self.model).__name__} of transformers {transformers.__version__}"

    def forward(self, tokens: Tensor) -> Any:
        """The loss. transformers shifts the labels itself, so the token that is over is dropped."""
        tokens = tokens[:, :-1].contiguous()
        # Unable to read a fake tensor, transformers would take the batch for packed, and build masks for it.
        with _quiet(), replaced(masking_utils, find_packed_sequence_indices=lambda *_, **__: None):
            return self.model(input_ids=tokens, labels=tokens).loss


@dataclass(frozen=True)
class CausalModel:
    """By its name, its folder or, with random weights, its config.json."""

    name: str
    trust_remote_code: bool = False
    random_weights: bool = False

    def skeleton(self) -> Any:
        """The model on the meta device. Whatever `load` needs is downloaded by the time this returns."""
        with self._explained():
            with torch.device("meta"):
                model = self._random(local_files_only=False)
            # from_pretrained cannot download them without also loading them.
            for path in () if self.random_weights else self._weight_files():
                if path.endswith(".safetensors"):
                    safe_open(path, "pt")  # Refuses one that was cut short.
        return model

    def load(self, dtype: torch.dtype) -> Any:
        """In training mode, and without the network."""
        if self.random_weights:
            return self._random(local_files_only=True, dtype=dtype).train()
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.name, dtype=dtype, trust_remote_code=self.trust_remote_code, local_files_only=True
        ).train()

    def _random(self, local_files_only: bool, **options: object) -> Any:
        trust = {"trust_remote_code": self.trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(
            self.name, local_files_only=local_files_only, **trust
        )
        return transformers.AutoModelForCausalLM.from_config(config, **trust, **options)

    def _weight_files(self) -> list[str]:
        hub = transformers.utils.hub
        for name in () if Path(self.name).is_file() else _WEIGHT_FILES:
            if path := hub.cached_file(self.name, name, _raise_exceptions_for_missing_entries=False):
                is_index = name.endswith(".json")
                return hub.get_checkpoint_shard_files(self.name, path)[0] if is_index else [path]
        raise OffloadError(f"{self.name} has no weights; pass --random-weights to go by its config alone")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OffloadError:
            raise
        except Exception as error:  # The hub, the HTTP client and safetensors each have their own kinds.
            reason = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                reason = "it needs code of its own to run; if you trust that, pass --trust-remote-code"
            elif "for this kind of AutoModel" in reason:
                reason = "it is not a causal language model"
            raise OffloadError(f"cannot load the model {self.name}: {reason}") from error
