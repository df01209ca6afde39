"""One launcher for all tests under DeepSpeed, since its imports cost more than most scenarios."""

import atexit
import functools

from tests.integrations.ranks import Launcher


@functools.cache
def deepspeed_ranks():
    launcher = Launcher("tests.integrations.deepspeed_all_scenarios", timeout_seconds=900)
    atexit.register(launcher.__exit__)
    return launcher
