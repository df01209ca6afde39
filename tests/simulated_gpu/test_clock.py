"""The virtual clock, against cases worked out by hand. Python's time is left out, so all are exact."""

import time
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests import simulated_gpu
from tests.simulated_gpu import clock
from tests.simulated_gpu.clock import Lane, Log
from tests.simulated_gpu.rates import Rates

pytestmark = pytest.mark.simulated_gpu

gpu = torch.get_device_module("simgpu")
# 1,024 floats take a second to fill, 2 to upload and 4 to download.
SLOW = Rates(
    flops_16_bit=4096,
    flops_32_bit=1024,
    device_memory=4096,
    processors=4,
    upload=2048,
    download=1024,
    pageable=512,
    pinning=4096,
    host_thread_memory=1024,
    least_seconds=0,
    launch_seconds=0,
    call_seconds=0,
    segment_seconds=0,
    wake_seconds=0,
    python_factor=0,
)


def start(**changes):
    clock.start(replace(SLOW, **changes))


def spans(lane):
    return [(round(each.begin, 6), round(each.end, 6)) for each in Log.read().on(lane).intervals]


def now():
    return round(clock.now(), 6)


def empty(*shape, **options):
    return torch.empty(*shape, device="simgpu", **options)


def test_the_host_runs_ahead_until_it_needs_a_value(x):
    start(launch_seconds=0.25, least_seconds=0.5, wake_seconds=0.125)
    x.zero_().add_(x)
    assert (now(), spans(Lane.KERNELS)) == (0.5, [(0.25, 1.75), (1.75, 5.25)])
    x[0].item()
    assert now() == pytest.approx(5.25 + 0.5 + 0.125, abs=0.01)
    assert [each.name for each in Log.read().on(Lane.HOST_WAITS).intervals] == ["aten::_local_scalar_dense"]


def test_a_slow_host_leaves_the_device_idle(x):
    start(launch_seconds=3)
    x.zero_().zero_()
    assert spans(Lane.KERNELS) == [(3, 4), (6, 7)]


def test_a_full_queue_holds_the_host_back(x):
    start()
    for _ in range(1030):
        x.zero_()
    assert (now(), clock.stream_ends()) == (6, pytest.approx(1030))


@pytest.mark.parametrize("is_hollow", [False, True])
@pytest.mark.parametrize(("dtype", "flops"), [(torch.float32, 1024), (torch.bfloat16, 4096)])
def test_products_take_their_flops(dtype, flops, is_hollow):
    if is_hollow:
        simulated_gpu.make_hollow()
    rows, weight, heads = (empty(size, dtype=dtype) for size in ((64, 256), (128, 256), (2, 4, 64, 128)))
    start()
    functional.linear(rows, weight)
    functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    seconds = [end - begin for begin, end in spans(Lane.KERNELS)]
    assert seconds == [2 * 64 * 256 * 128 / flops, 2 * (2 * 8 * 64 * 64 * 128) / 2 / flops]


@pytest.mark.parametrize(("tensors", "launches", "share"), [(1, 1, 1 / 4), (4, 1, 1), (96, 2, 1)])
def test_a_list_is_one_kernel_which_needs_enough_blocks(tensors, launches, share):
    values = [empty(1024) for _ in range(tensors)]
    start()
    torch._foreach_zero_(values)
    assert (len(spans(Lane.KERNELS)), clock.stream_ends()) == (launches, pytest.approx(tensors / share))


def test_fused_adam_moves_28_bytes_an_element():
    param = empty(1024)
    param.grad = empty(1024)
    optimizer = torch.optim.AdamW([param], fused=True)
    optimizer.step()
    start(processors=1)
    optimizer.step()
    assert Log.read().by_name()["aten::_fused_adamw_"].seconds() == pytest.approx(7, abs=0.01)


def test_a_pipeline_runs_at_the_pace_of_its_slowest_stage(context):
    up, down = context.stream(), context.stream()
    slices = [(empty(1024), context.host(1)) for _ in range(3)]
    context.order(0, up)
    start()
    for on_gpu, on_host in slices:
        context.upload(on_gpu, on_host, up)
        context.order(up, 0)
        on_gpu.zero_()
        context.order(0, down)
        context.download(on_host, on_gpu, down)
    assert now() == 0
    context.synchronize(down)
    assert spans(Lane.UPLOAD) == [(0, 2), (2, 4), (4, 6)]
    assert spans(Lane.KERNELS) == [(2, 3), (4, 5), (6, 7)]
    assert spans(Lane.DOWNLOAD) == [(3, 7), (7, 11), (11, 15)]
    assert (now(), spans(Lane.HOST_WAITS)) == (15, [(0, 15)])
    log = Log.read()
    assert log.on(Lane.UPLOAD, Lane.DOWNLOAD).seconds() == pytest.approx(15)
    assert log.on(Lane.KERNELS).between(2.5, 6.25).seconds() == pytest.approx(1.75)


def test_streams_share_a_direction_and_a_waiting_one_holds_up_no_other(context, x):
    first, second = context.stream(), context.stream()
    host, targets = context.host(1), [empty(1024), empty(1024)]
    start()
    x.zero_()
    context.order(0, first)
    context.upload(targets[0], host, first)
    context.upload(targets[1], host, second)
    gpu.synchronize()
    assert spans(Lane.UPLOAD) == [(1, 3), (0, 1), (3, 4)]


def test_an_event_is_ready_when_its_time_has_come(context, driver, x):
    start()
    x.zero_()
    event, stream = context.record(0), gpu.current_stream()
    clock.compute_on_host("work", 0.9)
    assert {driver.result("cuEventQuery", event) for _ in range(20)} == {600}
    assert not stream.query()
    clock.compute_on_host("work", 0.2)
    assert (driver.result("cuEventQuery", event), stream.query(), spans(Lane.HOST_WAITS)) == (0, True, [])


def test_pageable_memory_is_slow_and_blocks_and_pinning_takes_time(context, x):
    start()
    context.download(context.host(0, pinned=False), x, 0)
    assert now() == 8
    context.download(context.host(0), x, 0)
    assert (now(), spans(Lane.DOWNLOAD)) == (9, [(0, 8), (9, 13)])


def test_a_blocking_copy_changes_the_dtype_on_the_host():
    target = empty(1024, dtype=torch.bfloat16)
    start()
    target.copy_(torch.ones(1024))
    assert (spans(Lane.CPU_KERNELS), spans(Lane.UPLOAD), now()) == ([(0, 6)], [(6, 10)], 10)


def test_emptying_the_cache_waits_for_the_device_if_it_frees_anything(x):
    gpu.empty_cache()
    start()
    x.zero_()
    gpu.empty_cache()
    assert now() == 0
    empty(1024)
    gpu.empty_cache()
    assert now() == 1


def test_a_disk_serves_one_request_at_a_time_and_disks_add_up():
    start()
    ends = [clock.use_disk(disk, "read", 0.5, 2) for disk in (0, 0, 1)]
    assert ends == pytest.approx([2.5, 4.5, 2.5])


def test_the_programs_cpu_time_passes_and_neither_sleep_nor_emulation_does():
    matrix = torch.ones(1500, 1500, device="simgpu")
    start(python_factor=1)
    began = time.thread_time()
    while time.thread_time() < began + 0.01:
        pass
    time.sleep(0.1)
    before, cpu_before = clock.now(), time.thread_time()
    assert 0.01 <= before <= cpu_before - began + 0.01
    matrix @ matrix
    assert clock.now() - before < (time.thread_time() - cpu_before) / 2
