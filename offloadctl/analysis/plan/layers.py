"""Saves time on a model's repeated layers.

Of each kind of layer, the first, the second and the last are run. The others hand their input on, and what
was recorded for the second counts once more for each. The first and the last will not do for that, since
what all layers share, such as a mask, is taken up and freed in them. Only if a layer is slow to trace does
the first stand for all.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from offloadctl.analysis.plan.recorder import Mark, Recorder

# Of a forward pass. An ordinary layer has a few hundred.
_OPERATORS_OF_A_SLOW_LAYER = 600


@dataclass(frozen=True)
class _Like:
    """A tensor that is not kept."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


def _like(value: object) -> object:
    return _Like(value.shape, value.dtype, value.requires_grad) if isinstance(value, Tensor) else value


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@dataclass
class _Sample:
    """One call of a layer, which lasts until the next layer is called."""

    inputs: list[object]
    marks: list[Mark]
    """Its start and its end, and then those of its backward."""
    nodes: list[int]
    """The sequence numbers between which its nodes of the graph lie."""
    outputs: tuple[list[object], Any] | None = None
    is_slow: bool = False
    repeats: int = 0

    def stands_for(self, inputs: list[Tensor]) -> bool:
        """Whether it had such inputs, and gave back the like of the first."""
        likes = list(map(_like, inputs))
        return self.outputs is not None and self.inputs == likes and likes[0] in self.outputs[0]

    def repeat(self, inputs: list[Tensor]) -> Any:
        assert self.outputs is not None
        self.repeats += 1
        leaves = []
        for leaf in self.outputs[0]:
            if isinstance(leaf, _Like):
                at = next((at for at, tensor in enumerate(inputs) if _like(tensor) == leaf), None)
                leaf = torch.empty(leaf.shape, dtype=leaf.dtype) if at is None else inputs.pop(at)
            leaves.append(leaf)
        return tree_unflatten(leaves, self.outputs[1])


def _kind(layer: nn.Module) -> tuple[object, ...]:
    """Numbers are left out of the settings, because one of them is the layer's own."""
    shapes = [(name, param.shape, param.requires_grad) for name, param in layer.named_parameters()]
    settings = [
        (type(module), *(value for value in vars(module).values() if isinstance(value, bool | str)))
        for module in layer.modules()
    ]
    return (*shapes, *settings)


def _stacks(module: nn.Module) -> Iterator[list[list[nn.Module]]]:
    """The outermost lists that have layers to leave out, with their layers by kind."""
    for child in module.children():
        kinds = defaultdict(list)
        for layer in child.children() if isinstance(child, nn.ModuleList) else ():
            kinds[_kind(layer)].append(layer)
        if any(len(layers) > 1 for layers in kinds.values()):
            yield list(kinds.values())
        else:
            yield from _stacks(child)


class Repeats:
    def __init__(self, model: nn.Module) -> None:
        self._recorder: Recorder | None = None
        for kinds in dict.fromkeys(tuple(map(tuple, stack)) for stack in _stacks(model)):
            for layers in kinds:
                for layer in layers:
                    layer.forward = partial(self._call, layer, layer.forward, layers)

    def begin(self, recorder: Recorder | None) -> None:
        """For one pass. Without a recorder, every layer is run."""
        self._recorder = recorder
        self.left_out: set[nn.Module] = set()
        self._samples: list[_Sample] = []
        self._latest: dict[nn.Module, _Sample] = {}
        """By the first layer of its kind."""
        self._last_outputs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._backward_marks: list[tuple[int, _Sample]] = []
        """Those still to be set, the next one last."""
        if recorder:
            recorder.on_backward = self._follow_backward

    def _call(
        self,
        layer: nn.Module,
        forward: Callable[..., Any],
        equals: tuple[nn.Module, ...],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._recorder is None or self._recorder.is_backward:
            return forward(*args, **kwargs)
        inputs, mark, node = _tensors((args, kwargs)), self._recorder.mark(), _next_node()
        if self._samples and len((last := self._samples[-1]).marks) == 1:
            last.marks.append(mark)
            last.nodes.append(node)
            self._backward_marks += [(node, last) for node in last.nodes]
        # Experts are a list of equal layers too, but none takes the output of another.
        follows = bool(inputs) and inputs[0].untyped_storage() in self._last_outputs
        sample = self._latest.get(equals[0]) if follows else None
        if sample and (sample.is_slow or layer in equals[2:-1]) and sample.stands_for(inputs):
            self.left_out.add(layer)
            output = sample.repeat(inputs)
        else:
            self._latest[equals[0]] = sample = _Sample(list(map(_like, inputs)), [mark], [node])
            self._samples.append(sample)
            operators = self._recorder.operators
            leaves, layout = tree_flatten(output := forward(*args, **kwargs))
            sample.outputs = (list(map(_like, leaves)), layout)
            sample.is_slow = self._recorder.operators - operators > _OPERATORS_OF_A_SLOW_LAYER
        self._last_outputs = weakref.WeakSet(tensor.untyped_storage() for tensor in _tensors(output))
        return output

    def _follow_backward(self) -> None:
        """Autograd runs the nodes from the newest to the oldest."""
        if self._recorder and self._backward_marks and (node := torch._C._current_autograd_node()):
            while self._backward_marks and node._sequence_nr() < self._backward_marks[-1][0]:
                self._backward_marks.pop()[1].marks.append(self._recorder.mark())

    def periods(self) -> list[tuple[Mark, Mark, int]]:
        """The parts of the record that are to be repeated, and how often."""
        return [
            (start, end, sample.repeats)
            for sample in self._samples
            if sample.repeats
            for start, end in zip(sample.marks[::2], sample.marks[1::2], strict=False)
        ]


def _next_node() -> int:
    return int(torch._C._autograd._get_sequence_nr())
