"""The GPU sensor against stand-ins. `test_gpu_real.py` runs it on a real device."""

import sys

import psutil
import pynvml
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offloadctl.policy.readings import Reading
from offloadctl.sensors import REFRESH_SECONDS
from offloadctl.sensors.gpu import GpuSensor
from tests.sensors.gpu_stand_ins import Card, DeviceModule, Nvml
from tests.sensors.trees import GIB, Clock, write_meminfo


@pytest.fixture
def cuda(monkeypatch):
    module = DeviceModule()
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", module.statistics, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_resetPeakMemoryStats", module.reset_peaks, raising=False)
    return module


@pytest.fixture
def nvml(monkeypatch):
    nvml = Nvml()
    for name in Nvml.CALLS:
        monkeypatch.setattr(pynvml, name, getattr(nvml, name))
    return nvml


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def sense(cuda, nvml, clock):
    def plug_in(card, prefix="GPU-"):
        cuda.cards.append(card)
        nvml.cards.setdefault(f"{prefix}{card.identity}", card)
        return GpuSensor(torch.device("cuda", len(cuda.cards) - 1), clock)

    return plug_in


def test_the_cache_is_free_but_fragments_the_context_and_neighbours_are_not(sense, cuda):
    sensor = sense(Card(neighbour=9 * GIB, allocated=20 * GIB, fragments=3 * GIB, reserved=50 * GIB))
    assert sensor.read() == [Reading("GPU memory (cuda:0)", 70 * GIB, 23 * GIB, reclaimable_bytes=3 * GIB)]
    assert (sensor.capacity_bytes(), sensor.unified) == (80 * GIB, False)
    assert (sensor.others_bytes(), sensor.outside_allocator_bytes()) == (10 * GIB, GIB)
    assert cuda.free_queries == 0


def test_each_of_several_reordered_devices_is_matched_by_uuid(sense, cuda, nvml):
    cards = [Card(neighbour=size * GIB) for size in (10, 20, 30)]
    nvml.cards = {f"GPU-{card.identity}": card for card in cards}
    readings = [sense(card).read()[0] for card in (cards[2], cards[0])]
    assert [(reading.source, reading.limit_bytes) for reading in readings] == [
        ("GPU memory (cuda:0)", 49 * GIB),
        ("GPU memory (cuda:1)", 69 * GIB),
    ]
    assert cuda.free_queries == 0


def test_a_device_without_an_index_stays_the_one_that_was_current(cuda, nvml):
    cuda.cards, cuda.current_index = [Card(), Card(total=24 * GIB)], 1
    sensor = GpuSensor(torch.device("cuda"))
    cuda.current_index = 0
    assert sensor.read() == [Reading("GPU memory (cuda:1)", 23 * GIB, 0)]


def test_a_mig_slice_is_found_under_its_own_prefix(sense, cuda):
    assert sense(Card(total=10 * GIB), prefix="MIG-").read()[0].limit_bytes == 9 * GIB
    assert cuda.free_queries == 0


def test_a_mig_slice_with_its_parents_uuid_does_not_get_the_parents_memory(sense, nvml):
    parent = Card()
    nvml.cards[f"GPU-{parent.identity}"] = parent
    assert (
        sense(Card(total=10 * GIB, neighbour=GIB, identity=parent.identity)).read()[0].limit_bytes == 8 * GIB
    )


@pytest.mark.parametrize(
    "errors",
    [
        {"init": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND},
        {"memory": pynvml.NVML_ERROR_NO_PERMISSION, "processes": pynvml.NVML_ERROR_NO_PERMISSION},
        {"memory": pynvml.NVML_ERROR_NOT_SUPPORTED, "processes": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND},
    ],
)
def test_cuda_answers_when_nvml_refuses(sense, cuda, nvml, errors):
    nvml.errors = errors
    sensor = sense(Card(neighbour=9 * GIB, reserved=5 * GIB))
    assert (sensor.read()[0].limit_bytes, cuda.free_queries) == (70 * GIB, 1)
    assert sensor.outside_allocator_bytes() == 0
    sensor.close()
    assert nvml.users == 0


