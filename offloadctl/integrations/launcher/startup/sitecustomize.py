"""Runs when any Python under `offloadctl run` starts, since this folder is first on its path.

PYTHONPATH puts it there, and so does `offloadctl.pth`, in case a script has replaced that variable.

That Python may be an old one, or lack offloadctl. So this file keeps to the syntax of 3.6, and imports
nothing until the program imports a module that matters: importing wrapt alone takes tens of milliseconds.
"""

import os
import sys


class _Trigger:
    """Installs the hooks just before the first of `names` is imported, and then is gone."""

    def __init__(self, names: "list[str]") -> None:
        self._names = frozenset(names)

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._names or self not in sys.meta_path:  # type: ignore[comparison-overlap]
            return None
        from importlib.util import find_spec

        names, self._names = self._names, frozenset()
        if find_spec(name) is None:  # The program only tries whether it is installed.
            self._names = names
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        _install_hooks()
        return find_spec(name)


def _install_hooks() -> None:
    try:
        from offloadctl.integrations.launcher.enabling import enable_as_inherited
    except (ImportError, SyntaxError) as error:
        if sys.stderr is not None:
            sys.stderr.write(
                f"offloadctl: WARNING: nothing that {sys.executable} trains is offloaded, because it cannot "
                f"import offloadctl ({error}). Install offloadctl for that Python.\n"
            )
    else:
        enable_as_inherited()


sys.meta_path.insert(0, _Trigger(os.environ.get("PYTHON_OFFLOADCTL_TRIGGERS", "").split(":")))  # type: ignore[arg-type]

# Give way to the sitecustomize that this one hides. If there is none, `site` passes over the error.
_here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [folder for folder in sys.path if folder != _here]
del sys.modules[__name__]
__import__(__name__)
