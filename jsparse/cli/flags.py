"""Flags from dataclasses."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from jsparse.config.settings import Settings, flatten

Options = TypeVar("Options")


def parse(options: type[Options], argv: Sequence[str], *, prog: str, default: Any = tyro.MISSING_NONPROP) -> Options:
    """Fill `options` from flags. Nested dataclasses add no prefix, and `--n-layer` means `--n_layer`."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.OmitArgPrefixes,)
            parsed = tyro.cli(options, args=argv, prog=prog, default=default, use_underscores=True, config=config)
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro draws a box around its message, or rules.
        message = " ".join(re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]|-{9,}", " ", complaint.getvalue()).split())
        ours = re.fullmatch(r"Value error Error parsing [^:]*: (.*) For full helptext.*", message)
        raise ValueError(ours[1] if ours else message) from None
    named = _flag_names(argv)
    for name, value in flatten(parsed).items():
        if isinstance(value, tuple) and named.count(name) > 1:
            raise ValueError(f"--{name} is given twice, and only the last would count; list all its values after one")
    return parsed


def given_flags(options: Any, argv: Sequence[str], *, prog: str, hidden: Collection[str] = ()) -> Settings:
    """The settings that `argv` names, not yet checked against each other. `options` holds the defaults for --help."""
    twin = _unchecked(options, hidden)
    values = flatten(parse(type(twin), argv, prog=prog, default=twin))
    named = set(_flag_names(argv))
    return {name: value for name, value in values.items() if {name, f"no_{name}"} & named}


def _flag_names(argv: Sequence[str]) -> list[str]:
    return [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]


def _unchecked(options: Any, hidden: Collection[str]) -> Any:
    """`options` as an instance of a subclass without checks, in which the `hidden` fields are no flags."""
    values = dict(vars(options))
    fields: list[tuple[str, Any, Any]] = []
    for name, value in values.items():
        if dataclasses.is_dataclass(value):
            values[name] = _unchecked(value, hidden)
            fields.append((name, type(values[name]), None))
        elif name in hidden:
            fields.append((name, Annotated[Any, tyro.conf.Suppress], value))
    kind, namespace = type(options), {"__post_init__": lambda self: None, "__doc__": options.__doc__}
    return dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), namespace=namespace, frozen=True)(**values)


def fields_for(config: type[Options], options: Any, **others: Any) -> Options:
    """Build `config` from the fields of `options` that have its fields' names."""
    names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
    return config(**{name: getattr(options, name) for name in names if hasattr(options, name)} | others)
