import errno
import json
import os
import resource
import sys
import tomllib
from dataclasses import replace

import psutil
import pytest
import torch

from offloadctl.analysis import doctor, doctor_disk, doctor_memory
from offloadctl.analysis.findings import Diagnosis
from offloadctl.cli import doctor as doctor_command
from offloadctl.tiers import engines, swap_file
from offloadctl.units import GiB, MiB
from tests import simulated_gpu
from tests.cli.conftest import ROOT


@pytest.fixture
def examine(command, tmp_path):
    """The exit code, the tiers by name, and the warnings and problems by topic."""

    def run(policy=None, *arguments):
        (tmp_path / "policy.json").write_text(json.dumps(policy or {}, default=str))
        outcome = command("doctor", "--policy", tmp_path / "policy.json", "--json", *arguments)
        faults = [finding for finding in outcome.json["findings"] if finding["status"] not in ("ok", "note")]
        assert all(finding["fix"] for finding in faults)
        by_topic = {finding["topic"]: "{status}: {detail}. {fix}".format(**finding) for finding in faults}
        return outcome.code, {tier["name"]: tier for tier in outcome.json["tiers"]}, by_topic

    return run


def test_a_sound_machine_is_left_as_it_was(command, swap_folder):
    outcome = command("doctor")
    text = " ".join(outcome.out.split())
    assert outcome.code == 0
    assert "0 problems" in text
    assert "threads, aiofiles work in" in text
    assert f"torch {doctor.metadata.version('torch')}" in text
    assert list(swap_folder.parent.iterdir()) == []


def test_each_tier_names_the_limit_that_binds(examine):
    limit_bytes = psutil.Process().memory_info().rss + GiB
    code, tiers, _ = examine({"cpu": {"limit": limit_bytes, "reserve": "64MiB"}, "nvme": {"limit": "100MiB"}})
    ram, disk = tiers["RAM"], tiers["disk"]
    assert code == 0
    assert (ram["limit_source"], ram["limit_bytes"], ram["reserve_bytes"]) == (
        "cpu.limit",
        limit_bytes,
        64 * MiB,
    )
    assert (disk["limit_source"], disk["limit_bytes"]) == ("nvme.limit", 100 * MiB)
    assert ram["capacity_bytes"] <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("policy", "code", "topic", "words"),
    [
        ({"cpu": {"limit": "50MiB"}}, 1, "RAM", "problem: cpu.limit allows 50 MiB, less than"),
        ({"cpu": {"limit": "900TiB"}}, 0, "RAM", "warning: cpu.limit is 900TiB, but there is only"),
        ({"cpu": {"node_limit": "900TiB"}}, 0, "RAM", "warning: cpu.node_limit is 900TiB"),
        ({"nvme": {"path": "/dev/shm/swap"}}, 1, "swap folder", "RAM-backed"),
        ({"nvme": {"path": [ROOT / "build/a", ROOT / "build/b"]}}, 0, "disk", "on one file system"),
        ({"log": ROOT / "README.md" / "log"}, 1, "log", "cannot be written"),
        ({"log": ROOT}, 1, "log", "cannot be written"),
    ],
)
def test_a_policy_that_does_not_suit_the_machine(examine, policy, code, topic, words):
    found_code, _, faults = examine(policy)
    assert found_code == code
    assert words in faults[topic]


def test_strict_fails_on_a_warning(examine):
    assert examine({"cpu": {"limit": "900TiB"}, "nvme": "off"}, "--strict")[0] == 1


def test_a_missing_folder_is_one_line(command, tmp_path):
    outcome = command("doctor", "--folder", tmp_path / "missing")
    assert (outcome.code, outcome.error_line) == (
        2,
        f"offloadctl: --folder: there is no folder {tmp_path}/missing",
    )


def test_a_named_folder_is_checked_though_the_policy_has_no_disk(examine, swap_folder):
    assert "disk" not in examine({"nvme": "off"})[1]
    tiers = examine({"nvme": "off"}, "--folder", swap_folder.parent)[1]
    assert str(swap_folder.parent) in tiers["disk"]["limit_source"]


@pytest.mark.parametrize(("engine", "code", "words"), [("auto", 0, "seccomp"), ("io_uring", 1, "to threads")])
def test_blocked_io_uring_is_a_problem_only_if_asked_for(examine, monkeypatch, engine, code, words):
    def blocked(kind, real=engines.DiskEngine):
        if kind == "io_uring":
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        return real(kind)

    monkeypatch.setattr(engines, "DiskEngine", blocked)
    found_code, _, faults = examine({"nvme": {"engine": engine}})
    assert found_code == code
    assert "Operation not permitted" in faults["I/O engines"]
    assert words in faults["I/O engines"]


