"""Launchers that last for the whole test run, because their imports cost more than most scenarios."""

import atexit
import functools
import os

import pytest

from tests.integrations.ranks import Launcher

long = pytest.mark.skipif(not os.environ.get("OFFLOADCTL_LONG_TESTS"), reason="set OFFLOADCTL_LONG_TESTS=1")


@functools.cache
def _launcher(module):
    launcher = Launcher(f"tests.integrations.{module}")
    atexit.register(launcher.__exit__)
    return launcher


torch_ranks = functools.partial(_launcher, "torch_scenarios")
framework_ranks = functools.partial(_launcher, "framework_scenarios")
