"""Runs one forward and backward pass on tensors that have no data, and counts the bytes that are alive."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from offloadctl.analysis.plan.job import Job
from offloadctl.analysis.recipe import Precision
from offloadctl.tensors.operators import tensors_in
from offloadctl.units import MiB

LOGITS = "the logits"
_TRACED_LAYERS = 3
# glibc gives a larger block a mapping of its own, which goes back to the system when it is freed.
_LARGEST_HEAP_BLOCK_BYTES = 32 * MiB


class Moment(NamedTuple):
    """What a pass holds besides the weights."""

    activation_bytes: int = 0
    saved_bytes: int = 0
    """Further activations, which autograd alone keeps for later. Only these can leave."""
    cast_bytes: int = 0
    """Autocast's copies of weights."""
    unfinished_bytes: int = 0
    """Gradients that backward has yet to hand over. A tied weight's waits for the whole pass."""
    gradient_bytes: int = 0
    heap_bytes: int = 0
    """The part of all that which would lie in malloc's heap, on the CPU."""


def _change(field: str, nbytes: int) -> Moment:
    return Moment(**{field: nbytes}, heap_bytes=nbytes * (abs(nbytes) <= _LARGEST_HEAP_BLOCK_BYTES))


@dataclass(frozen=True)
class Activation:
    nbytes: int
    name: str


@dataclass(frozen=True)
class Trace:
    shapes: list[torch.Size]
    """Of the parameters."""
    moments: list[Moment]
    """After each allocation and release."""
    surge_bytes: int
    """The largest rise between two of the controller's chances to evict."""
    largest_activation: Activation

    @property
    def parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.changes: list[Moment] = []
        self.is_backward = False
        self._shapes = {shape for p in model.parameters() for shape in (p.shape, p.shape[::-1])}
        self._weights = {param.untyped_storage() for param in model.parameters()}
        self._known = weakref.WeakSet([*self._weights, *(b.untyped_storage() for b in model.buffers())])
        self._releases: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self._activations: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._saved: weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Tensor]]]
        self._saved = weakref.WeakKeyDictionary()
        """Autograd's aliases of each activation that is in use."""
        self._idle: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.largest = (0, torch.Size())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = operator(*args, **(kwargs or {}))
        except DataDependentOutputException:
            # Models ask whether to skip a layer, or whether a value has overflowed.
            return False
        for tensor in tensors_in((result,)):
            if (storage := tensor.untyped_storage()) not in self._known:
                field = self._field(tensor, operator, args)
                self._known.add(storage)
                self._count(storage, field)
                if field == "activation_bytes":
                    self._activations.add(storage)
                    self.largest = max(self.largest, (storage.nbytes(), tensor.shape))
        return result

    def _count(self, storage: torch.UntypedStorage, field: str) -> None:
        """Under this field from now on."""
        if release := self._releases.get(storage):
            release()
        self.changes.append(_change(field, storage.nbytes()))
        self._releases[storage] = weakref.finalize(
            storage, self.changes.append, _change(field, -storage.nbytes())
        )

    def pack(self, tensor: Tensor) -> Tensor:
        alias = tensor.detach()
        if (storage := alias.untyped_storage()) in self._activations:
            self._saved.setdefault(storage, []).append(weakref.ref(alias))
        return alias

    def unpack(self, alias: Tensor) -> Tensor:
        if (storage := alias.untyped_storage()) in self._idle:
            self._idle.remove(storage)
            self._count(storage, "activation_bytes")
        return alias

    def before_module(self, *_: object) -> None:
        """The controller takes saved tensors over here, so those of the loss never leave."""
        self.changes.append(Moment())
        for storage, references in [] if self.is_backward else list(self._saved.items()):
            aliases = sum(reference() is not None for reference in references)
            # One user is `storage` itself.
            if torch._C._storage_Use_Count(storage._cdata) == aliases + 1:
                del self._saved[storage]
                self._idle.add(storage)
                self._count(storage, "saved_bytes")

    def _field(self, tensor: Tensor, operator: Any, args: Any) -> str:
        if operator is torch.ops.aten._to_copy.default and args[0].untyped_storage() in self._weights:
            return "cast_bytes"
        if not self.is_backward:
            # An activation can have a weight's shape, and so will its gradient.
            self._shapes.discard(tensor.shape)
        return "unfinished_bytes" if tensor.shape in self._shapes else "activation_bytes"

    def on_gradient(self, param: Tensor) -> None:
        assert param.grad is not None
        self._releases.pop(param.grad.untyped_storage())()
        self.changes.append(_change("gradient_bytes", param.nbytes))


