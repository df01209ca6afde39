"""Where each storage's bytes belong: a pure function of sizes and room."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

Tier = Literal["gpu", "cpu", "nvme"]
TIERS: tuple[Tier, ...] = ("gpu", "cpu", "nvme")


class Kind(IntEnum):
    """Of those that a plan places, higher values leave first. Activations leave before gradients."""

    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER = 2
    ACTIVATION = 3


PLACED = (Kind.PARAMETER, Kind.GRADIENT, Kind.OPTIMIZER)
"""The kinds that a plan places. Activations come and go within a pass, and move as it needs room."""
Use = Kind | Literal["staging", "fetched"]
"""What offloadctl holds memory for. "fetched" is an offloaded tensor's memory while it is in use."""


class Item(NamedTuple):
    nbytes: int
    home: str
    """The device that computes with it: "cpu", or a GPU such as "cuda:0"."""
    movable: bool = True
    kind: Kind = Kind.OPTIMIZER
    is_frozen: bool = False
    """A weight that no step reads or rewrites, and so the cheapest to have below."""


class Split(NamedTuple):
    """An item's bytes in each tier, from its start. Cuts fall between extents."""

    gpu: int
    cpu: int
    nvme: int

    def tier_at(self, offset: int) -> Tier:
        return "gpu" if offset < self.gpu else "cpu" if offset < self.gpu + self.cpu else "nvme"


class Budget(NamedTuple):
    """The bytes that one device may hold. They can be negative."""

    resident_bytes: int
    """If nothing has to leave it."""
    streaming_bytes: int
    """If something does, which takes staging memory."""
    paging_bytes: int = 0
    """What that shrinks by if parameters or gradients leave, since they are fetched while the model runs."""

    def of(self, is_streaming: bool) -> int:
        return self.streaming_bytes if is_streaming else self.resident_bytes

    def quota(self, wanted_bytes: int, model_bytes: int) -> int:
        """`model_bytes` is the part of `wanted_bytes` that is parameters and gradients."""
        if wanted_bytes <= self.resident_bytes:
            return wanted_bytes
        return self._while_streaming(model_bytes)

    def stretched_to(self, needed_bytes: int, wanted_bytes: int, model_bytes: int) -> int:
        """As much as is needed, or else the most there is: that may be all, which takes no staging."""
        if needed_bytes <= self._while_streaming(model_bytes):
            return needed_bytes
        return self.quota(wanted_bytes, model_bytes)

    def _while_streaming(self, model_bytes: int) -> int:
        return self.streaming_bytes - (self.paging_bytes if model_bytes > self.streaming_bytes else 0)


class Budgets(NamedTuple):
    target: Budget
    """Keeps the reserve free."""
    ceiling: Budget
    """Uses the reserve up, which happens only when the tiers below are full."""


def _readiness_to_leave(item: Item, extent_bytes: int) -> tuple[int, ...]:
    """RAM serves those who compute on it first. Small items stay longest, since they cost most per byte."""
    return item.home != "cpu", item.kind, item.is_frozen and item.nbytes >= extent_bytes, item.nbytes


def keep_within(sizes: Sequence[int], items: Sequence[Item], quota: int, extent_bytes: int) -> list[int]:
    """How much of each size a tier keeps. More quota only ever lengthens the same prefix."""
    kept = [0 if item.movable else size for size, item in zip(sizes, items, strict=True)]
    quota -= sum(kept)
    movable = (i for i, item in enumerate(items) if item.movable and sizes[i])
    for i in sorted(movable, key=lambda i: _readiness_to_leave(items[i], extent_bytes)):
        if sizes[i] > quota:
            kept[i] = max(quota, 0) // extent_bytes * extent_bytes
            break
        kept[i] = sizes[i]
        quota -= sizes[i]
    return kept


def _on_gpus(items: Sequence[Item], quotas: Mapping[str, int], extent_bytes: int) -> list[int]:
    kept = [0] * len(items)
    for gpu, quota in quotas.items():
        sizes = [item.nbytes if item.home == gpu else 0 for item in items]
        kept = [a + b for a, b in zip(kept, keep_within(sizes, items, quota, extent_bytes), strict=True)]
    return kept


def _below_gpus(items: Sequence[Item], on_gpus: list[int], cpu_quota: int, extent_bytes: int) -> list[Split]:
    rest = [item.nbytes - kept for item, kept in zip(items, on_gpus, strict=True)]
    in_ram = keep_within(rest, items, cpu_quota, extent_bytes)
    return [Split(gpu, cpu, left - cpu) for gpu, cpu, left in zip(on_gpus, in_ram, rest, strict=True)]


def _bytes_by_gpu(items: Sequence[Item]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for item in items:
        if item.home != "cpu":
            totals[item.home] = totals.get(item.home, 0) + item.nbytes
    return totals


def _model_bytes(items: Sequence[Item], home: str) -> int:
    return sum(item.nbytes for item in items if item.home == home and item.kind != Kind.OPTIMIZER)


def place(
    items: Sequence[Item], rooms: Mapping[str, Budgets], disk_bytes: int, extent_bytes: int
) -> list[Split]:
    """Fill each GPU, then RAM, then the disk. What fits nowhere goes to the disk, beyond `disk_bytes`."""
    totals = _bytes_by_gpu(items)
    quotas = {gpu: rooms[gpu].target.quota(total, _model_bytes(items, gpu)) for gpu, total in totals.items()}

    def spread() -> tuple[list[Split], int]:
        on_gpus = _on_gpus(items, quotas, extent_bytes)
        wanted = sum(item.nbytes for item in items) - sum(on_gpus)
        ram, model_bytes = rooms["cpu"], _model_bytes(items, "cpu")
        splits = _below_gpus(items, on_gpus, ram.target.quota(wanted, model_bytes), extent_bytes)
        if sum(split.nvme for split in splits) > disk_bytes:
            quota = ram.ceiling.stretched_to(wanted - disk_bytes + extent_bytes, wanted, model_bytes)
            splits = _below_gpus(
                items, on_gpus, max(quota, ram.target.quota(wanted, model_bytes)), extent_bytes
            )
        return splits, sum(split.nvme for split in splits) - disk_bytes

    splits, excess = spread()
    for gpu, total in totals.items():
        if excess > 0:
            needed = max(quotas[gpu], 0) + excess + 2 * extent_bytes
            quotas[gpu] = max(
                quotas[gpu], rooms[gpu].ceiling.stretched_to(needed, total, _model_bytes(items, gpu))
            )
            splits, excess = spread()
    return splits


def place_by_shares(items: Sequence[Item], gpu: float, cpu: float, extent_bytes: int) -> list[Split]:
    """Fixed shares of the bytes. The disk takes what the two given leave."""
    totals = _bytes_by_gpu(items)
    quotas = {name: round(total * gpu) for name, total in totals.items()}
    on_gpus = _on_gpus(items, quotas, extent_bytes)
    # Counting from the disk's share leaves it exactly none when it is left out.
    in_memory = round(sum(item.nbytes for item in items) * (gpu + cpu))
    return _below_gpus(items, on_gpus, in_memory - sum(on_gpus) if cpu else 0, extent_bytes)
