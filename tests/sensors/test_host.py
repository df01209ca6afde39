"""The host sensor on fixture trees. `test_host_process.py` runs it against the real kernel."""

import mmap

import psutil
import pytest

from offloadctl.policy.readings import Reading
from offloadctl.sensors import REFRESH_SECONDS
from offloadctl.sensors.host import HostSensor
from offloadctl.sensors.process import ProcessMemory, missed_data_bytes, read_process_memory
from tests.sensors.trees import (
    GIB,
    MIB,
    Clock,
    mount_line,
    write_files,
    write_meminfo,
    write_mounts,
    write_status,
    write_v2_group,
)


@pytest.fixture
def procfs(tmp_path, monkeypatch):
    """A process of 1 GiB in the group /job/step, on a machine with 10 of 16 GiB available."""
    procfs = tmp_path / "proc"
    write_status(procfs, VmHWM=1024, VmRSS=1024)
    write_meminfo(procfs, total=16 * GIB, available=10 * GIB, swap_free=2 * GIB)
    write_files(procfs, {"self/cgroup": "0::/job/step"})
    write_mounts(procfs, mount_line(tmp_path, "cgroup2"))
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(procfs))
    return procfs


def resident_readings(sensor):
    """Without any rlimits that the test run itself is under."""
    return [reading for reading in sensor.read() if not reading.counts_address_space]


def test_system_memory_is_own_plus_available(procfs):
    sensor = HostSensor(procfs)
    assert resident_readings(sensor) == [Reading("system memory", 11 * GIB, GIB, reclaimable_bytes=2 * GIB)]
    assert sensor.capacity_bytes() == 16 * GIB


@pytest.mark.parametrize(("is_a_gpu", "capacity_gib", "limit_gib"), [(True, 10, 6), (False, 16, 11)])
def test_a_node_without_cpus_is_ram_unless_gpus_are_nodes(
    procfs, tmp_path, is_a_gpu, capacity_gib, limit_gib
):
    nodes = {0: ("0-71", 10, 5, 0), 1: ("", 6, 4, 1), 2: ("", 0, 0, 0)}
    for node, (cpus, *sizes) in nodes.items():
        fields = zip(("MemTotal", "MemFree", "Inactive(file)"), sizes, strict=True)
        meminfo = "\n".join(f"Node {node} {name}: {gib * GIB // 1024:12} kB" for name, gib in fields)
        write_files(tmp_path / f"nodes/node{node}", {"cpulist": cpus, "meminfo": meminfo})
    driver_files = {"information": "Model: a GPU"} | ({"numa_status": "Node: 1"} if is_a_gpu else {})
    write_files(procfs / "driver/nvidia/gpus/0009:01:00.0", driver_files)
    sensor = HostSensor(procfs, nodes=tmp_path / "nodes")
    assert sensor.capacity_bytes() == capacity_gib * GIB
    assert resident_readings(sensor)[0].limit_bytes == limit_gib * GIB


def test_the_group_with_least_room_binds_though_its_limit_is_larger(procfs, tmp_path):
    write_v2_group(tmp_path / "job/step", limit=4 * GIB, usage=GIB)
    write_v2_group(tmp_path / "job", limit=12 * GIB, usage=10 * GIB, active_file=GIB)
    sensor = HostSensor(procfs)
    system, group, inner = resident_readings(sensor)
    assert inner.limit_bytes == 4 * GIB
    assert system.source == "system memory"
    assert group == Reading(f"cgroup {tmp_path}/job/memory.max", 3 * GIB, GIB, reclaimable_bytes=GIB)
    assert sensor.capacity_bytes() == 4 * GIB


def test_a_group_limit_above_physical_ram_adds_no_capacity(procfs, tmp_path):
    write_v2_group(tmp_path / "job", limit=64 * GIB, usage=GIB)
    assert HostSensor(procfs).capacity_bytes() == 16 * GIB


