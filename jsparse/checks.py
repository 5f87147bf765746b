"""Checks for settings. A message names a setting in backticks, which the command line spells as a flag."""

import dataclasses
import math
import typing
from typing import Any, Literal


def check_range(
    config: Any, names: str, low: float, high: float = math.inf, *, ends: Literal["[)", "(]", "[]", "()"] = "[)"
) -> None:
    """Require the fields `names` (parted by blanks) to be `None` or to lie in the interval."""
    for name in names.split():
        value = getattr(config, name)
        if value is None:
            continue
        above = value >= low if ends[0] == "[" else value > low
        below = value <= high if ends[1] == "]" else value < high
        if above and below:
            continue
        if high < math.inf:
            raise ValueError(f"`{name}` must lie in {ends[0]}{low}, {high}{ends[1]}, not {value}")
        raise ValueError(f"`{name}` must be {'at least' if ends[0] == '[' else 'above'} {low}, not {value}")


def check_size(config: Any, names: str, most: int) -> None:
    """Refuse a size that no machine could serve, before anything is built of it."""
    for name in names.split():
        if (getattr(config, name) or 0) > most:
            raise ValueError(f"`{name}` is {getattr(config, name)!s:.40}, and the limit is {most:,}; check the number")


def check_choices(config: Any) -> None:
    """Require every `Literal` field of a dataclass to hold one of its values."""
    for field in dataclasses.fields(config):
        choices, value = typing.get_args(field.type), getattr(config, field.name)
        if typing.get_origin(field.type) is Literal and value not in choices:
            raise ValueError(f"`{field.name}` must be one of {', '.join(choices)}, not {value!r}")


def list_divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def divisors(number: int) -> str:
    """Return the divisors of `number`, for a message that offers values that would work."""
    return ", ".join(map(str, list_divisors(number)))
