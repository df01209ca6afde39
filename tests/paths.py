"""Counts the steps that take the ways which a random search could miss without anybody noticing."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from offloadctl.transfer.pager import Pager
from offloadctl.transfer.unfinished import UnfinishedStep
from offloadctl.update.packs import Packs

_METHODS = {
    "unfinished steps": (UnfinishedStep, "begin"),
    "late failures": (UnfinishedStep, "_fail"),
    "packs": (Packs, "_step"),
    "visits": (Pager, "stage"),
    "gradients sent": (Pager, "offload"),
    "gradients let go": (UnfinishedStep, "let_gradients_go"),
}


@contextmanager
def counting_paths():
    counts = Counter()

    def counted(name, method):
        def call(*args):
            counts[name] += 1
            return method(*args)

        return call

    with ExitStack() as patches:
        for name, (cls, method) in _METHODS.items():
            patches.enter_context(patch.object(cls, method, counted(name, getattr(cls, method))))
        yield counts
