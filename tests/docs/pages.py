"""Reads the manual: its samples, its commands and its links.

A sample that cannot run in CI says why in a comment that starts with "needs" or "takes", such as
`# needs a GPU`. A command that is meant to fail has a comment that starts with "fails".
"""

import re
import shlex
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent.parent
MANUAL = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
_CANNOT_RUN = re.compile(r"# (needs|takes) ")


@dataclass
class Command:
    line: str
    printed: list[str] = field(default_factory=list)

    @property
    def words(self):
        """Without a redirection of its output."""
        return list(takewhile(">".__ne__, shlex.split(self.line, comments=True)))

    @property
    def can_run(self):
        return not _CANNOT_RUN.search(self.line)

    @property
    def fails(self):
        return "# fails" in self.line


@dataclass
class Sample:
    place: str
    language: str
    text: str

    @property
    def can_run(self):
        return not _CANNOT_RUN.match(self.text)

    @property
    def file_name(self):
        """Of a sample that the reader is to save, which starts with that name as a comment."""
        return (match := re.match(r"# (\S+\.\w+)\n", self.text)) and match[1]

    def commands(self):
        commands = []
        for line in filter(str.strip, self.text.replace("\\\n", "").splitlines()):
            if self.language == "sh" or line.startswith("$ "):
                commands.append(Command(line.removeprefix("$ ")))
            else:
                commands[-1].printed.append(line)
        return commands


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def samples(page):
    fences = (token for token in _tokens(page) if token.type in ("fence", "code_block"))
    return [Sample(f"{page}:{token.map[0] + 1}", token.info, token.content) for token in fences]


def code_spans(page):
    return [token.content for token in _inline(page, "code_inline")]


def links(page):
    marked_up = [token.attrs["href"] for token in _inline(page, "link_open")]
    pictures = [token.attrs["src"] for token in _inline(page, "image")]
    return marked_up + pictures + re.findall(r'<img src="([^"]+)"', (ROOT / page).read_text())


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    headings = (
        tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
