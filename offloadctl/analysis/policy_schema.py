"""The JSON Schema of a policy as people write it. pydantic's own would describe the values once parsed."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, get_args

from pydantic import BaseModel

from offloadctl.policy import schema
from offloadctl.policy.values import AUTO, OFF, ON
from offloadctl.units import DECIMAL, EXPONENT, MIN_BARE_BYTES, UNIT_BYTES

Schema = dict[str, Any]

_NUMBER = rf"\+?{DECIMAL}{EXPONENT}?"
# Whether 5e8, 0.8 or 1_000_000 arrives as a number or as text depends on the YAML parser.
_SHARE_TEXT = rf"{_NUMBER}\s*%|\+?(0*\.[0-9]+|0+\.?|1\.0*|{DECIMAL}{EXPONENT})"
_BARE_BYTES_TEXT = rf"\+?[0-9][0-9_]{{{len(str(MIN_BARE_BYTES)) - 1},}}(\.[0-9]*)?"
_FRACTION: Schema = {"type": "number", "minimum": 0, "maximum": 1}
_PATH: Schema = {"type": "string", "minLength": 1}


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flag for this."""
    return "|".join("".join("[-_]" if c == "_" else f"[{c}{c.upper()}]" for c in word) for word in words)


def _words(*offered: str | bool, also: Iterable[str] = ()) -> Schema:
    """Editors complete from the `offered` ones. True and False bring all their spellings."""
    spelt = ([each] if isinstance(each, str) else ON if each else OFF for each in offered)
    return {"anyOf": [{"enum": list(offered)}, _text(_any_case(chain(*spelt, also)))]}


def _key(description: str, *forms: Schema) -> Schema:
    return {"description": description, "anyOf": [*forms, {"type": "null"}]}


def _section(model: type[BaseModel], **keys: Schema) -> Schema:
    """The model decides which keys there are."""
    properties = {name: keys[name] for name in model.model_fields}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _amount(description: str) -> Schema:
    text = _text(rf"{_NUMBER}\s*({_any_case(UNIT_BYTES)})|{_BARE_BYTES_TEXT}|{_SHARE_TEXT}")
    text["examples"] = ["48GiB", "4.5GB", "80%"]
    bare_bytes = {"type": "number", "minimum": MIN_BARE_BYTES}
    return _key(description, text, _FRACTION, bare_bytes, _words(AUTO, False))


def _tier(model: type[BaseModel], limit: str, reserve: str, **more: Schema) -> Schema:
    node_limit = _amount("As limit, but for all of the job's ranks on one node together.")
    return _section(model, limit=_amount(limit), reserve=_amount(reserve), node_limit=node_limit, **more)


def _memory(model: type[BaseModel], description: str, what: str) -> Schema:
    limit = f"A ceiling on {what}: a size, a share of the capacity, or auto."
    reserve = "Headroom kept free at the forecast peak: a size, or a share of the limit. auto is 10%."
    return _key(description, _tier(model, limit, reserve), _words(AUTO, True))


def _nvme() -> Schema:
    folders = {"type": "array", "items": _PATH, "uniqueItems": True}
    section = _tier(
        schema.NvmePolicy,
        limit="A ceiling on swap bytes over all folders. off or 0 is no disk.",
        reserve="Disk space kept free. auto is room for one checkpoint.",
        path=_key("A folder for swap files, or one on each disk.", _PATH, folders, _words(AUTO, False)),
        engine=_key("How the disk is read and written.", _words(*get_args(schema.Engine))),
    )
    return _key("The disk tier, or off.", section, _words(AUTO, True, False))


def _placement() -> Schema:
    forms, tiers = (_text(f"{_SHARE_TEXT}|1"), _FRACTION, _words(False)), schema.Shares.model_fields
    shares = {tier: _key(f"The share that {tier} holds, such as 40%.", *forms) for tier in tiers}
    description = "adaptive moves only what does not fit. Fixed shares must add up to 100%."
    return _key(description, _words(schema.ADAPTIVE, also=[AUTO]), _section(schema.Shares, **shares))


def _offload() -> Schema:
    kinds = get_args(schema.Kind)
    return _key(
        "What may move. auto is optimizer state, or all three kinds when the wrapper is given a model.",
        {"type": "array", "items": _words(*kinds)},
        {"type": "array", "items": _words(False), "maxItems": 1},
        _text(rf"({_any_case(kinds)})(\s*,\s*({_any_case(kinds)}))*"),
        _words(AUTO, schema.ALL_KINDS, *kinds, True, False),
    )


def policy_schema() -> Schema:
    """It accepts all that `load_policy` does. Only `load_policy` sees keys that contradict each other."""
    places = _words(*get_args(schema.UpdateOn))
    keys = _section(
        schema.Policy,
        placement=_placement(),
        offload=_offload(),
        gpu=_memory(schema.GpuPolicy, "The limits on each GPU.", "all that the process uses of each GPU"),
        cpu=_memory(schema.MemoryPolicy, "The limits on RAM.", "the process's resident memory"),
        nvme=_nvme(),
        master_weights=_key("Keep fp32 masters and state for 16-bit parameters.", _words(True, False)),
        update_on=_key("Where the update runs: where the model computes, or cpu.", places),
        log=_key("A JSON Lines file that gets a record every step.", _PATH, _words(False)),
    )
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "offloadctl policy"}
    return head | keys | {"type": ["object", "null"]}
