"""Builds the model that a config names, from transformers' own code alone, for `plan` to trace."""

import inspect
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub_constants
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import masking_utils
from transformers.models.auto import modeling_auto

from offloadctl.errors import OffloadError
from offloadctl.policy.mistakes import describe, shorten
from offloadctl.update.inner import replaced

# For a config that names no class. The whole model comes before any part of it, such as Whisper's decoder.
_USUAL_CLASSES = (
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
_TEXT, _IMAGE, _SPECTROGRAM, _SOUND = "input_ids", "pixel_values", "input_features", "input_values"
# For configs that give none: ImageNet's size, and ten seconds at 16 kHz.
_USUAL_IMAGE_SIZE, _USUAL_SOUND_SAMPLES = 224, 160_000
# The keys that decide most of a model's count.
_SIZE_KEY = re.compile(
    r"(vocab|hidden|(moe_)?intermediate)_size|d_(model|ff|kv)|(head|embed|(\w+_)?ffn)_dim|depth"
    r"|(num|n|encoder|decoder)_((hidden|attention|key_value|local|routed)_)?(layers|heads|experts)"
)


def _named(settings: dict[str, Any]) -> object:
    names = settings.get("architectures")
    return names[0] if isinstance(names, list) and names else names or None


def _class_called(name: object) -> Any:
    found = getattr(transformers, name, None) if isinstance(name, str) and name.isidentifier() else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and getattr(found, "config_class", None) else None


def _has_type(settings: dict[str, Any]) -> bool:
    return isinstance(kind := settings.get("model_type"), str) and kind in transformers.CONFIG_MAPPING


def has_code_for(settings: dict[str, Any]) -> bool:
    return _has_type(settings) or _class_called(_named(settings)) is not None


def _without_code(value: Any) -> Any:
    """Drops the keys that can name code on the Hub, a model's own or a kernel, or another file to read."""
    if not isinstance(value, dict):
        return value
    kept = (k for k in value if k not in ("auto_map", "configuration_files") and "_implementation" not in k)
    return {key: _without_code(value[key]) for key in kept}


def _read(settings: dict[str, Any]) -> Any:
    """From a file, because only then does transformers decode and correct a config as it does for users."""
    if not _has_type(settings):
        settings = settings | {"model_type": _class_called(_named(settings)).config_class.model_type}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_code(settings)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _usual_class(kind: str) -> Any:
    for names in _USUAL_CLASSES:
        if name := names.get(kind):
            return getattr(transformers, name if isinstance(name, str) else name[0])
    raise OffloadError(f'transformers has no usual class for {kind}; name one under "architectures"')


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            yield from _parts(part)


def _defaulted_sizes(config: Any, settings: dict[str, Any], is_written: bool = True) -> Iterator[str]:
    """Those that the file leaves to transformers. For a part that it lacks, `settings` is the whole's."""
    for key, field in inspect.signature(type(config).__init__).parameters.items():
        names = {key, *(name for pair in config.attribute_map.items() if key in pair for name in pair)}
        if type(field.default) is int and any(map(_SIZE_KEY.fullmatch, names)):
            # Not as an attribute, which raises for a size that varies by layer.
            value = next(filter(None, map(vars(config).get, names)), None)
            # Another value than the default has come from an older spelling of the key.
            is_given = (is_written and value != field.default) or value in map(settings.get, names)
            if value and not is_given:
                yield f"{key} {value}"
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            has_own = isinstance(settings.get(key), dict)
            sizes = _defaulted_sizes(part, settings[key] if has_own else settings, has_own)
            yield from (f"{key}.{size}" for size in sizes)


class Architecture(nn.Module):
    """Called with a token more than the sequence has, it returns the loss."""

    def __init__(
        self, settings: dict[str, Any], dtype: torch.dtype, is_eager: bool, checkpointing: bool
    ) -> None:
        super().__init__()
        # Some configs would fetch another model's.
        with replaced(hub_constants, HF_HUB_OFFLINE=True):
            config = _read(settings)
            self._defaults = shorten(", ".join(_defaulted_sizes(config, settings)), 300)
            cls = _class_called(_named(settings)) or _usual_class(config.model_type)
            for part in _parts(config):
                part.use_cache = False
            # A class for text alone may be named beside a config that has a vision tower too.
            config = next((part for part in _parts(config) if isinstance(part, cls.config_class)), config)
            # None is SDPA for the models that have it.
            self.model = cls._from_config(
                config, dtype=dtype, attn_implementation="eager" if is_eager else None
            )
            if checkpointing:
                if not self.model.supports_gradient_checkpointing:
                    raise OffloadError(
                        f"{cls.__name__} cannot recompute its layers; leave out --checkpointing"
                    )
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self._dtype = dtype
        self._arguments = inspect.signature(self.model.forward).parameters
        self._inputs = [self._main_input()]
        self._predicts_tokens = "labels" in self._arguments and self.head is not None
        self.origin = f"{cls.__name__} of transformers {transformers.__version__}"
        self._settings = settings
        for part in _parts(self.model.config):
            # Losses and poolers ask for it, and no batch here is padded.
            if getattr(part, "pad_token_id", 0) is None:
                part.pad_token_id = 0

    @property
    def head(self) -> nn.Module | None:
        """The layer that makes the logits."""
        head = self.model.get_output_embeddings()
        return head if isinstance(head, nn.Linear) else None

    @property
    def takes_text(self) -> bool:
        return _TEXT in self._inputs

    def _main_input(self) -> str:
        for name in (_TEXT, _SPECTROGRAM, _IMAGE, _SOUND):
            if name in self._arguments:
                return name
        required = [name for name, each in self._arguments.items() if each.default is each.empty]
        raise OffloadError(
            f"{type(self.model).__name__} takes {(required or list(self._arguments))[0]}, and plan makes up "
            "only text, images and sound; give a count such as 7B"
        )

    def add_input(self) -> bool:
        """For a model that fails on text alone. Returns whether there was something to add."""
        if self._inputs == [_TEXT] and _IMAGE in self._arguments:
            self._inputs.append(_IMAGE)
            return True
        return False

    def approximations(self) -> Iterator[str]:
        settings = self._settings
        name, named = type(self.model).__name__, _named(settings)
        if named is not None and _class_called(named) is None:
            yield f"transformers has no class {describe(named)}, so {name} stands in for it."
        elif not _has_type(settings) or "auto_map" in settings:
            yield f"The model may come with code of its own. That is never run, so {name} stands in for it."
        if self._defaults:
            yield f"transformers' defaults stand in for sizes that the config lacks: {self._defaults}."
        if not self._predicts_tokens:
            yield "Its loss is left out, since it predicts no tokens."
        for each in self._inputs:
            if each != _TEXT:
                yield f"Each sample has {each} of {' x '.join(map(str, self._sample_shape(each)))}."
        sources = {type(module).__module__ for module in self.model.modules()}
        if any("use_kernel_func_from_hub_with_fallback" in vars(sys.modules[source]) for source in sources):
            yield (
                "Its recurrent layers are traced as plain torch runs them. Fused kernels, such as those of "
                "mamba-ssm and flash-linear-attention, take less memory and time."
            )

    def _sample_shape(self, name: str) -> tuple[int, ...]:
        def setting(key: str, default: Any = None) -> Any:
            return next(
                filter(None, (getattr(part, key, None) for part in _parts(self.model.config))), default
            )

        if name == _IMAGE:
            size = setting("image_size", _USUAL_IMAGE_SIZE)
            return (setting("num_channels", 3), *((size, size) if isinstance(size, int) else size))
        if name == _SOUND:
            return (_USUAL_SOUND_SAMPLES,)
        if setting("num_mel_bins") and setting("max_source_positions"):
            # Whisper's encoder takes only this length, which its convolutions halve.
            return (setting("num_mel_bins"), 2 * setting("max_source_positions"))
        raise OffloadError(
            f"{type(self.model).__name__} takes {name}, whose size its config does not give; "
            "give a count such as 7B"
        )

    def forward(self, tokens: Tensor) -> Any:
        # transformers shifts the labels itself, so the token that is over is dropped.
        tokens = tokens[:, :-1].contiguous()
        inputs = {
            name: tokens
            if name == _TEXT
            else torch.zeros(len(tokens), *self._sample_shape(name), dtype=self._dtype)
            for name in self._inputs
        }
        if "decoder_input_ids" in self._arguments:
            inputs["decoder_input_ids"] = tokens
        if "mm_token_type_ids" in self._arguments:
            inputs["mm_token_type_ids"] = torch.zeros_like(tokens)  # All are text.
        if self._predicts_tokens:
            inputs["labels"] = tokens
        # Unable to read a large batch, transformers would take it for packed, and build masks for it.
        with replaced(masking_utils, find_packed_sequence_indices=lambda *_, **__: None):
            outputs = self.model(**inputs)
        if (loss := getattr(outputs, "loss", None)) is not None:
            return loss.sum()
        return sum(leaf.sum() for leaf in tree_leaves(outputs) if getattr(leaf, "requires_grad", False))
