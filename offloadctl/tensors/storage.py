"""A torch storage whose bytes can leave it and come back.

Note [Eviction is safe only under a complete guard]
    An evicted storage has no memory, so an access that nobody intercepts would fail. A storage is
    therefore guarded only at a moment when all of its users are known. From then on every alias is
    born guarded, the views that autograd saves included. Handing out raw memory ends that certainty:
    the storage then stays in place until its users are all known again.

Note [Sealed unless in use]
    C++ can take a tensor's address with no operator and no Python method. It would find no memory, or bytes
    that are still arriving, or write to a copy that is about to be dropped. So a storage that has blocks is
    sealed, which makes that an error, except while it is leased or lent.
"""

import mmap
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeGuard, cast

import torch
from torch import Tensor, UntypedStorage

from offloadctl import _native
from offloadctl.policy.placement import Kind
from offloadctl.tensors import aliases, guard, registry
from offloadctl.tensors.callers import Loan
from offloadctl.tensors.guarded_class import plain_class
from offloadctl.tensors.recycling import SpareMemory
from offloadctl.tensors.seal import new_seal, shape_profilers
from offloadctl.tiers.blocks import Block
from offloadctl.units import MiB

# From this size on, malloc always makes a mapping of its own, whose pages are all faulted in anew.
_OWN_MAPPING_BYTES = 32 * MiB
_sealing = threading.RLock()


class BackingStore(Protocol):
    """Holds the bytes of evicted storages."""

    @property
    def lock(self) -> AbstractContextManager[object]: ...

    @property
    def batch_bytes(self) -> int:
        """How much to fetch at once, for an operator that can take its tensors a few at a time."""

    def lease(self, storages: Sequence["ManagedStorage"]) -> AbstractContextManager[None]:
        """Make the storages resident, and keep them so for the duration."""

    @property
    def has_controller(self) -> bool: ...

    def release(self, storage: "ManagedStorage") -> None:
        """Bring the storage home, so that another store can take it over."""

    def adopt_copy(self, copy: Tensor, weight: Tensor, storage: "ManagedStorage") -> None:
        """Autocast has just made `copy` from `weight`, which lies on `storage`."""

    def take_copy(self, copy: "ManagedStorage", original: "ManagedStorage") -> None:
        """Keep such a copy, which is resident, now that its original is about to change."""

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
    """At home (no `blocks`), evicted into its blocks, or visiting: resident, with blocks to go back to."""

    def __init__(self, tensor: Tensor, store: BackingStore, nbytes: int) -> None:
        self.store = store
        self.nbytes = nbytes
        self.itemsize = tensor.element_size()
        self.device = tensor.device
        self.kind = Kind.OPTIMIZER
        self.role: Hashable = id(self)
        """The same for a storage and its successors, such as the gradients of one parameter."""
        self.blocks: list[Block] = []
        self.evicted = False
        self.is_dirty = True
        """Whether its memory may differ from its blocks. The guard tells; `_version` would miss edits."""
        self.snapshot: weakref.ref[UntypedStorage] | None = None
        self.copies: weakref.WeakSet[Copy] = weakref.WeakSet()
        self.leases = 0
        self.collectives = 0
        """Those still running on its memory."""
        self.loan = Loan.NONE
        self.is_borrowed = False
        """Whether its memory is another library's too, which would not follow it."""
        self.was_lent = False
        """During this visit. That makes it dirty, though a frozen weight's kernel has only read it."""
        self.guarded = False
        self.references_not_found: int | None = None
        """How many unknown users were left when views were last looked for."""
        self._owners: dict[int, weakref.ref[Tensor]] = {}
        self._views: dict[int, weakref.ref[Tensor]] = {}
        self._holders: list[weakref.ref[object]] = []
        self._is_size_fixed = False
        """While it is exported, since resizing would free the memory."""
        self._follow(aliases.storage_of(tensor))

    def _follow(self, storage: UntypedStorage) -> None:
        self._id = storage._cdata
        self._storage = weakref.ref(storage)
        self._seal: _native.StorageSeal | None = None
        self.is_borrowed = aliases.is_borrowed(storage)
        registry.register(storage, self)

    def _own_seal(self) -> _native.StorageSeal:
        self._seal = self._seal or new_seal(self.storage)
        return self._seal

    def update_seal(self) -> None:
        """See Note [Sealed unless in use]."""
        with _sealing:
            is_sealed = self.evicted or (bool(self.blocks) and self.guarded and not self.is_in_use)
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
    def is_visiting(self) -> bool:
        return bool(self.blocks) and not self.evicted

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
        tensors = (reference() for reference in references)
        return [t for t in tensors if t is not None and aliases.storage_id(t) == self._id]

    def _known_users(self) -> list[Tensor]:
        # What NumPy holds looks like any other view. It shows by making the storage's size fixed.
        if not (self._views and self.storage.resizable()):
            return self.owners()
        return list({id(t): t for t in (*self.owners(), *self._on_it(list(self._views.values())))}.values())

    def add_view(self, tensor: Tensor) -> None:
        views, key = self._views, id(tensor)
        views[key] = weakref.ref(tensor, lambda _: views.pop(key, None))

    def unknown_references(self) -> int:
        return aliases.other_users(self._known_users())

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
        return self._knows_all_users() and not (self.device.type == "cpu" and self.is_shared())

    def _knows_all_users(self) -> bool:
        users = self._known_users()
        return bool(users) and aliases.are_sole_users(users, holders=int(self.kind == Kind.GRADIENT))

    def attach_guard(self) -> None:
        """The caller knows that there are no other users than the known ones."""
        for user in self._known_users():
            guard.attach(user, self.storage)
        self.guarded = True

    def start_guarding(self) -> bool:
        """Whether it may be evicted now. See Note [Eviction is safe only under a complete guard]."""
        if not self.can_move():
            return False
        if not self.guarded:
            self.attach_guard()
            self.will_change()
            # Another thread may have taken a view in between.
            self.guarded = self._knows_all_users()
        self.update_seal()
        return self.guarded

    def stop_guarding(self, for_good: bool = False) -> None:
        """Make its tensors ordinary again. Unknown views put that off, so that it can still move."""
        if self.blocks or self.leases or (self.guarded and not (for_good or self._knows_all_users())):
            return
        self.will_change()
        self.guarded = False  # First, or an interrupt could leave it to be evicted unguarded.
        for user in self._known_users():
            guard.detach(user)

    def will_change(self) -> None:
        """With copies, this fetches and evicts, so a transfer must not be under way or being laid out."""
        if self.copies:
            with self.store.lock:
                for copy in list(self.copies):
                    copy.preserve()
        self.is_dirty, self.snapshot = True, None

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
            for copy in list(self.copies):
                copy.fill()

    def end_loan(self, loan: Loan) -> None:
        """End a loan of this length or less."""
        if not Loan.NONE < self.loan <= loan:
            return
        with self.store.lock:
            if self._own_seal().stop_watching():
                self.is_dirty = self.was_lent = True
                for copy in [copy for copy in self.copies if not copy.is_current()]:
                    copy.preserve()
            self.loan = Loan.NONE
            self.update_seal()
            for copy in list(self.copies):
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

    def allocate(self, spare: SpareMemory | None = None) -> None:
        """Give an evicted storage memory to be refilled."""
        with self.unsealed() as storage:
            if spare and spare.give(storage, self.nbytes):
                return
            storage.resize_(self.nbytes)
            if self.device.type == "cpu" and self.nbytes >= _OWN_MAPPING_BYTES:
                _native.advise_pages(storage.data_ptr(), self.nbytes, mmap.MADV_HUGEPAGE)

    def refilled(self, stays: bool) -> None:
        self.evicted = self.is_dirty = self.was_lent = False
        self.stay() if stays else self.update_seal()

    def stay(self) -> None:
        """Give up its blocks. Its memory has the bytes."""
        self.blocks = []
        self.update_seal()

    def vacate(self, blocks: list[Block], spare: SpareMemory | None = None) -> None:
        """Free the memory of a guarded storage whose bytes `blocks` now hold."""
        # First, or an interrupt could leave it resident with no memory.
        self.blocks, self.evicted = blocks, True
        with self.unsealed() as storage:
            if not storage.resizable():
                self._move_house(UntypedStorage(0, device=self.device))
            elif not (spare and spare.keep(storage)):
                storage.resize_(0)

    def take_own_memory(self) -> None:
        """Copy the bytes out of memory that is not torch's own. Needs `can_move()`."""
        self._move_house(cast(UntypedStorage, self.storage.clone()))
        self.guarded = True
        self.stop_guarding()

    def _move_house(self, fresh: UntypedStorage) -> None:
        """For a storage that was loaded from a file, or once lent to NumPy, and that only its owners use."""
        owners = self.owners()
        registry.unregister(self._id)
        self._follow(fresh)
        for owner in owners:
            guard.attach(owner, fresh)


