import inspect

import pytest
import torch

from offloadctl import AdaptiveOffload
from tests.integrations.frameworks import LARGE_STATE_BYTES, Net
from tests.integrations.launchers import framework_ranks, long
from tests.training import assert_identical


@pytest.mark.parametrize(("world_size", "precision"), [(1, "scaled"), pytest.param(2, "bf16", marks=long)])
def test_training_and_resuming_match_the_unwrapped_optimizer(tmp_path, world_size, precision):
    framework_ranks().run("accelerate_parity", world_size, folder=tmp_path, precision=precision)


@pytest.mark.simulated_gpu
def test_preparing_saving_and_loading_leave_the_state_on_disk(tmp_path):
    [(device_bytes, placed)] = framework_ranks().run("accelerate_on_a_gpu", 1, folder=tmp_path)
    assert device_bytes < LARGE_STATE_BYTES / 8
    assert placed["nvme"] == sum(placed.values()) > LARGE_STATE_BYTES


@pytest.mark.parametrize("world_size", [1, 2])
def test_fp16_weights_with_masters_are_unscaled_in_fp32(world_size):
    for weights, skipped in framework_ranks().run("accelerate_with_fp16_masters", world_size):
        assert (weights, skipped) == ([-3] * 4, [False, True, False, False])


def test_an_overflow_leaves_the_schedule_and_the_hooks_as_they_are_unwrapped():
    [expected], [actual] = (
        framework_ranks().run("accelerate_with_an_overflow", 1, wraps=wraps) for wraps in (False, True)
    )
    assert expected[0][1] != expected[1][1]
    assert_identical(actual, expected)


def test_zero_grad_shows_accelerate_the_arguments_that_the_optimizer_takes():
    class WithoutArguments(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad()

    for cls, expected in ((torch.optim.SGD, ["set_to_none"]), (WithoutArguments, [])):
        opt = AdaptiveOffload(cls(Net().parameters()))
        assert list(inspect.signature(opt.zero_grad).parameters) == expected
