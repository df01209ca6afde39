"""Turns what the user calls a model into a module on the meta device. No weight is read."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offloadctl.analysis.plan.decoder import LAYER_KEYS, Decoder, shape_of_config, shape_of_count
from offloadctl.analysis.plan.job import Job
from offloadctl.errors import OffloadError
from offloadctl.units import MiB

_COUNT = re.compile(r"([0-9][0-9_,]{0,24}(?:\.[0-9]{1,12})?(?:e[0-9]{1,2})?)\s*([kmbt]?)", re.IGNORECASE)
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LARGEST_CONFIG_BYTES = 16 * MiB
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Blueprint:
    name: str
    module: nn.Module
    """Called with tokens, it returns the loss."""
    origin: str
    """Whose code the module is."""
    notes: tuple[str, ...] = ()


def build_model(name: str, job: Job) -> Blueprint:
    """`name` is a config.json, its folder, a parameter count or a name on the Hugging Face Hub."""
    path = Path(name)
    if not path.exists() and (count := _COUNT.fullmatch(name.strip())):
        shape = shape_of_count(_parameters(name, count))
        with torch.device("meta"):
            origin = f"a Llama-like decoder, {shape.layers} layers of width {shape.width}"
            return Blueprint(name, Decoder(shape, job), origin)
    config = _read_config(path) if path.exists() else _fetch_config(name)
    for key in LAYER_KEYS:
        if isinstance(layers := config.get(key), int) and not 1 <= layers <= _MOST_LAYERS:
            raise OffloadError(f"{name}: {key} is {layers}, and plan takes 1 to {_MOST_LAYERS} layers")
    with blamed_on(name), torch.device("meta"):
        return Blueprint(name, *_build(name, config, job), _notes(config, job))


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """A config can make a model's code fail in any way."""
    try:
        yield
    except OffloadError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise OffloadError(
            f"{name}: cannot run this model ({reason}); check its config, or give a count such as 7B"
        ) from error


def _parameters(name: str, count: re.Match[str]) -> int:
    if "," in count[1] and not re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", count[1]):
        raise OffloadError(f"{name} is ambiguous; write decimals with a point, as in 1.5B")
    parameters = int(Decimal(re.sub("[_,]", "", count[1])) * _COUNT_UNITS[count[2].lower()])
    if not 10**6 <= parameters <= 10**13:
        raise OffloadError(f"{name}: a parameter count is from 1M to 10T, such as 125M or 7B")
    return parameters


def _read_config(path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file() or path.stat().st_size > _LARGEST_CONFIG_BYTES:
        problem = "is too large for a model's config.json" if path.is_file() else "no such file"
        raise OffloadError(f"{path}: {problem}")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OffloadError(f"{path}: is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise OffloadError(f"{path}: is not a model's config, which is a JSON object")
    return config


def _fetch_config(name: str) -> dict[str, Any]:
    if name.endswith(".json") or not _HUB_NAME.fullmatch(name):
        raise OffloadError(f"{name}: no such file or folder")
    if not find_spec("transformers"):
        raise OffloadError(
            f"{name}: no such file or folder, and a name on the Hugging Face Hub needs transformers; "
            "install offloadctl[transformers], or give a config.json or a parameter count"
        )
    from offloadctl.integrations import hub_configs

    return hub_configs.fetch_config(name)


def _build(name: str, config: dict[str, Any], job: Job) -> tuple[nn.Module, str]:
    obstacle = "transformers is not installed"
    if find_spec("transformers"):
        from offloadctl.integrations import hub_configs

        if hub_configs.has_code_for(config):
            model = hub_configs.LanguageModel(config, job.attention.value, job.checkpointing)
            return model, model.origin
        obstacle = f"transformers has no model_type {config.get('model_type')!r}"
    try:
        return Decoder(shape_of_config(config), job), f"a plain decoder of its sizes, since {obstacle}"
    except ValueError as error:
        raise OffloadError(f"{name}: {obstacle}, and the config alone is not enough: {error}") from None


def _notes(config: dict[str, Any], job: Job) -> tuple[str, ...]:
    notes = []
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(positions, int) and job.sequence > positions:
        notes.append(f"The model was made for at most {positions} tokens, and may refuse {job.sequence}.")
    if config.get("quantization_config"):
        notes.append("Its quantization is ignored: every weight is trained, in the precision given.")
    return tuple(notes)
