"""Imports point down the layers, and never up."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "offloadctl"
TOP_TO_BOTTOM = [
    "__main__",
    "cli",
    "analysis",
    "__init__",
    "integrations",
    "optimizer",
    "inner_hooks",
    "stock_engines",
    "checkpoint",
    "control",
    "update",
    "transfer",
    "memory",
    "tensors",
    "tiers",
    "sensors",
    "policy",
    "collector",
    "units",
    "errors",
    "_native",
]
FRAMEWORKS = {"accelerate", "colossalai", "deepspeed", "lightning", "pytorch_lightning", "transformers"}


def imported_names(source, package):
    """Wherever the import stands, so also in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(name):
    part = name.partition(".")[2].partition(".")[0]
    return part if part in TOP_TO_BOTTOM else "__init__"


def is_allowed(layer, name):
    library = name.partition(".")[0]
    position = TOP_TO_BOTTOM.index
    if library == "offloadctl":
        return position(layer_of(name)) >= position(layer)
    if library == "torch":
        return position(layer) < position("policy")
    return library not in FRAMEWORKS or layer == "integrations"


def forbidden_imports(path, source):
    layer = Path(path.parts[1]).stem
    assert layer in TOP_TO_BOTTOM, f"give {path} a place in TOP_TO_BOTTOM"
    names = imported_names(source, ".".join(path.parent.parts))
    return [f"{path} imports {name}" for name in names if not is_allowed(layer, name)]


def test_every_module_keeps_to_its_layer():
    paths = sorted(PACKAGE.rglob("*.py"))
    assert paths
    found = [line for path in paths for line in forbidden_imports(path.relative_to(ROOT), path.read_text())]
    assert found == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("tiers/disk.py", "import offloadctl.transfer.store"),
        ("tiers/disk.py", "from offloadctl import control"),
        ("tiers/disk.py", "from ..tensors import guard"),
        ("transfer/store.py", "from offloadctl import AdaptiveOffload"),
        ("sensors/gpu.py", "if TYPE_CHECKING:\n    from offloadctl.tiers.gpu import GpuTier"),
        ("policy/schema.py", "def device():\n    import torch.cuda"),
        ("optimizer.py", "from deepspeed import zero"),
        ("transfer/store.py", "import transformers"),
    ],
)
def test_the_check_sees_each_kind_of_import(path, source):
    assert forbidden_imports(Path("offloadctl", path), source)


def libraries_loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.check_output(command, cwd=ROOT, text=True, timeout=300).split())


def test_loading_a_policy_imports_no_torch():
    loaded = libraries_loaded_by("import offloadctl; offloadctl.load_policy('configs/adaptive.yaml')")
    assert "yaml" in loaded
    assert "torch" not in loaded


def test_the_optimizer_imports_no_framework():
    loaded = libraries_loaded_by("from offloadctl import AdaptiveOffload")
    assert "torch" in loaded
    assert not loaded & FRAMEWORKS


def test_integrations_reach_the_runtime_only_through_the_session():
    sources = [path.read_text() for path in (PACKAGE / "integrations").rglob("*.py")]
    used = {name for source in sources for name in re.findall(r"session\.(\w+)", source)}
    assert "reserve" in used
    assert not used & {"store", "controller", "inventory", "stepper", "status", "reporter", "rescuer"}
