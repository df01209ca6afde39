"""Notes every allocation and release of a pass, and what each is for."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl.analysis.plan.dataless import Dataless
from offloadctl.analysis.plan.work import Work, work_of
from offloadctl.tensors.operators import tensors_in
from offloadctl.units import MiB

# glibc gives a larger block a mapping of its own, which goes back to the system when it is freed.
_LARGEST_HEAP_BLOCK_BYTES = 32 * MiB
# An operator that makes more equal tensors than this between two module calls is in a loop.
_MOST_REPEATS = 64
# About six seconds' worth.
_MOST_OPERATORS = 40_000


class Moment(NamedTuple):
    """What a pass holds besides the weights, or a change of that."""

    activation_bytes: int = 0
    logit_bytes: int = 0
    """The logits, and what the loss and its backward make of them."""
    saved_bytes: int = 0
    """Further activations, which autograd alone keeps for later. Only these can leave."""
    cast_bytes: int = 0
    """Copies of weights in another precision."""
    unfinished_bytes: int = 0
    """Gradients that backward has yet to hand over. A tied weight's waits for the whole pass."""
    gradient_bytes: int = 0
    heap_bytes: int = 0
    """The part of all that which would lie in malloc's heap, on the CPU."""

    @property
    def total_bytes(self) -> int:
        return sum(self) - self.heap_bytes


class Mark(NamedTuple):
    """How far a pass has come."""

    changes: int
    work: Work


class LoopError(Exception):
    """The model runs a loop in Python, most likely over the tokens."""


class TooLongError(Exception):
    """The pass has more operators than can be followed while the user waits."""


class Recorder(TorchDispatchMode):
    def __init__(
        self, model: nn.Module, dataless: Dataless, vocabulary: int, tokens: int, stretch: float
    ) -> None:
        """The real sequences are `stretch` times as long as the `tokens` that are traced, and fewer."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.changes: list[Moment] = []
        self.work = Work()
        self.is_backward = False
        self.stops_at_loops = False
        self.on_backward: Callable[[], None] = lambda: None
        """Called before anything happens for a node of the graph."""
        self.largest: dict[str, tuple[int, torch.Size]] = {}
        """By field."""
        self._dataless, self._vocabulary, self._tokens, self._stretch = dataless, vocabulary, tokens, stretch
        shapes = {param.shape for param in model.parameters() if param.requires_grad}
        self._gradient_shapes = {(*s[:-2], *last) for s in shapes for last in (s[-2:], s[-2:][::-1])}
        self._weights = {param.untyped_storage() for param in model.parameters()}
        self._known = weakref.WeakSet([*self._weights, *(b.untyped_storage() for b in model.buffers())])
        self._counted: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, int, Any]]
        self._counted = weakref.WeakKeyDictionary()
        """Each one's field, its size, and what notes its release."""
        self._saved: weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Tensor]]]
        self._saved = weakref.WeakKeyDictionary()
        """Autograd's aliases of each activation that is in use."""
        self._repeats: Counter[Hashable] = Counter()
        self.operators = 0

    def mark(self) -> Mark:
        return Mark(len(self.changes), self.work)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return args[0].device
        self.on_backward()
        self.operators += 1
        if self.operators > _MOST_OPERATORS:
            raise TooLongError(f"a pass runs over {_MOST_OPERATORS:,} operators, too many to follow")
        result = self._dataless.run(operator, args, kwargs or {})
        self.work = self.work.plus(work_of(operator, args, result, self._stretch))
        for tensor in tensors_in((result,)):
            if (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._note(tensor, operator, args)
        return result

    def _note(self, tensor: Tensor, operator: Any, args: Any) -> None:
        storage, field = tensor.untyped_storage(), self._field(tensor, operator, args)
        # Scores and masks grow with the square of the sequence.
        is_square = field == "activation_bytes" and tensor.shape[-2:] == (self._tokens, self._tokens)
        nbytes = int(storage.nbytes() * self._stretch) if is_square else storage.nbytes()
        self._count(storage, field, nbytes)
        self.largest[field] = max(self.largest.get(field, (0, tensor.shape)), (nbytes, tensor.shape))
        if self.stops_at_loops and not self.is_backward:
            self._repeats[operator, tensor.shape] += 1
            if self._repeats[operator, tensor.shape] > _MOST_REPEATS:
                raise LoopError

    def _field(self, tensor: Tensor, operator: Any, args: Any) -> str:
        if operator is torch.ops.aten._to_copy.default and args[0].untyped_storage() in self._weights:
            return "cast_bytes"
        if not self.is_backward:
            # An activation can have a weight's shape, and so will its gradient.
            self._gradient_shapes.discard(tensor.shape)
        if tensor.shape in self._gradient_shapes:
            return "unfinished_bytes"
        return "logit_bytes" if tensor.shape[-1:] == (self._vocabulary,) else "activation_bytes"

    def _count(self, storage: torch.UntypedStorage, field: str, nbytes: int) -> None:
        """Under this field from now on."""
        if storage in self._counted:
            self._counted[storage][2]()
        heap_bytes = nbytes * (nbytes <= _LARGEST_HEAP_BLOCK_BYTES)
        self.changes.append(Moment(**{field: nbytes}, heap_bytes=heap_bytes))
        release = Moment(**{field: -nbytes}, heap_bytes=-heap_bytes)
        self._counted[storage] = (field, nbytes, weakref.finalize(storage, self.changes.append, release))

    def _is(self, storage: torch.UntypedStorage, field: str) -> bool:
        return storage in self._counted and self._counted[storage][0] == field

    def pack(self, tensor: Tensor) -> Tensor:
        alias = tensor.detach()
        if self._is(storage := alias.untyped_storage(), "activation_bytes"):
            self._saved.setdefault(storage, []).append(weakref.ref(alias))
        return alias

    def unpack(self, alias: Tensor) -> Tensor:
        self.on_backward()
        if self._is(storage := alias.untyped_storage(), "saved_bytes"):
            self._count(storage, "activation_bytes", self._counted[storage][1])
        return alias

    def before_module(self, *_: object) -> None:
        """The controller takes saved tensors over here, so those of the loss never leave."""
        self._repeats.clear()
        for storage, references in [] if self.is_backward else list(self._saved.items()):
            aliases = sum(reference() is not None for reference in references)
            # One user is `storage` itself.
            if torch._C._storage_Use_Count(storage._cdata) == aliases + 1:
                del self._saved[storage]
                self._count(storage, "saved_bytes", self._counted[storage][1])
        self.changes.append(Moment())

    def on_gradient(self, param: Tensor) -> None:
        assert param.grad is not None
        self._count(storage := param.grad.untyped_storage(), "gradient_bytes", storage.nbytes())
