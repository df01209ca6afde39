"""The waits that only a failure or a rare job reaches. Without any other, the ordinary scenarios race."""

from contextlib import closing

import pytest
import torch
from torch import nn

from offloadctl.tiers.jobs import ExtentCopy, SlotJob
from offloadctl.tiers.pipeline import Transfer
from offloadctl.tiers.tiers import HOST, HOST_SLOTS, Geometry, Tiers
from tests import simulated_gpu
from tests.training import ON_DISK, Twins

pytestmark = [
    pytest.mark.simulated_gpu,
    pytest.mark.parametrize("gpu", ["simgpu:0"], indirect=True),
]
EXTENT_BYTES = 4096


@pytest.mark.parametrize("computes_on", ["gpu", "cpu"])
def test_a_failed_job_leaves_no_copy_in_flight(gpu, computes_on):
    """Its neighbours' slots go back to the ring, and their blocks may be freed, as soon as it raises."""
    tiers, in_flight = Tiers(Geometry(EXTENT_BYTES, EXTENT_BYTES), lambda *_: None), []

    def fail():
        in_flight.append(simulated_gpu.counters().copies_in_flight)
        raise ZeroDivisionError

    device, home = (gpu, HOST) if computes_on == "gpu" else (HOST, gpu)
    blocks = [tiers.allocate_memory(home, EXTENT_BYTES, "staging") for _ in range(5)]
    jobs = [
        SlotJob([ExtentCopy(block, block)], device, fail if block is blocks[2] else None) for block in blocks
    ]
    with closing(tiers.link(gpu)):
        with pytest.raises(ZeroDivisionError):
            Transfer(jobs, tiers, lambda _nbytes: False).run_in_order(HOST_SLOTS, leaves_writes=False)
        assert in_flight[0] > 0 == simulated_gpu.counters().copies_in_flight


def test_gradients_on_disk_reach_the_gpu_before_their_slot_is_used_again(gpu):
    model = nn.Sequential(nn.Linear(33, 999), nn.Linear(999, 999)).to(gpu)
    twins = Twins(torch.optim.SGD, ON_DISK | {"offload": "gradients"}, model, pages=True).step(3)
    assert twins.opt.stats().bytes["nvme"] == sum(param.nbytes for param in model.parameters())
    twins.assert_identical()
