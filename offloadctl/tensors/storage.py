"""A torch storage whose bytes can leave it and come back.

Note [Sealed unless in use]
    C++ can take a tensor's address with no operator and no Python method. It would find no memory, or bytes
    that are still arriving, or write to a copy that is about to be dropped. So a storage that has blocks is
    sealed, which makes that an error, except while it is leased or lent.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from offloadctl import _native
from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.edits import Edit, Edits
from offloadctl.tensors.norms import Norms
from offloadctl.tensors.recycling import SpareMemory
from offloadctl.tensors.seal import new_seal, shape_profilers
from offloadctl.tiers.blocks import Block
from offloadctl.tiers.gpu_pool import lasting
from offloadctl.units import MiB

# From this size on, malloc always makes a mapping of its own, whose pages are all faulted in anew.
OWN_MAPPING_BYTES = 32 * MiB
# Huge pages are faulted in several times as fast. In the heap the advice outlasts the tensor, and would make
# the holes that fetched ones leave coarser, so there only those that stay get it.
_HUGE_PAGES_BYTES = 4 * MiB
_sealing = threading.RLock()
os.register_at_fork(
    before=_sealing.acquire, after_in_parent=_sealing.release, after_in_child=_sealing.release
)


@contextmanager
def _unobserved_at_all() -> Iterator[None]:
    with aliases.unobserved(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


class State(Enum):
    RESIDENT = auto()
    """It has its own memory, and no blocks."""
    OFFLOADED = auto()
    """Its blocks have the bytes, and it has no memory."""
    ARRIVING = auto()
    """Its memory is being filled from its blocks."""
    FETCHED = auto()
    """It has memory for as long as it is in use, and keeps its blocks to go back to."""
    LEAVING = auto()
    """It was changed while fetched, and is being written back."""


class BackingStore(Protocol):
    """Holds the bytes of evicted storages."""

    @property
    def lock(self) -> AbstractContextManager[object]: ...

    def between_steps(self) -> AbstractContextManager[object]:
        """The lock, except in a forked child."""

    @property
    def batch_bytes(self) -> int:
        """How much to fetch at once, for an operator that can take its tensors a few at a time."""

    def lease(self, storages: Sequence["ManagedStorage"]) -> AbstractContextManager[None]:
        """Make the storages resident, and keep them so for the duration."""

    def record(self, storage: "ManagedStorage") -> None:
        """Bring the ledger up to date with the storage's state."""

    @property
    def has_controller(self) -> bool: ...

    def release(self, storage: "ManagedStorage") -> None:
        """Bring the storage home, so that another store can take it over."""

    def adopt_copy(self, copy: Tensor, weight: Tensor, storage: "ManagedStorage") -> None:
        """Autocast has just made `copy` from `weight`, which lies on `storage`."""

    def take_copy(self, copy: "ManagedStorage", original: "ManagedStorage") -> None:
        """Keep such a copy, which is resident, now that its original is about to change."""

    def take_for_saver(self, copy: Tensor, original: "ManagedStorage") -> None:
        """Keep a new tensor that a saver has made from the original."""

    def place_host_copy(self, copy: Tensor, storage: "ManagedStorage") -> Tensor:
        """Returns the copy that `.cpu()` made of a GPU's storage, or an offloaded one in its place."""

    def prepare_overwrite(self, storage: "ManagedStorage") -> None:
        """All of the storage is about to be overwritten, so it no longer matters if its bytes were lost."""

    def copy_in(self, target: Tensor, source: Tensor) -> bool:
        """Do `target.copy_(source)` without making the target resident, if it can. Both are contiguous."""

    def copy_out(self, target: Tensor, source: Tensor) -> bool:
        """Do `target.copy_(source)` without making the source resident, if it can. Both are contiguous."""

    def snapshot(self, storage: "ManagedStorage") -> UntypedStorage:
        """The storage's present bytes, without making it resident."""


class Copy(Protocol):
    """A storage that is made anew from another whenever it is needed."""

    def fill(self) -> None: ...

    def empty(self) -> None:
        """If nobody needs it."""

    def is_current(self) -> bool:
        """Whether it is what it would be if it were made now. It and its original are resident."""

    def preserve(self) -> None:
        """Give it bytes of its own, and stop being a copy."""


