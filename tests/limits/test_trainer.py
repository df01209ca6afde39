"""A trainer never calls `opt.run`, and must still explain an allocation that fails."""

import pytest
import torch

from tests.integrations.ranks import Launcher
from tests.limits.test_errors import NAMED_SIZE


@pytest.fixture(scope="module")
def launcher():
    with Launcher("tests.limits.trainer_scenarios") as launcher:
        yield launcher


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_causal_language_models_loss_keeps_to_the_limit(launcher, dtype):
    [(message, spare_bytes)] = launcher.run("outgrow_the_limit_in_the_loss", 1, dtype=dtype)
    assert "the output of Linear(16, 32000)" in message
    assert spare_bytes > 0


def test_activations_that_do_not_fit_under_a_hard_limit_are_named(launcher, tmp_path):
    [(kinds, message)] = launcher.run("outgrow_the_data_limit", 1, folder=tmp_path)
    assert "CapacityError" in kinds, f"{kinds[0]}: {message}"
    assert NAMED_SIZE.search(message), message
    assert "activations" in message.lower()
