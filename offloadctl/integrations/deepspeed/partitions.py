"""Frees ZeRO-3's partitions of the weights from its flat buffer, so that each can move by itself."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offloadctl.checkpoint.masters import copy_into, create_unfilled, fill, pieces
from offloadctl.control.session import Session
from offloadctl.integrations.deepspeed.seams import member, moved, override
from offloadctl.policy.placement import Kind


class _Scattered:
    """Stands for ZeRO-3's flat buffer of a sub-group, so that each partition can visit the device alone."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = parts

    @property
    def data(self) -> "_Scattered":
        return self

    def copy_(self, flat: Tensor) -> None:
        for part, piece in pieces(flat, self.parts):
            part.copy_(piece)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: object, args: Any = (), _kwargs: object = None
    ) -> Tensor:
        """ZeRO-3 assembles the weights of a universal checkpoint in the buffer's like."""
        if function is not torch.zeros_like:
            raise moved(f"it passes a flat buffer to {function.__name__}")
        parts: Sequence[Tensor] = args[0].parts
        return parts[0].new_zeros(sum(map(len, parts)))

    def __getattr__(self, name: str) -> Any:
        raise moved(f"it asks a flat buffer for {name}")


def movable(zero: Any) -> dict[int, Tensor]:
    """By their ids. Under `offload_param`, the partitions are DeepSpeed's to place."""
    params = () if member(zero, "offload_param") else zero.module.parameters()
    return {id(param.ds_tensor): param.ds_tensor for param in params}


def scatter(zero: Any, session: Session, weights: dict[int, Tensor], has_masters_apart: bool) -> None:
    """Replaces the flat buffers that are on the meta device, and keeps the movable `weights` up to date."""
    masters = member(zero, "fp32_partitioned_groups_flat")
    flats = member(zero, "fp16_partitioned_groups_flat")
    groups = member(zero, "fp16_partitioned_groups")
    for index, parts in enumerate(groups):
        if flats[index] is masters[index] and not has_masters_apart:
            # In fp32 the weights are their own master, which has to be flat.
            like = torch.empty_like(flats[index])  # Without the view's offset.
            (flat,) = create_unfilled(session, [like], parts[0].device, Kind.PARAMETER, {})
            fill(session, flat, parts)
            for part, piece in pieces(flat, parts):
                part.data = piece
                del weights[id(part)]
            vars(flat).update(vars(masters[index]))
            weights[id(flat)] = flats[index] = masters[index] = flat
        elif flats[index].is_meta:
            flats[index] = _Scattered(parts)
    unflatten = member(zero, "unflatten")
    override(
        zero,
        unflatten=lambda flat, parts: parts if isinstance(flat, _Scattered) else unflatten(flat, parts),
        _restore_from_bit16_weights=partial(_refresh_masters, masters, flats, groups),
        _master_pinned_at_construction=lambda _index: False,  # Asking would fetch it whole.
    )


def _refresh_masters(masters: list[Tensor], flats: list[Any], weights: list[list[Tensor]]) -> None:
    for master, flat, parts in zip(masters, flats, weights, strict=True):
        if master is not flat:
            copy_into(master, parts)
