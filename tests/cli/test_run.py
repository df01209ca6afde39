"""`offloadctl run` and `enable`, as far as they need no framework."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from offloadctl import load_policy
from offloadctl.integrations.launcher import environment
from tests.cli.conftest import ROOT
from tests.long import long

PYTHON = sys.executable
PROGRAMS = Path(__file__).with_name("run_programs.py")
MODULES = "import sys; print(*sys.modules)"


def finished(child, stdin=None):
    out, err = child.communicate(stdin, timeout=300)
    return child.returncode, out, err


def lines_of_ours(err):
    return [line.removeprefix("offloadctl: ") for line in err.splitlines() if line.startswith("offloadctl: ")]


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text("placement: {nvme: 100%}\nnvme: {path: 'a \"b\" $$c;d'}\n")
    return tmp_path / "policy.yaml"


@pytest.mark.parametrize("prefix", [["--"], [], ["--policy", "configs/adaptive.yaml", "--"]])
def test_arguments_streams_and_the_exit_code_pass_through(start_command, prefix):
    script = 'cat; echo "$@" >&2; exit 7'
    line = ["sh", "-c", script, "sh", "--policy", "--", "-h", "a  b"]
    child = start_command("run", *prefix, *line, stdin=subprocess.PIPE, cwd=ROOT)
    assert finished(child, "in") == (7, "in", "--policy -- -h a  b\n")


def test_signals_reach_the_command_and_none_is_ignored(start_command):
    child = start_command("run", "--", "sh", "-c", "echo $$; grep SigIgn /proc/$$/status; exec sleep 300")
    bare = subprocess.check_output(["sh", "-c", "grep SigIgn /proc/$$/status"], text=True)
    assert (int(child.stdout.readline()), child.stdout.readline()) == (child.pid, bare)
    child.terminate()
    assert finished(child) == (-signal.SIGTERM, "", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (["--policy", "bad.yaml", "--", "touch", "ran"], "bad.yaml:1: cpu.limt: unknown key"),
        (["--policy", "none.yaml", "--", "touch", "ran"], "none.yaml: no such file"),
        (["--"], "no command to run"),
        (["--", "no-such-command"], "cannot run no-such-command: no such command on PATH"),
        (["--", "train.py"], "offloadctl run -- python train.py"),
        (["--", "./bad.yaml"], "cannot run ./bad.yaml: Permission denied"),
        (["--", "./orphan"], "the interpreter on its #! line is missing"),
        (["--", "A=1", "touch", "ran"], "set variables before the prefix"),
        (["--", "touch ran"], "without quotes"),
    ],
)
def test_a_mistake_is_one_line_and_nothing_runs(start_command, tmp_path, line, message):
    (tmp_path / "bad.yaml").write_text("cpu: {limt: 4GiB}")
    (tmp_path / "train.py").touch()
    (tmp_path / "orphan").write_text("#!/no/such/shell")
    (tmp_path / "orphan").chmod(0o755)
    code, out, err = finished(start_command("run", *line, cwd=tmp_path))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "ran").exists()


def test_a_python_that_imports_no_framework_is_as_it_was(start_command):
    code = f"{MODULES}; print(*sys.path)"
    bare = subprocess.check_output(
        [PYTHON, "-c", code], text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    _, out, err = finished(start_command("run", "--", PYTHON, "-c", code))
    assert ([sorted(line.split()) for line in out.splitlines()], err) == (
        [sorted(line.split()) for line in bare.splitlines()],
        "",
    )


def test_without_a_policy_the_command_does_not_wait_for_the_other_commands_imports():
    line = [PYTHON, "-X", "importtime", "-m", "offloadctl", "run", "--", "true"]
    err = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "offloadctl.integrations.launcher.command" in loaded
    assert not loaded & {"typer", "pydantic", "wrapt", "psutil", "torch"}


@pytest.fixture
def other_python(tmp_path):
    """It has no packages but a made-up torch."""
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "torch.py").write_text("import sys; is_hooked = 'wrapt' in sys.modules")
    return tmp_path / "env/bin/python", packages


def test_the_users_sitecustomize_still_runs_once_also_under_a_second_prefix(start_command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs'); mark = 1")
    code = "import sitecustomize, sys; print(sitecustomize.mark, sys.meta_path[0].__class__.__name__)"
    script = f'PYTHONPATH=$PYTHONPATH:{tmp_path} exec "$0" -m offloadctl run -- "$0" -c "$1"'
    child = start_command("run", "--", "sh", "-c", script, PYTHON, code)
    assert finished(child) == (0, "theirs\ntheirs\n1 _Trigger\n", "")


@pytest.mark.parametrize("start", ['PYTHONPATH=. "$0"', 'unset PYTHONPATH; "$0"', '"$0" -I', '"$0"'])
def test_the_path_file_reaches_a_python_that_has_lost_pythonpath(start_command, other_python, start):
    python, packages = other_python
    (packages / "installed.pth").write_text("\n".join([str(ROOT), *sys.path]))
    shutil.copy(ROOT / "offloadctl.pth", packages)
    (packages / "sitecustomize.py").write_text("print('theirs')")
    code = "import sys, torch; print(torch.is_hooked, [each for each in sys.path if 'startup' in each])"
    line = ["sh", "-c", f'{start} -c "$1"', python, code]
    status, out, _ = finished(start_command("run", "--", *line, cwd=packages))
    assert (status, out.replace("theirs\n", "")) == (0, "True []\n")
    assert out == subprocess.check_output(line, cwd=packages, text=True).replace("False", "True")


def test_a_python_without_offloadctl_works_and_warns_only_once_it_imports_torch(start_command, other_python):
    python, packages = other_python
    # Without the checkout, which the fixture has put last.
    line = ["run", "--", "sh", "-c", 'PYTHONPATH=${PYTHONPATH%:*} "$0" -c "$1"', python]
    code = "try: import torch\nexcept ImportError: print('none')\nelse: print(torch.is_hooked)"
    status, out, err = finished(start_command(*line, code, cwd=packages))
    assert (status, out, err.count("\n")) == (0, "False\n", 1)
    assert f"WARNING: nothing that {python} trains is offloaded" in err
    (packages / "torch.py").unlink()
    assert finished(start_command(*line, code, cwd=packages)) == (0, "none\n", "")


def test_the_variables_survive_deepspeeds_way_of_forwarding_them(policy, monkeypatch):
    variables = environment.variables(loaded := load_policy(policy))
    exports = "".join(
        f'export {name}="{value}"; ' for name, value in variables.items() if name[:6] == "PYTHON"
    )
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    arrived = json.loads(subprocess.check_output(["sh", "-c", f"{exports} {PYTHON} -c '{code}'"], env={}))
    assert arrived.items() >= variables.items()
    monkeypatch.setattr(os, "environ", arrived)
    assert load_policy(environment.inherited_policy()) == loaded
    assert environment.variables(None) == variables


def run_program(start_command, name, *prefix, **options):
    code, out, err = finished(start_command("run", *prefix, PROGRAMS, name, **options))
    assert code == 0, err
    return out, lines_of_ours(err)


def test_an_unwrapped_optimizer_is_reported_with_a_line_that_works(start_command, policy):
    """The program changes its directory first. It also checks that torch is left without a hook."""
    out, said = run_program(start_command, "unwrapped", "--policy", policy.name, PYTHON, cwd=policy.parent)
    first, last = said
    assert first == last
    assert first.startswith("WARNING: AdamW is NOT offloaded")
    assert out == "hooks left: 0\n"
    line = first.partition("makes the optimizer: ")[2]
    code, out, err = finished(start_command("run", "--", PYTHON, PROGRAMS, "wrapped_by", line))
    assert (code, lines_of_ours(err)) == (0, [])
    assert json.loads(out) == load_policy(policy).to_mapping()


def test_each_wrapper_has_an_opening_and_one_closing_line(start_command, policy):
    _, said = run_program(start_command, "lines", "--policy", policy, PYTHON)
    opening = "wrapped AdamW in {}".format
    assert said[:4:2] == [opening("a dropped run"), opening("a forked worker")]
    for line in said[1:4:2]:
        assert line.startswith("AdamW took 2 steps; offloaded up to 4 MiB on disk; ")
        assert "written to disk" in line
    assert said[4:] == [opening("a closed run"), "the end", "AdamW took 3 steps; nothing was moved"]


def test_hooks_fire_once_whoever_imports_the_framework_and_whenever(tmp_path):
    """With a made-up framework and integration, so that nothing imports torch."""
    (tmp_path / "early.py").touch()
    (tmp_path / "late.py").touch()
    (tmp_path / "broken.py").touch()
    (tmp_path / "old.py").touch()
    hook = "def hook(launch): print(__name__.rpartition('.')[2], launch.policy and launch.policy.cpu.limit)"
    (tmp_path / "for_early.py").write_text(hook)
    (tmp_path / "for_late.py").write_text(f"import late\n{hook}")
    (tmp_path / "for_broken.py").write_text("from broken import something_new")
    (tmp_path / "for_old.py").write_text("import old\ndef hook(launch): old.something_new")
    code = """
