"""A trainer never calls `opt.run`, and must still explain an allocation that fails."""

from tests.integrations.ranks import Launcher
from tests.limits.test_errors import NAMED_SIZE


def test_activations_that_do_not_fit_under_a_hard_limit_are_named(tmp_path):
    with Launcher("tests.limits.trainer_scenarios") as launcher:
        [(kinds, message)] = launcher.run("outgrow_the_data_limit", 1, folder=tmp_path)
    assert "CapacityError" in kinds, f"{kinds[0]}: {message}"
    assert NAMED_SIZE.search(message), message
    assert "activations" in message.lower()
