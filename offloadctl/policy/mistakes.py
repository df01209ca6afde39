"""Saying what is wrong with a setting, in a message of bounded length, and what was probably meant."""

import difflib
from collections.abc import Collection, Mapping

from offloadctl.errors import PolicyError

KeyPath = tuple[str | int, ...]

_MAX_SHOWN_CHARS = 80

# What other tools call our keys and choices.
_SYNONYMS = {
    synonym: ours
    for ours, synonyms in {
        "gpu": "cuda vram device",
        "cpu": "ram host memory mem",
        "nvme": "disk ssd swap storage",
        "limit": "max maximum budget size cap max_memory memory_limit",
        "node_limit": "node node_budget shared_limit total_limit",
        "reserve": "headroom margin free",
        "path": "dir dirs directory folder folders",
        "engine": "backend",
        "log": "logging log_file log_path",
        "compute": "gpu",
    }.items()
    for synonym in synonyms.split()
}


class SettingError(PolicyError):
    """A mistake that knows its key, so that the loader can add the file and the line."""

    def __init__(self, reason: str, key: KeyPath = ()) -> None:
        super().__init__(reason, key)
        self.reason = reason
        self.key = key

    def under(self, parent: str | int) -> "SettingError":
        return SettingError(self.reason, (parent, *self.key))

    def __str__(self) -> str:
        names = ".".join(shorten(part) for part in self.key if isinstance(part, str))
        return f"{names}: {self.reason}" if names else self.reason


def shorten(text: str, max_chars: int = _MAX_SHOWN_CHARS) -> str:
    """`text` cut to length, with line breaks and invisible characters made visible."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: max_chars + 1])
    return shown if len(shown) <= max_chars else f"{shown[:max_chars]}..."


def describe(value: object) -> str:
    """A value as the subject of a message. Containers are only named, as they may be huge."""
    if isinstance(value, str):
        return f"'{shorten(value)}'"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None:
        return "an empty value"
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 128):
        return str(value)
    return f"a value of type {type(value).__name__}"


def either(choices: Collection[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def closest(word: str, choices: Collection[str]) -> str | None:
    word = word[:_MAX_SHOWN_CHARS].strip().lower().replace("-", "_")
    if _SYNONYMS.get(word) in choices:
        return _SYNONYMS[word]
    return next(iter(difflib.get_close_matches(word, choices, n=1)), None)


def unknown_key(key: object, known: Collection[str], layout: Mapping[str, Collection[str]]) -> SettingError:
    """The error for a `key` that is not among `known`. `layout` gives the keys under each top-level key."""
    listing = f"the keys here are {', '.join(known)}"
    if not isinstance(key, str):
        return SettingError(f"{describe(key)} is not a key; {listing}")
    return SettingError(f"unknown key; {_advise(key[:_MAX_SHOWN_CHARS], known, layout) or listing}", (key,))


def _advise(key: str, known: Collection[str], layout: Mapping[str, Collection[str]]) -> str | None:
    if ":" in key or "=" in key:
        return "put a colon and a space between a key and its value"
    if key[:1].isdigit():
        return "inside {...} a comma ends a value, so write numbers as 4.5GB or 4_500MB"
    word = key.strip().lower().replace("-", "_")
    for section, names in layout.items():
        for name in names:
            if word in (f"{section}.{name}", f"{section}_{name}"):
                return f"nest it, as in `{section}: {{{name}: ...}}`"
    # An exact name from elsewhere says more than a near miss from here.
    if word not in known and (advice := _where_it_belongs(word, layout)):
        return advice
    if match := closest(word, known):
        return f"did you mean `{match}`?"
    everywhere = [*layout, *(name for names in layout.values() for name in names)]
    match = closest(word, everywhere)
    return _where_it_belongs(match, layout) if match else None


def _where_it_belongs(name: str, layout: Mapping[str, Collection[str]]) -> str | None:
    if name in layout:
        return f"`{name}` belongs at the top level, without indentation"
    sections = [section for section, names in layout.items() if name in names]
    if not sections:
        return None
    example = "cpu" if "cpu" in sections else sections[0]
    return f"`{name}` belongs under {either(sections)}, as in `{example}: {{{name}: ...}}`"
