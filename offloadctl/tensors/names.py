"""Reads from a function's code which attributes of a module it may use, without running it."""

import functools
import inspect
from collections.abc import Iterable
from types import CodeType

from torch import nn

# Those of every module, `forward` too, are more often called on a part than on the module itself.
_COMMON_NAMES = frozenset(dir(nn.Module))


def _code_of(member: object) -> CodeType | None:
    function = member.fget if isinstance(member, property) else member
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def _names_in(code: CodeType | None) -> set[str]:
    """With those in its lambdas and comprehensions."""
    if code is None:
        return set()
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


@functools.lru_cache(maxsize=256)
def _names_reached(code: CodeType | None, classes: frozenset[type]) -> frozenset[str]:
    names: set[str] = set()
    found = _names_in(code)
    while new := found - names:
        names |= new
        members = (getattr(cls, name, None) for cls in classes for name in new - _COMMON_NAMES)
        found = {name for member in members for name in _names_in(_code_of(member))}
    return frozenset(names)


def names_used(function: object, modules: Iterable[nn.Module]) -> frozenset[str]:
    """By the function, and in turn by the modules' methods and properties that it names."""
    return _names_reached(_code_of(function), frozenset(map(type, modules)))
