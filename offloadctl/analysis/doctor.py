"""Examines the installation, and then the machine if the installation is fit to."""

import platform
import re
from importlib import import_module, metadata

from offloadctl.analysis.findings import Diagnosis
from offloadctl.policy.schema import Policy

# pip holds the other dependencies to their floors, but these are often installed on their own.
OLDEST_VERSIONS = {"torch": "2.11", "transformers": "5", "accelerate": "1.1", "deepspeed": "0.20"}
_PACKAGES = ("offloadctl", *OLDEST_VERSIONS, "lightning", "colossalai", "nvidia-ml-py", "aiofiles", "psutil")
_ESSENTIALS = {
    "offloadctl._native": "Install a C++ compiler, and then offloadctl again.",
    "torch": "Install torch again, in a build that suits this machine.",
}


def diagnose(policy: Policy) -> Diagnosis:
    diagnosis = Diagnosis()
    _check_versions(diagnosis)
    if _check_imports(diagnosis):
        from offloadctl.analysis import doctor_disk, doctor_memory

        doctor_memory.examine(diagnosis, policy)
        doctor_disk.examine(diagnosis, policy)
    return diagnosis


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)[:2]]


def _check_versions(diagnosis: Diagnosis) -> None:
    diagnosis.versions = {"python": platform.python_version(), "linux": platform.release()}
    diagnosis.versions |= {package: _installed(package) for package in _PACKAGES}
    for package, oldest in OLDEST_VERSIONS.items():
        if (version := diagnosis.versions[package]) and _release(version) < _release(oldest):
            diagnosis.add(
                "packages",
                "problem" if package == "torch" else "warning",
                f"{package} {version} is older than {oldest}, the first that offloadctl supports",
                f"pip install --upgrade '{package}>={oldest}'",
            )


def _check_imports(diagnosis: Diagnosis) -> bool:
    for module, fix in _ESSENTIALS.items():
        try:
            import_module(module)
        except (ImportError, OSError) as error:
            diagnosis.add("packages", "problem", f"{module} does not load: {error}", fix)
            return False
    diagnosis.add("packages", "ok", "torch and offloadctl's extension load")
    return True
