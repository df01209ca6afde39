"""Keeps a rank's share of ZeRO's gradients as one tensor for each parameter, so that they can move.

For a step, ZeRO wants those of a master as one flat tensor in its precision. Where that has no room on the
device, it is made among the offloaded state, and passes through the device with it, a slice at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offloadctl.checkpoint import masters as flats
from offloadctl.control.session import Session
from offloadctl.integrations.deepspeed import streams
from offloadctl.integrations.deepspeed.seams import deepspeed, member, override, seam
from offloadctl.policy.placement import Kind
from offloadctl.update.inventory import TIED_GRADIENTS, is_paged


def _like(length: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(length, dtype=dtype, device="meta")


class Gradients(ABC):
    def __init__(self, session: Session, zero: Any, masters: list[Tensor], params: Sequence[Tensor]) -> None:
        self.parts: dict[int, Tensor] = {}
        self.offloaded_flats: dict[int, Tensor] = {}
        """By length. They are kept from step to step, since reserving and pinning are slow."""
        self._session = session
        self._zero = zero
        self._masters = masters
        self._params = params
        self.device = torch.empty(0, device=zero.device).device

    @abstractmethod
    def take_over(self) -> None: ...

    @abstractmethod
    def backward_bytes(self) -> int:
        """What a backward pass allocates for gradients."""

    def movable_parts(self) -> list[Tensor]:
        may_move = flats.gradients_may_move(self._session)
        return [part for part in self.parts.values() if may_move or is_paged(part)]

    def _create_parts(self, likes: dict[int, Tensor]) -> None:
        spared = {self.device: self.backward_bytes()}
        created = flats.create_gradients(self._session, list(likes.values()), self.device, spared)
        self.parts.update(zip(likes, created, strict=True))

    def _bucket_bytes(self, lengths: Sequence[int], buckets: int) -> int:
        bucket = min(member(self._zero, "reduce_bucket_size"), sum(lengths))
        return int((buckets * bucket + TIED_GRADIENTS * max(lengths)) * self._params[0].element_size())

    def before_step(self) -> None:
        """Makes room, or raises, before anything has changed."""
        session, by_length = self._session, {len(master): master for master in self._masters}
        away = [n for n, master in by_length.items() if flats.should_offload_gradient(session, master)]
        for length in self.offloaded_flats.keys() - away:
            del self.offloaded_flats[length]
        # Each part is fetched and widened by itself: for its norm, and again to be flattened.
        widest = seam("runtime.zero.utils.get_norm_dtype")().itemsize
        part_bytes = max((len(part) * (part.itemsize + widest) for part in self.parts.values()), default=0)
        if new := [length for length in away if length not in self.offloaded_flats]:
            likes = [_like(length, by_length[length].dtype) for length in new]
            made = flats.create_unfilled(
                session, likes, self.device, Kind.OPTIMIZER, {self.device: part_bytes}
            )
            for length, flat in zip(new, made, strict=True):
                # A plan may move it before the step fills it, and a step may be skipped.
                flats.fill(session, flat, [torch.zeros(1, device="cpu").expand(length)])
                self.offloaded_flats[length] = flat
        staying = (master.nbytes for length, master in by_length.items() if length not in away)
        session.reserve({self.device: max(part_bytes, *staying, 0)})

    def after_step(self) -> None:  # noqa: B027
        pass

    def _give_gradient(
        self, master: Tensor, parts: Iterable[Tensor], unscale: Callable[[Tensor], Any]
    ) -> None:
        """Converting and scaling take each element alone, so doing them by parts changes no bit."""

        def unscaled() -> Iterator[Tensor]:
            for part in parts:
                unscale(converted := part.to(master.dtype, copy=True))
                yield converted

        if (flat := self.offloaded_flats.get(len(master))) is not None:
            flats.fill(self._session, flat, unscaled())
        else:
            self._session.reserve({self.device: master.nbytes})
            flat = torch.empty(len(master), dtype=master.dtype, device=self.device)
            flats.copy_into(flat, parts)
            unscale(flat)
        master.grad = flat


class Stage3Gradients(Gradients):
    """ZeRO-3 accumulates in views of one buffer, and takes tensors of their own just as well."""

    def take_over(self) -> None:
        zero = self._zero
        views = member(zero, "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition")
        self._create_parts({key: _like(len(view), view.dtype) for key, view in views.items()})
        views.update(self.parts)
        member(zero, "_combined_grad_scale")
        override(
            zero,
            grad_partitions_flat_buffers=self.parts,
            grad_partitions_flat_buffer=None,
            _prepare_fp32_grad_for_sub_group=lambda _index: None,
            unscale_and_clip_grads=self._unscale,
        )
        streams.order(zero, "reduce_and_partition_stream")

    def backward_bytes(self) -> int:
        return self._bucket_bytes([member(param, "ds_numel") for param in self._params], buckets=1)

    def _unscale(self, index: int, norm: Tensor) -> None:
        zero = self._zero
        parts, zero.averaged_gradients[index] = zero.averaged_gradients[index], None
        factor = 1.0 / zero._combined_grad_scale(norm)
        self._give_gradient(self._masters[index], parts, lambda gradient: gradient.mul_(factor))


class _Share(NamedTuple):
    """The run of a parameter's elements that this rank updates."""

    group: int
    start: int
    length: int
    start_in_master: int


