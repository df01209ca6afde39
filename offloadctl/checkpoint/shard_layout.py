"""Divides tensors among shards, and spells the safetensors header of each."""

import json
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from offloadctl._native import ALIGNMENT
from offloadctl.checkpoint.manifest import CHUNK_BYTES, DTYPES, MOST_SHARDS, Shard, TensorRecord, shard_name
from offloadctl.units import GiB, round_up

SHARD_BYTES = GiB
"""A tensor is never divided, and shards grow beyond this where there would be too many."""

_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def _entry(record: TensorRecord, start: int) -> dict[str, Any]:
    dtype, shape = DTYPES[record.dtype], record.shape
    if record.dtype in _SAFETENSORS_DTYPES:
        code = _SAFETENSORS_DTYPES[record.dtype]
    elif record.dtype in ("complex32", "complex64", "complex128"):
        code, shape = f"F{dtype.itemsize * 4}", [*shape, 2]
    else:
        code, shape = "U8", [*shape, dtype.itemsize]
    return {"dtype": code, "shape": shape, "data_offsets": [start, start + record.nbytes]}


def _starts(records: list[TensorRecord]) -> list[tuple[TensorRecord, int]]:
    return list(zip(records, accumulate((record.nbytes for record in records), initial=0), strict=False))


def header(records: list[TensorRecord]) -> bytes:
    entries = {record.name: _entry(record, start) for record, start in _starts(records)}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text = text.ljust(round_up(8 + len(text), ALIGNMENT) - 8)
    return len(text).to_bytes(8, "little") + text


def _shard(name: str, records: list[TensorRecord]) -> Shard:
    header_bytes = len(header(records))
    for record, start in _starts(records):
        record.offset = header_bytes + start
    nbytes = records[-1].offset + records[-1].nbytes
    return Shard(file=name, nbytes=nbytes, checksums=["0" * 16] * -(-nbytes // CHUNK_BYTES), tensors=records)


def _runs(records: Iterable[TensorRecord], most: int) -> list[list[TensorRecord]]:
    # Safetensors allows no padding, so only this order aligns every tensor.
    ordered = sorted(records, key=lambda record: -DTYPES[record.dtype].itemsize)
    shard_bytes = max(SHARD_BYTES, sum(record.nbytes for record in ordered) // most + 1)
    runs: dict[int, list[TensorRecord]] = {}
    for record, start in _starts(ordered):
        runs.setdefault(start // shard_bytes, []).append(record)
    return list(runs.values())


def lay_out(checkpoint_id: str, *kinds: list[TensorRecord]) -> list[Shard]:
    """Sets the records' offsets. No shard mixes kinds, so that ranks can compare one kind by checksums."""
    most = MOST_SHARDS // max(sum(map(bool, kinds)), 1)
    runs = (run for records in kinds for run in _runs(records, most))
    return [_shard(shard_name(checkpoint_id, index), run) for index, run in enumerate(runs)]
