"""No files of the package import each other in a circle, not even in a function or under TYPE_CHECKING."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

from tests.test_layers import PACKAGE, ROOT, imported_names


def module_of(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def owner_of(name, modules):
    """`from a import b` imports the module a.b if there is one, and otherwise a."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return name


def find_circle(sources):
    """Modules of which each imports the next, or None. `sources` has each file's text by its path."""
    modules = {module_of(path) for path in sources}
    sorter = TopologicalSorter()
    for path, source in sources.items():
        names = imported_names(source, ".".join(path.parent.parts))
        sorter.add(module_of(path), *sorted({owner_of(name, modules) for name in names} & modules))
    try:
        sorter.prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_files_import_each_other_in_a_circle():
    # The stub stands for the compiled module, whose importers would otherwise seem to import __init__.py.
    paths = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyi")])
    assert paths
    circle = find_circle({path.relative_to(ROOT): path.read_text() for path in paths})
    assert not circle, " imports ".join(circle)


def package_ending_in(source):
    files = {"__init__": "from p.a import A", "a": "from p import b", "b": "import p.c", "c": source, "d": ""}
    return {Path("p", f"{name}.py"): text for name, text in files.items()}


@pytest.mark.parametrize(
    "source",
    [
        "import p.a",
        "from p.a import A",
        "from p import a",
        "from . import a",
        "from .a import A",
        "from p import A",
        "def late():\n    from p.a import A",
        "if TYPE_CHECKING:\n    from p.a import A",
    ],
)
def test_the_check_sees_each_kind_of_import(source):
    assert {"p.a", "p.b", "p.c"} <= set(find_circle(package_ending_in(source)))


@pytest.mark.parametrize("source", ["import os", "from p import d", "from other import a"])
def test_a_chain_is_no_circle(source):
    assert find_circle(package_ending_in(source)) is None
