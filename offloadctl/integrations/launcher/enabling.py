"""`offloadctl.enable`."""

from functools import cache

from offloadctl.integrations.launcher.hooks import hook_on_import
from offloadctl.integrations.launcher.launch import Launch
from offloadctl.policy.loader import PolicySource, load_policy


def enable(policy: PolicySource = None) -> None:
    """From now on, wrap the optimizers that Trainer, accelerate, Lightning and DeepSpeed are given."""
    checked = None if policy is None else load_policy(policy)
    _launch().policy = checked


@cache
def _launch() -> Launch:
    launch = Launch()
    hook_on_import(launch)
    return launch
