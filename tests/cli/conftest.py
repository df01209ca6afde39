import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from offloadctl.cli.main import main
from tests.cli import logs
from tests.training import Twins

ROOT = Path(__file__).parent.parent.parent


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def error_line(self):
        """All that a failed command printed, which must be one line."""
        (line,) = self.err.splitlines()
        assert self.out == ""
        return line


@pytest.fixture
def command(capfd):
    """Runs the command in this process, which has paid for its imports: `command("plan", "--json").json`."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def start_command():
    """Starts the command in a process and group of its own, for signals, and returns its Popen."""
    children = []

    def start(*arguments, **options):
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
        line = [sys.executable, "-m", "offloadctl", *map(str, arguments)]
        children.append(subprocess.Popen(line, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes | options))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "log"
    Twins(policy={"log": path, "nvme": "off"}).step().opt.close()
    return partial(logs.record, json.loads(path.read_text()))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.jsonl"
