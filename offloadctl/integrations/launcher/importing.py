"""Calls each hook once its framework has been imported."""

import sys
from collections import deque
from functools import partial
from importlib import import_module

import wrapt

from offloadctl.errors import OffloadError
from offloadctl.integrations.launcher.hooks import HOOKS, integrations
from offloadctl.integrations.launcher.launch import Launch, warn


class ImportHooks:
    """A hook waits while one of our modules is being imported, as that may be what imports the framework."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._unfinished = integrations()
        self._due: deque[str] = deque()

    def register(self) -> None:
        for ours in list(self._unfinished):
            wrapt.register_post_import_hook(partial(self._after_ours, ours), ours)
        for framework in HOOKS:
            wrapt.register_post_import_hook(partial(self._after_framework, framework), framework)

    def _after_ours(self, name: str, _module: object) -> None:
        self._unfinished.discard(name)
        self._call_due()

    def _after_framework(self, name: str, _module: object) -> None:
        self._due.append(name)
        self._call_due()

    def _call_due(self) -> None:
        while self._due and not any(name in sys.modules for name in list(self._unfinished)):
            self._call(self._due.popleft())

    def _call(self, framework: str) -> None:
        try:
            import_module(HOOKS[framework]).hook(self._launch)
        except (ImportError, AttributeError, OffloadError) as error:
            # The program must still be able to import this release, and train without us.
            warn(f"what {framework} trains is NOT offloaded: offloadctl does not work with it here ({error})")
