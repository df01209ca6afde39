"""`cpu.limit` under ZeRO, whose optimizer never sees the modules' weights."""

import pytest

from tests.children import MiB
from tests.limits.engine_job import SUDDEN_BATCH, assert_refused_in_time


@pytest.mark.parametrize("stage", [1, 3])
def test_a_loss_that_cannot_fit_is_refused_before_it_crosses(deepspeed_ranks, stage):
    assert_refused_in_time(
        *deepspeed_ranks.run("trains_under_a_ram_limit", 1, stage=stage, **SUDDEN_BATCH), 2
    )


@pytest.mark.parametrize("stage", [0, 2])
def test_a_first_backward_that_cannot_fit_is_refused_before_it_crosses(deepspeed_ranks, stage):
    job = {"stage": stage, "room_bytes": 125 * MiB, "lengths": [16]}
    assert_refused_in_time(*deepspeed_ranks.run("trains_under_a_ram_limit", 1, **job), 0)


def test_gradients_that_began_on_disk_hide_nothing_of_the_first_peak(deepspeed_ranks):
    job = {"stage": 3, "room_bytes": 200 * MiB, "reserve": "16MiB", "lengths": [64] * 3}
    ((done, refusal, spare_bytes),) = deepspeed_ranks.run("trains_under_a_ram_limit", 1, **job)
    assert (done, refusal) == (3, None)
    assert spare_bytes > 16 * MiB


@pytest.mark.parametrize(
    ("stage", "precision", "is_unedited"), [(0, "bf16", False), (2, "fp32", True), (3, "fp32", False)]
)
def test_a_set_up_that_cannot_fit_is_refused_before_it_crosses(
    deepspeed_ranks, stage, precision, is_unedited
):
    job = {"stage": stage, "precision": precision, "room_bytes": 92 * MiB, "lengths": [16]}
    ((done, refusal, spare_bytes),) = deepspeed_ranks.run(
        "trains_under_a_ram_limit", 1, is_unedited=is_unedited, **job
    )
    assert done == 0
    assert "DeepSpeed's set-up needs" in refusal
    assert spare_bytes > 0


@pytest.mark.parametrize("stage", [0, 3])
def test_checking_a_set_up_changes_no_bit(deepspeed_ranks, stage):
    far, near = (
        deepspeed_ranks.run("weights_after_a_set_up", 2, stage=stage, is_near_a_limit=is_near)
        for is_near in (False, True)
    )
    assert [was_checked for _, was_checked in far + near] == [False, False, True, True]
    assert [weights for weights, _ in near] == [weights for weights, _ in far]
