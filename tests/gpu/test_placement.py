"""Three tiers under real pressure on a GPU."""

from functools import partial

import pytest
import torch

from offloadctl import CapacityError
from tests import simulated_gpu
from tests.gpu.job import Job, weight_bytes
from tests.long import IS_LONG
from tests.training import assert_identical

FUSED = partial(torch.optim.AdamW, fused=True)


def least_fraction(job, limit_bytes, state_bytes):
    """With weights, gradients, the reserve and the staging ring on the device, what must leave."""
    ring_bytes = job.opt._session.store.tiers.geometry.ring_bytes(job.device)
    return 1 - (0.9 * limit_bytes - 2 * job.weight_bytes - ring_bytes) / state_bytes


@pytest.mark.parametrize("make", [torch.optim.AdamW, FUSED], ids=["foreach", "fused"])
def test_first_step(machine, make):
    expected = Job(machine, make=make).step(count=4).result()
    machine.limit_to(limit := 3.8 * weight_bytes(machine))
    plain = Job(machine, make=make)
    plain.backward()
    with pytest.raises(torch.OutOfMemoryError):
        plain.opt.step()
    del plain
    machine.clear()
    job = Job(machine, None, make=make).step(count=4)
    least = least_fraction(job, limit, 2 * job.weight_bytes)
    assert 0.2 < least < 0.4
    assert all(least - 0.01 <= fraction <= least + 0.1 for fraction in job.fractions)
    assert job.opt.stats().bytes["nvme"] == 0
    assert_identical(job.result(), expected)


def test_set_up(machine):
    """fp32 masters do not fit beside the 16-bit model. Only asking for them is policy."""
    policy = {"master_weights": True}
    expected = Job(machine, policy, torch.bfloat16).step(count=3).result()
    machine.limit_to(limit := 2.9 * weight_bytes(machine, torch.bfloat16))
    plain = Job(machine, dtype=torch.bfloat16)
    with pytest.raises(torch.OutOfMemoryError):
        [param.detach().float() for param in plain.model.parameters()]
    del plain
    machine.clear()
    job = Job(machine, policy, torch.bfloat16).step(count=3)
    least = least_fraction(job, limit, 6 * job.weight_bytes)
    assert all(least - 0.01 <= fraction <= least + 0.1 for fraction in job.fractions)
    assert_identical(job.result(), expected)


def test_with_room_nothing_leaves(machine):
    job = Job(machine, None).step(count=3)
    assert job.opt.stats().bytes == {"gpu": 2 * job.weight_bytes, "cpu": 0, "nvme": 0}


def test_a_fixed_split(machine):
    expected = Job(machine).step(count=3).result()
    job = Job(machine, {"placement": {"gpu": "5%", "cpu": "55%", "nvme": "40%"}}).step(count=3)
    shares = {tier: nbytes / (2 * job.weight_bytes) for tier, nbytes in job.opt.stats().bytes.items()}
    assert shares == pytest.approx({"gpu": 0.05, "cpu": 0.55, "nvme": 0.4}, abs=0.02)
    assert_identical(job.result(), expected)


def test_a_gpu_limit_holds(machine):
    job = Job(machine, None)
    stats = job.opt.stats().limits[str(job.device)]
    limit = stats.used_bytes + 2 * job.weight_bytes + machine.is_real * (1 << 30)
    job.opt.set_policy({"gpu": {"limit": limit}})
    job.step(count=3)
    assert min(job.fractions) > 0.2
    assert machine.module.max_memory_allocated(job.device) <= limit


def test_a_neighbour_comes_and_goes(machine):
    expected = Job(machine).step(count=18).result()
    machine.clear()
    job = Job(machine, None).step(count=2)
    for _ in range(4):
        machine.module.empty_cache()
        machine.neighbour_leaves(job.weight_bytes // 2)
        job.step()
    machine.neighbour_leaves(None)
    job.step(count=12)
    assert job.fractions[:2] == [0, 0]
    assert job.fractions[5] > 0.25
    assert job.fractions[-1] == 0
    assert_identical(job.result(), expected)


def test_a_late_long_batch(machine):
    def train(policy):
        job = Job(machine, policy, make=FUSED)
        return job.step(count=3).step(job.rows_for(1.8 * job.weight_bytes)).step(count=14)

    expected = train("plain").result()
    machine.limit_to(4.6 * weight_bytes(machine))
    with pytest.raises(torch.OutOfMemoryError):
        train("plain")
    machine.clear()
    job = train(None)
    assert job.fractions[:3] == [0, 0, 0]
    assert min(job.fractions[3:]) > 0.2
    assert_identical(job.result(), expected)


def test_a_model_that_cannot_fit_is_refused(machine):
    machine.limit_to(1.5 * weight_bytes(machine))
    with pytest.raises(CapacityError, match=r"gpu: training needs .* parameters .* of gradients"):
        Job(machine, None)


def test_loading_drags_nothing_onto_the_gpu(machine):
    source = Job(machine).step(count=2)
    state_dict = source.opt.state_dict()
    state_dict["state"] = {
        i: {k: v.cpu() for k, v in state.items()} for i, state in state_dict["state"].items()
    }
    del source
    job = Job(machine, {"placement": {"cpu": 0.5, "nvme": 0.5}})
    machine.clear()
    before = machine.module.memory_allocated(job.device)
    job.opt.load_state_dict(state_dict)
    assert machine.module.max_memory_allocated(job.device) - before < job.weight_bytes / 100
    loaded = job.opt.state[job.model[0].weight]["exp_avg"]
    assert_identical(loaded, state_dict["state"][0]["exp_avg"].to(job.device))


def test_naming_the_model_moves_nothing_while_it_just_fits(machine):
    machine.limit_to(4.7 * weight_bytes(machine))
    assert Job(machine, None, make=FUSED, names_model=True).step(count=3).fractions == [0, 0, 0]


@pytest.mark.parametrize(
    "policy", [None, {"placement": {"nvme": 1.0}}], ids=["no policy", "disk and autocast"]
)
def test_weights_three_times_the_gpu(machine, policy):
    def train(job):
        for _ in range(3 if machine.is_real or IS_LONG else 2):
            job.opt.zero_grad()
            for _ in range(2):
                with torch.autocast(job.device.type, torch.bfloat16, enabled=policy is not None):
                    job.backward()
            torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.01)
            job.finish_step()
        return job.result()

    layers = 40 if machine.is_real else 160
    expected = train(Job(machine, layers=layers))
    machine.limit_to(weight_bytes(machine, layers=layers) / 3)
    with pytest.raises(torch.OutOfMemoryError):
        Job(machine, layers=layers)
    machine.clear()
    assert_identical(
        train(Job(machine, policy, layers=layers, names_model=True, builds_offloaded=True)), expected
    )


def test_state_that_comes_back_keeps_out_of_a_large_tensors_segment(machine):
    if not machine.is_real:
        simulated_gpu.use_segments(256)
    job = Job(machine, {"placement": {"cpu": 1.0}}, make=FUSED).step()
    large_bytes = 8 * job.weight_bytes
    torch.empty(large_bytes, dtype=torch.uint8, device=job.device)
    job.opt.set_policy({"placement": {"gpu": 1.0}})
    job.step().opt.zero_grad()
    machine.module.empty_cache()
    assert job.fractions == [1, 0]
    assert machine.module.memory_reserved(job.device) - machine.base_bytes < large_bytes
