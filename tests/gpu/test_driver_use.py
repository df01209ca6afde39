"""What only the stand-in driver can see."""

import gc
import platform

import pytest
import torch
from torch import nn

from offloadctl import AdaptiveOffload, OffloadError
from offloadctl.tensors.registry import managed_storage
from offloadctl.tiers.gpu import DRIVER_LIBRARIES
from offloadctl.transfer.mover import Mover, split_of
from tests import simulated_gpu
from tests.gpu.job import Job, weight_bytes
from tests.training import ADAPTIVE, Twins, assert_identical, mlp

pytestmark = [
    pytest.mark.simulated_gpu,
    pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True),
]
THIRDS = {"placement": {"gpu": 0.33, "cpu": 0.33, "nvme": 0.33}}


def test_copies_are_pinned_move_each_byte_once_and_never_stop_the_device(gpu):
    twins = Twins(policy=THIRDS, model=mlp(gpu)).step(2)
    twins.opt.flush()
    before = simulated_gpu.counters()
    twins.step().opt.flush()
    after, stats = simulated_gpu.counters(), twins.opt.stats()
    offloaded_bytes = stats.bytes["cpu"] + stats.bytes["nvme"]
    assert after.uploaded_bytes - before.uploaded_bytes == offloaded_bytes
    assert after.downloaded_bytes - before.downloaded_bytes == offloaded_bytes
    assert (after.pageable_copies, after.device_syncs) == (0, 0)


def test_evicting_allocates_nothing_on_the_gpu(gpu):
    twins = Twins(policy=ADAPTIVE, model=mlp(gpu)).step(2)
    twins.opt.set_policy({"placement": {"cpu": 0.5, "nvme": 0.5}})
    twins.opt.zero_grad()
    before = simulated_gpu.counters().allocations
    twins.opt.step()
    assert twins.opt.stats().offload_fraction == 1
    assert simulated_gpu.counters().allocations == before


def test_pinned_memory_is_sized_exactly_and_everything_is_given_back(gpu):
    gc.collect()
    before = simulated_gpu.counters()
    twins = Twins(
        policy={"placement": {"cpu": 1.0}}, model=nn.Linear(33, 2**12 + 1, bias=False).to(gpu)
    ).step(2)
    state_bytes = twins.opt.stats().bytes["cpu"]
    assert state_bytes <= simulated_gpu.counters().pinned_bytes - before.pinned_bytes < state_bytes + 2 * 4096
    twins.opt.set_policy(ADAPTIVE)
    twins.step().opt.close()
    after = simulated_gpu.counters()
    for name in ("pinned_bytes", "live_streams", "live_events", "context_retains"):
        assert getattr(after, name) == getattr(before, name), name


def test_refused_pinning_warns_once_changes_nothing_and_may_pass(gpu):
    simulated_gpu.refuse_pinning(True)
    with pytest.warns(UserWarning, match="CUDA_ERROR_OUT_OF_MEMORY.*pageable") as warnings:
        twins = Twins(policy=THIRDS, model=mlp(gpu)).step(3)
    assert len(warnings) == 1
    simulated_gpu.refuse_pinning(False)
    twins.step(4)
    pageable_copies = simulated_gpu.counters().pageable_copies
    twins.step()
    assert simulated_gpu.counters().pageable_copies == pageable_copies > 0
    twins.assert_identical()


@pytest.mark.parametrize("lack", ["ROCm", "NVIDIA's CUDA driver"])
def test_a_gpu_that_cannot_be_offloaded_from_is_refused_at_wrapping(gpu, lack, monkeypatch, tmp_path):
    optimizer = torch.optim.AdamW(mlp(gpu).parameters())
    if lack == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setitem(DRIVER_LIBRARIES, gpu.type, str(tmp_path / "libcuda.so.1"))
    with pytest.raises(OffloadError, match=lack):
        AdaptiveOffload(optimizer)
    AdaptiveOffload(torch.optim.AdamW(mlp().parameters())).close()


@pytest.mark.parametrize("policy", [{"placement": {"cpu": 1.0}}, THIRDS], ids=["RAM", "thirds"])
def test_offloaded_state_is_cast_on_the_gpu_and_crosses_the_link_once(gpu, policy):
    twins = Twins(policy=policy, model=nn.Linear(33, 2**14 + 1, bias=False).to(gpu)).step()
    plain, offloaded = (opt.state[model.weight]["exp_avg"] for model, opt in twins.runs)
    expected, rounded = plain.bfloat16(), torch.empty_like(plain, dtype=torch.bfloat16)
    away_bytes = plain.nbytes - split_of(managed_storage(offloaded)).gpu
    allocated_bytes = torch.simgpu.memory_allocated()

    def traffic(copy):
        before, _, after = simulated_gpu.counters(), copy(), simulated_gpu.counters()
        return after.uploaded_bytes - before.uploaded_bytes, after.downloaded_bytes - before.downloaded_bytes

    assert traffic(lambda: rounded.copy_(offloaded)) == (away_bytes, 0)
    assert traffic(lambda: offloaded.copy_(rounded)) == (0, away_bytes)
    assert torch.simgpu.memory_allocated() == allocated_bytes
    assert_identical([rounded, offloaded], [expected, expected.float()])