def is_in_plain_memory(tensor: Tensor) -> bool:
    """Whether its storage holds its values as they are. It may be of a simple subclass."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and not (
            tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
        )
    )


def is_dense_and_real(tensor: Tensor) -> bool:
    """Whether it has more than a scalar's bytes, in plain memory."""
    return is_in_plain_memory(tensor) and tensor.dim() > 0 and tensor.numel() > 0


def is_ordinary(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a tensor of one of torch's own two classes, guarded or not."""
    return isinstance(value, Tensor) and plain_class(type(value)) in (Tensor, torch.nn.Parameter)


def is_manageable(value: object) -> bool:
    """Whether the value is an ordinary tensor with bytes worth moving."""
    return is_ordinary(value) and is_dense_and_real(value)


def manage(tensor: Tensor, store: BackingStore, kind: Kind = Kind.OPTIMIZER) -> ManagedStorage:
    managed = registry.managed_storage(tensor)
    if managed is None:
        managed = ManagedStorage(tensor, store, aliases.storage_of(tensor).nbytes())
    elif not managed.evicted and managed.nbytes != managed.storage.nbytes():
        managed.nbytes = managed.storage.nbytes()
        managed.stay()
    managed.add_owner(tensor)
    managed.kind = min(managed.kind, kind)
    return managed


def empty_offloaded(like: Tensor, device: torch.device, blocks: list[Block], store: BackingStore) -> Tensor:
    """A tensor laid out as `like` whose bytes are in `blocks`. Allocates nothing on its device."""
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    guard.attach(tensor, aliases.storage_of(tensor), like)
    managed = ManagedStorage(tensor, store, sum(block.nbytes for block in blocks))
    managed.add_owner(tensor)
    managed.guarded = True
    managed.vacate(blocks)
    return tensor
