"""Weights that still lie in a mapped file, as safetensors leaves them.

They take no memory until they are read, take it again when they are written, and give none back while any
part of the mapping is in use. No reading of headroom can be trusted until they have memory of their own.
"""

import gc
import mmap
import sys
from collections.abc import Iterable
from functools import cached_property

from torch import Tensor, UntypedStorage

from offloadctl import _native
from offloadctl.control.controller import Controller
from offloadctl.sensors.process import mapped_files
from offloadctl.tensors.aliases import has_no_tensor, storage_of
from offloadctl.tensors.eviction import take_own_memory
from offloadctl.tensors.mapped_sources import NEIGHBOURHOOD_BYTES
from offloadctl.tensors.predicates import is_manageable
from offloadctl.tensors.storage import ManagedStorage
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.store import Store
from offloadctl.update.inventory import Inventory, is_paged

_MADV_POPULATE_WRITE = 23


def _advise(storage: UntypedStorage, advice: int) -> None:
    _native.advise_pages(storage.data_ptr(), storage.nbytes(), advice)


def _mapped(params: Iterable[Tensor]) -> list[Tensor]:
    dense = (param for param in params if is_manageable(param) and param.is_cpu and not is_paged(param))
    suspects = [param for param in dense if not storage_of(param).resizable()]
    files = mapped_files(private_only=True) if suspects else []
    return [param for param in suspects if any(storage_of(param).data_ptr() in file for file in files)]


class MappedWeights:
    """Keeps the mappings alive, so it should not outlive the loading."""

    def __init__(self, inventory: Inventory, store: Store, controller: Controller) -> None:
        self._inventory = inventory
        self._store = store
        self._controller = controller
        self._retiring: list[UntypedStorage] = []
        self._abandoned: list[tuple[int, UntypedStorage]] = []

    def take_out(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Returns those that have to stay in their files for now."""
        left = []
        for param in _mapped(params):
            if storage := self._inventory.parameter_storage(param):
                storage.is_borrowed = self._is_numpys(storage)
            if storage is not None and storage.can_move():
                mapping = storage.storage
                take_own_memory(storage)
                self._abandon(mapping)
                self._controller.admit(storage)
            else:
                left.append(param)
        for mapping in [mapping for mapping in self._retiring if has_no_tensor(mapping)]:
            self._retiring.remove(mapping)
            self._abandon(mapping)
        return left

    def _is_numpys(self, storage: ManagedStorage) -> bool:
        """A loader's mapping is nobody's once it returns, but a `memmap` is the user's array."""
        address = storage.storage.data_ptr()
        return any(address in span for span in self._memmaps)

    @cached_property
    def _memmaps(self) -> list[range]:
        memmap = getattr(sys.modules.get("numpy"), "memmap", ())
        arrays = [found for found in gc.get_objects() if issubclass(type(found), memmap)]
        return [range(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]

    def unshare(self, params: Iterable[Tensor]) -> None:
        """Copy now the pages that the first step would copy, after its plan had given their room away."""
        for param in params:
            if param.requires_grad and self._store.headroom.read(HOST).hard_bytes >= param.nbytes:
                _advise(storage_of(param), _MADV_POPULATE_WRITE)

    def retire(self, param: Tensor) -> None:
        """For a parameter that is about to get memory on another device."""
        self._retiring += map(storage_of, _mapped([param]))

    def _abandon(self, mapping: UntypedStorage) -> None:
        start = mapping.data_ptr()
        self._abandoned.append((start, mapping))
        for at, other in self._abandoned:
            if abs(start - at) <= max(mapping.nbytes(), other.nbytes()) + NEIGHBOURHOOD_BYTES:
                _advise(other, mmap.MADV_DONTNEED)