def test_a_network_folder_without_direct_io(examine, monkeypatch):
    real = doctor_disk.file_system
    monkeypatch.setattr(doctor_disk, "file_system", lambda folder: replace(real(folder), network=True))
    monkeypatch.setattr(swap_file, "_enable_direct_io", lambda fd: False)
    faults = examine()[2]
    assert "crosses the network" in faults["swap folder"]
    assert "page cache" in faults["direct I/O"]


def test_a_limit_on_the_size_of_files(examine):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MiB // 2, before[1]))
    try:
        code, _, faults = examine()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert code == 1
    assert "File too large" in faults["swap folder"]
    assert "ulimit -f unlimited" in faults["disk"]


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)
def test_a_crowded_gpu_that_refuses_pinning(examine, gpu):
    assert not {"pinning", str(gpu)} & examine()[2].keys()
    simulated_gpu.set_neighbour_bytes(3 * GiB)
    simulated_gpu.refuse_pinning(True)
    _, tiers, faults = examine()
    assert (tiers[str(gpu)]["capacity_bytes"], tiers[str(gpu)]["limit_bytes"]) == (4 * GiB, GiB)
    assert "others hold the rest" in faults[str(gpu)]
    assert "refuses to pin" in faults["pinning"]


def test_a_gpu_that_torch_does_not_see(examine, monkeypatch):
    monkeypatch.setattr(doctor_memory, "DRIVER_LIBRARIES", {})
    monkeypatch.setattr(doctor_memory, "NVIDIA_CONTROL_DEVICE", ROOT)
    assert "torch sees no GPU" in examine()[2]["GPU"]
    code, _, faults = examine({"placement": {"gpu": "50%", "cpu": "50%"}})
    assert (code, "there is none" in faults["GPU"]) == (1, True)


@pytest.mark.parametrize(("threads", "words"), [(1, "will be slow"), (8, None), (64, "wait for each other")])
def test_threads_against_cores(examine, monkeypatch, threads, words):
    monkeypatch.setattr(doctor_memory, "DRIVER_LIBRARIES", {})
    monkeypatch.setattr(doctor_memory, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    faults = examine()[2]
    assert words in faults["threads"] if words else "threads" not in faults


@pytest.mark.parametrize(
    ("threads", "cpus", "wait_policy", "has_gpu", "is_noted"),
    [
        (8, 8, None, False, True),
        (7, 8, None, False, False),
        (1, 1, None, False, False),
        (8, 8, "passive", False, False),
        (8, 8, "active", False, False),
        pytest.param(8, 8, None, True, False, marks=pytest.mark.simulated_gpu),
    ],
)
def test_a_note_on_idle_threads(command, monkeypatch, threads, cpus, wait_policy, has_gpu, is_noted):
    if not has_gpu:
        monkeypatch.setattr(doctor_memory, "DRIVER_LIBRARIES", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if wait_policy:
        monkeypatch.setenv("OMP_WAIT_POLICY", wait_policy)
    findings = command("doctor", "--json").json["findings"]
    statuses = [finding["status"] for finding in findings if "OMP_WAIT_POLICY=passive" in finding["detail"]]
    assert statuses == ["note"] * is_noted


def test_a_note_is_shown_and_does_not_fail_strict(command, monkeypatch):
    diagnosis = Diagnosis()
    diagnosis.add("idle threads", "note", "some advice")
    monkeypatch.setattr(doctor_command, "diagnose", lambda _: diagnosis)
    outcome = command("doctor", "--strict")
    assert outcome.code == 0
    assert "note idle threads some advice 0 problems, 0 warnings" in " ".join(outcome.out.split())


def test_a_broken_installation_is_a_finding(examine, monkeypatch):
    monkeypatch.setitem(sys.modules, "offloadctl._native", None)
    code, tiers, faults = examine()
    assert (code, tiers) == (1, {})
    assert "C++ compiler" in faults["packages"]


def test_an_old_torch(examine, monkeypatch):
    monkeypatch.setattr(doctor, "_installed", {"torch": "2.9.1+cu128"}.get)
    code, _, faults = examine()
    assert (code, "'torch>=2.11'" in faults["packages"]) == (1, True)


def test_the_oldest_versions_are_those_that_the_package_declares():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(project["dependencies"]).union(*project["optional-dependencies"].values())
    assert {f"{name}>={version}" for name, version in doctor.OLDEST_VERSIONS.items()} <= {
        requirement.partition(",")[0] for requirement in declared
    }
