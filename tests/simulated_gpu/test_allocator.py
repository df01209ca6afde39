"""The simulated allocator follows the rules of CUDA's caching allocator, and pinning has a budget."""

import threading

import pytest
import torch

from tests import simulated_gpu

pytestmark = pytest.mark.simulated_gpu

MIB = 1 << 20
gpu = torch.get_device_module("simgpu")


def allocate(mebibytes):
    return torch.empty(int(mebibytes * MIB), dtype=torch.uint8, device="simgpu")


@pytest.fixture
def mib():
    """Gives a statistic in MiB, beyond what earlier tests keep alive."""
    simulated_gpu.use_segments()
    simulated_gpu.make_hollow()
    before = gpu.memory_stats_as_nested_dict()

    def read(name, pool="all"):
        return (
            gpu.memory_stats_as_nested_dict()[name][pool]["current"] - before[name][pool]["current"]
        ) / MIB

    return read


def leave(mebibytes):
    simulated_gpu.set_capacity(gpu.memory_reserved() + mebibytes * MIB)


@pytest.mark.parametrize(
    ("asked", "pool", "allocated", "reserved"),
    [
        (1 / MIB, "small_pool", 512 / MIB, 2),
        (1, "small_pool", 1, 2),
        (1.5, "large_pool", 1.5, 20),
        (9.5, "large_pool", 9.5, 20),
        (10, "large_pool", 10, 10),
        (10.5, "large_pool", 10.5, 12),
        (11, "large_pool", 12, 12),
    ],
)
def test_sizes(mib, asked, pool, allocated, reserved):
    _kept = allocate(asked)
    assert (mib("allocated_bytes", pool), mib("reserved_bytes", pool)) == (allocated, reserved)
    assert (mib("requested_bytes"), mib("inactive_split_bytes")) == (asked, reserved - allocated)


def test_a_scale_divides_the_sizes(mib):
    simulated_gpu.use_segments(256)
    _kept = allocate(1.5 / 256)
    assert mib("reserved_bytes") == 20 / 256
    with pytest.raises(ValueError, match="power of two"):
        simulated_gpu.use_segments(3)


def test_the_best_fit_is_split_and_neighbours_merge(mib):
    allocate(100)
    parts = [allocate(size) for size in (40, 10, 20, 30)]
    base = parts[0].data_ptr()
    assert [(part.data_ptr() - base) / MIB for part in parts] == [0, 40, 50, 70]
    parts[0] = parts[2] = None
    assert allocate(15).data_ptr() == base + 50 * MIB
    parts[1] = None
    assert allocate(70).data_ptr() == base
    assert (mib("reserved_bytes"), mib("inactive_split_bytes")) == (100, 70)


def test_one_block_holds_its_whole_segment(mib):
    leave(150)
    allocate(100)
    squatter = allocate(2)
    gpu.empty_cache()
    with pytest.raises(torch.OutOfMemoryError, match="reserved by PyTorch but unallocated"):
        allocate(99)
    del squatter
    assert allocate(150).nbytes == 150 * MIB
    stats = gpu.memory_stats_as_nested_dict()
    assert (stats["num_alloc_retries"], stats["num_ooms"], stats["num_device_free"]) == (2, 1, 1)


def test_small_blocks_and_other_streams_do_not_share_a_segment(mib):
    allocate(100)
    allocate(1)
    with gpu.stream(gpu.Stream()):
        allocate(10)
    assert mib("reserved_bytes") == 112


def test_a_graph_keeps_its_pool_until_it_ends(mib):
    leave(150)
    graph = gpu.CUDAGraph()
    with gpu.graph(graph):
        allocate(100)
    pools = gpu.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
    assert pools[graph.pool()]["all"]["current"] == 100 * MIB
    assert (mib("allocated_bytes"), mib("inactive_split_bytes")) == (0, 0)
    (segment,) = (each for each in gpu.memory_snapshot() if each["segment_pool_id"] == graph.pool())
    assert (segment["total_size"], segment["active_size"]) == (100 * MIB, 0)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(60)
    second = gpu.CUDAGraph()
    with gpu.graph(second, graph.pool()):
        allocate(60)
    del graph, second
    assert allocate(150).nbytes == 150 * MIB


@pytest.mark.parametrize("use_on_oom", [False, True])
def test_a_mem_pool_serves_its_own_thread_and_outlasts_empty_cache(mib, use_on_oom):
    leave(150)
    pool = gpu.MemPool(use_on_oom=use_on_oom)
    with gpu.use_mem_pool(pool):
        address = allocate(100).data_ptr()
        thread = threading.Thread(target=allocate, args=(50,))
        thread.start()
        thread.join()
        assert mib("reserved_bytes") == 150
    gpu.empty_cache()
    assert mib("reserved_bytes") == 100
    if use_on_oom:
        assert allocate(60).data_ptr() == address
    else:
        with pytest.raises(torch.OutOfMemoryError):
            allocate(60)
    del pool
    assert mib("reserved_bytes") == 0


def test_the_cache_is_not_released_for_a_pool(mib):
    leave(150)
    allocate(100)
    with gpu.use_mem_pool(gpu.MemPool()), pytest.raises(torch.OutOfMemoryError):
        allocate(60)


def test_a_pool_without_splitting_hands_out_whole_segments(mib):
    with gpu.use_mem_pool(gpu.MemPool(no_split=True)):
        _kept = allocate(2)
        assert mib("allocated_bytes") == 20


def test_record_stream_lets_memory_be_freed_under_a_copy(context):
    side, tensor, host = gpu.Stream(), torch.ones(1024, device="simgpu"), context.host(0)
    context.order(0, side.cuda_stream)
    context.download(host, tensor, side.cuda_stream)
    tensor.record_stream(side)
    del tensor
    torch.zeros(1024, device="simgpu")
    assert host.tolist() == [1] * 1024


def test_the_driver_and_torch_share_the_pinning_budget(context, driver):
    simulated_gpu.set_pinning_budget(8192)
    context.host(0)
    batch, spare = torch.ones(1024).pin_memory(), context.host(0, pinned=False)
    assert batch.is_pinned()
    assert driver.result("cuMemHostRegister_v2", spare.data_ptr(), spare.nbytes, 1) == 2
    del batch
    context.host(0)
    with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
        torch.ones(1).pin_memory()


def test_a_hollow_machine_has_shapes_and_only_small_values():
    simulated_gpu.make_hollow()
    simulated_gpu.set_capacity(1 << 40)
    weight = torch.nn.Parameter(torch.empty(1 << 18, 1 << 18, dtype=torch.bfloat16, device="simgpu"))
    rows = torch.nn.functional.embedding(torch.arange(8, device="simgpu"), weight)
    loss = (rows @ weight).float().mean()
    loss.backward()
    assert (weight.grad.shape, weight.grad.dtype, loss.item()) == (weight.shape, torch.bfloat16, 1)
    assert (loss * 3 + 1).item() == 4
