"""Nested dataclasses as one flat mapping of settings, which is how flags, TOML files and run folders spell them."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

Config = TypeVar("Config")
Settings = dict[str, Any]

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def flatten(config: Any) -> Settings:
    """Every setting of `config` by name."""
    flat: Settings = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        flat |= flatten(value) if dataclasses.is_dataclass(value) else {field.name: value}
    return flat


def updated(config: Config, settings: Mapping[str, Any]) -> Config:
    """`config` with those of `settings` that it has. All change at once, so only the result is checked."""
    changes = {}
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        if dataclasses.is_dataclass(value := getattr(config, field.name)):
            changes[field.name] = updated(value, settings)
        elif field.name in settings:
            changes[field.name] = settings[field.name]
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def kinds(config: type) -> dict[str, Any]:
    """The type of every setting of a dataclass."""
    found: dict[str, Any] = {}
    for name, kind in typing.get_type_hints(config).items():
        found |= kinds(kind) if dataclasses.is_dataclass(kind) else {name: kind}  # type: ignore[arg-type]
    return found


def typed(values: Mapping[str, Any], known: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Values from a TOML or JSON file, or from a call, as settings of the `known` types."""
    settings, where = {}, "" if file is None else f"{file}: "
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            mend = f"did you mean {close[0]}?" if close else "the help of jsparse train lists them"
            raise ValueError(f"{where}{name!r:.80} is not a setting; {mend}")
        try:
            settings[name] = _convert(value, known[name])
        except TypeError as wanted:
            raise ValueError(f"{where}{name if file else f'`{name}`'} is {value!r:.80}; give {wanted}") from None
    return settings


def _convert(value: Any, kind: Any) -> Any:
    """Raises `TypeError` with the words for what is wanted."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(value, arguments[0])
    if origin is tuple:
        value = [f"{key}={item}" for key, item in value.items()] if isinstance(value, Mapping) else value
        return tuple(_convert(item, arguments[0]) for item in (value if isinstance(value, list | tuple) else [value]))
    if origin is Literal:
        if value not in arguments:
            raise TypeError(f"one of {', '.join(arguments)}")
        return value
    if type(value) is kind or ((type(value), kind) == (int, float) and abs(value) < 1e308):
        return kind(value)
    if kind is int and type(value) is float and value.is_integer():  # steps = 1e4
        return int(value)
    raise TypeError(_WORDS[kind])
