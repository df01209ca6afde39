"""The module that DeepSpeed's ranks are forked from."""

import gc

from offloadctl.tensors import guard
from tests.integrations import (
    deepspeed_gradient_scenarios,
    deepspeed_optimizer_scenarios,
    deepspeed_prefix_scenarios,
    deepspeed_scenarios,
)

_MODULES = (
    deepspeed_scenarios,
    deepspeed_gradient_scenarios,
    deepspeed_optimizer_scenarios,
    deepspeed_prefix_scenarios,
)

guard._install()  # Every rank would, at its first eviction.
# DeepSpeed collects garbage many times at each set-up.
gc.freeze()


def __getattr__(name):
    for module in _MODULES:
        if name in vars(module):
            return vars(module)[name]
    raise AttributeError(name)
