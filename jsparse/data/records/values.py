"""The values inside records: checking them, showing them, and reading those that a table holds as text."""

import contextlib
import decimal
import json
import math
from collections.abc import Iterable
from typing import Any, Self

MAX_DEPTH = 32

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class VerbatimFloat(float):
    """A number that remembers how its file spells it, such as 2.50."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def as_text(value: Any) -> Any:
    """Return a number or a truth value as its file spells it. Any other value stays as it is."""
    if isinstance(value, VerbatimFloat):
        return value.spelling
    if isinstance(value, int | float) and abs(value) < math.inf:
        return json.dumps(value)
    return value


def check_whole(text: str) -> None:
    """Refuse a lone surrogate, which JSON can spell and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds half a character, {text[error.start]!a}; mend or remove it") from None


def check_nested(values: Iterable[Any], levels: int = MAX_DEPTH) -> None:
    """Apply `check_whole` to every text among `values`, which may nest `levels` deep."""
    for value in values:
        if isinstance(value, str):
            check_whole(value)
        elif isinstance(value, dict | list):
            if not levels:
                raise ValueError(f"the chat is nested too deeply, past {MAX_DEPTH} levels; mend or remove it")
            check_nested([*value, *value.values()] if isinstance(value, dict) else value, levels - 1)


def shown(value: Any) -> str:
    """Return the start of a value, for a message of one line."""
    return json.dumps(value, default=repr)[:40]


def from_json(value: Any) -> Any:
    """Parse a list or an object that is given as JSON text, as tables hold them. An empty cell gives `None`."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value) if value.strip() else None
    return value


def truth(value: Any) -> bool | None:
    """Read true, false, 1 or 0, also as text. Any other value gives `None`."""
    return _TRUTHS.get(str(value).strip().lower())


def as_number(value: Any) -> float | None:
    """Read a number or a truth value, also as text. Any other value, or one that float32 cannot hold, gives `None`."""
    if isinstance(value, int | float | str | decimal.Decimal):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(value if truth(value) is None else bool(truth(value)))
            return number if abs(number) < 3e38 else None
    return None


def without_nulls(fields: Any) -> dict[str, Any]:
    """Drop the nulls, with which a table gives each object the keys of all the others."""
    return {key: value for key, value in fields.items() if value is not None}
