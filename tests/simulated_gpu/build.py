"""Compiles the stand-in driver and the torch backend, once for each version of the sources and of torch."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

_HERE = Path(__file__).resolve().parent
_CACHE = (_HERE.parents[1] / "build" / "simulated_gpu").resolve()
TORCH = Path(torch.__file__).resolve().parent


def driver() -> Path:
    # -Bsymbolic keeps its calls inside it, whatever else in the process is called cuInit.
    links = ["-pthread", "-Wl,-Bsymbolic", "-Wl,-soname,libsimgpu.so"]
    return library("driver", _HERE / "machine", ["-O2", "-Wall"], links)


def backend() -> Path:
    """Load the driver first. The backend finds it by its soname, and so outlasts changes inside it."""
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return library(
        f"backend-{torch.__version__}",
        _HERE / "backend",
        ["-O1", abi, "-isystem", str(TORCH / "include")],
        [driver(), f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"],
        headers=[_HERE / "machine" / "simulator.h"],
    )


def library(
    name: str,
    folder: Path,
    compile_flags: Sequence[str],
    link_flags: Sequence[str | Path],
    headers: Sequence[Path] = (),
) -> Path:
    """A library among the link flags counts only by its `headers`."""
    flags = [flag for flag in (*compile_flags, *link_flags) if isinstance(flag, str)]
    digest = hashlib.sha256(repr(flags).encode())
    for source in [*headers, *sorted(folder.glob("*.h")), *sorted(folder.glob("*.cpp"))]:
        digest.update(source.read_bytes())
    built = _CACHE / f"{name}-{digest.hexdigest()[:16]}.so"
    if built.exists():
        return built

    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / f"{name}.lock").open("w") as lock, tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            # One translation unit parses the headers once, which is most of the work.
            unit = Path(scratch, "all.cpp")
            unit.write_text("".join(f'#include "{source}"\n' for source in sorted(folder.glob("*.cpp"))))
            output = Path(scratch, built.name)
            compiler = shlex.split(os.environ.get("CXX", "c++"))
            command = [*compiler, "-std=c++20", "-shared", "-fPIC", *compile_flags, unit, *link_flags]
            result = subprocess.run([*command, "-o", output], capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"{name} does not compile:\n{result.stderr}")
            output.rename(built)
    return built
