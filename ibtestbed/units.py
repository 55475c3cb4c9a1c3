"""Quantities as people type them, and as they like to read them."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

from ibtestbed.errors import unknown

_QUANTITY = re.compile(r"\s*([-+]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,2})?)\s*([^\W\d]*|%)\s*")
_SECONDS = {"us": "1e-6", "ms": "1e-3", "s": "1", "min": "60", "h": "3600"}
LONGEST_S = 7 * 24 * 3600


def split(value: object, example: str) -> tuple[Decimal, str]:
    """A number that is not negative, and the unit after it."""
    text = str(value)[:100]
    match = _QUANTITY.fullmatch(text)
    if not match:
        hint = "; write decimals with a point" if re.search(r"\d,\d", text) else ""
        raise ValueError(f"{text!r} is not a quantity such as {example}{hint}")
    if Decimal(match[1]) < 0:
        raise ValueError(f"{text!r} is negative; the least is 0")
    return Decimal(match[1]), match[2]


def parse_seconds(value: object) -> float:
    """
    >>> parse_seconds("250 ms")
    0.25
    """
    number, unit = split(value, "2s or 500ms")
    if not unit and number:
        raise ValueError(f"'{value}' has no unit; did you mean '{number}s'?")
    if unit and unit not in _SECONDS:
        # By spelling alone, "sec" and "m" would be taken for "ms".
        meant = next((known for known in ("ms", "us", "s", "h", "min") if unit.lower().startswith(known)), None)
        meant = meant or {"m": "min", "µs": "us"}.get(unit)
        raise ValueError(f"in '{value}': {unknown('unit', unit, _SECONDS, meant)}")
    seconds = float(number * Decimal(_SECONDS[unit or "s"]))
    if seconds > LONGEST_S:
        raise ValueError(f"'{value}' is too long; the most is {LONGEST_S // 3600}h")
    return seconds


def parse_share(value: object) -> float:
    """
    >>> parse_share("0.1%"), parse_share("0.25")
    (0.001, 0.25)
    """
    number, unit = split(value, "1% or 0.01")
    if unit not in ("", "%"):
        raise ValueError(f"in '{value}': {unknown('unit', unit, ['%'])}")
    if not unit and number >= 1:
        raise ValueError(f"'{value}' could be a fraction or a percentage; did you mean '{min(number, Decimal(100))}%'?")
    if number > 100:
        raise ValueError(f"'{value}' is more than the whole; the nearest valid value is 100%")
    return float(number / 100 if unit else number)


def exact(value: float, unit: str, scale: int = 1) -> str:
    """Text that parses back to the same value."""
    return f"{(Decimal(repr(value)) * scale).normalize():f}{unit}"


def show_seconds(value: float | None) -> str:
    if value is None:
        return "n/a"
    if 0 < value < 0.1:
        return f"{value * 1000:.1f} ms"
    return f"{value:.2f} s" if value else "0 s"


def show_share(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def show_rate(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.0f}/s"


Seconds = Annotated[float, BeforeValidator(parse_seconds), PlainSerializer(lambda value: exact(value, "s"))]
Share = Annotated[float, BeforeValidator(parse_share), PlainSerializer(lambda value: exact(value, "%", 100))]
