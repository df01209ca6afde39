"""Creates an engine's masters block by block, in the tier that has room."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offloadctl.control.session import Session
from offloadctl.tensors.aliases import unobserved
from offloadctl.tensors.storage import empty_offloaded
from offloadctl.transfer.contents import filling_from
from offloadctl.transfer.mover import at_home
from offloadctl.update.inventory import PlannedTensor


def create_masters(
    session: Session,
    weights: Sequence[Sequence[Tensor]],
    dtype: torch.dtype,
    device: torch.device,
    spared_bytes: Mapping[torch.device, int],
) -> list[Tensor]:
    """A flat master for each run of flat, resident weights. Where it can, it leaves `spared_bytes` free."""
    store, controller = session.store, session.controller
    likes = [torch.empty(sum(map(len, parts)), dtype=dtype, device="meta") for parts in weights]
    planned = [PlannedTensor(like, None, like, device) for like in likes]
    with store.working(), unobserved():
        store.headroom.watch(device)
        controller.release_caches()
        survey = session.inventory.survey()
        survey.planned += planned
        plan = controller.planner.plan(survey, extra_bytes=spared_bytes)
        if plan.shortfall:
            plan = controller.rebalance(survey)
        else:
            controller.carry_out(plan)
        masters = []
        for master, parts in zip(planned, weights, strict=True):
            like, split = master.like, plan.planned[master]
            if split == at_home(device, like.nbytes):
                masters.append(torch.empty_like(like, device=device))
                copy_into(masters[-1], parts)
            else:
                blocks = list(store.mover.new_blocks(device, split, like.itemsize))
                masters.append(empty_offloaded(like, device, blocks, store))
                store.write_bytes(masters[-1:], filling_from(parts, dtype))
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
