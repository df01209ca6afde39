"""Creates an engine's masters block by block, in the tier that has room."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offloadctl.control.session import Session
from offloadctl.tensors.aliases import unobserved
from offloadctl.transfer.contents import filling_from
from offloadctl.update.inventory import PlannedTensor, is_paged


def create_masters(
    session: Session,
    weights: Sequence[Sequence[Tensor]],
    dtype: torch.dtype,
    device: torch.device,
    spared_bytes: Mapping[torch.device, int],
) -> list[Tensor]:
    """A flat master for each run of flat, resident weights. Where it can, it leaves `spared_bytes` free."""
    likes = [torch.empty(sum(map(len, parts)), dtype=dtype, device="meta") for parts in weights]
    with session.store.logging_errors(), session.store.exclusive(), unobserved():
        planned = [PlannedTensor(like, None, like, device) for like in likes]
        masters = list(session.controller.create(planned, spared=Counter(spared_bytes)).values())
        for master, parts in zip(masters, weights, strict=True):
            if is_paged(master):
                session.store.write_bytes([master], filling_from(parts, dtype))
            else:
                copy_into(master, parts)
    return masters


def pieces(flat: Tensor, parts: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part with its place in the flat tensor. Unlike `split`, this fetches nothing."""
    start = 0
    for part in parts:
        yield part, flat.detach().narrow(0, start, len(part))
        start += len(part)


def copy_into(flat: Tensor, parts: Sequence[Tensor]) -> None:
    for part, piece in pieces(flat, parts):
        piece.copy_(part)
