"""Has a storage raise when C++ asks for its address, which is how every access begins.

Torch's `StorageImpl` has the switch for that, but only its CUDA builds offer it to Python, and not all of
them a way back. So its fields are set in place. They move between releases: `_layout` finds them on a scratch
storage, and proves that they work there, before any other is touched.
"""

import functools
import sys
from contextlib import suppress
from ctypes import c_bool, c_size_t, sizeof, string_at
from typing import Any, ClassVar, NamedTuple

import torch
from torch import UntypedStorage

from offloadctl import _native
from offloadctl.tensors.self_check import unsupported_torch

ACCESS_ERROR = (
    "offloadctl has offloaded this tensor, and compiled code has asked for its memory without an operator. "
    "Call tensor.data_ptr() first, which fetches it; or register the kernel with torch.library; or leave the "
    "tensor's kind out of the policy's `offload`."
)
_EXTRA_META = _native.new_access_error(ACCESS_ERROR)
_WORD = sizeof(c_size_t)
_MOST_WORDS = 24
_Storage: Any = UntypedStorage


class _Layout(NamedTuple):
    """Offsets in `c10::StorageImpl`."""

    checks: tuple[int, ...]
    """`has_*_data_ptr_check_`, without which no other field is looked at. They may stay set."""
    refuses_writes: int
    """`throw_on_mutable_data_ptr_`"""
    refuses_all: int
    """`throw_on_immutable_data_ptr_`"""
    extra_meta: int
    materializer: int | None
    """`materialize_fn_`, from torch 2.12 on."""


class Seal:
    """Of one storage, which must be alive whenever this is used."""

    __slots__ = ("_address", "_layout", "_own_meta", "is_set")
    is_profiling: ClassVar[bool] = False
    """Torch's profiler notes the address of each operand before the guard sees the operator."""

    def __init__(self, storage: UntypedStorage, layout: _Layout | None = None) -> None:
        self.is_set = False
        self._layout = layout or _layout()
        # A weak reference keeps the fields valid, and puts off the destructor that would free `_EXTRA_META`.
        self._address: int = _Storage._weak_ref(storage)

    def _word(self, offset: int) -> c_size_t:
        return c_size_t.from_address(self._address + offset)

    def _switch(self, offset: int, is_on: bool) -> None:
        c_bool.from_address(self._address + offset).value = is_on

    def _enable_checks(self) -> None:
        for offset in self._layout.checks:
            self._switch(offset, True)

    def set(self, is_set: bool, lets_readers_in: bool = False) -> None:
        """Readers are those who ask for a `const` address, some of whom only compare it."""
        meta = self._word(self._layout.extra_meta)
        if is_set and meta.value != _EXTRA_META:
            self._own_meta, meta.value = meta.value, _EXTRA_META
            self._enable_checks()
        self._switch(self._layout.refuses_writes, is_set)
        self._switch(self._layout.refuses_all, is_set and not (lets_readers_in or Seal.is_profiling))
        if not is_set and meta.value == _EXTRA_META:
            meta.value = self._own_meta
        self.is_set = is_set

    def watch(self) -> None:
        """Start to note requests for a writable address."""
        if (offset := self._layout.materializer) and not self._word(offset).value:
            self._word(offset).value = _native.MATERIALIZE_NOTHING
            self._enable_checks()

    def stop_watching(self) -> bool:
        """Whether there may have been one."""
        offset = self._layout.materializer
        if not offset or self._word(offset).value != _native.MATERIALIZE_NOTHING:
            return True
        self._word(offset).value = 0
        return False

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_address"):
            self.set(False)
            _Storage._free_weak_ref(self._address)


def _candidates() -> list[_Layout]:
    """The flags lie around the two that torch can set, and the Python object is the last field but one."""
    scratch = torch.ones(1, device="cpu")
    storage = scratch.untyped_storage()
    words = (c_size_t * _MOST_WORDS).from_address(storage._cdata)
    python_object = next((at for at in range(_MOST_WORDS - 1) if words[at] == id(storage)), 0)
    before = string_at(storage._cdata, python_object * _WORD)
    torch._C._set_throw_on_mutable_data_ptr(scratch)
    changed = [at for at, byte in enumerate(string_at(storage._cdata, len(before))) if byte != before[at]]
    if len(changed) != 2 or changed[1] != changed[0] + 1 or words[python_object + 1]:
        return []
    after_flags = changed[1] // _WORD + 1
    # Where there is no materializer, the allocator follows the flags.
    materializer = None if words[after_flags] else after_flags * _WORD
    return [
        _Layout(checks, changed[1], changed[1] + 1, (python_object + 1) * _WORD, materializer)
        for checks in ((changed[0],), (changed[0] - 1, changed[0]))
    ]


def _works(layout: _Layout) -> bool:
    scratch = torch.ones(2, device="cpu")
    seal, refusals = Seal(scratch.untyped_storage(), layout), 0
    seal.set(True)
    for access in (scratch.sum, scratch.data_ptr):
        try:
            access()
        except RuntimeError as error:
            refusals += ACCESS_ERROR in str(error)
    seal.set(False)
    seal.watch()
    with suppress(RuntimeError):
        return refusals == 2 and bool(scratch.data_ptr()) and seal.stop_watching()
    return False


@functools.cache
def _layout() -> _Layout:
    with torch._C._DisableTorchDispatch():
        if layout := next(filter(_works, _candidates()), None):
            return layout
    raise unsupported_torch("the fields of c10::StorageImpl have moved")


def require_seals() -> None:
    _layout()
