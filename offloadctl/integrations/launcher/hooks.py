"""Which of our modules hooks into which framework, once the program has imported it."""

from functools import partial
from importlib import import_module

import wrapt

from offloadctl.integrations.launcher.launch import Launch

# A framework's module, and the one of ours whose `hook(launch)` is called after its import.
HOOKS: dict[str, str] = {
    # "transformers.trainer": "offloadctl.integrations.transformers",
}


def hook_on_import(launch: Launch) -> None:
    for framework, ours in HOOKS.items():
        wrapt.register_post_import_hook(partial(_hook, ours, launch), framework)


def _hook(ours: str, launch: Launch, _framework: object) -> None:
    import_module(ours).hook(launch)
