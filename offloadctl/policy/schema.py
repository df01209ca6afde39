"""The policy's keys, their defaults, and the settings that contradict each other."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from offloadctl import units
from offloadctl.policy import values
from offloadctl.policy.mistakes import SettingError, describe, unknown_key

Kind = Literal["optimizer", "gradients", "parameters", "activations"]
Engine = Literal["auto", "io_uring", "threads", "aiofiles"]
UpdateOn = Literal["compute", "cpu"]
ADAPTIVE, ALL_KINDS = "adaptive", "all"

_Path = Annotated[Path, PlainSerializer(values.spell_path, when_used="json")]
# Lets 33%, 33% and 33% through, and nothing looser.
_SHARES_SLACK = 0.0101


class _Model(BaseModel):
    """Raises SettingError with the full key wherever pydantic would raise its own error."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    _example: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object) -> dict[str, object]:
        if not isinstance(data, Mapping):
            spacing = ", with a space after each colon" if isinstance(data, str) and ":" in data else ""
            raise SettingError(f"{describe(data)} is not understood; write {cls._example}{spacing}")
        for key in data:
            if key not in cls.model_fields:
                raise unknown_key(key, cls.model_fields, _LAYOUT)
        # A key without a value counts as left out, in model_fields_set too.
        return {key: value for key, value in data.items() if value is not None}

    @field_validator("*", mode="wrap")
    @classmethod
    def _name_key(cls, value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        try:
            return handler(cls._read(key, value, info.context))
        except SettingError as error:
            raise error.under(key) from None
        except ValidationError as error:
            raise SettingError(error.errors()[0]["msg"], (key,)) from None

    @classmethod
    def _read(cls, key: str, value: object, base: Path | None) -> object:
        """Turns what the user wrote for `key` into the field's type. Relative paths start at `base`."""
        return value

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle may be older than some of the keys."""
        defaults = {key: field.default for key, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


class Amount(_Model):
    """A size in bytes, or a share of some whole."""

    _example = "a size such as 24GiB"

    size: int | None = None
    share: float | None = None

    @classmethod
    def parse(cls, value: object) -> "Amount":
        if isinstance(value, Amount):
            return value
        number = values.read_number(value, units.parse_size_or_share)
        return cls(share=number) if isinstance(number, float) and number else cls(size=int(number))

    def of(self, whole_bytes: int) -> int:
        return (self.size or 0) if self.share is None else round(self.share * whole_bytes)

    @model_serializer
    def _spell(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return units.spell_size(self.size or 0) if self.share is None else units.spell_share(self.share)

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        is_size = self.share is None and self.size is not None and self.size >= 0
        is_share = self.size is None and self.share is not None and 0 < self.share <= 1
        if not (is_size or is_share):
            raise SettingError("an Amount is either a size from 0 up, or a share above 0 and up to 1")
        return self


class Shares(_Model):
    """The fixed share of the managed bytes that each tier holds. They sum to 1."""

    _example = "adaptive, or fixed shares such as {cpu: 60%, nvme: 40%}"

    gpu: float = 0.0
    cpu: float = 0.0
    nvme: float = 0.0

    @classmethod
    def _read(cls, key: str, value: object, base: Path | None) -> object:
        return 0.0 if values.is_off(value) else values.read_number(value, units.parse_share)

    @model_validator(mode="after")
    def _sum_to_one(self) -> Self:
        total = self.gpu + self.cpu + self.nvme
        if abs(total - 1) > _SHARES_SLACK:
            raise SettingError(f"the shares add up to {total * 100:.4g}%; make them add up to 100%")
        if not math.isclose(total, 1):
            # The model is frozen, and nobody else has seen it yet.
            self.__dict__.update({tier: share / total for tier, share in self})
        return self


class _Tier(_Model):
    limit: Amount | None = None
    reserve: Amount | None = None

    @classmethod
    def _read(cls, key: str, value: object, base: Path | None) -> object:
        if values.word(value) == values.AUTO:
            return None
        if key == "reserve":
            return Amount.parse(0 if values.is_off(value) else value)
        return None if values.is_off(value) else Amount.parse(value)

    def limits(self) -> dict[str, Amount | None]:
        """By key."""
        return {key: value for key, value in self if key.endswith("limit")}

    @model_validator(mode="after")
    def _check_reserve(self) -> Self:
        if self.reserve is None:
            return self
        for key, limit in self.limits().items():
            if self.reserve.share == 1 or (limit and limit.size and (self.reserve.size or 0) >= limit.size):
                reason = f"{self.reserve} leaves nothing of the {key} ({limit or 'auto'}); lower the reserve"
                raise SettingError(reason, ("reserve",))
        return self


class _Memory(_Tier):
    _example = "keys and values, such as {limit: 48GiB}"

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        for key, limit in self.limits().items():
            if limit is not None and limit.size == 0:
                advice = "write auto for no limit, or use placement to keep state elsewhere"
                raise SettingError(f"nothing runs in 0 bytes; {advice}", (key,))
        return self


class GpuPolicy(_Memory):
    """The `gpu` section. None means auto."""


class MemoryPolicy(_Memory):
    """The `cpu` section. None means auto."""

    node_limit: Amount | None = None
    """For all of the job's ranks on one node together."""


class NvmePolicy(_Tier):
    """The `nvme` section. None and an empty `path` mean auto. A disk that is off has a limit of 0."""

    _example = "off, or keys and values such as {path: ~/swap, limit: 200GiB}"

    path: tuple[_Path, ...] = ()
    engine: Engine = "auto"
    node_limit: Amount | None = None

    @property
    def enabled(self) -> bool:
        return all(limit is None or limit.size != 0 for limit in self.limits().values())

    @model_validator(mode="before")
    @classmethod
    def _switch_off_by_path(cls, data: object) -> object:
        if not isinstance(data, Mapping) or not values.is_off(data.get("path")):
            return data
        # The limit is about to be replaced, but a mistake in it should still be reported.
        NvmePolicy(limit=data.get("limit"))
        return {**data, "path": None, "limit": 0}

    @classmethod
    def _read(cls, key: str, value: object, base: Path | None) -> object:
        if key == "path":
            return () if values.word(value) == values.AUTO else values.read_folders(value, base)
        if key == "engine":
            return values.read_choice(value, get_args(Engine))
        if key.endswith("limit") and values.word(value) == "off":
            return Amount(size=0)
        return super()._read(key, value, base)


class Policy(_Model):
    """What may move, where to and within which limits. It takes the same spellings as a policy file."""

    _example = "keys and values, such as `cpu: {limit: 48GiB}`"

    placement: Literal["adaptive"] | Shares = "adaptive"
    offload: tuple[Kind, ...] | None = None
    """None is auto: optimizer state alone, or `all` when the wrapper is given a model."""
    gpu: GpuPolicy = GpuPolicy()
    cpu: MemoryPolicy = MemoryPolicy()
    nvme: NvmePolicy = NvmePolicy()
    master_weights: bool = False
    update_on: UpdateOn = "compute"
    log: _Path | None = None

    @property
    def is_adaptive(self) -> bool:
        return self.placement == "adaptive"

    def to_mapping(self) -> dict[str, Any]:
        """The keys that were given, as JSON-safe values that load back equal from any folder."""
        mapping = self.model_dump(mode="json", exclude_unset=True)
        # So that fixed shares which are merged in later do not find activations named.
        is_all = self.is_adaptive and self.offload == get_args(Kind)
        return mapping | {"offload": ALL_KINDS} if is_all else mapping

    @classmethod
    def _read(cls, key: str, value: object, base: Path | None) -> object:
        match key:
            case "placement":
                return _read_placement(value)
            case "offload":
                return _read_kinds(value)
            case "master_weights":
                return values.read_flag(value)
            case "update_on":
                return values.read_choice(value, get_args(UpdateOn))
            case "log":
                return None if values.is_off(value) else values.read_path(value, base)
            case "nvme" if values.is_off(value):
                return {"limit": 0}
        return {} if values.word(value) in (values.AUTO, "on") else value

    @model_validator(mode="before")
    @classmethod
    def _spare_activations(cls, data: object) -> object:
        """Under fixed shares they would leave in every pass, so they have to be named."""
        has_shares = isinstance(data, Mapping) and isinstance(data.get("placement"), Mapping | Shares)
        if isinstance(data, Mapping) and has_shares and values.word(data.get("offload")) == ALL_KINDS:
            return {**data, "offload": [kind for kind in get_args(Kind) if kind != "activations"]}
        return data

    @model_validator(mode="after")
    def _check_fixed_shares(self) -> Self:
        if self.placement == "adaptive":
            return self
        if self.offload == ():
            raise SettingError(
                "fixed shares need something to move; write `offload: optimizer`, or `placement: adaptive`",
                ("placement",),
            )
        if self.placement.nvme and not self.nvme.enabled:
            raise SettingError(
                "the disk has a share but is switched off; switch nvme on, or give its share to another tier",
                ("placement", "nvme"),
            )
        return self


_LAYOUT: dict[str, tuple[str, ...]] = dict.fromkeys(Policy.model_fields, ()) | {
    "placement": tuple(Shares.model_fields),
    "gpu": tuple(GpuPolicy.model_fields),
    "cpu": tuple(MemoryPolicy.model_fields),
    "nvme": tuple(NvmePolicy.model_fields),
}


def _read_placement(value: object) -> str | Shares:
    word = values.word(value)
    if word in (ADAPTIVE, values.AUTO):
        return ADAPTIVE
    if word in Shares.model_fields:
        raise SettingError(f"{describe(value)} needs a share; write {{{word}: 100%}}")
    if values.is_off(value):
        raise SettingError("cannot be switched off; write `offload: none` to keep everything in place")
    return Shares.model_validate(value)


def _read_kinds(value: object) -> tuple[str, ...] | None:
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(items) == 1 and values.is_off(items[0]):
        return ()
    if values.word(value) in (values.AUTO, "on"):
        return None
    if values.word(value) == ALL_KINDS:
        return get_args(Kind)
    kinds = []
    for index, item in enumerate(value.split(",") if isinstance(value, str) else items):
        try:
            kinds.append(values.read_choice(item, get_args(Kind)))
        except SettingError as error:
            raise error.under(index) from None
    return tuple(dict.fromkeys(kinds))
