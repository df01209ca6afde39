"""Keeps a rank's shards of Gemini's 16-bit chunks, and of their gradients, where offloadctl can move them.

Note [Gemini takes every shard to be on the CPU]
    Gemini makes a new tensor for a shard whenever it gathers or reduces a chunk, so it has none that could be
    placed. But it copies an offloaded shard from and to `chunk.cpu_shard`. That is here an object which
    stands for *pieces*: one flat parameter for each of the model's that reaches into the shard. To offloadctl
    they are an ordinary model. No collective sees a piece, and none depends on where one lies, so ranks need
    not agree on placement.

Note [Pieces move on the compute stream]
    Gemini prefetches and reduces on streams of its own, where nothing would order an eviction after them. So
    a prefetched shard is assembled beforehand, and a reduced one is taken over later.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.utils import free_storage
from colossalai.zero.gemini.chunk import Chunk
from colossalai.zero.gemini.placement_policy import PlacementPolicyFactory, StaticPlacementPolicy
from torch import Tensor, nn

PLACEMENT_POLICY = "offloadctl"


class Placement(StaticPlacementPolicy):
    """Gemini's static policy, which calls on no reading of memory, with every shard given back after use."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"offload_optim_frac": 1.0})
        self._training_prefetch: int = self.max_prefetch
        self.has_optimizer = False
        self.is_in_backward = False
        self.reduced: deque[tuple[GradientShard, Tensor, Any]] = deque()
        """Gradient shards that are yet to be taken over, each with the event after which it is complete."""

    def before_forward(self, *_: object) -> None:
        """Gemini prefetches by the order of a training pass. In inference it would strand those chunks."""
        self.max_prefetch = self._training_prefetch if torch.is_grad_enabled() else 0

    def take_gradients(self, but_last: bool = False) -> None:
        while len(self.reduced) > but_last:
            shard, values, event = self.reduced.popleft()
            get_accelerator().current_stream().wait_event(event)
            shard.take(values)

    def evict_tensors(self, can_evict_chunks: list[Chunk], **kwargs: Any) -> Any:
        # Waiting for the last reduction would keep it from overlapping with backward.
        self.take_gradients(but_last=True)
        return super().evict_tensors(can_evict_chunks, **kwargs)

    def get_prefetch_chunks(self, *args: Any, **kwargs: Any) -> Any:
        chunks = super().get_prefetch_chunks(*args, **kwargs)
        for chunk in chunks:
            self.chunk_manager.move_chunk(chunk, get_accelerator().get_current_device())
        return chunks


PlacementPolicyFactory.policies[PLACEMENT_POLICY] = Placement


@dataclass(eq=False)
class _Shard:
    pieces: list[tuple[nn.Parameter, slice]]
    chunk: Chunk
    placement: Placement

    def _assembled(self, parts: Iterable[tuple[Tensor | None, slice]], device: torch.device) -> Tensor:
        values = torch.zeros(self.chunk.shard_size, dtype=self.chunk.dtype, device=device)
        with torch.no_grad():
            for part, span in parts:
                if part is not None:
                    values[span].copy_(part)
        return values


class WeightShard(_Shard):
    def to(self, device: torch.device) -> Tensor:
        # The pager reads ahead by the order of use, and tells the two passes apart by its direction.
        return self._assembled(self.pieces[:: -1 if self.placement.is_in_backward else 1], device)

    def copy_(self, values: Tensor) -> None:
        with torch.no_grad():
            for piece, span in self.pieces:
                piece.copy_(values[span])


class GradientShard(_Shard):
    def to(self, device: torch.device) -> Tensor:
        """Gemini adds the next micro-batch to these, and hands the sum back."""
        if any(shard is self for shard, _, _ in self.placement.reduced):
            self.placement.take_gradients()
        values = self._assembled(((piece.grad, span) for piece, span in reversed(self.pieces)), device)
        for piece, _ in self.pieces:
            piece.grad = None
        return values

    def copy_(self, values: Tensor, non_blocking: bool = False) -> None:
        self.placement.reduced.append((self, values, get_accelerator().current_stream().record_event()))

    def take(self, values: Tensor) -> None:
        for piece, span in reversed(self.pieces):
            piece.grad = None
            # Through autograd, whose hooks send the gradient on to its place.
            torch.autograd.backward(piece, values[span].clone())


class _ChunkOfPieces(Chunk):
    """Passes never change a gathered chunk, so nothing is copied back from it."""

    gradients: GradientShard

    def shard_move(self, device: torch.device, force_copy: bool = False, non_blocking: bool = False) -> None:
        self.cuda_shard = None if device.type == "cpu" else self.cpu_shard.to(device)

    def release_chunk(self) -> None:
        free_storage(self.cuda_global_chunk)
        self.is_gathered = False

    def init_grad_chunk(self) -> Chunk:
        grad_chunk = super().init_grad_chunk()
        # Only a pinned shard is copied into, and not replaced.
        grad_chunk.cpu_shard, grad_chunk.pin_memory = self.gradients, True
        return grad_chunk


def _span(chunk: Chunk, param: Tensor) -> slice:
    info = chunk.tensors_info[param]
    return slice(max(info.offset - chunk.shard_begin, 0), min(info.end - chunk.shard_begin, chunk.shard_size))


def cut_into_pieces(
    chunk: Chunk, stepped: dict[Tensor, nn.Parameter], placement: Placement, model: nn.ParameterList
) -> None:
    """Move the chunk's shard into `model`. `stepped` has the optimizer's piece of each of its parameters."""
    pieces = []
    for param in chunk.get_tensors():
        if (span := _span(chunk, param)).start < span.stop:
            piece = stepped[param] if param in stepped else nn.Parameter()
            piece.data = chunk.payload[span].to(piece.device, copy=True)
            model.append(piece)
            pieces.append((piece, span))
    chunk.__class__ = _ChunkOfPieces
    chunk.cuda_shard, chunk.cpu_shard = None, WeightShard(pieces, chunk, placement)
    chunk.gradients = GradientShard(pieces, chunk, placement)


def release_gathered(module: Any, *_: object) -> None:
    """Before the pieces change. A forward pass alone leaves chunks gathered, which would go stale."""
    manager = module.chunk_manager
    module.gemini_manager.wait_chunks(list(module.gemini_manager.async_works))
    for chunk in list(manager.accessed_chunks):
        manager.release_chunk(chunk)