class ManagedStorage:
    """One torch storage, its `State`, and everything that may hold it in place."""

    # A step reads thousands of these, each from cold memory. A dict of its own would be a second trip.
    __slots__ = (
        "__weakref__", "_edits", "_holders", "_id", "_is_size_fixed", "_owners", "_seal", "_storage",
        "_views", "awaits_update", "blocks", "collectives", "copies", "device", "guarded", "has_our_memory",
        "is_borrowed", "is_dirty", "is_frozen", "itemsize", "kind", "leases", "loan", "nbytes", "norms",
        "on_touch", "references_not_found", "reservations", "role", "snapshot", "state", "store", "was_lent",
    )  # fmt: skip

    def __init__(self, tensor: Tensor, store: BackingStore, nbytes: int) -> None:
        self.store = store
        self.nbytes = nbytes
        self.itemsize = tensor.element_size()
        self.device = tensor.device
        self.kind = Kind.OPTIMIZER
        self.is_frozen = False
        """As of the last survey: a weight of another model, or one that requires no gradient."""
        self.role: Hashable = id(self)
        """The same for a storage and its successors, such as the gradients of one parameter."""
        self.blocks: list[Block] = []
        self.state = State.RESIDENT
        self.reservations: dict[Hashable, object] = {}
        """The ledger's entries for its memory, which end with it."""
        self.has_our_memory = False
        """Whether offloadctl allocated its memory, and not the program."""
        self.is_dirty = True
        """Whether its memory may differ from its blocks. The guard tells; `_version` would miss edits."""
        self.snapshot: weakref.ref[UntypedStorage] | None = None
        self.copies: weakref.WeakSet[Copy] | None = None
        """Few storages ever have any, and a step asks every one."""
        self.norms: Norms | None = None
        """Only a model's gradient has them, and only one that has them gets edits."""
        self._edits: Edits | None = None
        self.leases = 0
        self.collectives = 0
        """Those still running on its memory."""
        self.loan = Loan.NONE
        self.is_borrowed = False
        """Whether its memory is another library's too, which would not follow it."""
        self.was_lent = False
        """Since it was fetched. That makes it dirty, though a frozen weight's kernel has only read it."""
        self.guarded = False
        self.awaits_update = False
        """Whether a step that has returned is yet to write it, or to read it."""
        self.on_touch: Callable[[], object] | None = None
        """Called once: when its state changes, a snapshot is taken, or a tensor of it gets other data."""
        self.references_not_found: int | None = None
        """How many unknown users were left when views were last looked for."""
        self._owners: dict[int, weakref.ref[Tensor]] = {}
        self._views: dict[int, weakref.ref[Tensor]] = {}
        self._holders: list[weakref.ref[object]] = []
        self._is_size_fixed = False
        """While it is exported, since resizing would free the memory."""
        self.follow(aliases.storage_of(tensor))

    def follow(self, storage: UntypedStorage) -> None:
        self._id = storage._cdata
        self._storage = weakref.ref(storage)
        self._seal: _native.StorageSeal | None = None
        self.is_borrowed = aliases.is_borrowed(storage)

    def enter(self, state: State, blocks: list[Block]) -> None:
        self.touch()
        self.state, self.blocks = state, blocks
        if self._edits and self.evicted:
            self._edits.made_count = 0
        elif state is State.RESIDENT:
            self._edits = None
        self.update_seal()
        self.store.record(self)

    def touch(self) -> None:
        if self.on_touch is not None:
            self.on_touch()
            self.on_touch = None

    @property
    def evicted(self) -> bool:
        """Whether only its blocks have its bytes."""
        return self.state is State.OFFLOADED or self.state is State.ARRIVING

    def _own_seal(self) -> _native.StorageSeal:
        self._seal = self._seal or new_seal(self.storage)
        return self._seal

    def update_seal(self) -> None:
        """See Note [Sealed unless in use]."""
        with _sealing:
            is_watched = bool(self.blocks) and self.guarded and not self.is_in_use
            is_sealed = self.evicted or self.awaits_update or is_watched
            if self._seal is None and is_sealed and (storage := self._storage()) is not None:
                self._seal = new_seal(storage)
            if self._seal is not None:
                # The profiler notes each operand's address, and DDP compares a gradient's with its bucket's.
                is_compared = is_sealed and (
                    bool(shape_profilers) or (self.kind == Kind.GRADIENT and aliases.has_process_group())
                )
                self._seal.set(is_sealed, is_compared)

    @contextmanager
    def unsealed(self) -> Iterator[UntypedStorage]:
        """For a moment, to change its memory or to seat a tensor on it."""
        with _sealing:
            try:
                if self._seal is not None:
                    self._seal.set(False, False)
                yield self.storage
            finally:
                self.update_seal()

    @property
    def is_in_use(self) -> bool:
        """Whether code that the guard has let in may be working on its memory."""
        return bool(self.leases or self.collectives or self.loan)

    def add_lease(self) -> None:
        self.leases += 1
        self.update_seal()

    def end_lease(self) -> None:
        self.leases -= 1
        self.update_seal()

    def end_collective(self) -> None:
        self.collectives -= 1
        self.update_seal()

    def hold(self, holder: object) -> None:
        """Keep it in place for as long as `holder` lives, which may write to it at any time."""
        self.will_change()
        self._holders = [*(each for each in self._holders if each() is not None), weakref.ref(holder)]

    @property
    def is_held(self) -> bool:
        if self._holders and all(holder() is None for holder in self._holders):
            self._holders = []
            if self._is_size_fixed:
                self._own_seal().set_resizable(True)
                self._is_size_fixed = False
        return self.is_borrowed or bool(self._holders)

    def is_shared(self) -> bool:
        with self.unsealed() as storage:
            return storage.is_shared()

    @property
    def is_fetched(self) -> bool:
        return self.state is State.FETCHED or self.state is State.LEAVING

    @property
    def storage(self) -> UntypedStorage:
        storage = self._storage()
        assert storage is not None, "callers hold a tensor of the storage"
        return storage

    def owners(self) -> list[Tensor]:
        """The live tensors that were handed to `manage`."""
        return self._on_it(self._owners.values())

    def is_all_of(self, tensor: Tensor) -> bool:
        """Whether this tensor of it has all its bytes, and it has a single owner."""
        is_sole = len(self._owners) == 1 and (owner := self._owners.get(id(tensor))) and owner() is tensor
        is_alike = (self.nbytes, self.itemsize) == (tensor.nbytes, tensor.element_size())
        return is_alike and (is_sole or len(self.owners()) == 1)

    def _on_it(self, references: Iterable["weakref.ref[Tensor]"]) -> list[Tensor]:
        return [t for each in references if (t := each()) is not None and aliases.storage_id(t) == self._id]

    def known_users(self) -> list[Tensor]:
        # What NumPy holds looks like any other view. It shows by making the storage's size fixed.
        if not (self._views and self.storage.resizable()):
            return self.owners()
        return list({id(t): t for t in (*self.owners(), *self._on_it(list(self._views.values())))}.values())

    def add_view(self, tensor: Tensor) -> None:
        views, key = self._views, id(tensor)
        views[key] = weakref.ref(tensor, lambda _: views.pop(key, None))

    def unknown_references(self) -> int:
        return aliases.other_users(self.known_users())

    def may_be_held_by_views(self) -> bool:
        is_idle = not (self.guarded or self.is_in_use or self.is_held)
        return is_idle and bool(self.owners()) and self.storage.resizable() and self.unknown_references() > 0

    def add_owner(self, tensor: Tensor) -> None:
        known = self._owners.get(id(tensor))
        if known is None or known() is not tensor:
            self._owners = {id(owner): weakref.ref(owner) for owner in (*self.owners(), tensor)}

    def can_move(self) -> bool:
        if self.evicted:
            return True
        if self.is_in_use or self.is_held:
            return False
        if self.guarded and self.storage.resizable():
            return True
        return self.knows_all_users() and not (self.device.type == "cpu" and self.is_shared())

    def knows_all_users(self) -> bool:
        users = self.known_users()
        return bool(users) and aliases.are_sole_users(users, holders=int(self.kind == Kind.GRADIENT))

    def add_copy(self, copy: Copy) -> None:
        self.copies = self.copies or weakref.WeakSet()
        self.copies.add(copy)

    def drop_copy(self, copy: Copy) -> None:
        if self.copies:
            self.copies.discard(copy)

    def will_change(self) -> None:
        """With copies, this fetches and evicts, so a transfer must not be under way or being laid out."""
        if self.copies:
            with self.store.lock:
                for copy in list(self.copies or ()):
                    copy.preserve()
        self.is_dirty = True
        self._forget_value()

    def _forget_value(self) -> None:
        self.snapshot = None
        if self.norms:
            self.norms.forget()

    @property
    def waiting_edits(self) -> tuple[Edit, ...]:
        """Those that its blocks lack. See Note [Edits wait for the bytes]."""
        return self._edits.waiting if self._edits else ()

    def add_edit(self, edit: Edit) -> None:
        """While it has blocks, and is not in use."""
        self._forget_value()
        self._edits = self._edits or Edits()
        self._edits.waiting += (edit,)

    def make_edits(self) -> None:
        """Before its memory is used, and while no transfer does."""
        if self._edits and self._storage() is not None:
            with _sealing, _unobserved_at_all():
                self._edits.make(self.bytes())

    def begin_leaving(self) -> None:
        """Its memory is about to be written to its blocks."""
        self.make_edits()
        if self.norms:
            with _unobserved_at_all():
                self.norms.take(self.bytes())
        self._edits = None
        self.enter(State.LEAVING, self.blocks)

    def lose_track(self) -> None:
        """Something without a guard may share it, until reference counts show otherwise."""
        self.will_change()
        self.guarded = False
        self.update_seal()

    def lend_address(self, loan: Loan) -> None:
        """While it is leased. Its copies keep their bytes meanwhile, since a write is noticed only after."""
        with self.store.lock:
            if not self.loan:
                self._own_seal().watch()
            self.loan = max(self.loan, loan)
            for copy in list(self.copies or ()):
                copy.fill()

    def end_loan(self, loan: Loan) -> None:
        """End a loan of this length or less."""
        if not Loan.NONE < self.loan <= loan:
            return
        with self.store.lock:
            if self._own_seal().stop_watching():
                self.is_dirty = self.was_lent = True
                self._forget_value()
                for copy in [copy for copy in self.copies or () if not copy.is_current()]:
                    copy.preserve()
            self.loan = Loan.NONE
            self.update_seal()
            for copy in list(self.copies or ()):
                copy.empty()

    def export(self) -> UntypedStorage:
        """While it is leased: another storage on its memory, which holds it in place while it lives."""
        self.hold(alias := self.storage[:])
        self.was_lent = True
        if self.storage.resizable():
            self._own_seal().set_resizable(False)
            self._is_size_fixed = True
        return alias  # type: ignore[no-any-return]

    def bytes(self) -> Tensor:
        """For a transfer, which the seal does not stop."""
        with self.unsealed() as storage:
            return aliases.byte_view(storage[:])

    def allocate(self, spare: SpareMemory | None = None, stays: bool = False) -> None:
        """Give an offloaded storage memory for its bytes to arrive in."""
        self.enter(State.ARRIVING, self.blocks)
        try:
            with self.unsealed() as storage:
                if stays and self.device.type != "cpu":
                    lasting(self.device, lambda: aliases.byte_view(storage.resize_(self.nbytes)))
                elif not (spare and spare.give(storage, self.nbytes)):
                    storage.resize_(self.nbytes)
                    least_bytes = _HUGE_PAGES_BYTES if stays else OWN_MAPPING_BYTES
                    if self.device.type == "cpu" and self.nbytes >= least_bytes:
                        _native.advise_pages(storage.data_ptr(), self.nbytes, mmap.MADV_HUGEPAGE)
        except BaseException:
            self.enter(State.OFFLOADED, self.blocks)
            raise
        self.has_our_memory = True

    def mark_clean(self, stays: bool) -> None:
        """Its memory and its blocks have the same bytes. With `stays`, the blocks are given up."""
        self.is_dirty = self.was_lent = False
        self.stay() if stays else self.enter(State.FETCHED, self.blocks)

    def stay(self) -> None:
        """Give up its blocks. Its memory has the bytes."""
        if self._edits:
            self.make_edits()
            self._edits.wait()
            self.is_dirty = True
        self.enter(State.RESIDENT, [])

    def drop_in_forked_child(self) -> None:
        """Let go of the pages, which the parent would otherwise have to copy before it writes to them."""
        if self.storage.resizable() and self.can_move():
            self.enter(State.OFFLOADED, [])
            with self.unsealed() as storage:
                _native.advise_pages(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
