"""Reading one value: a word, a number or a path.

A file gives every value as text and a mapping gives Python values. Both mean the same here.
"""

import numbers
import os
import re
import string
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from offloadctl.policy.mistakes import SettingError, closest, describe, either, shorten

_T = TypeVar("_T")

AUTO = "auto"
ON = ("on", "yes", "true")
OFF = ("off", "no", "false", "none")
_MAX_PATH_CHARS = 4095
_MAX_FOLDERS = 64
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
# "/a,/b", "/a:/b", "s3://b" and "C:\b" are legal names on Linux, but never the folder that was meant.
_NOT_ONE_PATH = re.compile(r"[,:;\s]/|[,:;] ?~|^[A-Za-z]:\\")


def word(value: object) -> str | None:
    """`value` as a lower-case word. Every spelling of a boolean becomes "on" or "off"."""
    if not isinstance(value, str | bool):
        return None
    text = (str(value) if isinstance(value, bool) else value).strip().lower()
    # "none" stays apart: as the disk's limit it means no limit, and "off" means no disk.
    return "on" if text in ON else "off" if text in OFF and text != "none" else text


def is_off(value: object) -> bool:
    return word(value) in OFF


def read_flag(value: object) -> bool:
    if word(value) == "on":
        return True
    if is_off(value):
        return False
    raise SettingError(f"{describe(value)} is not understood; write true or false")


def read_choice(value: object, choices: Collection[str]) -> str:
    text = (word(value) or "").replace("-", "_")
    if text in choices:
        return text
    match = closest(text, choices)
    advice = f"did you mean `{match}`?" if match else f"write {either(choices)}"
    raise SettingError(f"{describe(value)} is not understood; {advice}")


def read_number(value: object, parse: Callable[[str], _T]) -> _T:
    """Applies one of the parsers in `units` to text or to a Python number."""
    try:
        return parse(str(value) if isinstance(value, str | numbers.Number) else "")
    except ValueError as error:
        raise SettingError(f"{describe(value)} {error}") from None


def read_path(value: object, base: Path | None) -> Path:
    """An absolute path, with `~` and variables expanded. `base` None is the working directory."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise SettingError(f"{describe(value)} is not a path; write it as text, such as ~/swap")
    if word(value) in (*ON, *OFF, AUTO):
        raise SettingError(f"{describe(text)} is not a path; write one, or ./{text.strip()} if so named")
    if text.startswith(tuple(_CURLY_QUOTES)):
        raise SettingError(f"{describe(text)} is in curly quotes; use straight ones, or none")
    expanded = _expand_variables(text)
    if not expanded.strip() or len(expanded) > _MAX_PATH_CHARS or re.search(r"[\x00-\x1f]", expanded):
        raise SettingError(f"{describe(text)} is not a usable path; write one such as ~/swap")
    if _NOT_ONE_PATH.search(expanded):
        raise SettingError(f"{describe(expanded)} is not one local path; write several folders as [/a, /b]")
    try:
        path = Path(expanded).expanduser()
    except RuntimeError:
        raise SettingError(f"{describe(text)} names no home folder; write ~/name or a full path") from None
    path = (base / path if base else path).absolute()
    # Dropping ".." from the text alone would go wrong after a symbolic link.
    return Path(os.path.realpath(path)) if ".." in path.parts else path


def spell_path(path: Path) -> str:
    """Text that `read_path` reads as exactly `path`."""
    return str(path).replace("$", "$$")


def read_folders(value: object, base: Path | None) -> tuple[Path, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > _MAX_FOLDERS:
        raise SettingError(f"has {len(items)} folders; list at most {_MAX_FOLDERS}, one for each disk")
    folders: dict[str, Path] = {}
    for index, item in enumerate(items):
        try:
            folder = read_path(item, base)
        except SettingError as error:
            raise error.under(index) from None
        real = os.path.realpath(folder)
        if real in folders:
            raise SettingError(f"{describe(real)} is listed twice; list each folder once", (index,))
        folders[real] = folder
    return tuple(folders.values())


def _expand_variables(text: str) -> str:
    if len(text) > _MAX_PATH_CHARS:
        raise SettingError(
            f"{describe(text)} is too long for a path; the most is {_MAX_PATH_CHARS} characters"
        )
    # An empty variable counts as unset: it would turn $SCRATCH/swap into /swap.
    variables = {name: value for name, value in os.environ.items() if value}
    try:
        return string.Template(text).substitute(variables)
    except KeyError as error:
        name = shorten(error.args[0])
        raise SettingError(f"${name} is not set, or is empty; export it, or write the path out") from None
    except ValueError:
        raise SettingError(
            f"{describe(text)} has a stray $; write $NAME or ${{NAME}}, or $$ for a dollar sign"
        ) from None
