"""Creates an engine's masters block by block, in the tier that has room."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offloadctl.runtime.contents import filling_from
from offloadctl.runtime.inventory import Unborn
from offloadctl.runtime.mover import at_home
from offloadctl.runtime.session import Session
from offloadctl.tensors.aliases import unobserved
from offloadctl.tensors.storage import born_evicted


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
    unborn = [Unborn(like, None, like, device) for like in likes]
    with store.working(), unobserved():
        store.headroom.watch(device)
        controller.release_caches()
        survey = session.inventory.survey()
        survey.unborn += unborn
        plan = controller.planner.plan(survey, extra_bytes=spared_bytes)
        if plan.shortfall:
            plan = controller.rebalance(survey)
        else:
            controller.carry_out(plan)
        masters = []
        for master, parts in zip(unborn, weights, strict=True):
            like, split = master.like, plan.unborn[master]
            if split == at_home(device, like.nbytes):
                masters.append(torch.empty_like(like, device=device))
                copy_into(masters[-1], parts)
            else:
                blocks = list(store.mover.new_blocks(device, split, like.itemsize))
                masters.append(born_evicted(like, device, blocks, store))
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