def test_on_a_side_stream(gpu):
    with torch.simgpu.stream(torch.simgpu.Stream(gpu)):
        Twins(policy=THIRDS, model=mlp(gpu)).step(3).assert_identical()


def test_unified_memory_overflows_straight_to_disk(gpu):
    simulated_gpu.set_integrated(True)
    model = nn.Sequential(nn.Linear(33, 2000), nn.Linear(2000, 2000)).to(gpu)
    twins = Twins(policy=None, model=model).step()
    used_bytes = twins.opt.stats().limits[str(gpu)].used_bytes
    twins.opt.set_policy({"gpu": {"limit": int(used_bytes * 1.5), "reserve": int(used_bytes * 0.6)}})
    placed = twins.step(2).opt.stats().bytes
    assert placed["cpu"] == 0 < placed["nvme"]


def test_a_model_over_two_gpus_and_the_cpu_is_relieved_only_where_it_is_short(gpu):
    def train(wrap):
        torch.manual_seed(0)
        layers = [nn.Linear(1000, 1000).to(device) for device in ("simgpu:0", "simgpu:1", "cpu")]
        opt = wrap(torch.optim.AdamW(param for layer in layers for param in layer.parameters()))
        for _ in range(3):
            opt.zero_grad()
            hidden = torch.ones(2, 1000)
            for layer in layers:
                hidden = layer(hidden.to(layer.weight.device))
            hidden.square().sum().backward()
            opt.step()
        return [layer.weight.detach().cpu() for layer in layers], opt

    expected = train(lambda opt: opt)[0]
    gc.collect()
    simulated_gpu.set_capacity(14_000_000, index=1)
    weights, opt = train(AdaptiveOffload)
    assert all(map(torch.equal, weights, expected))
    assert 8_008_000 < opt.stats().bytes["gpu"] < 2 * 8_008_000
    assert type(opt.state[opt.param_groups[0]["params"][0]]["exp_avg"]) is torch.Tensor


def test_a_promotion_that_the_allocator_refuses_leaves_state_below(machine, monkeypatch):
    expected = Job(machine).step(count=5).result()
    machine.limit_to(6 * weight_bytes(machine))
    job = Job(machine, {"placement": {"cpu": 1.0}}).step(count=2)
    promote = Mover.promote

    def after_a_neighbour(*args):
        monkeypatch.setattr(Mover, "promote", promote)
        machine.module.empty_cache()
        machine.neighbour_leaves(job.weight_bytes)
        promote(*args)

    job.opt.set_policy(ADAPTIVE)
    monkeypatch.setattr(Mover, "promote", after_a_neighbour)
    job.step()
    assert 0.5 < job.fractions[-1] < 1
    assert_identical(job.step(count=2).result(), expected)


def test_extents_are_pinned_together_and_those_that_leave_ram_free_it(gpu):
    gc.collect()
    before = simulated_gpu.counters()
    twins = Twins(policy={"placement": {"cpu": 1.0}}, model=nn.Linear(33, 2**14, bias=False).to(gpu)).step(2)
    tiers = twins.opt._session.store.tiers
    extents = twins.opt.stats().bytes["cpu"] // tiers.geometry.extent_bytes
    assert simulated_gpu.counters().registrations - before.registrations < extents / 6
    for shares in ({"cpu": 0.85, "nvme": 0.15}, {"gpu": 0.2, "cpu": 0.6, "nvme": 0.2}):
        twins.opt.set_policy({"placement": shares})
        in_ram_bytes = twins.step().opt.stats().bytes["cpu"] + tiers.staging_bytes(torch.device("cpu"))
        assert simulated_gpu.counters().pinned_bytes - before.pinned_bytes <= in_ram_bytes
    twins.assert_identical()


@pytest.mark.parametrize("budget_share", [0.5, 1.01])
def test_under_wsl_the_data_loader_can_still_pin(gpu, budget_share, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    gc.collect()
    model, taken_bytes = nn.Linear(33, 2**16, bias=False).to(gpu), simulated_gpu.counters().pinned_bytes
    budget_bytes = int(budget_share * 2 * model.weight.nbytes)
    simulated_gpu.set_pinning_budget(taken_bytes + budget_bytes)
    with pytest.warns(UserWarning, match="pageable"):
        twins = Twins(policy={"placement": {"cpu": 1.0}}, model=model).step(3)
    assert simulated_gpu.counters().pinned_bytes - taken_bytes > 0.6 * budget_bytes
    assert torch.empty(budget_bytes // 16, dtype=torch.uint8).pin_memory().is_pinned()
    twins.assert_identical()
