"""Runs one forward and backward pass on tensors that have no data, and counts the bytes that are alive."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from offloadctl.analysis.plan.blueprint import Blueprint, Weight
from offloadctl.analysis.plan.dataless import Dataless, conversions_in_place, gpu_kernels
from offloadctl.analysis.plan.job import LOSS_CHUNK_TOKENS
from offloadctl.analysis.plan.layers import Repeats
from offloadctl.analysis.plan.recorder import LoopError, Mark, Moment, Recorder, TooLongError
from offloadctl.analysis.plan.work import Work
from offloadctl.analysis.recipe import Precision

THE_LOGITS = "the logits"
# For a model that loops over chunks of the sequence, or over its tokens. Neither is a usual size of a layer,
# so that what grows with the square of the sequence can be told by its shape.
_SHORT_SEQUENCES = (512, 24)
# Zero is often the padding.
_TOKEN = 7


@dataclass(frozen=True)
class Activation:
    nbytes: int
    name: str


@dataclass(frozen=True)
class Trace:
    weights: tuple[Weight, ...]
    moments: list[Moment]
    """Those that may be the fullest, and last the end of backward."""
    surge_bytes: int
    """The largest rise between two of the controller's chances to evict."""
    logits: Activation
    largest_other: Activation
    forward: Work
    backward: Work
    """With what checkpointing computes again."""
    approximations: tuple[str, ...] = ()

    @property
    def largest_activation(self) -> Activation:
        return max(self.logits, self.largest_other, key=lambda each: each.nbytes)

    @property
    def last_module(self) -> Moment:
        """Where the forward pass calls it, and the most can leave."""
        return max(self.moments, key=lambda moment: moment.saved_bytes)

    @property
    def peak_activation_bytes(self) -> int:
        return max(each.activation_bytes + each.logit_bytes + each.saved_bytes for each in self.moments)

    def scaled(self, factor: float, of_logits: float | None = None) -> "Trace":
        """With activations that many times as large."""
        of_logits = factor if of_logits is None else of_logits
        return replace(
            self,
            moments=[
                moment._replace(
                    activation_bytes=int(moment.activation_bytes * factor),
                    logit_bytes=int(moment.logit_bytes * of_logits),
                    saved_bytes=int(moment.saved_bytes * factor),
                    heap_bytes=int(moment.heap_bytes * factor),
                )
                for moment in self.moments
            ],
            surge_bytes=int(self.surge_bytes * factor),
            logits=replace(self.logits, nbytes=int(self.logits.nbytes * of_logits)),
            largest_other=replace(self.largest_other, nbytes=int(self.largest_other.nbytes * factor)),
            forward=Work().plus(self.forward, factor),
            backward=Work().plus(self.backward, factor),
        )

    def with_chunked_loss(self, tokens: int) -> "Trace":
        trace = self.scaled(1, of_logits=min(LOSS_CHUNK_TOKENS / tokens, 1))
        # The largest rise may have been the whole logits'.
        in_use_bytes = max(
            each.total_bytes - each.saved_bytes - each.gradient_bytes for each in trace.moments
        )
        return replace(trace, surge_bytes=min(trace.surge_bytes, in_use_bytes))


