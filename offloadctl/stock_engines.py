"""Recognises an engine that was handed the wrapper as it is, by who reads the wrapper's groups."""

import weakref
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor

from offloadctl.control.session import Session
from offloadctl.errors import OffloadError


def meet(reader: FrameType, session: Session) -> None:
    module = reader.f_globals.get("__name__")
    # Its plugin reads them first, before it takes the model apart. Its own refusal comes after.
    if module == "colossalai.booster.plugin.gemini_plugin":
        raise OffloadError(
            "GeminiPlugin cannot step an AdaptiveOffload. Boost the plain optimizer with "
            "offloadctl.integrations.colossalai.OffloadGeminiPlugin, which takes the same options."
        )
    is_low_level_zero = module == "colossalai.zero.low_level.low_level_optim"
    if is_low_level_zero and reader.f_code.co_name == "__init__":
        session.hold(partial(_masters_of, weakref.ref(reader.f_locals["self"])), None)


def _masters_of(low_level_zero: "weakref.ref[Any]") -> Iterator[Tensor]:
    """Without `master_weights`, what it steps are views of the model's weights, which stay."""
    engine = low_level_zero()
    if getattr(engine, "_master_weights", False):
        for masters in getattr(engine, "_master_param_groups_of_current_rank", {}).values():
            yield from masters
