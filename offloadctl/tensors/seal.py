"""Has a storage raise when C++ asks for its address, which is how every access begins.

Torch's `StorageImpl` has the switch for that, but only its CUDA builds offer it to Python, and not all of
them a way back. So the extension sets the fields in place. They move between releases: `_layout` finds them
on a scratch storage, and proves that they work there, before any other is touched.
"""

import functools
from contextlib import suppress
from ctypes import c_size_t, sizeof, string_at
from typing import Any

import torch
from torch import UntypedStorage

from offloadctl._native import StorageLayout, StorageSeal
from offloadctl.tensors.self_check import unsupported_torch

ACCESS_ERROR = (
    "offloadctl has offloaded this tensor, and compiled code has asked for its memory without an operator. "
    "Call tensor.data_ptr() first, which fetches it; or register the kernel with torch.library; or leave the "
    "tensor's kind out of the policy's `offload`. A forked child has no optimizer state: clone it before "
    "forking."
)
shape_profilers: set[object] = set()
"""Those of torch's profilers that are recording shapes."""
_WORD = sizeof(c_size_t)
_MOST_WORDS = 24
_Storage: Any = UntypedStorage


def _seal(storage: UntypedStorage, layout: StorageLayout) -> StorageSeal:
    # A weak reference keeps the fields valid, and puts off the destructor that would free the shared error.
    return StorageSeal(_Storage._weak_ref(storage), layout, torch._C.StorageBase._free_weak_ref)  # type: ignore[attr-defined]


def _candidates() -> list[StorageLayout]:
    """The flags lie around the two that torch can set, and the Python object is the last field but one."""
    scratch = torch.empty(1, device="cpu")
    storage = scratch.untyped_storage()
    words = (c_size_t * _MOST_WORDS).from_address(storage._cdata)
    python_object = next((at for at in range(_MOST_WORDS - 1) if words[at] == id(storage)), 0)
    before = string_at(storage._cdata, python_object * _WORD)
    torch._C._set_throw_on_mutable_data_ptr(scratch)
    changed = [at for at, byte in enumerate(string_at(storage._cdata, len(before))) if byte != before[at]]
    if len(changed) != 2 or changed[1] != changed[0] + 1 or words[python_object + 1]:
        return []
    resizable = len(before[: changed[0]].rstrip(b"\0")) - 1
    after_flags = changed[1] // _WORD + 1
    return [
        StorageLayout(
            resizable=resizable,
            checks_reads=checks_reads,
            checks_writes=changed[0],
            refuses_writes=changed[1],
            refuses_all=changed[1] + 1,
            # Where there is none, the allocator follows the flags.
            materializer=0 if words[after_flags] else after_flags * _WORD,
            extra_meta=(python_object + 1) * _WORD,
            error=ACCESS_ERROR,
        )
        for checks_reads in (0, changed[0] - 1)
    ]


def _works(layout: StorageLayout) -> bool:
    # No operator is tried, since unwinding through one would make megabytes of torch's tables resident.
    scratch, other = (torch.empty(1, device="cpu") for _ in range(2))
    asks_for_a_const_address = functools.partial(torch._C._is_alias_of, scratch, other)  # type: ignore[attr-defined]
    accesses = asks_for_a_const_address, scratch.data_ptr
    seal, refusals = _seal(scratch.untyped_storage(), layout), 0
    seal.set(True, False)
    for access in accesses:
        try:
            access()
        except RuntimeError as error:
            refusals += ACCESS_ERROR in str(error)
    seal.set(False, False)
    seal.set_resizable(False)
    seal.watch()
    with suppress(RuntimeError):
        is_open = not asks_for_a_const_address() and bool(scratch.data_ptr()) and seal.stop_watching()
        return refusals == len(accesses) and is_open and not scratch.untyped_storage().resizable()
    return False


@functools.cache
def _layout() -> StorageLayout:
    with torch._C._DisableTorchDispatch():
        if layout := next(filter(_works, _candidates()), None):
            return layout
    raise unsupported_torch("the fields of c10::StorageImpl have moved")


def require_seals() -> None:
    _layout()


def new_seal(storage: UntypedStorage) -> StorageSeal:
    return _seal(storage, _layout())
