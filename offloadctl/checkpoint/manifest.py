"""The manifest's schema and its JSON form. Nothing in one is trusted before `parse` has returned it."""

import functools
import json
import math
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from offloadctl import _native
from offloadctl.errors import CheckpointError
from offloadctl.units import MiB, format_bytes

FORMAT = "offloadctl-checkpoint"
VERSION = 4
CHUNK_BYTES = 2 * MiB
"""A shard has a checksum for each run of this many bytes."""
MOST_SHARDS = 16
"""Few enough for a load to hold all open, so that a save that replaces them cannot disturb it."""
LARGEST_MANIFEST_BYTES = 64 * MiB

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}

Count = Annotated[int, Field(ge=0, lt=1 << 60)]
Sizes = Annotated[list[Count], Field(max_length=64)]
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Placement = Literal["policy", "compute", "cpu"]


def spell_checksum(checksum: int) -> str:
    return f"{checksum:016x}"


def shard_name(checkpoint_id: str, index: int) -> str:
    return f"offloadctl-{checkpoint_id}-{index:02}.safetensors"


@functools.lru_cache(1024)
def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the elements fill one run of memory, in whatever order of dimensions."""
    steps = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size != 1)
    return 0 in shape or all(
        stride == math.prod(size for _, size in steps[:at]) for at, (stride, _) in enumerate(steps)
    )


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", protected_namespaces=())


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Layout(_Record):
    dtype: str
    shape: Sizes
    strides: Sizes
    sharded_dims: Annotated[list[Count | None], Field(max_length=64)] | None = None
    """Of a DTensor: for each dimension of its mesh, the dimension that is divided along it."""

    @classmethod
    def of(cls, tensor: torch.Tensor, **fields: Any) -> Self:
        shape = list(tensor.shape)
        keeps_strides = tensor.layout == torch.strided and is_dense(tuple(shape), tensor.stride())
        strides = (tensor if keeps_strides else torch.empty(shape, device="meta")).stride()
        return cls(dtype=_dtype_name(tensor), shape=shape, strides=list(strides), **fields)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dtype not in DTYPES:
            raise ValueError("this version of torch has no such dtype")
        if len(self.strides) != len(self.shape) or not is_dense(tuple(self.shape), tuple(self.strides)):
            raise ValueError("the strides do not suit the shape")
        if math.prod(filter(None, self.shape)) >= 1 << 58:
            raise ValueError("the shape is too large")
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class TensorRecord(Layout):
    name: str
    offset: Count = 0
    """In its shard's file."""
    global_shape: Sizes
    global_offset: Sizes
    parameter: Count | None
    """The index of the parameter whose state it is."""
    placement: Placement

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if not len(self.shape) == len(self.global_shape) == len(self.global_offset) or any(
            at + size > whole
            for at, size, whole in zip(self.global_offset, self.shape, self.global_shape, strict=True)
        ):
            raise ValueError("it lies outside the tensor that it is part of")
        if any(dim is not None and dim >= len(self.shape) for dim in self.sharded_dims or ()):
            raise ValueError("it is sharded along a dimension that it lacks")
        return self


class View(_Record):
    """One of several tensors on a storage, which is stored whole as a flat tensor."""

    storage: str
    dtype: str
    shape: Sizes
    strides: Sizes
    offset: Count
    """In elements, as the strides are."""

    @classmethod
    def of(cls, tensor: torch.Tensor, storage: str) -> Self:
        shape, strides, offset = list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset())
        return cls(storage=storage, dtype=_dtype_name(tensor), shape=shape, strides=strides, offset=offset)

    def lies_in(self, record: TensorRecord | None) -> bool:
        if record is None or self.dtype not in DTYPES or len(self.strides) != len(self.shape):
            return False
        last = self.offset + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        is_whole = record.shape == record.global_shape and record.sharded_dims is None
        fits = (last + 1) * DTYPES[self.dtype].itemsize <= record.nbytes
        return is_whole and fits and 0 < math.prod(self.shape) < 1 << 58


