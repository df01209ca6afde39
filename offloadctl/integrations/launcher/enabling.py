"""Installs the hooks in this process: for `offloadctl.enable`, and for the children of `offloadctl run`."""

import os

from offloadctl.integrations.launcher import environment
from offloadctl.integrations.launcher.importing import ImportHooks
from offloadctl.integrations.launcher.launch import Launch
from offloadctl.policy.loader import PolicySource, load_policy

_launch = Launch()
_is_hooked = False


def enable(policy: PolicySource = None) -> None:
    """From now on, wrap the optimizers of Trainer, accelerate, Lightning and DeepSpeed, here and in children.

    It may be called before or after those are imported, and again with another policy, which serves the
    optimizers that come later. Without a policy, the one in force stays.
    """
    os.environ.update(environment.variables(None if policy is None else load_policy(policy)))
    enable_as_inherited()


def enable_as_inherited() -> None:
    global _is_hooked
    inherited = environment.inherited_policy()
    _launch.policy = None if inherited is None else load_policy(inherited)
    if not _is_hooked:
        _is_hooked = True
        ImportHooks(_launch).register()
