"""An engine's masters are born where the policy wants them."""

import pytest
import torch

from offloadctl.checkpoint.masters import create_masters
from offloadctl.optimizer import under_engine
from tests import simulated_gpu
from tests.training import HALF_ON_DISK, assert_identical

MiB = 1 << 20


def make(policy, lengths, device, spared_bytes=0):
    weights = [[torch.randn(length).bfloat16().to(device) for length in run] for run in lengths]
    opt = under_engine(torch.optim.AdamW([weights[0][0]]), policy, tuple, None)
    masters = create_masters(opt._session, weights, torch.float32, device, {device: spared_bytes})
    under_engine(opt, None, lambda: masters, None)
    return opt, masters, [torch.cat([part.cpu() for part in parts]).float() for parts in weights]


def test_masters_hold_their_weights_in_order(device):
    opt, masters, expected = make(HALF_ON_DISK, [[70_001, 0, 3, 200_000], [5], [99_999]], device)
    tiers = opt.stats().bytes
    assert tiers["nvme"] == pytest.approx(tiers["cpu"], rel=0.2)
    assert_identical([master.cpu() for master in masters], expected)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True)
def test_masters_larger_than_the_gpu_leave_the_room_that_was_asked_for(gpu):
    simulated_gpu.set_capacity(128 * MiB)
    opt, masters, expected = make(None, [[4 * MiB]] * 6, gpu, spared_bytes=24 * MiB)
    tiers = opt.stats().bytes
    assert min(tiers["gpu"], tiers["cpu"]) > 0
    torch.empty(32 * MiB, dtype=torch.uint8, device=gpu)
    assert_identical([torch.empty(4 * MiB).copy_(master) for master in masters], expected)
