"""What users install is complete, and needs no compiler once it is built."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from tests.long import long

ROOT = Path(__file__).parent.parent
TRAIN = """
import copy, sys
from pathlib import Path

import torch
from offloadctl import AdaptiveOffload, _native

assert Path(_native.__file__).is_relative_to(sys.argv[1]), _native.__file__
model = torch.nn.Linear(512, 512)
twin, initial = copy.deepcopy(model), model.weight.detach().clone()
wrapped = AdaptiveOffload(torch.optim.AdamW(model.parameters()), {"placement": {"nvme": "100%"}})
for net, optimizer in (model, wrapped), (twin, torch.optim.AdamW(twin.parameters())):
    for _ in range(3):
        net(torch.ones(512)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
assert torch.equal(model.weight, twin.weight) and not torch.equal(model.weight, initial)
stats = wrapped.stats()
assert stats.bytes["nvme"] >= 2 * initial.nbytes and stats.engine in ("io_uring", "threads"), stats
"""


def python(*args, cwd, **variables):
    command = [sys.executable, *map(str, args)]
    environment = os.environ | variables
    child = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stdout + child.stderr


def package_files(root):
    files = (path for path in (root / "offloadctl").rglob("*") if path.suffix in (".py", ".pyi", ".typed"))
    return {path.relative_to(root) for path in files}


def copy_of_the_source(folder):
    # An earlier build's list of files would hide one that the manifest misses.
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so")
    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


def test_a_wheel_built_from_the_sdist_trains_without_a_compiler(tmp_path):
    source, dist, target = copy_of_the_source(tmp_path), tmp_path / "dist", tmp_path / "target"
    python("-m", "build", "--no-isolation", "--outdir", dist, cwd=source)
    (wheel,) = dist.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel, cwd=dist, PATH="")
    assert package_files(target) == package_files(source)
    assert (target / "offloadctl.pth").read_text() == (ROOT / "offloadctl.pth").read_text()

    # Without the site module, an editable install cannot supply what the wheel lacks.
    search_path = os.pathsep.join([str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    python("-S", "-c", TRAIN, target, cwd=dist, PATH="", PYTHONPATH=search_path)


@long
def test_an_editable_install_has_the_path_file_too(tmp_path):
    source = copy_of_the_source(tmp_path)
    python("-c", "from setuptools import build_meta; build_meta.build_editable('dist')", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    assert zipfile.Path(wheel, "offloadctl.pth").read_text() == (ROOT / "offloadctl.pth").read_text()
