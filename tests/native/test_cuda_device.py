"""The CUDA bindings against the stand-in driver, whose copies land late and whose rules are enforced."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from offloadctl._native import CudaDevice, CudaError, Slab, SlabPool
from tests import simulated_gpu
from tests.native.scenarios import random_slab
from tests.native.system import releases_the_gil, run_in_fork
from tests.simulated_gpu import counters
from tests.simulated_gpu.driver_client import Context, Driver, take_violations

pytestmark = pytest.mark.simulated_gpu

# At import, because autograd counts devices at the first backward pass of any test.
simulated_gpu.install()

NBYTES = 8192


def held_resources() -> list[int]:
    now = counters()
    return [now.pinned_bytes, now.live_streams, now.live_events, now.context_retains]


@pytest.fixture(autouse=True)
def _no_violations_or_leaks():
    simulated_gpu.reset()
    before = held_resources()
    yield
    if held_resources() != before:
        gc.collect()
    assert held_resources() == before
    assert take_violations() == ""


def open_device(ordinal: int = 0) -> CudaDevice:
    return CudaDevice(simulated_gpu.driver_path(), ordinal)


@pytest.fixture
def device():
    device = open_device()
    yield device
    device.close()


def on_device(value: int, ordinal: int = 0) -> torch.Tensor:
    tensor = torch.full((NBYTES,), value, dtype=torch.uint8, device=f"simgpu:{ordinal}")
    torch.simgpu.current_stream(ordinal).synchronize()
    return tensor


def whole(tensor: torch.Tensor, slab: Slab) -> list[tuple[int, Slab, int, int]]:
    return [(tensor.data_ptr(), slab, 0, NBYTES)]


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("own_stream", [False, True])
def test_kernels_and_copies_are_ordered_by_events_alone(device, own_stream, pinned):
    source, target = random_slab(NBYTES), SlabPool().take(NBYTES)
    simulated_gpu.refuse_pinning(not pinned)
    for slab in (source, target):
        with nullcontext() if pinned else pytest.raises(CudaError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            device.pin(slab)
        assert slab.pinned == pinned
    stream = torch.simgpu.Stream() if own_stream else torch.simgpu.current_stream()

    with torch.simgpu.stream(stream):
        tensor = torch.zeros(NBYTES, dtype=torch.uint8, device="simgpu")
        device.upload(whole(tensor, source), device.record(stream.cuda_stream)).block(stream.cuda_stream)
        tensor.add_(1)
        device.download(whole(tensor, target), device.record(stream.cuda_stream)).wait()

    assert bytes(target) == bytes((byte + 1) % 256 for byte in bytes(source))
    assert counters().pageable_copies == (0 if pinned else 2)
    assert counters().device_syncs == 0


def test_the_streams_wait_for_nothing_they_were_not_told_to(device):
    tensor, slab = on_device(0), random_slab(NBYTES)
    device.pin(slab)
    tensor.add_(1)
    device.download(whole(tensor, slab), None).wait()
    assert "download" in take_violations()

    device.upload(whole(tensor, slab), device.record(0))
    device.download(whole(tensor, slab), device.record(0)).wait()
    assert "not ordered after upload" in take_violations()


def test_several_copies_land_at_their_own_offsets(device):
    tensor, source, target = on_device(9), random_slab(NBYTES), SlabPool().take(NBYTES)
    address, data = tensor.data_ptr(), bytes(source)
    uploaded = device.upload([(address + 1, source, 100, 3), (address + 5, source, 7, 2)], None)
    device.download([(address, target, 2, 8), (address + 1, target, 20, 1)], uploaded).wait()
    assert bytes(target)[:11] == b"\0\0\x09" + data[100:103] + b"\x09" + data[7:9] + b"\x09\0"
    assert bytes(target)[20:22] == data[100:101] + b"\0"


def test_done_turns_true_only_with_the_bytes(device):
    tensor, slab = on_device(7), SlabPool().take(NBYTES)
    device.pin(slab)
    event = device.download(whole(tensor, slab), None)
    assert not event.done()
    assert any(event.done() for _ in range(100))
    assert bytes(slab)[:NBYTES] == b"\7" * NBYTES


def test_a_slab_is_pinned_once_for_every_device_and_unpins_itself(device):
    other, slab, tensor = open_device(1), random_slab(NBYTES), on_device(0, ordinal=1)
    before_bytes = counters().pinned_bytes
    for each in (device, device, other):
        each.pin(slab)
    device.close()
    other.upload(whole(tensor, slab), None).wait()
    assert (counters().pinned_bytes - before_bytes, counters().pageable_copies) == (slab.nbytes, 0)
    del slab
    assert counters().pinned_bytes == before_bytes


@pytest.mark.parametrize("ending", ["later calls", "close"])
def test_a_dropped_event_keeps_its_slab_until_the_copy_ends(device, ending):
    pool, tensor = SlabPool(), on_device(0)
    slab = random_slab(NBYTES, pool)
    expected = bytes(slab)[:NBYTES]
    device.pin(slab)
    device.upload(whole(tensor, slab), None)
    del slab
    device.record(0)
    assert pool.mapped_bytes > 0
    assert counters().copies_in_flight == 1

    if ending == "close":
        device.close()
    else:
        for _ in range(100):
            device.record(0)
    assert pool.mapped_bytes == 0
    assert bytes(tensor.tolist()) == expected


def test_finished_events_do_not_pile_up(device):
    tensor, slab, before = on_device(0), random_slab(NBYTES), counters().live_events
    for _ in range(50):
        device.upload(whole(tensor, slab), device.record(0)).wait()
    assert counters().live_events - before <= 1


def test_close_drains_both_streams_and_leaves_events_usable(device):
    pool, source, target, slab = SlabPool(), on_device(3), on_device(0), SlabPool().take(NBYTES)
    events = [
        device.download(whole(source, slab), None),
        device.upload(whole(target, pool.take(NBYTES)), None),
    ]
    device.close()
    device.close()
    assert (counters().copies_in_flight, counters().device_syncs, pool.mapped_bytes) == (0, 0, 0)
    assert bytes(slab)[:NBYTES] == b"\3" * NBYTES
    assert all(event.done() for event in events)
    for use in (lambda: device.pin(slab), lambda: device.record(0), lambda: device.upload([], None)):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_any_thread_may_call_and_keeps_its_own_context(device):
    tensor, other_tensor = on_device(5), on_device(0, ordinal=1)

    def download() -> bytes:
        slab = SlabPool().take(NBYTES)
        device.pin(slab)
        device.download(whole(tensor, slab), device.record(0)).wait()
        return bytes(slab)[:NBYTES]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: download(), range(30))) == [b"\5" * NBYTES] * 30

    context = Context(Driver(simulated_gpu.driver_path()), 1)
    assert download() == b"\5" * NBYTES
    context.download(context.host(0), other_tensor[:4096], 0)  # refused unless device 1 is still current
    context.synchronize(0)
    context.close()


def test_waiting_releases_the_gil(device):
    assert releases_the_gil(device.record(0).wait)


def test_bad_copies_are_refused_before_any_starts(device):
    tensor, slab = on_device(0), random_slab(NBYTES)
    address = tensor.data_ptr()
    for bad in [
        (address, slab, -1, 1),
        (address, slab, 1, slab.nbytes),
        (address, None, 0, 1),
        (-1, slab, 0, 1),
    ]:
        with pytest.raises(ValueError, match="slab"):
            device.upload([*whole(tensor, slab), bad], None)
    assert counters().copies_in_flight == counters().uploaded_bytes == 0


def test_a_driver_failure_is_named_and_leaves_no_copy_running(device):
    tensor, slab = on_device(0), random_slab(NBYTES)
    device.pin(slab)
    with pytest.raises(CudaError, match=r"cuMemcpyHtoDAsync.*CUDA_ERROR_INVALID_VALUE"):
        device.upload([*whole(tensor, slab), (8, slab, 0, 1)], None)
    assert counters().copies_in_flight == 0
    assert "not inside one live allocation" in take_violations()


def test_a_missing_library_symbol_or_device_is_a_clean_error(tmp_path):
    with pytest.raises(OSError, match=r"libcuda\.so"):
        CudaDevice(str(tmp_path / "libcuda.so.1"), 0)
    with pytest.raises(OSError, match="lacks cuInit"):
        CudaDevice("libc.so.6", 0)
    with pytest.raises(RuntimeError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
        open_device(99)
    assert "no such device" in take_violations()


def test_a_forked_child_raises_and_never_calls_the_driver():
    tensor, owned = on_device(0), {"device": open_device(), "slab": random_slab(NBYTES)}
    owned["device"].pin(owned["slab"])
    owned["event"] = owned["device"].upload(whole(tensor, owned["slab"]), None)
    owned["idle slab"] = SlabPool().take(NBYTES)
    owned["device"].pin(owned["idle slab"])

    def child() -> None:
        for use in (lambda: owned["event"].wait(), lambda: owned["device"].record(0)):
            with pytest.raises(RuntimeError, match="forked child"):
                use()
        owned["device"].close()
        owned.clear()

    run_in_fork(child)
    owned["event"].wait()
    assert bytes(tensor.tolist()) == bytes(owned["slab"])[:NBYTES]