def test_cuda_answers_without_pynvml(sense, cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert (sense(Card()).read()[0].limit_bytes, cuda.free_queries) == (79 * GIB, 1)


def test_nvml_is_released_at_once_if_it_does_not_know_the_device(sense, nvml):
    assert sense(Card(), prefix="OTHER-").read()[0].limit_bytes == 79 * GIB
    assert nvml.users == 0


def test_closing_twice_leaves_nvml_open_for_other_sensors(sense, nvml):
    first, _ = sense(Card()), sense(Card())
    first.close()
    first.close()
    assert nvml.users == 1
    assert (first.read()[0].limit_bytes, nvml.free_queries) == (79 * GIB, 0)


def test_unified_memory_has_the_hosts_available_memory_free(sense, nvml, tmp_path, monkeypatch):
    write_meminfo(tmp_path, total=128 * GIB, available=90 * GIB)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    nvml.errors = {"memory": pynvml.NVML_ERROR_NOT_SUPPORTED}
    page_cache_bytes = 100 * GIB
    sensor = sense(Card(total=128 * GIB, integrated=True, neighbour=page_cache_bytes, reserved=10 * GIB))
    assert sensor.unified is True
    assert (sensor.read()[0].limit_bytes, sensor.others_bytes()) == (100 * GIB, 28 * GIB)


def test_a_neighbour_shows_after_the_refresh_or_once_torch_reserves_more(sense, nvml, clock):
    card = Card(reserved=10 * GIB)
    sensor = sense(card)
    sensor.read()
    card.neighbour = 30 * GIB
    card.allocate(4 * GIB)
    assert (sensor.read()[0].free_bytes, nvml.free_queries) == (75 * GIB, 1)
    clock.seconds += REFRESH_SECONDS
    assert sensor.read()[0].free_bytes == 45 * GIB
    card.neighbour = 0
    card.allocate(16 * GIB)
    assert sensor.read()[0].free_bytes == 59 * GIB


def test_another_thread_reserving_during_the_query_does_not_look_like_a_neighbour(sense, nvml):
    card = Card()
    nvml.during_free_query = [lambda: card.allocate(20 * GIB)]
    [reading] = sense(card).read()
    assert (reading.limit_bytes, reading.used_bytes) == (79 * GIB, 20 * GIB)


def test_a_reading_taken_under_constant_growth_is_cautious_and_not_cached(sense, nvml):
    card = Card()
    sensor = sense(card)
    nvml.during_free_query = [lambda: card.allocate(GIB)] * 10
    assert sensor.read()[0].limit_bytes == 78 * GIB
    nvml.during_free_query = []
    assert sensor.read()[0].limit_bytes == 79 * GIB


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_fraction_set_late_adds_a_second_reading(sense, backend):
    card = Card(backend=backend)
    card.allocate(5 * GIB)
    sensor = sense(card)
    [device] = sensor.read()
    card.fraction = 0.25
    assert sensor.read() == [device, Reading("set_per_process_memory_fraction (cuda:0)", 20 * GIB, 5 * GIB)]


def test_a_pluggable_allocator_still_gives_fresh_free_bytes(sense):
    card = Card(backend="pluggable")
    sensor = sense(card)
    assert sensor.read()[0].free_bytes == 79 * GIB
    card.allocate(9 * GIB)
    assert sensor.read()[0].free_bytes == 70 * GIB


def test_memory_outside_the_allocator_follows_the_context_and_not_the_cache(sense, clock):
    card = Card()
    sensor = sense(card)
    assert sensor.outside_allocator_bytes() == GIB
    card.allocate(9 * GIB)
    card.context = 2 * GIB
    assert sensor.outside_allocator_bytes() == GIB
    clock.seconds += REFRESH_SECONDS
    assert sensor.outside_allocator_bytes() == 2 * GIB


@pytest.mark.parametrize(("name", "value"), [("listed_pid", 0), ("reports_process_memory", False)])
def test_memory_outside_the_allocator_is_zero_when_nvml_does_not_list_it(sense, nvml, name, value):
    setattr(nvml, name, value)
    assert sense(Card(neighbour=9 * GIB, reserved=GIB)).outside_allocator_bytes() == 0


@settings(deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    events=st.lists(
        st.integers(-50, 50) | st.sampled_from(["first", "second", "reset", "others"]), max_size=30
    )
)
def test_each_sensor_and_the_program_have_exact_peaks_of_their_own(cuda, nvml, events):
    cuda.cards, device = [card := Card()], torch.device("cuda", 0)
    torch._C._cuda_resetPeakMemoryStats(0)
    sensors = {name: GpuSensor(device) for name in ("first", "second")}
    card.spike(20)
    assert [sensor.read()[0].missed_peak_bytes for sensor in sensors.values()] == [0, 0]
    peaks = {"first": 0, "second": 0, "reset": 20}
    for event in events:
        if isinstance(event, int):
            card.allocate(event) if event > 0 else card.release(min(card.allocated, -event))
            peaks = {name: max(peak, card.allocated) for name, peak in peaks.items()}
        elif event == "others":
            sensors["first"].others_bytes()
        elif event == "reset":
            torch._C._cuda_resetPeakMemoryStats(0)
            peaks[event] = card.allocated
        else:
            assert sensors[event].read()[0].missed_peak_bytes == peaks[event] - card.allocated
            peaks[event] = card.allocated
        assert cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["peak"] == peaks["reset"]


def segment(pool, total, allocated, is_expandable=False):
    sizes = {"total_size": total * GIB, "allocated_size": allocated * GIB, "active_size": allocated * GIB}
    return sizes | {"segment_pool_id": (0, pool), "is_expandable": is_expandable}


def test_private_pools_count_whole_though_an_older_torch_has_no_statistic_for_them(sense):
    card = Card(allocated=2 * GIB, fragments=GIB, reserved=16 * GIB)
    card.segments = [
        segment(0, 7, 0),
        segment(1, 4, 0),
        segment(1, 2, 1),
        segment(2, 3, 1, is_expandable=True),
    ]
    sensor = sense(card)
    assert sensor.read()[0].used_bytes == 9 * GIB
    card.segments[1] = segment(1, 4, 4)
    card.allocated += 4 * GIB
    assert sensor.read()[0].used_bytes == 9 * GIB
