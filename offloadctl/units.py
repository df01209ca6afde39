"""Sizes in bytes and shares of a whole: reading, printing and rounding them."""

import re
from decimal import Decimal

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_PREFIXES = "KMGTP"
UNIT_BYTES = (
    dict.fromkeys(("b", "byte", "bytes"), 1)
    | {f"{p}{end}": 1000**n for n, p in enumerate(_PREFIXES.lower(), 1) for end in ("", "b")}
    | {f"{p}{end}": 1024**n for n, p in enumerate(_PREFIXES.lower(), 1) for end in ("i", "ib")}
)
# The policy's JSON Schema uses these two, so they must mean the same in JavaScript.
DECIMAL, EXPONENT = r"([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)", "([eE][+-]?[0-9]{1,3})"
_QUANTITY = re.compile(rf"(?P<number>[+-]?{DECIMAL}{EXPONENT}?)\s*(?P<unit>[a-z]*|%)")
_MAX_QUANTITY_CHARS = 64
# Below this, a number without a unit is far more likely to mean GiB or MiB than bytes.
MIN_BARE_BYTES = 1_000_000
_MAX_BYTES = 2**63 - 1
_SIZE_HINT = "write a size such as 24GiB or 4.5GB"
_SHARE_HINT = "write a share such as 80% or 0.8"


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def format_bytes(n: int) -> str:
    """A size for people, rounded: "949 MiB", "1.5 GiB"."""
    size, unit = float(n), "B"
    for prefix in _PREFIXES:
        if abs(round(size)) < 1024:
            break
        size, unit = size / 1024, f"{prefix}iB"
    digits = f"{size:.0f}" if abs(size) >= 100 else f"{size:.1f}".removesuffix(".0")
    return f"{digits} {unit}"


def spell_size(n: int) -> str:
    """The shortest text that `parse_size` reads as exactly `n`."""
    units = ["B", *(f"{prefix}{end}" for prefix in _PREFIXES for end in ("iB", "B"))]
    exact = (f"{n // size}{unit}" for unit in units if n % (size := UNIT_BYTES[unit.lower()]) == 0)
    return min(exact, key=len)


def spell_share(share: float) -> str:
    """A percentage that `parse_share` reads as exactly `share`."""
    percent = Decimal(repr(share)).scaleb(2)
    return f"{percent:f}%" if share >= 1e-9 or share == 0 else f"{percent:e}%"


def parse_size(text: str) -> int:
    """Bytes. A unit with an i is a power of 1024 (GiB, Gi), one without a power of 1000 (GB, G).

    Like the other parsers, raises a ValueError that says what to write instead.
    """
    return _to_bytes(*_split(text, _SIZE_HINT))


def parse_share(text: str) -> float:
    """A fraction from 0 to 1, written as 80% or 0.8."""
    return _to_share(*_split(text, _SHARE_HINT))


def parse_size_or_share(text: str) -> int | float:
    """Bytes as an int, or a share as a float."""
    number, unit = _split(text, f"{_SIZE_HINT}, or a share such as 80%")
    # 1.0 continues the series 0.8, 0.9, but a plain 1 may just as well mean 1GiB.
    if unit == "%" or (not unit and (number < 1 or (number == 1 and "." in text))):
        return _to_share(number, unit)
    if not unit and number <= 100:
        raise ValueError(f"has no unit; write {number:f}GiB for a size, or {number:f}% for a share")
    return _to_bytes(number, unit)


def _split(text: str, hint: str) -> tuple[Decimal, str]:
    text = text.strip().lower()
    if len(text) > _MAX_QUANTITY_CHARS:
        raise ValueError(f"is too long for a number; {hint}")
    match = _QUANTITY.fullmatch(text)
    if match is None:
        if re.search(r"[0-9][,'\s][0-9]", text):
            raise ValueError(
                "is ambiguous; write decimals with a point (4.5GB) and thousands with _ (4_500MB)"
            )
        raise ValueError(f"is not understood; {hint}")
    number = Decimal(match["number"])
    if number < 0:
        raise ValueError(f"is negative; {hint}")
    return number.copy_abs(), match["unit"]


def _to_bytes(number: Decimal, unit: str) -> int:
    if unit and unit not in UNIT_BYTES:
        raise ValueError("has an unknown unit; use B, KiB, MiB, GiB or TiB, or KB, MB, GB or TB")
    if not unit and 0 < number < MIN_BARE_BYTES:
        likely = "GiB" if number < 1000 else "MiB"
        raise ValueError(f"has no unit; write {number}{likely}, or {number}B if you mean bytes")
    numerator, denominator = number.as_integer_ratio()
    size = numerator * UNIT_BYTES[unit or "b"] // denominator
    if size > _MAX_BYTES:
        raise ValueError(f"is too large; {_SIZE_HINT}")
    if number and not size:
        raise ValueError(f"is less than one byte; {_SIZE_HINT}")
    return size


def _to_share(number: Decimal, unit: str) -> float:
    if unit not in ("", "%"):
        raise ValueError(f"is not a share; {_SHARE_HINT}")
    if not unit and 1 < number <= 100:
        raise ValueError(f"is more than the whole; write {number:f}%")
    share = number.scaleb(-2) if unit else number
    if share > 1:
        raise ValueError(f"is more than 100%; {_SHARE_HINT}")
    return float(share)