def test_own_growth_shows_at_once_and_a_neighbours_at_the_next_refresh(procfs, tmp_path):
    write_v2_group(tmp_path / "job", limit=8 * GIB, usage=GIB)
    clock = Clock()
    sensor = HostSensor(procfs, clock)
    assert [reading.free_bytes for reading in resident_readings(sensor)] == [10 * GIB, 7 * GIB]

    write_status(procfs, VmHWM=2048, VmRSS=2048)
    write_meminfo(procfs, total=16 * GIB, available=6 * GIB)
    write_v2_group(tmp_path / "job", limit=8 * GIB, usage=5 * GIB)
    assert [reading.free_bytes for reading in resident_readings(sensor)] == [9 * GIB, 6 * GIB]
    clock.seconds += REFRESH_SECONDS
    assert [reading.free_bytes for reading in resident_readings(sensor)] == [6 * GIB, 3 * GIB]


def test_memory_freed_during_a_refresh_is_not_counted_twice(procfs, monkeypatch):
    virtual_memory = psutil.virtual_memory

    def free_then_measure():
        write_status(procfs, VmHWM=1024, VmRSS=512)
        write_meminfo(procfs, total=16 * GIB, available=10 * GIB + 512 * MIB)
        return virtual_memory()

    monkeypatch.setattr(psutil, "virtual_memory", free_then_measure)
    assert HostSensor(procfs).read()[0].limit_bytes == 11 * GIB


def test_a_peak_is_reported_once_and_only_if_it_is_new(procfs, tmp_path):
    write_v2_group(tmp_path / "job", limit=8 * GIB, usage=GIB)
    sensor = HostSensor(procfs)
    missed_mib = []
    for peak, resident in [(900, 100), (900, 200), (1000, 300), (1000, 300), (400, 300), (450, 300)]:
        write_status(procfs, VmHWM=peak, VmRSS=resident)
        missed_mib.append([reading.missed_peak_bytes // MIB for reading in resident_readings(sensor)])
    assert missed_mib == [[size, size] for size in (0, 0, 700, 0, 0, 150)]


def test_a_kernel_without_high_water_marks_misses_no_peaks(procfs):
    sensor = HostSensor(procfs)
    for resident in (100, 500, 200):
        write_status(procfs, VmSize=900, VmRSS=resident, VmData=600)
        system = sensor.read()[0]
        assert (system.used_bytes, system.missed_peak_bytes) == (resident * MIB, 0)


@pytest.mark.parametrize(("statm", "data_pages"), [("90 30 5 1 0 40 0", 40), ("90 30 0 0 0 0 0", 30)])
def test_statm_stands_in_for_missing_fields(procfs, statm, data_pages):
    write_status(procfs)
    write_files(procfs, {"self/statm": statm})
    expected = ProcessMemory(*(pages * mmap.PAGESIZE for pages in (30, 30, 90, 90, data_pages)))
    assert read_process_memory(f"{procfs}/self") == expected


def test_a_user_in_thousands_of_groups_has_a_long_status_file(procfs):
    write_files(procfs, {"self/status": f"Name:\tVmRSS: 1 kB\nGroups:\t{'1000000 ' * 9000}\nVmRSS:\t2048 kB"})
    assert HostSensor(procfs).read()[0].used_bytes == 2 * MIB


@pytest.mark.parametrize(
    ("resident_peak", "mapped", "mapped_peak", "expected"),
    [
        pytest.param(400, 1000, 1300, 300, id="touched"),
        pytest.param(100, 1000, 1300, 300 - 64, id="untouched"),
        pytest.param(100, 1064, 1128, 0, id="one arena"),
        pytest.param(100, 1512, 2024, 0, id="eight arenas at once"),
        pytest.param(400, 1512, 1512, 300, id="touched, then arenas"),
        pytest.param(400, 1000, 1000, 0, id="dropped from RAM but still mapped"),
        pytest.param(110, 1000, 9000, 10, id="a reservation that the limit would have refused"),
    ],
)
def test_the_data_peak_is_estimated_from_both_marks(resident_peak, mapped, mapped_peak, expected):
    before = ProcessMemory(*(size * MIB for size in (100, 100, 1000, 1000, 500)))
    now = ProcessMemory(*(size * MIB for size in (100, resident_peak, mapped, mapped_peak, 500)))
    assert missed_data_bytes(before, now, limit_bytes=2000 * MIB) == expected * MIB