@contextmanager
def _gpu_kernels() -> Iterator[None]:
    """Picks the CPU's operators that keep for backward what a GPU's keep.

    A function mode would not reach the second pass that checkpointing makes.
    """
    attention = functional.scaled_dot_product_attention

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        # A GPU's fused attention handles dropout. The CPU's falls back on whole matrices of scores.
        kwargs["dropout_p"] = 0.0
        return attention(*args[:4], **kwargs)

    def drop(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(values, p, True)[0] if training and p else values

    with patch.multiple(functional, scaled_dot_product_attention=attend, dropout=drop):
        yield


class _Stack:
    """Equal layers, of which only three are run. The changes of the middle one stand for those left out."""

    def __init__(self, layers: nn.ModuleList) -> None:
        self.left_out = len(layers) - _TRACED_LAYERS
        del layers[_TRACED_LAYERS:]
        self._layers = layers
        self._marks: dict[tuple[str, int], int] = {}

    def watch(self, changes: list[Moment]) -> None:
        def marker(*key: Any) -> Callable[..., None]:
            def mark(*_: object) -> None:
                # Checkpointing calls each layer a second time.
                self._marks.setdefault(key, len(changes))

            return mark

        for index in (1, 2):
            self._layers[index].register_forward_pre_hook(marker("forward", index))
            for param in self._layers[index].parameters():
                param.register_post_accumulate_grad_hook(marker("backward", index))

    def periods(self) -> Iterator[slice]:
        for direction in ("forward", "backward"):
            # There are none in a tower that text does not pass through.
            if marks := sorted(at for (name, _), at in self._marks.items() if name == direction):
                yield slice(*marks)


def _stacks(module: nn.Module) -> Iterator[_Stack]:
    for child in module.children():
        if isinstance(child, nn.ModuleList) and len(child) > _TRACED_LAYERS:
            layouts = {tuple((name, p.shape) for name, p in layer.named_parameters()) for layer in child}
            has_own_weights = len(list(child.parameters())) == len(child) * len(next(iter(layouts)))
            if len(layouts) == 1 and has_own_weights:
                yield _Stack(child)
        else:
            yield from _stacks(child)


def _make_fake(model: nn.Module, dtype: torch.dtype) -> None:
    """`to_empty` would part tied weights."""
    fakes = {p: nn.Parameter(torch.empty(p.shape, dtype=dtype)) for p in model.parameters()}
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, fakes[param])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _surge_bytes(changes: list[Moment]) -> int:
    """The controller looks when a module is called, which an empty change marks, and at each gradient."""
    rise = most = 0
    for change in changes:
        rise = 0 if change.gradient_bytes or not any(change) else rise + sum(change) - change.heap_bytes
        most = max(most, rise)
    return most


def _activation(nbytes: int, shape: torch.Size, model: nn.Module, job: Job) -> Activation:
    vocabularies = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    if vocabularies and shape[-1:] == (max(vocabularies),):
        return Activation(nbytes, LOGITS)
    if len(shape) > 2 and shape[-2:] == (job.sequence, job.sequence):
        return Activation(nbytes, "attention's scores")
    return Activation(nbytes, f"a tensor of {' x '.join(map(str, shape))}")


def trace(model: nn.Module, job: Job, on_gpu: bool) -> Trace:
    """Uses up the model, which is on the meta device."""
    shapes = [param.shape for param in model.parameters()]
    stacks = list(_stacks(model))
    with FakeTensorMode(allow_non_fake_inputs=True):
        _make_fake(model.train(), torch.float32 if job.precision.weight_bytes == 4 else torch.bfloat16)
        recorder = _Recorder(model)
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(recorder.on_gradient)
        for module in model.modules():
            module.register_forward_pre_hook(recorder.before_module)
        for stack in stacks:
            stack.watch(recorder.changes)
        with _gpu_kernels() if on_gpu else nullcontext(), recorder:
            autocast = torch.autocast("cpu", enabled=job.precision == Precision.AUTOCAST)
            with autocast, torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack):
                loss = model(torch.zeros(job.batch, job.sequence + 1, dtype=torch.long))
            recorder.is_backward = True
            loss.backward()
    changes = list(recorder.changes)
    periods = [(period, stack.left_out) for stack in stacks for period in stack.periods()]
    for period, left_out in sorted(periods, key=lambda pair: -pair[0].start):
        changes[period] *= left_out + 1
    moments = list(map(Moment, *map(accumulate, zip(*changes, strict=True))))
    return Trace(shapes, moments, _surge_bytes(recorder.changes), _activation(*recorder.largest, model, job))
