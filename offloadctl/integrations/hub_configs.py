"""Hugging Face configs, and the models that transformers builds from them. No remote code is ever run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import transformers
from torch import Tensor, nn
from transformers import masking_utils
from transformers.models.auto import modeling_auto

from offloadctl.errors import OffloadError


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
    """A config's model in training. Called with tokens, it returns the loss."""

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
        # Unable to read a fake tensor, transformers would take the batch for packed, and build masks for it.
        with _quiet(), patch.object(masking_utils, "find_packed_sequence_indices", return_value=None):
            return self.model(input_ids=tokens, labels=tokens).loss
