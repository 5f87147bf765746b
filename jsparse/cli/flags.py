"""Flags from dataclasses."""

import contextlib
import dataclasses
import difflib
import io
import itertools
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import tyro

from jsparse.config.settings import Settings, flatten, kinds

Options = TypeVar("Options")

_WANTED = {bool: "it without a value", int: "a whole number", float: "a number"}

Step = Annotated[
    int | Literal["best", "last"] | None,
    tyro.conf.arg(
        help="A run's checkpoint: its step, best for the lowest validation loss, or last. "
        "Default: the best of a run that has ended, and else the last."
    ),
]


def parse(options: type[Options], argv: Sequence[str], *, prog: str, default: Any = None) -> Options:
    """Fill `options` from flags. Nested dataclasses add no prefix, and `--n-layer` means `--n_layer`."""
    return _rebuilt(options, _read(_unchecked(options, ()), argv, prog, default))


def given_flags(options: Any, argv: Sequence[str], *, prog: str, hidden: Collection[str] = ()) -> Settings:
    """The settings that `argv` names, not yet checked against each other. `options` holds the defaults for --help.

    A positional argument counts as named if it differs from its default.
    """
    values, defaults = flatten(_read(_unchecked(type(options), hidden), argv, prog, options)), flatten(options)
    named = set(_flag_names(argv))
    return {name: value for name, value in values.items() if {name, f"no_{name}"} & named or value != defaults[name]}


def fields_for(config: type[Options], options: Any, **others: Any) -> Options:
    """Build `config` from the fields of `options` that have its fields' names."""
    names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
    return config(**{name: getattr(options, name) for name in names if hasattr(options, name)} | others)


def _read(options: type, argv: Sequence[str], prog: str, default: Any) -> Any:
    default = tyro.MISSING_NONPROP if default is None else _rebuilt(options, default)
    try:
        parsed, unknown = _tyro(options, argv, prog=prog, default=default)
    except SystemExit as stop:
        if not stop.code:
            raise
        raise ValueError(_bad_value(options, argv) or _missing(options, argv)) from None
    if unknown:
        word = next((word for word in unknown if word.startswith("--")), unknown[0])
        close = [name for flag in _flag_names([word]) for name in difflib.get_close_matches(flag, kinds(options), 1)]
        mend = f"did you mean --{close[0]}?" if close and close != _flag_names([word]) else "--help lists the flags"
        raise ValueError(f"{word!r:.80} is not an argument of this command; {mend}")
    named = _flag_names(argv)
    for name, value in flatten(parsed).items():
        if isinstance(value, tuple) and named.count(name) > 1:
            raise ValueError(f"--{name} is given twice, and only the last would count; list all its values after one")
    return parsed


def _tyro(options: type, argv: Sequence[str], **settings: Any) -> tuple[Any, list[str]]:
    config = (tyro.conf.OmitArgPrefixes,)
    with contextlib.redirect_stderr(io.StringIO()):  # It draws a box around an error, despite `console_outputs`.
        return tyro.cli(options, args=argv, use_underscores=True, return_unknown_args=True, config=config, **settings)


def _bad_value(options: type, argv: Sequence[str]) -> str | None:
    """The complaint about the first flag that does not parse on its own."""
    known, starts = kinds(options), [place for place, word in enumerate(argv) if word.startswith("--")]
    for words in (argv[start:end] for start, end in itertools.pairwise([*starts, len(argv)])):
        if kind := known.get(name := _flag_names(words)[0]):
            field = (name, kind, False) if kind is bool else (name, kind)  # Only with a default is it a switch.
            try:
                _tyro(dataclasses.make_dataclass("Flag", [field]), words)
            except SystemExit:
                return f"{' '.join(words):.80} is not understood; give {_wanted(kind)}"
    return None


def _missing(options: type, argv: Sequence[str]) -> str:
    needed = [
        field.name.upper() if tyro.conf.Positional in get_args(field.type) else f"--{field.name}"
        for field in dataclasses.fields(options)
        if field.default is field.default_factory is dataclasses.MISSING and field.name not in _flag_names(argv)
    ]
    return f"{' or '.join(needed) or 'an argument'} is missing or wrong; --help says what to give"


def _wanted(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " * (len(get_args(kind)) > 1) + ", ".join(map(str, get_args(kind)))
    if parts := [part for part in get_args(kind) if part not in (type(None), ...)]:
        return " or ".join(dict.fromkeys(map(_wanted, parts)))
    return _WANTED.get(kind, "it a value")


def _flag_names(argv: Sequence[str]) -> list[str]:
    return [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]


def _unchecked(options: type, hidden: Collection[str]) -> type:
    """A subclass without checks, whose errors tyro would keep to itself, and in which `hidden` fields are no flags."""
    hints = get_type_hints(options)
    fields: list[tuple[str, Any, Any]] = []
    for field in dataclasses.fields(options):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if dataclasses.is_dataclass(default):
            nested = _unchecked(hints[field.name], hidden)
            fields.append((field.name, nested, _rebuilt(nested, default)))
        elif field.name in hidden:
            fields.append((field.name, Annotated[hints[field.name], tyro.conf.Suppress], default))
    namespace = {"__post_init__": lambda self: None, "__doc__": options.__doc__}
    return dataclasses.make_dataclass(options.__name__, fields, bases=(options,), namespace=namespace, frozen=True)


def _rebuilt(options: type[Options], source: Any) -> Options:
    """An instance of `options` with the values of `source`, in nested dataclasses too."""
    hints = get_type_hints(options)
    values = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
    return options(**{n: _rebuilt(hints[n], v) if dataclasses.is_dataclass(v) else v for n, v in values.items()})
