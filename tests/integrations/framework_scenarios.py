"""The module that ranks are forked from."""

import gc

from offloadctl.tensors import guard
from tests.integrations import (
    accelerate_scenarios,
    lightning_prefix_scenarios,
    lightning_scenarios,
    prefix_scenarios,
    trainer_scenarios,
)
from tests.integrations.frameworks import without_a_job_of_one

guard._install()  # Every rank would, at its first eviction.
# The frameworks collect garbage at every turn, and would walk all their modules each time.
gc.freeze()


def __getattr__(name):
    for module in (
        accelerate_scenarios,
        lightning_prefix_scenarios,
        lightning_scenarios,
        prefix_scenarios,
        trainer_scenarios,
    ):
        if name in vars(module):
            return without_a_job_of_one(vars(module)[name])
    raise AttributeError(name)
