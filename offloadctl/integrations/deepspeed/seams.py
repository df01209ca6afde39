"""Reaches DeepSpeed's internals by name, so that one that has moved is an error that says so."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from offloadctl.errors import OffloadError
from offloadctl.update.inner import replaced

try:
    import deepspeed as deepspeed
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Run: pip install deepspeed", name=error.name) from error

ENGINE = "runtime.engine.DeepSpeedEngine"
STAGE_2 = "runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer"
STAGE_3 = "runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3"
_TESTED_VERSION = "0.20.4"

Around = Callable[..., Any]
"""Takes the function that it stands in for, and then that function's arguments."""


def moved(what: str) -> OffloadError:
    return OffloadError(
        f"DeepSpeed {deepspeed.__version__} differs from what offloadctl was tested with: {what}. Install "
        f"deepspeed=={_TESTED_VERSION}, or pass AdaptiveOffload(optimizer) to deepspeed.initialize, which "
        "offloads the optimizer's state alone."
    )


def seam(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"deepspeed.{name}")
    except (ImportError, AttributeError):
        raise moved(f"it has no deepspeed.{name}") from None


def member(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise moved(f"{type(owner).__name__} has no {name}")
    return getattr(owner, name)


def override(owner: object, **members: object) -> None:
    """For good. A method of another name would be left running, with no error."""
    for name, value in members.items():
        member(owner, name)
        setattr(owner, name, value)


@contextmanager
def surrounding(arounds: Mapping[str, Around]) -> Iterator[None]:
    with ExitStack() as patches:
        for name, around in arounds.items():
            path, _, function = name.rpartition(".")
            owner = seam(path) if path else deepspeed
            patches.enter_context(replaced(owner, **{function: _surrounded(seam(name), around)}))
        yield


def _surrounded(function: Callable[..., Any], around: Around) -> Callable[..., Any]:
    return wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs))