class Stage2Gradients(Gradients):
    """ZeRO 1 and 2 would copy the reduced gradients into a new buffer in every pass, and add up those."""

    def take_over(self) -> None:
        zero = self._zero
        # No gradients could fill more, and it allocates its buckets whole in every pass.
        zero.reduce_bucket_size = min(
            member(zero, "reduce_bucket_size"), sum(map(Tensor.numel, self._params))
        )
        self._shares = dict(self._find_shares())
        self._arrived: set[int] = set()
        self._unscale_flat = member(zero, "unscale_and_clip_grads")
        if flats.gradients_may_move(self._session):
            self._create_parts({key: _like(share.length, zero.dtype) for key, share in self._shares.items()})
        override(
            zero,
            copy_grads_in_partition=self._accumulate,
            get_all_grad_tensors=self._end_pass,
            get_flat_partition=self._padded_parts,
            _get_preflattened_grad_partition=self._begin_group,
            unscale_and_clip_grads=self._unscale,
        )
        streams.order(zero, "reduction_stream")

    def _find_shares(self) -> Iterator[tuple[int, _Share]]:
        zero = self._zero
        for group, params in enumerate(member(zero, "params_in_partition")):
            rank = deepspeed.comm.get_rank(group=zero.real_dp_process_group[group])
            for param in params:
                start, place = (
                    int(member(zero, name)[group][rank][zero.get_param_id(param)])
                    for name in ("grad_start_offset", "grad_partition_insertion_offset")
                )
                length = min(param.numel() - start, len(self._masters[group]) - place)
                yield id(param), _Share(group, start, length, place)

    def backward_bytes(self) -> int:
        zero = self._zero
        whole_bytes = 0 if zero.partition_gradients else sum(param.nbytes for param in self._params)
        return whole_bytes + self._bucket_bytes(
            [param.numel() for param in self._params], 2 + zero.overlap_comm
        )

    def after_step(self) -> None:
        if not flats.gradients_may_move(self._session):
            self.parts.clear()

    def _accumulate(self, param: Tensor, _group: int | None = None) -> None:
        share, part = self._shares[id(param)], self.parts.get(id(param))
        if param.grad is None:
            reduced = param.new_zeros(1).expand(share.length)
        else:
            reduced = param.grad.detach().reshape(-1).narrow(0, share.start, share.length)
        if part is None:
            self.parts[id(param)] = reduced.clone(memory_format=torch.contiguous_format)
        elif self._zero.all_grad_tensors.get(share.group) is None:
            part.copy_(reduced)
        else:
            part.add_(reduced)
        self._arrived.add(id(param))
        param.grad = None

    def _end_pass(self, params: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Takes the gradients that no bucket has brought. That leaves ZeRO none to add up."""
        for param in params:
            if id(param) not in self._arrived:
                self._accumulate(param)
        self._arrived.difference_update(map(id, params))
        return []

    def _padded_parts(
        self, params: list[Tensor], *_: object, param_group_idx: int, **__: object
    ) -> list[Tensor]:
        parts, end = [], 0
        for param in params:
            share = self._shares[id(param)]
            parts += [*self._padding(share.start_in_master - end), self.parts[id(param)]]
            end = share.start_in_master + share.length
        return parts + self._padding(len(self._masters[param_group_idx]) - end)

    def _padding(self, length: int) -> list[Tensor]:
        padding = [torch.zeros(length, dtype=self._zero.dtype, device=self.device)] if length else []
        for zeros in padding:
            vars(zeros)["_zero_padding"] = True
        return padding

    def _begin_group(self, group: int) -> Tensor:
        """ZeRO gets a placeholder, since the factor is not known yet."""
        master = self._masters[group]
        self._stepping = master, self._zero.averaged_gradients[group]
        return torch.empty(1, dtype=master.dtype, device=self.device).expand(len(master))

    def _unscale(self, _placeholders: list[Tensor], norm: Tensor | None) -> None:
        master, parts = vars(self).pop("_stepping")
        self._give_gradient(master, parts, lambda gradient: self._unscale_flat([gradient], norm))


class AccumulatedApart(Stage2Gradients):
    """With a `grad_accum_dtype` of their own, ZeRO 1 and 2 keep theirs flat, and on the device."""

    def take_over(self) -> None:
        pass

    def backward_bytes(self) -> int:
        return super().backward_bytes() + sum(master.nbytes for master in self._masters)

    def before_step(self) -> None:
        is_converted = self._zero.gradient_accumulation_dtype != self._masters[0].dtype
        self._session.reserve(
            {self.device: is_converted * 2 * max(master.nbytes for master in self._masters)}
        )
