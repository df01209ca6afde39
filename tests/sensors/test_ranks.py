"""Launchers, the board, and cgroups that ranks share or have to themselves, on fixture trees."""

import errno
import os
import pickle
import resource
import shutil
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offloadctl import PolicyError, load_policy
from offloadctl.memory import headroom
from offloadctl.memory.node import Needs, Node
from offloadctl.policy.division import RamClaim, divide, planned_bytes
from offloadctl.policy.readings import Reading
from offloadctl.sensors import board
from offloadctl.sensors.host import HostSensor
from offloadctl.sensors.launcher import current_job
from offloadctl.tiers.tiers import HOST
from tests.sensors.trees import (
    GIB,
    mount_line,
    write_files,
    write_meminfo,
    write_mounts,
    write_status,
    write_v2_group,
)


@pytest.fixture(autouse=True)
def _private_board(tmp_path, monkeypatch):
    monkeypatch.setattr(board, "SHARED_MEMORY", tmp_path)


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=32", 4),
        ("LOCAL_SIZE=8 WORLD_SIZE=16", 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=3", 3),
        ("MPI_LOCALNRANKS=6", 6),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=1", 4),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2", 3),
        ("SLURM_STEP_TASKS_PER_NODE=1(x4) SLURM_NODEID=2 LOCAL_WORLD_SIZE=8", 8),
        ("SLURM_TASKS_PER_NODE=8 SLURM_NTASKS=8 SLURM_NODEID=0", None),
        ("LOCAL_WORLD_SIZE=1 WORLD_SIZE=1", None),
        ("LOCAL_WORLD_SIZE=many SLURM_STEP_TASKS_PER_NODE=?", None),
    ],
)
def test_launchers_tell_the_ranks_on_this_node(monkeypatch, variables, ranks):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert getattr(current_job(), "local_ranks", None) == ranks


def test_ranks_on_other_nodes_do_not_count(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "512"})
    assert current_job().local_ranks <= len(psutil.Process().parent().children())


def test_a_notice_is_seen_by_its_job_alone_until_it_is_withdrawn():
    poster, reader = board.Board(), board.Board()
    poster.post("job", {"bytes": 1})
    assert [(notice.pid, notice.contents) for notice in reader.read("job")] == [(os.getpid(), {"bytes": 1})]
    assert list(reader.read("another job")) == list(poster.read("job")) == []
    poster.close()
    assert list(reader.read("job")) == []


def test_nothing_is_posted_after_the_withdrawal_at_exit(tmp_path):
    poster = board.Board()
    poster.post("job", {})
    poster._withdraw()
    poster.post("job", {})
    assert list(tmp_path.glob("*/*")) == []


def test_a_link_in_place_of_the_boards_folder_is_not_followed(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / f"offloadctl-{os.geteuid()}").symlink_to("elsewhere")
    poster = board.Board()
    poster.post("job", {})
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_a_folder_of_another_user_is_not_used(tmp_path, monkeypatch):
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    poster = board.Board()
    poster.post("job", {})
    assert list((tmp_path / f"offloadctl-{other_user}").iterdir()) == []


def test_without_shared_memory_the_board_is_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(board, "SHARED_MEMORY", tmp_path / "missing")
    poster = board.Board()
    poster.post("job", {})
    assert list(board.Board().read("job")) == list(tmp_path.iterdir()) == []


def test_a_notice_comes_back_after_the_folder_was_removed(tmp_path):
    poster, reader = board.Board(), board.Board()
    poster.post("job", {"bytes": 1})
    shutil.rmtree(*tmp_path.iterdir())
    poster.post("job", {"bytes": 1})
    assert [notice.contents for notice in reader.read("job")] == [{"bytes": 1}]


@pytest.mark.parametrize(("room", "expected"), [(1, [{"bytes": 2}]), (0, [])])
def test_a_full_folder_keeps_no_outdated_notice(room, expected, tmp_path, monkeypatch):
    def write_if_there_is_room(path, text):
        path.touch()
        if sum(bool(each.stat().st_size) for each in path.parent.iterdir()) >= room:
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_bytes(text.encode())

    poster, reader = board.Board(), board.Board()
    poster.post("job", {"bytes": 1})
    monkeypatch.setattr(Path, "write_text", write_if_there_is_room)
    poster.post("job", {"bytes": 2})
    assert [notice.contents for notice in reader.read("job")] == expected
    assert len(list(tmp_path.glob("*/*"))) == room


def test_a_rank_posts_nothing_until_it_knows_its_limits(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "job"})
    node, reader = Node(), board.Board()
    node.look_if_due()
    assert list(reader.read("job")) == []
    node.divide_ram([Reading("system memory", 8 * GIB, GIB)], headroom.DEFAULT_RESERVE)
    assert [notice.contents["limits"] for notice in reader.read("job")] == [["system memory"]]


@given(st.integers(-100, 1000), st.lists(st.integers(0, 300), min_size=1, max_size=8))
def test_parts_fit_and_nobody_goes_short_beside_a_larger_one(total, wanted):
    parts = divide(total, wanted)
    assert total - len(wanted) < sum(parts) <= total
    assert all(part >= want or part >= max(parts) - 1 for part, want in zip(parts, wanted, strict=True))


