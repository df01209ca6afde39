"""Creates, fills and saves an engine's flat tensors block by block, in the tier that has room."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO

import torch
from torch import Tensor

from offloadctl.control.session import Session
from offloadctl.policy.placement import Kind
from offloadctl.tensors.aliases import as_buffer, unobserved
from offloadctl.tensors.registry import managed_storages
from offloadctl.tiers.tiers import HOST
from offloadctl.transfer.contents import filling_from
from offloadctl.update.inventory import PlannedTensor, is_paged
from offloadctl.update.units import unit_of

Spared = Mapping[torch.device, int]
"""The bytes to leave free, where that is possible."""


def create_unfilled(
    session: Session, likes: Sequence[Tensor], device: torch.device, kind: Kind, spared: Spared
) -> list[Tensor]:
    """Tensors like these meta tensors. Nothing may read them before `fill`."""
    with session.store.logging_errors(), session.store.exclusive(), unobserved():
        planned = [PlannedTensor(like, None, like, device, kind) for like in likes]
        return list(session.controller.create(planned, spared=Counter(spared)).values())


def create_masters(
    session: Session,
    weights: Sequence[Sequence[Tensor]],
    dtype: torch.dtype,
    device: torch.device,
    spared: Spared,
) -> list[Tensor]:
    """A flat master for each run of flat weights."""
    likes = [torch.empty(sum(map(len, parts)), dtype=dtype, device="meta") for parts in weights]
    masters = create_unfilled(session, likes, device, Kind.OPTIMIZER, spared)
    for master, parts in zip(masters, weights, strict=True):
        fill(session, master, parts)
    return masters


def create_gradients(
    session: Session, likes: Sequence[Tensor], device: torch.device, spared: Spared
) -> list[Tensor]:
    """Zeros like these flat meta tensors, for an engine to accumulate in."""
    if not gradients_may_move(session):
        session.reserve({device: sum(like.nbytes for like in likes)})
        return [torch.zeros_like(like, device=device) for like in likes]
    gradients = create_unfilled(session, likes, device, Kind.GRADIENT, spared)
    with session.store.exclusive():
        for gradient in gradients:
            zero = torch.zeros(1, dtype=gradient.dtype, device=HOST if is_paged(gradient) else device)
            fill(session, gradient, [zero.expand(len(gradient))])
    return gradients


def fill(session: Session, flat: Tensor, parts: Iterable[Tensor]) -> None:
    """Overwrite a flat tensor where it lies. Of the parts, only a few have to be resident at once."""
    store, flat = session.store, flat.detach()
    geometry = store.tiers.geometry
    with store.logging_errors(), store.exclusive(), unobserved():
        if not is_paged(flat):
            copy_into(flat, parts)
            return
        is_large = flat.nbytes > geometry.ring_bytes(HOST)  # Cutting a smaller one would fetch it.
        waiting: list[Tensor] = []
        written = count = 0
        for part in parts:
            # A write cannot stop to fetch.
            waiting.append(part.clone() if is_paged(part) else part)
            count += len(part)
            # Only whole extents are written, since the rest of one may never have been.
            ready = count - count % geometry.extent_elements(flat.itemsize)
            if is_large and count < len(flat) and (ready - written) * flat.itemsize >= geometry.slot_bytes:
                piece = flat.narrow(0, written, ready - written)
                store.write_bytes([piece], filling_from(waiting, flat.dtype))
                waiting, written = [waiting[-1][len(part) - (count - ready) :].clone()], ready
        rest = flat.narrow(0, written, count - written) if written else flat
        store.write_bytes([rest], filling_from(waiting, flat.dtype))


def write_out(session: Session, flat: Tensor, file: BinaryIO) -> None:
    """Its raw bytes, from where they lie."""

    def write(_: int, data: Tensor) -> None:
        file.write(as_buffer(data))

    session.store.read_bytes([flat], write)


def pieces(flat: Tensor, parts: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part with its place in the flat tensor. Unlike `split`, this fetches nothing."""
    start = 0
    for part in parts:
        yield part, flat.detach().narrow(0, start, len(part))
        start += len(part)


def copy_into(flat: Tensor, parts: Iterable[Tensor]) -> None:
    for part, piece in pieces(flat, parts):
        piece.copy_(part)


def gradients_may_move(session: Session) -> bool:
    return Kind.GRADIENT in session.inventory.movable_kinds


def should_offload_gradient(session: Session, master: Tensor) -> bool:
    """Whether the gradient that an engine makes for one step of this master is best placed like state."""
    store, controller, device = session.store, session.controller, master.device
    geometry = store.tiers.geometry
    is_adaptive = session.policy.is_adaptive
    state_moves = Kind.OPTIMIZER in session.inventory.movable_kinds
    is_sliced = unit_of(session.inventory.optimizer) == "slice"
    if not (state_moves and is_sliced) or master.nbytes <= geometry.ring_bytes(HOST):
        return False
    if not is_adaptive and gradients_may_move(session) and device in controller.plan.streaming:
        return True
    # Having state make way costs no more traffic, and one gradient's room serves all masters in turn.
    state_bytes = store.ledger.held_bytes(device, [Kind.OPTIMIZER]) * is_adaptive
    needed_bytes = master.nbytes + 2 * geometry.ring_bytes(device) - state_bytes
    if store.headroom.read(device).spare_bytes < needed_bytes:
        store.headroom.release_caches(device)
    return store.headroom.read(device).spare_bytes < needed_bytes


def adopt_weights(session: Session, weights: Sequence[Tensor]) -> None:
    """Take them over, one at a time, from whoever has placed them so far: a builder, or an earlier engine."""
    store = session.store
    with store.logging_errors(), store.exclusive():
        for storage in managed_storages(weights):
            if storage.store is not store:
                store.take_over(storage)
