"""Causal language models by their Hugging Face name or folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from offloadctl.errors import OffloadError

# In transformers' own order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise OffloadError(
            f"Hugging Face models need {error.name}: pip install 'offloadctl[transformers]'"
        ) from error
    transformers.logging.set_verbosity_error()
    # They would draw over the caller's own.
    transformers.logging.disable_progress_bar()
    return transformers


@dataclass(frozen=True)
class HubModel:
    name: str
    trust_remote_code: bool = False
    random_weights: bool = False
    """Then only the config is read."""

    def skeleton(self, sequence: int) -> Any:
        """The model on the meta device. Whatever `load` needs is downloaded by the time this returns."""
        self._check_folder()
        with self._explained():
            config = self._config(local_files_only=False)
            context = getattr(config.get_text_config(), "max_position_embeddings", None)
            if context and 0 < context < sequence:
                raise OffloadError(f"{self.name} takes at most {context} tokens a sequence, not {sequence}")
            if not self.random_weights:
                self._fetch_weights()
            with torch.device("meta"):
                return self._random(config)

    def load(self, dtype: torch.dtype) -> Any:
        """In training mode, and without the network."""
        if self.random_weights:
            return self._random(self._config(local_files_only=True), dtype=dtype).train()
        loader, trust = _transformers().AutoModelForCausalLM, self.trust_remote_code
        return loader.from_pretrained(
            self.name, dtype=dtype, trust_remote_code=trust, local_files_only=True
        ).train()

    def _config(self, **options: object) -> Any:
        loader = _transformers().AutoConfig
        return loader.from_pretrained(self.name, trust_remote_code=self.trust_remote_code, **options)

    def _fetch_weights(self) -> None:
        """from_pretrained cannot download them without also loading them."""
        from safetensors import safe_open

        for path in self._weight_files():
            if path.endswith(".safetensors"):
                safe_open(path, "pt")  # Refuses one that was cut short.

    def _weight_files(self) -> list[str]:
        hub = _transformers().utils.hub
        for name in _WEIGHT_FILES:
            if path := hub.cached_file(self.name, name, _raise_exceptions_for_missing_entries=False):
                return (
                    hub.get_checkpoint_shard_files(self.name, path)[0] if name.endswith(".json") else [path]
                )
        raise OffloadError(f"{self.name} has no weights; pass --random-weights to go by its config alone")

    def _random(self, config: Any, **options: object) -> Any:
        loader = _transformers().AutoModelForCausalLM
        return loader.from_config(config, trust_remote_code=self.trust_remote_code, **options)

    def _check_folder(self) -> None:
        path = Path(self.name)
        if path.is_dir():
            if not (path / "config.json").is_file():
                raise OffloadError(f"{self.name} holds no model: it has no config.json")
        elif path.exists():
            raise OffloadError(f"{self.name} is a file; name the model's folder")
        elif self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise OffloadError(f"{self.name}: no such folder")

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
