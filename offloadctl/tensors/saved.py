"""Finds the tensors that autograd has saved for backward, and takes them over.

Note [Saved tensors are taken over afterwards]
    Default hooks for saved tensors would slow every operator, collide with the user's own and make
    `torch.func` raise. Here hooks go on tensors that are saved already, and only once memory is short. A
    hook switches off autograd's check for edits in place, so `SavedTensor.unpack` makes it instead.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from offloadctl.policy.placement import Kind, Tier
from offloadctl.tensors import aliases
from offloadctl.tensors.predicates import is_dense_and_real
from offloadctl.tensors.registry import managed_storage
from offloadctl.tensors.storage import BackingStore, ManagedStorage
from offloadctl.units import KiB

# A transfer of less would take longer to arrange than its bytes are worth.
_LEAST_BYTES = 16 * KiB
_SEEN = "offloadctl"
_AutogradsSlot: Any = torch._C._autograd.SavedTensor


class SavedStorage(ManagedStorage):
    """Needs no guard: it leaves only while autograd alone has it, and autograd asks before it reads."""

    def __init__(self, tensor: Tensor, store: BackingStore) -> None:
        super().__init__(tensor, store, aliases.storage_of(tensor).nbytes())
        self.kind = Kind.ACTIVATION
        self._kept = self.storage
        self.place: Tier | None = None
        """The tier that fixed shares have given it."""
        self.tally: object = None
        """The ledger's entry for its blocks, which ends with it."""
        self.saved: weakref.WeakSet[SavedTensor] = weakref.WeakSet()
        self.sequence = 0
        """Of the latest node that has saved it. Backward needs the highest first."""
        self.fetching_stream: torch.Stream | None = None
        """The stream that its memory was allocated on, once it has come back to a GPU."""

    def is_autograds_alone(self) -> bool:
        """Each saved tensor is swapped for an alias, so that reference counts show anybody else."""
        every = list(self.saved)
        # One whose `data` the program has replaced stays as it is.
        if self.leases or not every or any(aliases.storage_id(saved.tensor) != self._id for saved in every):
            return False
        if self.storage.nbytes() != self.nbytes:  # The program has resized it, as engines do to free it.
            return False
        originals = [weakref.ref(saved.tensor) for saved in every]
        with aliases.unobserved():
            for saved in every:
                saved.tensor = saved.tensor.detach()
        if aliases.other_users([saved.tensor for saved in every]) == 1:  # That is `_kept`.
            return self.storage.resizable() and not (self.device.type == "cpu" and self.is_shared())
        for saved, original in zip(every, originals, strict=True):
            saved.tensor = saved.tensor if (alive := original()) is None else alive
        return False


class SavedTensor:
    """What autograd keeps in place of a tensor. The storage's blocks live as long as one of these does."""

    def __init__(self, tensor: Tensor, storage: SavedStorage, sequence: int) -> None:
        self.tensor, self.storage, self.sequence = tensor, storage, sequence
        self._version = tensor._version
        storage.saved.add(self)
        storage.sequence = max(storage.sequence, sequence)

    def unpack(self) -> Tensor:
        """While its storage is resident. The result holds it in place."""
        if (version := self.tensor._version) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{self.tensor.type()} {list(self.tensor.shape)}] is at version {version}; "
                f"expected version {self._version} instead."
            )
        with aliases.unobserved():
            return self.tensor.detach()


class Found(NamedTuple):
    slot: Any
    """Autograd's `SavedTensor`, which takes the hooks."""
    sequence: int
    saver: str


@cache
def _saved_names(node_type: type) -> dict[str, str]:
    """Each attribute that has slots, with the one that reads them. A custom function's is public."""
    names = {name: name.removeprefix("_raw") for name in dir(node_type) if name.startswith("_raw_saved_")}
    return {raw: name if hasattr(node_type, name) else name.lstrip("_") for raw, name in names.items()}


def _is_activation(slot: Any) -> bool:
    """Engines swap the data of weights, and a hook would lose the attributes that a program gave a tensor."""
    tensor = slot.data if slot.unpack_hook is None else None
    if type(tensor) is not Tensor or vars(tensor) or (tensor.requires_grad and tensor.is_leaf):
        return False
    is_real = is_dense_and_real(tensor) and aliases.has_storage(tensor)
    if not is_real or torch._C._functorch.is_functorch_wrapped_tensor(tensor) or managed_storage(tensor):
        return False
    return aliases.storage_of(tensor).nbytes() >= _LEAST_BYTES and not isinstance(tensor._base, nn.Parameter)


def _read(owner: object, name: str) -> Any:
    """None where autograd objects, as to a tensor that was edited or freed. Backward will say so."""
    try:
        return getattr(owner, name)
    except RuntimeError:
        return None


def _unpacks(slot: Any) -> bool:
    """Autograd's check for edits, on one slot. An output fails it too, since that needs its node."""
    with suppress(RuntimeError):
        return hasattr(slot, "unpack") and slot.unpack() is not None
    return False


def _checkpoint_inputs(unpack_hook: Any) -> Iterator[Any]:
    """No node leads to the inputs of a checkpoint that is not reentrant. The hooks inside it do."""
    is_torchs = getattr(unpack_hook, "__module__", None) == checkpoint.__name__
    for frame in (cell.cell_contents for cell in unpack_hook.__closure__ or ()) if is_torchs else ():
        if isinstance(frame, checkpoint._CheckpointFrame) and not vars(frame).get(_SEEN):
            vars(frame)[_SEEN] = True
            if (saver := getattr(frame, "input_saver", None)) is not None:  # Before torch 2.12.
                yield from _slots_of(saver.grad_fn)
            for slot in getattr(frame, "saved_args", ()):
                if type(slot) is _AutogradsSlot:
                    yield from _checkpoint_inputs(slot.unpack_hook)  # Of a checkpoint around this one.
                    if _is_activation(slot) and _unpacks(slot):
                        yield slot


def _slots_of(node: Any) -> Iterator[Any]:
    """Its activations that pass autograd's check for edits."""
    is_read_once = getattr(getattr(node, "_forward_cls", None), "clear_saved_tensors_on_access", False)
    for raw_name, name in _saved_names(node.__class__).items():
        slots = _read(node, raw_name) or ()
        slots = slots if isinstance(slots, tuple) else (slots,)
        if hook := next(filter(None, (slot.unpack_hook for slot in slots)), None):
            yield from _checkpoint_inputs(hook)
        elif is_read_once:
            yield from filter(_unpacks, filter(_is_activation, slots))
        elif (wanted := list(filter(_is_activation, slots))) and _read(node, name) is not None:
            yield from wanted


def newly_saved(roots: Iterable[Tensor]) -> Iterator[Found]:
    """The activations that were saved on the way to these tensors, and that no earlier call has found."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return
    waiting = [_read(root, "grad_fn") for root in roots]
    while waiting:
        if (node := waiting.pop()) is None or not node.next_functions or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        waiting += (earlier for earlier, _ in node.next_functions)
        for slot in list(_slots_of(node)):
            # A custom function's node is its `ctx`, which may have been given a `name` of its own.
            yield Found(slot, node._sequence_nr(), type(node).name(node))
