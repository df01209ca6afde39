"""The JSON Schema of a policy as people write it. pydantic's own would describe the values once parsed."""

from collections.abc import Iterable
from typing import Any, get_args

from offloadctl.policy.placement import TIERS
from offloadctl.policy.schema import Engine, Kind, UpdateOn

Schema = dict[str, Any]

_ON, _OFF = ("on", "yes", "true"), ("off", "no", "false", "none")
_DIGITS = "[0-9][0-9_]*"
_DECIMAL = rf"\+?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_NUMBER = f"{_DECIMAL}({_EXPONENT})?"
_UNIT = "([kKmMgGtTpP][iI]?[bB]?|[bB]([yY][tT][eE][sS]?)?)"
# Whether 5e8, 0.8 or 1_000_000 arrives as a number or as text depends on the YAML parser.
_SHARE_TEXT = rf"{_NUMBER}\s*%|\+?(0*\.[0-9]+|0+\.?|1\.0*)|{_DECIMAL}{_EXPONENT}"
_SIZE_TEXT = rf"{_NUMBER}\s*{_UNIT}|\+?[0-9][0-9_]{{6,}}(\.[0-9]*)?"
_FRACTION: Schema = {"type": "number", "minimum": 0, "maximum": 1}
_PATH: Schema = {"type": "string", "minLength": 1}


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"}


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's patterns have no flag for this."""
    return "|".join("".join("[-_]" if c == "_" else f"[{c}{c.upper()}]" for c in word) for word in words)


def _words(*offered: str | bool, also: Iterable[str] = ()) -> Schema:
    """Editors complete from the `offered` ones. True and False bring all their spellings."""
    words = [word for word in offered if isinstance(word, str)]
    flags = [word for flag, spelt in ((True, _ON), (False, _OFF)) if flag in offered for word in spelt]
    return {"anyOf": [{"enum": list(offered)}, _text(_any_case([*words, *also, *flags]))]}


def _key(description: str, *forms: Schema) -> Schema:
    return {"description": description, "anyOf": [*forms, {"type": "null"}]}


def _section(**keys: Schema) -> Schema:
    return {"type": "object", "properties": keys, "additionalProperties": False}


def _amount(description: str) -> Schema:
    sizes = _text(f"{_SIZE_TEXT}|{_SHARE_TEXT}") | {"examples": ["48GiB", "4.5GB", "80%"]}
    return _key(description, sizes, _FRACTION, {"type": "number", "minimum": 1e6}, _words("auto", False))


_NODE_LIMIT = _amount("As limit, but for all of the job's ranks on one node together.")


def _memory(description: str, what: str, **more: Schema) -> Schema:
    limit = _amount(f"A ceiling on {what}: a size, a share of the capacity, or auto.")
    reserve = _amount(
        "Headroom kept free at the forecast peak: a size, or a share of the limit. auto is 10%."
    )
    return _key(description, _section(limit=limit, reserve=reserve, **more), _words("auto", True))


def _nvme() -> Schema:
    folders = {"type": "array", "items": _PATH, "uniqueItems": True}
    section = _section(
        limit=_amount("A ceiling on swap bytes over all folders. off or 0 is no disk."),
        reserve=_amount("Disk space kept free. auto is room for one checkpoint."),
        node_limit=_NODE_LIMIT,
        path=_key("A folder for swap files, or one on each disk.", _PATH, folders, _words("auto", False)),
        engine=_key("How the disk is read and written.", _words(*get_args(Engine))),
    )
    return _key("The disk tier, or off.", section, _words("auto", True, False))


def _placement() -> Schema:
    forms = _text(f"{_SHARE_TEXT}|1"), _FRACTION, _words(False)
    shares = _section(**{tier: _key(f"The share that {tier} holds, such as 40%.", *forms) for tier in TIERS})
    description = "adaptive moves only what does not fit. Fixed shares must add up to 100%."
    return _key(description, _words("adaptive", also=["auto"]), shares)


def _offload() -> Schema:
    kinds = get_args(Kind)
    kind = f"({_any_case(kinds)})"
    return _key(
        "What may move. auto is optimizer state, or all three kinds when the wrapper is given a model.",
        {"type": "array", "items": _words(*kinds)},
        {"type": "array", "items": _words(False), "maxItems": 1},
        _text(rf"{kind}(\s*,\s*{kind})*"),
        _words("auto", "all", *kinds, True, False),
    )


def policy_schema() -> Schema:
    """It accepts all that `load_policy` does. Only `load_policy` sees keys that contradict each other."""
    keys = _section(
        placement=_placement(),
        offload=_offload(),
        gpu=_memory("The limits on each GPU.", "all that the process uses of each GPU"),
        cpu=_memory("The limits on RAM.", "the process's resident memory", node_limit=_NODE_LIMIT),
        nvme=_nvme(),
        master_weights=_key("Keep fp32 masters and state for 16-bit parameters.", _words(True, False)),
        update_on=_key(
            "Where the update runs: where the model computes, or cpu.", _words(*get_args(UpdateOn))
        ),
        log=_key("A JSON Lines file that gets a record every step.", _PATH, _words(False)),
    )
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "offloadctl policy"}
    return head | keys | {"type": ["object", "null"]}
