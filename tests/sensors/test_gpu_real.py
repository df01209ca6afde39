"""The GPU sensor on a real device."""

import gc
from contextlib import closing

import pytest
import torch

from offloadctl.sensors.gpu import GpuSensor
from offloadctl.sensors.nvml import NvmlDevice
from tests.sensors.trees import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

DEVICE = torch.device("cuda", 0)


def allocate(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device=DEVICE)


@pytest.fixture
def sensor():
    allocate(1)
    gc.collect()  # or an earlier test's tensors may go between two readings
    torch.cuda.empty_cache()
    with closing(GpuSensor(DEVICE)) as sensor:
        yield sensor
    torch.cuda.empty_cache()


def test_nvml_finds_the_device_and_agrees_with_cuda(sensor):
    properties = torch.cuda.get_device_properties(DEVICE)
    if sensor.unified or "MIG" in properties.name:
        pytest.skip("NVML need not report this device's memory")
    with closing(NvmlDevice(str(properties.uuid), properties.total_memory)) as nvml:
        assert nvml.free_bytes() == pytest.approx(torch.cuda.mem_get_info(DEVICE)[0], abs=256 * MIB)


def test_a_tensor_is_used_and_its_cached_block_is_free(sensor):
    before = sensor.read()[0]
    tensor = allocate(512 * MIB)
    during = sensor.read()[0]
    del tensor
    after = sensor.read()[0]
    assert during.used_bytes - before.used_bytes == pytest.approx(512 * MIB, abs=4 * MIB)
    assert after.used_bytes == before.used_bytes
    assert during.limit_bytes == pytest.approx(before.limit_bytes, abs=128 * MIB)
    assert after.limit_bytes == pytest.approx(before.limit_bytes, abs=128 * MIB)


def test_spikes_are_seen_and_the_programs_peak_stays(sensor):
    torch.cuda.reset_peak_memory_stats(DEVICE)
    sensor.read()
    for size_bytes in (256 * MIB, 64 * MIB):
        allocate(size_bytes)
        assert sensor.read()[0].missed_peak_bytes == pytest.approx(size_bytes, abs=4 * MIB)
    assert torch.cuda.max_memory_allocated(DEVICE) - torch.cuda.memory_allocated(DEVICE) >= 256 * MIB


def test_the_fractions_free_bytes_are_what_the_allocator_grants(sensor):
    fraction = (torch.cuda.memory_reserved(DEVICE) + 512 * MIB) / sensor.capacity_bytes()
    torch.cuda.set_per_process_memory_fraction(fraction, DEVICE)
    try:
        free_bytes = sensor.read()[1].free_bytes
        allocate(free_bytes - 64 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            allocate(free_bytes + 64 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)
