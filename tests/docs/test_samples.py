"""Runs each page's samples and commands in order, in one folder, as its reader would."""

import ast
import json
import re
import shutil
import subprocess
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from offloadctl import load_policy
from tests.docs import pages
from tests.docs.pages import MANUAL, ROOT
from tests.integrations.ranks import Launcher

# tests/cli/test_plan.py runs their console blocks at full size, and compares the figures too.
PLANS = ("docs/plan.md", "docs/cases.md")
# Appended to the first command that matches, since a later option wins.
SMALLER = {
    "offloadctl bench io": "--size 16MiB --rounds 1",
    "offloadctl bench": "--model 1M --sequence 8 --steps 1 --modes adaptive",
    "python examples/pressure.py": "--width 1024 --steps 4",
}
_FIGURE = re.compile(r"\d[\d,.]*(e-\d+)?( ?([KMGT]iB|B)\b)?")


@pytest.fixture(scope="module")
def forks():
    with Launcher("tests.docs.reader", TOKENIZERS_PARALLELISM="false", PYTHONPATH=str(ROOT)) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def models(forks, module_folder):
    forks.run("create_models", 1, folder=module_folder)
    return module_folder


@pytest.fixture
def clone(models, swap_folder):
    """Its root also has the examples, which stand for the reader's own files."""
    root = swap_folder.parent / "clone"
    for folder in (root, root / "examples"):
        shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
        for link in (ROOT / "configs", *models.iterdir()):
            (folder / link.name).symlink_to(link)
    return root


def shows(printed, shown):
    """Whether that line was printed, but for its figures and what "..." leaves out."""
    printed, shown = (" ".join(_FIGURE.sub("N", text).split()) for text in (printed, shown))
    return re.search(".*".join(re.escape(part.strip()) for part in shown.split("...")), printed)


def check_install(arguments):
    """The tests run on what it installs. test_packaging.py installs the project itself."""
    for argument in arguments:
        if argument.startswith("."):
            extras = Requirement(argument.replace(".", "offloadctl", 1)).extras
            assert extras <= set(metadata.metadata("offloadctl").get_all("Provides-Extra"))
        elif argument != "--no-deps":
            requirement = Requirement(argument)
            assert requirement.name != "offloadctl", "it is not on PyPI"
            assert metadata.version(requirement.name) in requirement.specifier


class Terminal:
    def __init__(self, forks, folder):
        self.forks, self.folder, self.variables, self.is_capped = forks, folder, {}, False

    def follow(self, sample):
        if sample.file_name:
            (self.folder / sample.file_name).write_text(sample.text)
        match sample.language:
            case "python":
                ast.parse(sample.text, sample.place)
                if sample.can_run:
                    self.forks.run("run_python", 1, code=sample.text, place=sample.place, folder=self.folder)
            case "sh" | "console":
                for command in sample.commands():
                    self._enter(command)
            case "yaml":
                (self.folder / "sample.yaml").write_text(sample.text)
                load_policy(self.folder / "sample.yaml")
            case "json":
                json.loads(sample.text)
            case language:
                assert language in ("text", "mermaid"), sample.place

    def _enter(self, command):
        subprocess.run(["bash", "-n", "-c", command.line], check=True)
        match command.words:
            case ["cd", folder]:
                self.folder = (self.folder / folder).resolve(strict=True)
            case ["export", assignment]:
                self.variables.update([assignment.split("=")])
            case ["ulimit", "-S", "-d", limit]:
                self.is_capped = limit != "unlimited"
            case ["pip", "install", *arguments]:
                check_install(arguments)
            case ["make", *_]:
                subprocess.run([*command.words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
            case _ if command.can_run:
                self._run(command)

    def _run(self, command):
        smaller = next((more for start, more in SMALLER.items() if command.line.startswith(start)), "")
        state = dict(folder=self.folder, variables=self.variables, is_capped=self.is_capped)
        [(code, printed)] = self.forks.run("run_command", 1, words=command.words + smaller.split(), **state)
        story = f"$ {command.line}\n{printed}"
        assert bool(code) == command.fails, story
        assert [line for line in command.printed if not shows(printed, line)] == [], story
        if command.words[:2] == ["offloadctl", "run"]:
            assert "offloadctl: wrapped" in printed, story


@pytest.mark.parametrize("page", [page for page in MANUAL if pages.samples(page)])
def test_a_page_can_be_followed(forks, clone, page):
    terminal = Terminal(forks, clone)
    for sample in pages.samples(page):
        if not (page in PLANS and sample.language == "console"):
            terminal.follow(sample)
