"""The one launcher that the tests of DDP, FSDP2 and several ranks' checkpoints share."""

import atexit
import functools
import os

import pytest

from tests.integrations.ranks import Launcher

long = pytest.mark.skipif(not os.environ.get("OFFLOADCTL_TEST_MESHES"), reason="set OFFLOADCTL_TEST_MESHES=1")


@functools.cache
def ranks():
    launcher = Launcher("tests.integrations.torch_scenarios")
    atexit.register(launcher.__exit__)
    return launcher
