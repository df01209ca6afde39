"""Reads the file of a DeepSpeed configuration."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hjson  # type: ignore[import-untyped]

from offloadctl.policy.document import MAX_BYTES, DocumentError, decode
from offloadctl.policy.loader import _located
from offloadctl.policy.mistakes import SettingError

# DeepSpeed starts only with a batch size. A trainer may add that, and then the file has one of the blocks.
_KEYS = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu")
_BLOCKS = ("fp16", "bf16", "bfloat16", "offload_optimizer", "offload_param")
_FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)


@contextmanager
def mistakes_in(name: str) -> Iterator[None]:
    """Adds the file's name to the block's errors."""
    try:
        yield
    except DocumentError as error:
        raise _located(name, error.line, error) from None
    except SettingError as error:
        raise _located(name, None, error) from None


def read_text(name: str) -> str:
    try:
        with Path(name).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise DocumentError(None, f"cannot be read ({getattr(error, 'strerror', error)})") from None
    if len(data) > MAX_BYTES:
        raise DocumentError(None, "over 1 MiB, which is too large for a ds_config; is it the right file?")
    text = "\n".join(decode(data).splitlines())
    if fence := _FENCE.search(text):
        raise DocumentError(
            text.count("\n", 0, fence.start()) + 1, "remove the Markdown fence around the text"
        )
    return text


def parse(text: str) -> dict[str, Any]:
    """DeepSpeed reads Hjson, so its files may have comments and trailing commas."""
    try:
        document = hjson.loads(text, object_pairs_hook=_without_repeats)
    except hjson.HjsonDecodeError as error:
        raise DocumentError(error.lineno, f"not JSON ({error.msg})") from None
    except (RecursionError, IndexError):
        raise DocumentError(None, "not JSON (it is nested too deeply, or ends too early)") from None
    # Hjson takes nearly any text for a mapping.
    if not isinstance(document, dict) or not (
        document.keys() & _KEYS or any(isinstance(document.get(name), dict) for name in _BLOCKS)
    ):
        raise DocumentError(None, 'not a ds_config, which has keys such as "zero_optimization" at its top')
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SettingError("repeated key; keep one", (key,))
    return dict(pairs)
