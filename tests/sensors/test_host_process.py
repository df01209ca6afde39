"""The host sensor against the real kernel."""

import ctypes
import mmap
import resource
import sys
import threading

import psutil
import pytest

from offloadctl.sensors.host import HostSensor
from offloadctl.sensors.process import read_process_memory, unchanged_files
from tests.sensors.children import run_in_child
from tests.sensors.trees import GIB, MIB

RLIMITS = ["RLIMIT_DATA", "RLIMIT_AS"]


def set_limit(name, limit_bytes):
    kind = getattr(resource, name)
    resource.setrlimit(kind, (limit_bytes, resource.getrlimit(kind)[1]))


def by_source(sensor):
    return {reading.source: reading for reading in sensor.read()}


def private_mapping(size_bytes):
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


def near(size_mib):
    return pytest.approx(size_mib * MIB, abs=8 * MIB)


def fill_a_late_limit(name):
    sensor = HostSensor()
    sensor.read()
    set_limit(name, GIB)
    assert sensor.read()[0].source == "system memory"
    reading = by_source(sensor)[name]
    assert (reading.limit_bytes, reading.counts_address_space) == (GIB, True)
    with pytest.raises(OSError, match="Cannot allocate memory"):
        private_mapping(reading.free_bytes + 2 * MIB)
    with private_mapping(reading.free_bytes - 2 * MIB):
        assert by_source(sensor)[name].free_bytes <= 2 * MIB


@pytest.mark.parametrize("name", RLIMITS)
def test_free_bytes_are_what_the_kernel_grants_under_a_limit_set_late(name):
    run_in_child(fill_a_late_limit, name)


def limited_sensor():
    for name in RLIMITS:
        set_limit(name, 2 * GIB)
    sensor = HostSensor()
    assert {reading.missed_peak_bytes for reading in sensor.read()} == {0}
    return sensor


def spike():
    sensor = limited_sensor()
    filled = b"x" * (200 * MIB)
    del filled
    marks = read_process_memory("/proc/self")
    readings = by_source(sensor)
    for source in ["system memory", *RLIMITS]:
        assert readings[source].missed_peak_bytes == near(200), readings[source]
    assert {reading.missed_peak_bytes for reading in sensor.read()} == {0}
    assert read_process_memory("/proc/self").resident_peak_bytes == marks.resident_peak_bytes


def test_a_spike_between_readings_is_reported_and_the_kernels_mark_is_kept():
    run_in_child(spike)


def untouched_spike():
    sensor = limited_sensor()
    private_mapping(500 * MIB).close()
    readings = by_source(sensor)
    assert readings["system memory"].missed_peak_bytes == near(0)
    assert readings["RLIMIT_AS"].missed_peak_bytes == near(500)
    assert 400 * MIB < readings["RLIMIT_DATA"].missed_peak_bytes <= 500 * MIB


def test_an_untouched_spike_counts_against_address_space_only():
    run_in_child(untouched_spike)


def start_an_arena():
    sensor = limited_sensor()
    thread = threading.Thread(target=ctypes.CDLL(None).malloc, args=(4096,))
    thread.start()
    thread.join()
    assert by_source(sensor)["RLIMIT_DATA"].missed_peak_bytes == near(0)


def test_a_new_threads_arena_is_no_data_peak():
    run_in_child(start_an_arena)


def grow():
    sensor = HostSensor()
    descriptors = psutil.Process().num_fds()
    before = sensor.read()[0]
    filled = b"x" * (100 * MIB)
    after = sensor.read()[0]
    assert after.used_bytes - before.used_bytes == pytest.approx(len(filled), abs=8 * MIB)
    assert after.used_bytes == pytest.approx(psutil.Process().memory_info().rss, abs=8 * MIB)
    assert psutil.Process().num_fds() == descriptors
    assert "torch" not in sys.modules


def test_used_bytes_follow_the_process_without_torch_or_open_descriptors():
    run_in_child(grow)


def test_a_mapped_file_counts_as_unchanged_until_a_page_of_it_is_written(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1 << 16))
    with (tmp_path / "file").open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    assert mapping[0] == 0
    assert any(address in file for file in unchanged_files())
    mapping[0] = 1
    assert not any(address in file for file in unchanged_files())
