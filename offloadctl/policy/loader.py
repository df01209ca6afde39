"""A Policy from whatever the user passed: a file, a mapping, a Policy or nothing."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offloadctl.errors import PolicyError
from offloadctl.policy.document import MAX_BYTES, DocumentError, line_of, parse_document
from offloadctl.policy.mistakes import SettingError, closest, describe, shorten
from offloadctl.policy.schema import Policy

PolicySource = str | os.PathLike[str] | Mapping[str, Any] | Policy | None

_MAX_SHOWN_PATH_CHARS = 300


def load_policy(source: PolicySource) -> Policy:
    """Reads and checks a policy. Every mistake is a PolicyError that says where it is and what to write."""
    if source is None:
        return Policy()
    if isinstance(source, Policy):
        return source
    if isinstance(source, Mapping):
        return Policy.model_validate(source)
    if isinstance(source, str | os.PathLike):
        return _load_file(os.fsdecode(source))
    raise PolicyError(f"{describe(source)} is not a policy; pass a YAML file's path, a mapping or a Policy")


def _load_file(name: str) -> Policy:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises for an unknown user
    try:
        document = parse_document(_read(path))
    except DocumentError as error:
        raise _located(name, error.line, error) from None
    try:
        return Policy.model_validate({} if document is None else document, context=path.absolute().parent)
    except SettingError as error:
        raise _located(name, line_of(document, error.key) or 1, error) from None


def _located(name: str, line: int | None, error: PolicyError) -> PolicyError:
    where = shorten(name, _MAX_SHOWN_PATH_CHARS) or "''"
    return PolicyError(f"{where}:{line}: {error}" if line else f"{where}: {error}")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise DocumentError(None, _explain_unreadable(path, error)) from None
    if len(data) > MAX_BYTES:
        raise DocumentError(None, "over 1 MiB, which is too large for a policy; is it the right file?")
    return data


def _explain_unreadable(path: Path, error: OSError | ValueError) -> str:
    if isinstance(error, IsADirectoryError):
        return "a folder, not a file; pass the path of a YAML file"
    if any(sign in str(path) for sign in ("\n", ": ", "{")):
        return "this looks like YAML text, but a string is a file's path; pass yaml.safe_load(text) instead"
    if not isinstance(error, FileNotFoundError):
        return f"cannot be read ({getattr(error, 'strerror', error)}); check the path and its permissions"
    match = closest(path.name, [sibling.name for sibling in path.parent.glob("*.y*ml")])
    if match:
        return f"no such file; did you mean {shorten(str(path.with_name(match)), _MAX_SHOWN_PATH_CHARS)}?"
    if path.is_absolute():
        return "no such file; check the path"
    return f"no such file; a relative path starts at {Path.cwd()}"
