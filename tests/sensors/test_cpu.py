import os

import pytest

from offloadctl.sensors.cpu import usable_cores
from tests.sensors.trees import mount_line, write_files, write_mounts


@pytest.fixture
def cores(monkeypatch, tmp_path):
    """Counts on a machine of 16 cores, unless told which ones the process and its launcher may use."""

    def count(ranks="", own=range(16), launcher=range(16)):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(launcher if pid else own))
        return usable_cores(tmp_path)

    return count


@pytest.mark.parametrize(
    ("ranks", "expected"), [("", 16), ("4", 4), ("3", 6), ("64", 1), ("0", 16), ("x", 16)]
)
def test_ranks_divide_the_cores_whatever_openmp_was_told(cores, ranks, expected):
    assert cores(ranks) == expected


def test_other_launchers_ranks_divide_them_too(cores, monkeypatch):
    monkeypatch.setenv("LOCAL_SIZE", "8")
    assert cores() == 2


def test_cores_are_divided_only_once(cores):
    assert cores("4", own=range(4)) == 4
    assert cores("4", own=range(8)) == 4
    assert cores("4", own=range(8), launcher=range(8)) == 2
    assert cores(own=range(3)) == 3


def test_the_tightest_v2_quota_is_divided_among_ranks(cores, tmp_path):
    write_mounts(tmp_path, mount_line(tmp_path / "groups", "cgroup2"))
    write_files(tmp_path, {"self/cgroup": "0::/job/step/task"})
    quotas = {"job": "550000 100000", "job/step": "400000 50000", "job/step/task": "max 100000"}
    write_files(tmp_path / "groups", {f"{group}/cpu.max": quota for group, quota in quotas.items()})
    assert (cores(), cores("2")) == (6, 3)


def test_a_v1_quota(cores, tmp_path):
    write_mounts(tmp_path, mount_line(tmp_path / "groups", "cgroup", options="rw,cpu,cpuacct"))
    write_files(tmp_path, {"self/cgroup": "3:cpu,cpuacct:/job\n0::/"})
    write_files(tmp_path / "groups", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000})
    write_files(tmp_path / "groups/job", {"cpu.cfs_quota_us": 200000, "cpu.cfs_period_us": 100000})
    assert cores() == 2
