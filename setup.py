"""Builds the native extension and adds the path file. Everything else is in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_py import build_py


def native_files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


class BuildWithPathFile(build_py):
    """No setting puts a file at the top of site-packages."""

    def run(self) -> None:
        super().run()
        # An editable wheel ignores the build folder, and takes what is installed.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("offloadctl.pth", folder)


ParallelCompile("MAX_JOBS", max=4).install()

setup(
    cmdclass={"build_py": BuildWithPathFile},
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
    ],
)
