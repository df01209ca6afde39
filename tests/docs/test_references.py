"""What the manual points to exists, and what users can call is in the manual."""

import dataclasses
import re
import shlex
from itertools import takewhile

import pytest
import torch
import typer.main

import offloadctl
from offloadctl.cli.main import app
from tests.docs import pages
from tests.docs.pages import MANUAL, ROOT

each_page = pytest.mark.parametrize("page", MANUAL)
_PROJECT_FILE = re.compile(r"(?<![\w/])(?:benchmarks|configs|docs|examples|tests)/[\w/.-]*\w")


def sources():
    folders = ("offloadctl", "benchmarks", "configs", "examples", "tests", ".ci")
    return [
        path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")
    ]


def command_lines(page):
    blocks = [sample for sample in pages.samples(page) if sample.language in ("sh", "console")]
    return [command.line for block in blocks for command in block.commands()] + pages.code_spans(page)


@pytest.mark.parametrize("page", [*MANUAL, "CHANGELOG.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return not target.exists() or (anchor and anchor not in pages.anchors(target))

    assert [link for link in pages.links(page) if "://" not in link and is_broken(link)] == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {link.partition("#")[0] for link in pages.links("README.md")} == {"README.md"}


@each_page
def test_the_files_that_a_page_names_exist(page):
    named = [name for line in command_lines(page) for name in _PROJECT_FILE.findall(line)]
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_pages_that_the_source_names_exist():
    named = {name for path in sources() for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert named <= set(MANUAL)


def test_no_message_has_offloadctl_installed_from_an_index():
    advice = re.compile(r"pip install\W+offloadctl")
    assert [path for path in sources() if advice.search(path.read_text())] == []


@each_page
def test_the_commands_have_the_options_that_a_page_gives_them(page):
    """Also in running text, and in commands that cannot run here."""
    for line in command_lines(page):
        if not (found := re.match(r"(?:srun )?offloadctl (.*)", line)):
            continue
        command, words = typer.main.get_command(app), shlex.split(found[1], comments=True)
        while words and not words[0].startswith("-") and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts} | {"--help"}
        given = {word.partition("=")[0] for word in takewhile("--".__ne__, words) if word.startswith("-")}
        assert given <= known, line


def test_the_reference_has_every_public_name():
    methods = set(vars(offloadctl.AdaptiveOffload)) - set(dir(torch.optim.Optimizer)) - {"defaults"}
    fields = {field.name for field in dataclasses.fields(offloadctl.Stats)}
    public = {name for name in {*offloadctl.__all__, *methods, *fields} if not name.startswith("_")}
    spans = pages.code_spans("docs/api.md") + pages.code_spans("docs/errors.md")
    assert public - set(re.findall(r"\w+", " ".join(spans))) - {"param_groups"} == set()


def test_the_messages_that_the_page_of_errors_quotes_are_the_products():
    source = " ".join(path.read_text() for path in (ROOT / "offloadctl").rglob("*.py"))
    joined = re.sub(r'"\s+f?"', "", source)
    rows = re.findall(r"^\| `([^`]* [^`]*)` \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert rows
    assert [message for message in rows if message not in joined] == []
