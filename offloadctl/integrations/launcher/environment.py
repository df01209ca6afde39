"""The variables that carry `offloadctl run` to every Python child.

Their names start with PYTHON, since DeepSpeed forwards no others of ours to the other nodes. It writes them
into a shell's command line with next to no quoting, so their values have no character that needs any.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from offloadctl.errors import OffloadError
from offloadctl.integrations.launcher.hooks import HOOKS, integrations

if TYPE_CHECKING:
    from offloadctl.policy.schema import Policy

# Without pathlib, which `offloadctl run` has no other reason to wait for.
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")  # noqa: PTH100, PTH118, PTH120
_POLICY, _NO_POLICY = "PYTHON_OFFLOADCTL_POLICY", "none"


def variables(policy: "Policy | None") -> dict[str, str]:
    """What to add to this process's environment. Without a policy, one that it has inherited stays."""
    triggers = integrations() | {framework.partition(".")[0] for framework in HOOKS}
    return {
        "PYTHONPATH": _search_path(os.environ.get("PYTHONPATH", "")),
        "PYTHON_OFFLOADCTL_TRIGGERS": ":".join(sorted(triggers)),
        # Always set, because accelerate leaves an earlier run's variables in `.deepspeed_env`.
        _POLICY: os.environ.get(_POLICY, _NO_POLICY) if policy is None else _encoded(policy),
    }


def _search_path(given: str) -> str:
    """Our `sitecustomize` comes first, for a Python without `offloadctl.pth`: it may lack offloadctl too."""
    others = [folder for folder in given.split(os.pathsep) if folder != _STARTUP_FOLDER] if given else []
    return os.pathsep.join([_STARTUP_FOLDER, *others])


def _encoded(policy: "Policy") -> str:
    import json
    from urllib.parse import quote

    return quote(json.dumps(policy.to_mapping(), separators=(",", ":")), safe=":/")


def inherited_policy() -> Mapping[str, object] | None:
    import json
    from urllib.parse import unquote

    text = os.environ.get(_POLICY, _NO_POLICY)
    try:
        return None if text == _NO_POLICY else dict(json.loads(unquote(text)))
    except (ValueError, TypeError):
        raise OffloadError(
            f"{_POLICY} is for offloadctl's own use, and has been changed. Unset it, and give the policy as "
            "offloadctl run --policy FILE."
        ) from None