@given(st.lists(st.builds(RamClaim, *4 * [st.integers(0, 300)], st.booleans()), min_size=1, max_size=8))
def test_what_each_rank_computes_for_itself_adds_up_to_the_limit(claims):
    parts = [planned_bytes(1000, claims[rank:] + claims[:rank]) for rank in range(len(claims))]
    assert abs(sum(parts) - 1000) <= len(claims)


@pytest.fixture
def binding(tmp_path, monkeypatch):
    """Of a rank of 1 GiB in the group /job/task0, whose one peer is as large and under `peers_groups`."""
    procfs = tmp_path / "proc"
    write_status(procfs, VmHWM=1024, VmRSS=1024, VmData=1024, VmSize=1024)
    write_meminfo(procfs, total=64 * GIB, available=62 * GIB)
    write_files(procfs, {"self/cgroup": "0::/job/task0"})
    write_mounts(procfs, mount_line(tmp_path, "cgroup2"))
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(procfs))
    monkeypatch.setattr(headroom, "HostSensor", lambda: HostSensor(procfs))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def read(peers_groups=(), policy=None, is_seen=True):
        limits = ["system memory", *(f"cgroup {tmp_path}/{group}/memory.max" for group in peers_groups)]
        notice = board.Notice(0, GIB, vars(Needs(limits, floor_bytes=GIB)))
        monkeypatch.setattr(board.Board, "read", lambda *_: [notice] * is_seen)
        gauge = headroom.Headroom(load_policy(policy)).read(HOST)
        source = gauge.binding.source.replace(str(tmp_path), "")
        return source, round(gauge.binding.limit_bytes / GIB, 3), round(gauge.reserve_bytes / GIB, 3)

    return read


@pytest.mark.usefixtures("binding")
def test_the_margin_from_a_groups_limit_is_not_spare_beyond_a_small_reserve(tmp_path, monkeypatch):
    write_v2_group(tmp_path / "job", limit=10 * GIB, usage=GIB)
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    monkeypatch.setattr(headroom, "own_resident_bytes", lambda: GIB)
    readings = headroom.Headroom(load_policy({"cpu": {"reserve": "16MiB"}}))
    gauge = readings.read(HOST)
    assert readings.is_surely_spare(gauge.hard_bytes)
    assert not readings.is_surely_spare(gauge.hard_bytes + 1)


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_shared_group_is_divided(binding, tmp_path, is_seen):
    write_v2_group(tmp_path / "job", limit=10 * GIB, usage=2 * GIB)
    found = binding(["job"], {"cpu": {"reserve": "2GiB"}}, is_seen)
    assert found == ("cgroup /job/memory.max divided between 2 ranks", 5, 1)


def test_a_group_of_its_own_is_not_divided(binding, tmp_path):
    write_v2_group(tmp_path / "job/task0", limit=8 * GIB, usage=GIB)
    assert binding(["job/task1"]) == ("cgroup /job/task0/memory.max", 8, 0.8)


def test_a_shared_parent_binds_though_the_ranks_own_group_has_less_free(binding, tmp_path):
    write_v2_group(tmp_path / "job/task0", limit=8 * GIB, usage=GIB)
    write_v2_group(tmp_path / "job", limit=12 * GIB, usage=2 * GIB)
    assert binding(["job/task1", "job"]) == ("cgroup /job/memory.max divided between 2 ranks", 6, 0.6)


@pytest.mark.parametrize("is_seen", [True, False])
def test_only_the_node_limit_is_divided(binding, is_seen):
    assert binding((), {"cpu": {"limit": "8GiB"}}, is_seen) == ("cpu.limit", 8, 0.8)
    found = binding((), {"cpu": {"limit": "8GiB", "node_limit": "12GiB"}}, is_seen)
    assert found == ("cpu.node_limit divided between 2 ranks", 6, 0.6)


def test_an_rlimit_is_not_divided(binding, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 * GIB, 8 * GIB))
    assert binding() == ("RLIMIT_DATA", 8, 0.8)


def test_a_lone_process_has_the_whole_node_limit(binding, monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    assert binding((), {"cpu": {"node_limit": "12GiB"}}) == ("cpu.node_limit", 12, 1.2)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"gpu": {"node_limit": "1GiB"}}, "belongs under cpu or nvme"),
        ({"cpu": {"node_limit": 0}}, "cpu.node_limit: nothing runs in 0 bytes"),
        ({"nvme": {"node_limit": "1GiB", "reserve": "2GiB"}}, "leaves nothing of the node_limit"),
    ],
)
def test_mistakes_in_a_node_limit_are_named(policy, message):
    with pytest.raises(PolicyError, match=message):
        load_policy(policy)


def test_a_policy_that_was_pickled_without_node_limits_opens():
    policy = load_policy({"nvme": {"limit": "1GiB"}})
    del vars(policy.nvme)["node_limit"]
    assert pickle.loads(pickle.dumps(policy)).nvme.node_limit is None
