"""Hugging Face's configs for `plan`, and its language models for `bench` to train."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from offloadctl.errors import OffloadError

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
