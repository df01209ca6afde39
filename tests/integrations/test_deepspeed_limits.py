"""`cpu.limit` under ZeRO, whose optimizer never sees the modules' weights."""

import pytest

from tests.children import MiB
from tests.limits.engine_job import SUDDEN_BATCH, assert_refused_in_time


@pytest.mark.parametrize("stage", [1, 3])
def test_a_loss_that_cannot_fit_is_refused_before_it_crosses(deepspeed_ranks, stage):
    assert_refused_in_time(
        *deepspeed_ranks.run("trains_under_a_ram_limit", 1, stage=stage, **SUDDEN_BATCH), 2
    )


def test_a_first_backward_that_cannot_fit_is_refused_before_it_crosses(deepspeed_ranks):
    job = {"stage": 2, "room_bytes": 125 * MiB, "lengths": [16]}
    assert_refused_in_time(*deepspeed_ranks.run("trains_under_a_ram_limit", 1, **job), 0)


def test_gradients_that_began_on_disk_hide_nothing_of_the_first_peak(deepspeed_ranks):
    job = {"stage": 3, "room_bytes": 200 * MiB, "reserve": "16MiB", "lengths": [64] * 3}
    ((done, refusal, spare_bytes),) = deepspeed_ranks.run("trains_under_a_ram_limit", 1, **job)
    assert (done, refusal) == (3, None)
    assert spare_bytes > 16 * MiB
