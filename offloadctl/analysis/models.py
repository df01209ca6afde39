"""Finds what the user calls a model: a parameter count, a config.json, its folder or a name on the Hub."""

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from offloadctl.errors import OffloadError
from offloadctl.units import MiB

_COUNT = re.compile(r"([0-9][0-9_,]{0,24}(?:\.[0-9]{1,12})?(?:e[0-9]{1,2})?)\s*([kmbt]?)", re.IGNORECASE)
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BUILTIN = "builtin:"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LARGEST_CONFIG_BYTES = 16 * MiB


@dataclass(frozen=True)
class Model:
    name: str
    count: int | None = None
    """Of a built-in Llama's parameters. Any other model has a config."""
    config: dict[str, Any] = field(default_factory=dict)

    def size(self, *keys: str) -> int | None:
        """The first of these that the config has for text."""
        parts = (self.config.get("text_config"), self.config.get("decoder"), self.config)
        values = (part.get(key) for part in parts if isinstance(part, dict) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    @property
    def longest_sequence(self) -> int | None:
        return self.size("max_position_embeddings", "n_positions", "max_target_positions")


def find_model(name: str) -> Model:
    """Reads no weights, and runs none of a model's own code."""
    if not name.strip():
        raise OffloadError("the model's name is empty")
    if count := builtin_count(name):
        return Model(name, count)
    return Model(name, config=_read_config(Path(name)) if Path(name).exists() else _fetch_config(name))


def builtin_count(name: str) -> int | None:
    """The parameters of `7B` or `builtin:7B`."""
    count = _COUNT.fullmatch(name.strip().removeprefix(_BUILTIN))
    if not name.startswith(_BUILTIN) and (count is None or Path(name).exists()):
        return None
    if count and "," in count[1] and not re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", count[1]):
        raise OffloadError(f"{name} is ambiguous; write decimals with a point, as in 1.5B")
    parameters = int(Decimal(re.sub("[_,]", "", count[1])) * _COUNT_UNITS[count[2].lower()]) if count else 0
    if not 10**6 <= parameters <= 10**13:
        raise OffloadError(f"{name}: a parameter count is from 1M to 10T, such as 125M or 7B")
    return parameters


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def _read_config(path: Path) -> dict[str, Any]:
    if path.is_dir() and not (path := path / "config.json").is_file():
        raise OffloadError(f"{path.parent} holds no model: it has no config.json")
    with path.open("rb") as file:
        content = file.read(_LARGEST_CONFIG_BYTES + 1)
    if len(content) > _LARGEST_CONFIG_BYTES:
        raise OffloadError(f"{path}: is too large for a model's config.json; name the model's folder")
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise OffloadError(f"{path}: is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise OffloadError(f"{path}: is not a model's config, which is a JSON object")
    return config


def _fetch_config(name: str) -> dict[str, Any]:
    if name.endswith(".json") or not _HUB_NAME.fullmatch(name):
        raise OffloadError(f"{name}: no such file or folder")
    if not has_transformers():
        raise OffloadError(
            f"{name}: no such file or folder, and a name on the Hugging Face Hub needs transformers; "
            "pip install transformers, or give a parameter count"
        )
    from offloadctl.integrations import hub

    return hub.fetch_config(name)