class Tracer:
    """For one model, at any batch and sequence. It takes the blueprint's module over."""

    def __init__(self, blueprint: Blueprint, precision: Precision, on_gpu: bool) -> None:
        self.blueprint = blueprint
        self.leaves_layers_out = True
        self._model, self._precision, self._on_gpu = blueprint.module, precision, on_gpu
        self._dataless = Dataless()
        self._dataless.take_over(self._model)
        self._repeats = Repeats(self._model)
        self._longest: int | None = None
        """Of the sequences that are worth trying, once a loop has been met."""

    def trace(self, batch: int, sequence: int) -> Trace:
        try:
            return self._of_any_length(batch, sequence)
        except TooLongError:
            raise
        except Exception:
            if self.leaves_layers_out and self._repeats.left_out:
                self.leaves_layers_out = False  # One of them may have left something aside for a later one.
                return self.trace(batch, sequence)
            if self.blueprint.add_input():
                self.leaves_layers_out = True
                # If the input that was made up does not help, the first failure says more of the cause.
                with suppress(Exception):
                    return self.trace(batch, sequence)
            raise

    def _of_any_length(self, batch: int, sequence: int) -> Trace:
        """A loop over a long sequence takes minutes. As many tokens in short ones take as much room."""
        shorter = [n for n in _SHORT_SEQUENCES if n < sequence and self.blueprint.takes_text]
        lengths = [n for n in (sequence, *shorter) if n <= (self._longest or n)]
        for length in lengths:
            rows = -(-batch * sequence // length)
            try:
                trace = self._run(rows, length, sequence / length, stops_at_loops=length != lengths[-1])
                break
            except LoopError:
                self._longest = length - 1
        if length == sequence:
            return trace
        note = f"It loops over the sequence, so its tokens were traced in sequences of {length}."
        trace = trace.scaled(batch * sequence / (rows * length))
        return replace(trace, approximations=(*trace.approximations, note))

    def _run(self, batch: int, sequence: int, stretch: float, stops_at_loops: bool) -> Trace:
        model, head = self._model, self.blueprint.head
        vocabulary = len(head.get_parameter("weight")) if head else -1
        recorder = Recorder(model, self._dataless, vocabulary, sequence, stretch)
        recorder.stops_at_loops = stops_at_loops
        self._repeats.begin(recorder if self.leaves_layers_out else None)
        with ExitStack() as stack:
            stack.callback(model.zero_grad)
            stack.enter_context(register_module_forward_pre_hook(recorder.before_module))
            for param in filter(lambda param: param.requires_grad, model.parameters()):
                stack.enter_context(param.register_post_accumulate_grad_hook(recorder.on_gradient))
            stack.enter_context(conversions_in_place())
            if self._on_gpu:
                stack.enter_context(gpu_kernels())
            with recorder:
                autocast = torch.autocast("cpu", enabled=self._precision == Precision.AUTOCAST)
                with autocast, torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack):
                    loss = model(torch.full((batch, sequence + 1), _TOKEN))
                recorder.is_backward, turn = True, recorder.mark()
                loss.backward()
            changes, approximations = list(recorder.changes), tuple(self._unused_parts())
        periods = self._repeats.periods()
        forward = _work(Mark(0, Work()), turn, periods)
        nbytes, shape = recorder.largest["activation_bytes"]
        is_square = len(shape) > 2 and shape[-2:] == (sequence, sequence)
        return Trace(
            self.blueprint.weights,
            _moments(changes, periods),
            _surge_bytes(changes),
            Activation(recorder.largest.get("logit_bytes", (0,))[0], THE_LOGITS),
            Activation(
                nbytes, "attention's scores" if is_square else f"a tensor of {' x '.join(map(str, shape))}"
            ),
            forward,
            _work(turn, recorder.mark(), periods),
            approximations,
        )

    def _unused_parts(self) -> Iterator[str]:
        left_out = {param for layer in self._repeats.left_out for param in layer.parameters()}
        trained = {name: param for name, param in self._model.named_parameters() if param.requires_grad}
        parts: Counter[str] = Counter()
        for name, param in trained.items():
            if param.grad is None and param not in left_out:
                parts[next(part for part in name.split(".") if part != "model")] += param.numel()
        # Less than a thousandth is a pooler or the like.
        if 1000 * parts.total() > sum(param.numel() for param in trained.values()):
            yield (
                f"The batch does not reach {parts.total():,} of the trained parameters, most of them in "
                f"{parts.most_common(1)[0][0]}. They are counted with their gradients and state, but the "
                "activations of other inputs, such as images, are not."
            )


def _work(start: Mark, end: Mark, periods: list[tuple[Mark, Mark, int]]) -> Work:
    work = end.work.plus(start.work, -1)
    for first, last, repeats in periods:
        if start.changes <= first.changes and last.changes <= end.changes:
            work = work.plus(last.work, repeats).plus(first.work, -repeats)
    return work


def _moments(changes: list[Moment], periods: list[tuple[Mark, Mark, int]]) -> list[Moment]:
    changes = list(changes)
    for start, end, repeats in sorted(periods, reverse=True):
        # Memory grows or shrinks evenly over equal layers, so it is fullest in the first or the last.
        period = changes[start.changes : end.changes]
        between = Moment(*((repeats - 1) * sum(column) for column in zip(*period, strict=True)))
        changes[end.changes : end.changes] = [between, *period]
    # What all layers share may have been freed in a repeated one.
    columns = ([max(nbytes, 0) for nbytes in accumulate(column)] for column in zip(*changes, strict=True))
    moments = list(map(Moment, *columns))
    rises = [change.total_bytes for change in changes]
    # A module's call changes nothing, and is kept because activations leave there.
    is_kept = (rise == 0 or rise > 0 > then for rise, then in pairwise(rises))
    return list(dict.fromkeys(m for m, keep in zip(moments, is_kept, strict=False) if keep)) + moments[-1:]


def _surge_bytes(changes: list[Moment]) -> int:
    """The controller looks when a module is called, which an empty change marks, and at each gradient."""
    rise = most = 0
    for change in changes:
        rise = 0 if change.gradient_bytes or not any(change) else rise + change.total_bytes
        most = max(most, rise)
    return most
