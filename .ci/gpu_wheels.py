"""Downloads the wheels that `make gpu-check` may need on a machine with torch and no network."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "build" / "gpu-wheels"
# pip matches these tags exactly, and does not take one to include the older ones.
_MANYLINUX = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014")


def requirements() -> list[str]:
    """All that building, importing and collecting the tests needs, except torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    named = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    return [name for name in named if not re.match(r"torch(?![\w-])", name)] + [
        "hypothesis",
        "jsonschema",
        "numpy",
        "pytest",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default=platform.python_version(), help="the GPU machine's")
    parser.add_argument("--machine", default=platform.machine(), help="its processor, as `uname -m` has it")
    args = parser.parse_args()
    shutil.rmtree(WHEELS, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={WHEELS}"]
    command += [f"--python-version={args.python_version}"]
    command += [f"--platform={tag}_{args.machine}" for tag in _MANYLINUX]
    # pip too, because environments made by uv have none.
    if status := subprocess.call([*command, "pip", *requirements()]):
        return status
    size_mib = sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 2**20
    print(
        f"Take {os.path.relpath(WHEELS)} ({size_mib:.0f} MiB) along with this tree, and run make gpu-check."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