class Shard(_Record):
    file: str
    nbytes: Count
    checksums: list[Hex] = Field(fail_fast=True)
    tensors: list[TensorRecord] = Field(min_length=1, fail_fast=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        ends = [tensor.offset + tensor.nbytes for tensor in self.tensors]
        if ends != [*(tensor.offset for tensor in self.tensors[1:]), self.nbytes]:
            raise ValueError("its tensors overlap, leave a gap or lie outside the file")
        if len(self.checksums) != -(-self.nbytes // CHUNK_BYTES):
            raise ValueError("the checksums do not cover the file")
        return self


class Stamp(_Record):
    """The start of a manifest, which tells how it relates to those of the other ranks."""

    format: str = FORMAT
    version: int = VERSION
    id: Hex
    steps: Count
    job: Hex | None = None
    """The same on all ranks of the job that saved it."""
    repeats: Annotated[list[Count], Field(min_length=2, max_length=2)] = [0, 0]
    """The first and the last of this rank's saves to this folder at this step that had these contents."""
    is_joint: bool = False
    """Whether the ranks saved it in one collective call."""
    microseconds: Count = 0
    """Since the epoch."""
    fingerprint: Hex | None = None
    """Equal on ranks that hold the same things, but for their parts of DTensors and the model's buffers."""

    def belongs_with(self, other: "Stamp") -> bool:
        """Whether two ranks' parts are of one save."""
        if self.is_joint or other.is_joint:
            return self.job == other.job
        may_share_a_job = self.job == other.job or None in (self.job, other.job)
        share_a_repeat = self.repeats[0] <= other.repeats[1] and other.repeats[0] <= self.repeats[1]
        return (
            may_share_a_job and share_a_repeat and (self.version, self.steps) == (other.version, other.steps)
        )

    def as_plain(self) -> dict[str, Any]:
        return self.model_dump(include=set(Stamp.model_fields))


class Manifest(Stamp):
    optimizer: str
    master_weights: bool
    parameters: list[Annotated[list[Layout], Field(fail_fast=True)]] = Field(fail_fast=True)
    """By group."""
    state_dict: Any
    model: dict[str, Any] | None
    shards: list[Shard] = Field(max_length=MOST_SHARDS, fail_fast=True)
    views: dict[str, View] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for index, shard in enumerate(self.shards):
            if shard.file != shard_name(self.id, index):
                raise ValueError(f"it points to {shard.file[:100]!r}, which is outside this checkpoint")
        records, count = self.records(), sum(map(len, self.parameters))
        if len(records) != sum(len(shard.tensors) for shard in self.shards):
            raise ValueError("two tensors have the same name")
        if any(record.parameter is not None and record.parameter >= count for record in records.values()):
            raise ValueError("a tensor belongs to a parameter that is not listed")
        for name, view in self.views.items():
            if name in records or not view.lies_in(records.get(view.storage)):
                raise ValueError(f"{name[:100]!r} is no view of a stored tensor")
        return self

    def records(self) -> dict[str, TensorRecord]:
        """By name, in the order of their bytes."""
        return {tensor.name: tensor for shard in self.shards for tensor in shard.tensors}

    def take_fingerprint(self, common: list[Shard], peers: list[int]) -> None:
        """`peers` are the ranks that share its DTensors. Stages of a pipeline may differ in nothing else."""
        described = self.model_dump(include={"steps", "optimizer", "master_weights", "parameters"})
        contents = [shard.model_dump(exclude={"file"}) for shard in common]
        views = [view.model_dump() for view in self.views.values()]
        self.fingerprint = checksum_of([described, _unordered(self.state_dict), contents, peers, *views])

    def contents_checksum(self) -> str:
        """Unlike the fingerprint, of this rank's own things too."""
        return checksum_of([self.fingerprint, self.model, [shard.checksums for shard in self.shards]])

    def to_bytes(self) -> bytes:
        document = self.model_dump(exclude={"state_dict", "model"})
        document |= {"state_dict": self.state_dict, "model": self.model}
        text = _compact(document)
        return _within_limit(b'%s,"checksum":"%016x"}' % (text[:-1], _native.checksum(text)))

    def require_small_values(self) -> None:
        """They are what can make a manifest too large, and cost far less to spell than all of it."""
        _within_limit(_compact([self.state_dict, self.model]))


def _within_limit(text: bytes) -> bytes:
    if len(text) > LARGEST_MANIFEST_BYTES:
        raise CheckpointError(
            f"Its manifest would take at least {format_bytes(len(text))}, and the limit is "
            f"{format_bytes(LARGEST_MANIFEST_BYTES)}. Keep large values in tensors."
        )
    return text


def _compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _unordered(value: Any) -> Any:
    """An encoded value with its dicts sorted. Placement decides in which order a rank creates state."""
    match value:
        case {"dict": list(pairs)}:
            return sorted(map(_unordered, pairs), key=lambda pair: repr(pair[0]))
        case list(items):
            return list(map(_unordered, items))
    return value


def checksum_of(document: object) -> str:
    return spell_checksum(_native.checksum(_compact(document)))


def parse(text: bytes) -> Manifest:
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise CheckpointError("Its manifest was not written by offloadctl.")
        if (version := document.get("version")) not in range(1, VERSION + 1):
            raise CheckpointError(
                f"Its format has version {version!r:.20}, and this offloadctl reads up to {VERSION}. "
                "If that is newer, upgrade offloadctl."
            )
        checksum = document.pop("checksum", None)
        manifest = Manifest.model_validate(document)
        if checksum != checksum_of(document):
            raise CheckpointError("Its manifest was altered: the checksum differs.")
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))[:200] or "the top"
        cause = first["msg"].removeprefix("Value error, ")
        raise CheckpointError(f"Its manifest is invalid at {where}: {cause}.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"Its manifest is not readable JSON: {error}.") from None
    return _migrated(manifest)


def _migrated(manifest: Manifest) -> Manifest:
    """Version 1 held no DTensors, so the defaults are right for all that it lacks but the fingerprint."""
    if manifest.version == 1:
        manifest.take_fingerprint(manifest.shards, [])
    return manifest


def parse_stamp(start: bytes) -> Stamp | None:
    """From the first bytes of a manifest, whose checksum is left to whoever loads it."""
    try:
        return Stamp.model_validate_json(start.partition(b'"optimizer"')[0].rstrip(b", \t\r\n") + b"}")
    except ValidationError:
        return None
