"""A YAML file to dicts, lists and strings that remember their lines, with bounded work.

Scalars stay text, and the schema reads each as its key requires. YAML 1.1's own typing would make 010 eight,
1:30 ninety, and a folder named 2024-01-01 a date.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from offloadctl.errors import PolicyError
from offloadctl.policy.mistakes import KeyPath, SettingError, describe, shorten
from offloadctl.units import MiB

MAX_BYTES = MiB
# A policy with every key has about a hundred tokens and is three levels deep.
_MAX_TOKENS = 5_000
_MAX_DEPTH = 16

_PARSER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_NULLS = ("", "~", "null", "Null", "NULL")
_CORE_TAG = "tag:yaml.org,2002:"
_TAGS = (None, "!", *(_CORE_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")))
# Text pasted from a web page has spaces that YAML takes for letters, and it then fails on some other line.
_FALSE_SPACE = re.compile(r"^ *(?:-|\w+:)?([\xa0\u2000-\u200b\u202f\u3000])", re.MULTILINE)


class DocumentError(PolicyError):
    """A mistake in the YAML itself."""

    def __init__(self, line: int | None, reason: str, key: KeyPath = ()) -> None:
        super().__init__(str(SettingError(reason, key)))
        self.line = line


class _Mapping(dict[str, object]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class _Sequence(list[object]):
    def __init__(self) -> None:
        self.lines: dict[int, int] = {}


class _Decoder(yaml.reader.Reader):
    """The library's own decoding, as a step apart, because messages quote the text and count its lines."""

    def check_printable(self, data: str) -> None:
        """Left to the parser."""


def decode(data: bytes) -> str:
    try:
        return str(_Decoder(data).buffer).removeprefix("\ufeff").removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = data[: error.position].decode(error.encoding).count("\n") + 1
        raise DocumentError(line, f"not {error.encoding.upper()} text; save the file as UTF-8") from None


def parse_document(data: bytes) -> object:
    """The one document in `data`, or None if there is none."""
    text = decode(data)
    if space := _FALSE_SPACE.search(text):
        reason = (
            f"U+{ord(space[1]):04X}, a non-breaking or other special space; replace it with a plain space"
        )
        raise DocumentError(text.count("\n", 0, space.start()) + 1, reason)
    try:
        # Counted first, because the parser is quadratic in some tokens that never become events.
        for token in itertools.islice(yaml.scan(text, _PARSER), _MAX_TOKENS, _MAX_TOKENS + 1):
            raise DocumentError(
                _line(token), "far too many entries or levels for a policy; is it the right file?"
            )
        return _Builder(yaml.parse(text, _PARSER)).build_document()
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        reason = f"the control character U+{error.character:04X} is not allowed; save the file as UTF-8 text"
        raise DocumentError(line, reason) from None


def line_of(document: Any, key: KeyPath) -> int | None:
    """The line of `key`, or else of its nearest parent that the document holds."""
    line = None
    for part in key:
        if part not in getattr(document, "lines", ()):
            break
        line, document = document.lines[part], document[part]
    return line


class _Builder:
    """Builds values from parser events. An alias shares its anchor's value, and is only counted in full."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[object, int]] = {}
        self._expanded_bytes = 0

    def build_document(self) -> object:
        document = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._build(next(self._events), (), 0)
                if value is None:
                    continue
                if document is not None:
                    raise DocumentError(_line(event), "a second document starts here; remove the --- line")
                document = value
        return document

    def _build(self, event: Any, key: KeyPath, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._follow_alias(event, key)
        if depth > _MAX_DEPTH:
            raise DocumentError(_line(event), "nested too deeply; a policy has three levels at most", key[:2])
        if event.tag not in _TAGS:
            raise DocumentError(
                _line(event), f"the tag {describe(event.tag)} is not supported; remove it", key[:2]
            )
        start_bytes = self._expanded_bytes
        self._expanded_bytes += 1
        self._anchors.pop(event.anchor, None)
        value: object
        if isinstance(event, yaml.ScalarEvent):
            self._expanded_bytes += len(event.value.encode(errors="replace"))
            is_null = event.tag == f"{_CORE_TAG}null" or (event.implicit[0] and event.value in _NULLS)
            value = None if is_null else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._build_sequence(key, depth + 1)
        else:
            value = self._build_mapping(key, depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._expanded_bytes - start_bytes
        return value

    def _follow_alias(self, event: yaml.AliasEvent, key: KeyPath) -> object:
        # An anchor is only known once its value is complete, which rules out recursion too.
        if event.anchor not in self._anchors:
            name = shorten(str(event.anchor))
            reason = f"*{name} is not defined, or is inside its own anchor; define &{name} before this"
            raise DocumentError(_line(event), reason, key[:2])
        value, size = self._anchors[event.anchor]
        self._expanded_bytes += size
        if self._expanded_bytes > MAX_BYTES:
            raise DocumentError(
                _line(event), "aliases expand the file past 1 MiB; use fewer of them", key[:2]
            )
        return value

    def _children(self) -> Iterator[yaml.Event]:
        return itertools.takewhile(lambda event: not isinstance(event, yaml.CollectionEndEvent), self._events)

    def _build_sequence(self, key: KeyPath, depth: int) -> _Sequence:
        sequence = _Sequence()
        for event in self._children():
            sequence.lines[len(sequence)] = _line(event)
            sequence.append(self._build(event, key, depth))
        return sequence

    def _build_mapping(self, key: KeyPath, depth: int) -> _Mapping:
        mapping = _Mapping()
        for event in self._children():
            name, line = self._build(event, key, depth), _line(event)
            if not isinstance(name, str):
                raise DocumentError(line, f"{describe(name)} is not a key; write `name: value`", key[:2])
            if name in mapping:
                reason = f"repeated key; merge it with the one on line {mapping.lines[name]}"
                raise DocumentError(line, reason, (*key[:2], name))
            mapping[name] = self._build(next(self._events), (*key, name), depth)
            mapping.lines[name] = line
        if "<<" in mapping:
            _merge(mapping, key)
        return mapping


def _merge(mapping: _Mapping, key: KeyPath) -> None:
    sources, line = mapping.pop("<<"), mapping.lines.pop("<<")
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, _Mapping):
            raise DocumentError(
                line, f"<< cannot merge {describe(source)}; give it an alias of a mapping", key[:2]
            )
        for name, value in source.items():
            mapping.setdefault(name, value)
            mapping.lines.setdefault(name, source.lines[name])


def _line(item: Any) -> int:
    return int(item.start_mark.line) + 1


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> DocumentError:
    mark = error.problem_mark or error.context_mark
    lines = text.splitlines()
    # An unclosed quote or bracket, or a missing colon, is only noticed further on.
    if error.context_mark and any(kind in str(error.context) for kind in ("quoted", "flow", "simple key")):
        mark = error.context_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    source = lines[index]
    if "\t" in source:
        advice = "use spaces, not tabs"
    elif source.startswith("```"):
        advice = "remove the Markdown fence around the text"
    elif "${" in source:
        advice = "inside [...] or {...}, put a path with ${NAME} in quotes"
    else:
        advice = "check the indentation, the space after each colon, and that quotes and brackets are closed"
    problem = shorten(str(error.problem))
    return DocumentError(index + 1, f"{describe(source.strip(' '))} is not valid YAML ({problem}); {advice}")