import sys, early, offloadctl.integrations
from offloadctl.integrations.launcher import hooks
offloadctl.integrations.__path__.append(".")
hooks.HOOKS |= {name: f"offloadctl.integrations.for_{name}" for name in ("early", "late", "broken", "old")}
hooks.integrations = lambda: {"offloadctl.integrations.for_late"}
offloadctl.enable({"cpu": {"limit": "1GiB"}})
offloadctl.enable({"cpu": {"limit": "2GiB"}})
offloadctl.enable()
import offloadctl.integrations.for_late, broken, old
print("torch" in sys.modules)
"""
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([PYTHON, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["for_early 1GiB", "for_late 2GiB", "False"], done.stderr
    for name, warning in zip(("broken", "old"), lines_of_ours(done.stderr), strict=True):
        assert warning.startswith(f"WARNING: what {name} trains is NOT offloaded")
        assert "something_new" in warning


@long
def test_a_compiled_step_is_reported_and_has_the_same_graphs(start_command):
    out, said = run_program(start_command, "compiled", "--", PYTHON)
    assert out == subprocess.check_output([PYTHON, PROGRAMS, "compiled"], text=True)
    assert [line[:31] for line in said] == ["WARNING: AdamW is NOT offloaded"] * 2


@long
@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node 2",
        "deepspeed --num_accelerators 2 --master_port {port} --no_local_rank",
        "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    ],
    ids=lambda line: line.split()[0],
)
def test_the_ranks_of_each_launcher_are_reached(start_command, policy, monkeypatch, launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        program, *options = launcher.format(port=probe.getsockname()[1]).split()
    for name, value in {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    prefix = ["--policy", policy, "--", Path(sysconfig.get_path("scripts"), program), *options]
    out, said = run_program(start_command, "accelerated", *prefix, cwd=policy.parent)
    assert out.count("state is on disk: True") == 2
    assert said[0] == "wrapped AdamW in accelerate under DDP, on each of 2 ranks"
    assert said[1].startswith("AdamW on rank 0 took 2 steps; offloaded up to")
    assert len(said) == 2
