import pytest

from tests.integrations.ranks import Launcher


@pytest.fixture(scope="session")
def deepspeed_ranks():
    """One launcher for all tests under DeepSpeed, since its imports cost more than most scenarios."""
    with Launcher("tests.integrations.deepspeed_all_scenarios", timeout_seconds=900) as launcher:
        yield launcher
