"""Our own declarations of the CUDA driver API, compiled against NVIDIA's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.native.children import COMPILER, ROOT

OUR_HEADER = (ROOT / "csrc" / "cuda" / "api.h").read_text()

NVIDIAS_CONSTANTS = {
    "kSuccess": "CUDA_SUCCESS",
    "kNotReady": "CUDA_ERROR_NOT_READY",
    "kHostRegisterSupported": "CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED",
    "kHostRegisterPortable": "CU_MEMHOSTREGISTER_PORTABLE",
    "kStreamNonBlocking": "CU_STREAM_NON_BLOCKING",
    "kEventBlockingSync": "CU_EVENT_BLOCKING_SYNC",
    "kEventDisableTiming": "CU_EVENT_DISABLE_TIMING",
}

PRELUDE = """
#include <cuda.h>
#include <string_view>
#include <type_traits>
namespace ours = offloadctl::cuda;

// We declare NVIDIA's enums as int, which is passed the same way.
template <typename T>
using Plain = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
template <typename R, typename... Parameters>
auto plain(R (*)(Parameters...)) -> Plain<R> (*)(Plain<Parameters>...);

#define TEXT(name) #name
#define EXPORTED_NAME(name) std::string_view(TEXT(name))
"""


@pytest.fixture(scope="module")
def cuda_headers() -> Path:
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    for home in filter(None, homes):
        if Path(home, "include", "cuda.h").exists():
            return Path(home, "include")
    pytest.skip("cuda.h is not installed")


def compiler_errors(header: str, cuda_headers: Path) -> str:
    symbols = re.findall(r"^  X\((\w+),", header, re.MULTILINE)
    checks = [
        f"sizeof(ours::Api) == {len(symbols)} * sizeof(void*)",
        *(f"std::is_same_v<decltype(plain(&{name})), decltype(ours::Api::{name})>" for name in symbols),
        *(f'EXPORTED_NAME({name.removesuffix("_v2")}) == "{name}"' for name in symbols),
        *(
            f"ours::{name} == {NVIDIAS_CONSTANTS[name]}"
            for name in re.findall(r"constexpr \w+ (\w+)", header)
        ),
    ]
    source = header.replace("#pragma once", "") + PRELUDE + "\n".join(f"static_assert({c});" for c in checks)
    command = [COMPILER, "-std=c++17", "-fsyntax-only", f"-I{cuda_headers}", "-xc++", "-"]
    compiler = subprocess.run(command, input=source, capture_output=True, text=True)
    return compiler.stderr if compiler.returncode else ""


def test_signatures_symbols_and_constants_match(cuda_headers):
    assert compiler_errors(OUR_HEADER, cuda_headers) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(void*, DeviceAddress, size_t", "(DeviceAddress, void*, size_t"),
        ("kNotReady = 600", "kNotReady = 601"),
        ("cuMemHostRegister_v2", "cuMemHostRegister"),
    ],
)
def test_a_wrong_declaration_would_be_caught(cuda_headers, right, wrong):
    assert re.search("static.assert", compiler_errors(OUR_HEADER.replace(right, wrong), cuda_headers))
