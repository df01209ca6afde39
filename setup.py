"""Builds the native extension. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def native_files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


ParallelCompile("MAX_JOBS", max=4).install()

setup(
    ext_modules=[
        Pybind11Extension(
            "offloadctl._native",
            sources=native_files("*.cpp"),
            depends=native_files("*.h"),
            include_dirs=["csrc"],
            cxx_std=17,
            # No -march: faster instructions are chosen at run time, so a wheel runs on any CPU.
            # No contraction: the compiler would fuse multiply-adds on some CPUs and not on others.
            extra_compile_args=["-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["dl"],
        )
    ]
)
